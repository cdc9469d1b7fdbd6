"""The tensors at the edges of a program's files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from requant.ir import Builder, Convert, Graph, Input, Node, Role
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.ops import Compare, Join, Permute, Scale, Sensor, Spatial
from requant.ops.spatial import CHANNELS_LAST
from requant.options import Options, chosen
from requant.simplify.axes import inverse
from requant.targets.base import Built, Port, Target


@dataclass(frozen=True)
class Joined:
    axis: int
    parts: tuple[str, ...]


def take_apart(graph: Graph) -> tuple[Graph, dict[str, Joined]]:
    """The graph with each part of a Join as an output of its own, and how to put them together again."""
    outputs: dict[str, Node] = {}
    joins = {}
    for name, node in graph.outputs.items():
        if not isinstance(node.op, Join):
            outputs[name] = node
            continue
        stem = f"{name}_part"
        while any(other.startswith(stem) for other in (*graph.inputs, *graph.outputs)):
            stem += "_"
        parts = {f"{stem}{index}": part for index, part in enumerate(node.inputs)}
        outputs |= parts
        joins[name] = Joined(node.op.axis, tuple(parts))
    nodes = tuple(node for node in graph.nodes if not isinstance(node.op, Join))
    return replace(graph, nodes=nodes, outputs=outputs), joins


def take_sensors(graph: Graph) -> tuple[Graph, dict[str, Sensor]]:
    """The graph with each Sensor's integers as the input, and the Sensors by that input's name."""
    sensors = {
        name: reader.op
        for name, node in graph.inputs.items()
        for reader in graph.readers[node]
        if isinstance(reader.op, Sensor)
    }
    if not sensors:
        return graph, {}
    builder = Builder(graph.stage)

    def visit(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Input) and node.op.name in sensors:
            return builder.input(node.op.name, node.type.encoded(sensors[node.op.name].encoding))
        return operands[0] if isinstance(node.op, Sensor) else builder.copy(node, operands)

    made = builder.replay(graph, visit)
    return builder.finish({name: made[node] for name, node in graph.outputs.items()}, graph.state), sensors


def spell_out_edges(
    options: Options, whole: Graph, parts: Sequence[Graph], joins: Mapping[str, Joined], *, lays_out: bool = False
) -> Options:
    """The options with `channels_last` and `quantized_io` as the names of the files' own tensors.

    An output's parts follow it, and both ends of a state follow either. A pinned input is integers. So is a tensor
    that `whole` does not return, a cut or a tap; in a convolutional network it is NHWC if the target `lays_out` so.
    A mask keeps the model's dtype unless it is named.
    """
    edges = [*whole.inputs, *whole.outputs]
    cuts = {name: node for part in parts for name, node in part.outputs.items() if name not in whole.outputs}

    def names(option: bool | tuple[str, ...]) -> list[str]:
        picked = [name for name in (*edges, *joins) if chosen(option, name)]
        picked += [part for name, join in joins.items() if name in picked for part in join.parts]
        pairs = [(state.input, state.output) for state in whole.state]
        return picked + [name for pair in pairs if set(pair) & set(picked) for name in pair]

    spatial = lays_out and any(isinstance(node.op, Spatial) for node in whole.nodes)
    channels_last = (*names(options.channels_last), *(cuts if spatial else ()))
    masks = _masks(whole) if options.quantized_io is True else set()
    asked = (name for name in names(options.quantized_io) if name not in masks)
    integers = (*asked, *options.inputs, *(name for name, x in cuts.items() if x.type.encoding))
    return options.model_copy(update={"channels_last": channels_last, "quantized_io": integers})


def _masks(graph: Graph) -> set[str]:
    """The inputs that are only ever compared with constants."""
    tested: set[Node] = set()

    def tests(reader: Node) -> bool:
        if isinstance(reader.op, Compare):
            return any(x.is_constant for x in reader.inputs)
        return reader in tested and (reader.op.role is Role.SELECTS or isinstance(reader.op, Convert | Scale))

    for node in reversed(graph.nodes):
        if node not in graph.results and graph.readers[node] and all(map(tests, graph.readers[node])):
            tested.add(node)
    return {name for name, node in graph.inputs.items() if node in tested} - {state.input for state in graph.state}


def build_in_order(part: Part, target: Target, edges: Options, trace: Trace) -> Built:
    """Build a part with its `channels_last` tensors NHWC. A target that assigns no layout itself gets transposes."""
    tensors = {**part.graph.inputs, **part.graph.outputs}
    turned = {name for name, x in tensors.items() if x.rank == 4 and chosen(edges.channels_last, name)}
    if not turned or "channels_last" in target.own_options:
        return target.build(part, edges, trace)
    built = target.build(replace(part, graph=trace("layout", _with_channels_last(part.graph, turned))), edges, trace)

    def ports(given: Mapping[str, Port]) -> dict[str, Port]:
        return {name: replace(x, permutation=CHANNELS_LAST) if name in turned else x for name, x in given.items()}

    return replace(built, inputs=ports(built.inputs), outputs=ports(built.outputs))


def _with_channels_last(graph: Graph, names: set[str]) -> Graph:
    builder, turn = Builder(graph.stage), Permute(CHANNELS_LAST)

    def visit(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Input) and node.op.name in names:
            return builder.add(Permute(inverse(CHANNELS_LAST)), builder.input(node.op.name, turn.infer(node.type)))
        return builder.copy(node, operands)

    made = builder.replay(graph, visit)
    outputs = {name: builder.add(turn, made[x]) if name in names else made[x] for name, x in graph.outputs.items()}
    return builder.finish(outputs, graph.state)
