"""The tensors at the edges of a program's files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from requant.ir import Builder, Graph, Input, Node
from requant.ops import Join, Sensor, Spatial
from requant.options import Options, chosen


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


def spell_out_edges(options: Options, whole: Graph, parts: Sequence[Graph], joins: Mapping[str, Joined]) -> Options:
    """The options with `channels_last` and `quantized_io` as the names of the files' own tensors.

    An output's parts follow it, and both ends of a state follow either. A pinned input is integers. So is a tensor
    that `whole` does not return, a cut or a tap; in a convolutional network it is NHWC, as its neighbours are.
    """
    edges = [*whole.inputs, *whole.outputs]
    cuts = {name: node for part in parts for name, node in part.outputs.items() if name not in whole.outputs}

    def names(option: bool | tuple[str, ...]) -> list[str]:
        picked = [name for name in (*edges, *joins) if chosen(option, name)]
        picked += [part for name, join in joins.items() if name in picked for part in join.parts]
        pairs = [(state.input, state.output) for state in whole.state]
        return picked + [name for pair in pairs if set(pair) & set(picked) for name in pair]

    spatial = any(isinstance(node.op, Spatial) for node in whole.nodes)
    channels_last = (*names(options.channels_last), *(cuts if spatial else ()))
    integers = (*names(options.quantized_io), *options.inputs, *(name for name, x in cuts.items() if x.type.encoding))
    return options.model_copy(update={"channels_last": channels_last, "quantized_io": integers})
