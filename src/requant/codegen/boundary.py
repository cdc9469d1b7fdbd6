"""The tensors at the edges of a program's files: the model's own, their parts, sensors, cuts and taps."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import Tensor

from requant.errors import Error
from requant.ir import Builder, Convert, Graph, Input, Node, Role
from requant.ir.entries import entry_graph
from requant.ir.evaluate import Feed
from requant.ir.graph import lineage
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.numerics.encoding import Array
from requant.ops import Clamp, Compare, Edge, Join, Permute, Pin, Scale, Sensor
from requant.ops.spatial import CHANNELS_LAST
from requant.options import Options, chosen
from requant.simplify.support.axes import inverse
from requant.targets.base import Built, BuiltPort, Target


@dataclass(frozen=True)
class Joined:
    axis: int
    parts: tuple[str, ...]
    order: tuple[int, ...] | None


@dataclass(frozen=True)
class Line:
    """A delay line, as the manifest's but for `places`: each element's index in the flat state."""

    places: Array
    axis: int
    input: str | None
    reads: tuple[int, ...]
    output: str | None
    writes: int
    nbytes: int


@dataclass(frozen=True)
class Boundary:
    """How tensors cross the edges of a program's files, by the files' own names."""

    channels_last: frozenset[str] = frozenset()
    integers: frozenset[str] = frozenset()
    sensors: Mapping[str, Sensor] = field(default_factory=dict)  # By input.
    joins: Mapping[str, Joined] = field(default_factory=dict)  # By the model's output.
    taps: Mapping[str, str] = field(default_factory=dict)  # Each extra output's module.
    buffers: Mapping[str, Array] = field(default_factory=dict)  # As they start. Some may be for other entries only.
    lines: Mapping[str, tuple[Line, ...]] = field(default_factory=dict)  # By the input of the state that they replace.

    def with_cuts(self, whole: Graph, parts: Sequence[Graph], *, nhwc: bool) -> Boundary:
        """With the tensors that the model does not return: cuts and taps. They are integers wherever encoded."""
        returned = whole.outputs.keys() - self.taps.keys()
        cuts = {name: node for part in parts for name, node in part.outputs.items() if name not in returned}
        integers = self.integers | {name for name, node in cuts.items() if node.type.encoding}
        return replace(self, integers=integers, channels_last=self.channels_last.union(cuts if nhwc else ()))

    def sensed(self, feed: Feed) -> dict[str, Tensor]:
        """The model's inputs as the files' graphs take them."""
        return {**feed, **{name: sensor.evaluate(feed[name].float()) for name, sensor in self.sensors.items()}}

    def delayed(self, values: Feed) -> dict[str, Tensor]:
        """What the graphs read of the delay lines, from the whole states."""
        return {
            line.input: values[state].flatten()[line.places.take(line.reads, line.axis)]
            for state, lines in self.lines.items()
            for line in lines
            if line.input is not None
        }

    def applied_to(self, part: Part) -> Part:
        tensors = {**part.graph.inputs, **part.graph.outputs}
        images = [name for name, node in tensors.items() if node.rank == 4]
        return replace(
            part, channels_last=self.channels_last.intersection(images), integers=self.integers.intersection(tensors)
        )


def detach_boundary(quantized: Graph, float_graph: Graph, entry: str, options: Options) -> tuple[Graph, Boundary]:
    """The graph that the entry's files compute, and what is left for their caller to do.

    An output's parts follow it, and both ends of a state follow either. A pinned tensor is integers. A mask keeps the
    model's dtype unless it is named.
    """
    graph, joins = _take_apart(entry_graph(quantized, entry))
    pinned = [name for name, node in graph.outputs.items() if isinstance(node.op, Edge)]
    graph, sensors = _take_edges(graph)

    def names(option: bool | tuple[str, ...]) -> frozenset[str]:
        picked = {name for name in (*graph.inputs, *graph.outputs, *joins) if chosen(option, name)}
        picked |= {part for name, join in joins.items() if name in picked for part in join.parts}
        return frozenset(picked).union(*(pair for x in graph.state if (pair := {x.input, x.output}) & picked))

    masks = _masks(graph) if options.quantized_io is True else set()
    integers = (names(options.quantized_io) - masks).union(options.inputs, sensors, pinned)
    tapped, taps = _add_taps(graph, float_graph.views[entry], options.tap)
    buffers = {state.input: state.initial for state in quantized.state if state.initial is not None}
    return tapped, Boundary(names(options.channels_last), integers, sensors, joins, taps, buffers)


def _take_apart(graph: Graph) -> tuple[Graph, dict[str, Joined]]:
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
        joins[name] = Joined(node.op.axis, tuple(parts), node.op.order)
    nodes = tuple(node for node in graph.nodes if not isinstance(node.op, Join))
    return replace(graph, nodes=nodes, outputs=outputs), joins


def _take_edges(graph: Graph) -> tuple[Graph, dict[str, Sensor]]:
    """The graph with each Edge's integers as the input or output, and the Sensors by their input's name."""
    sensors = {
        name: reader.op
        for name, node in graph.inputs.items()
        for reader in graph.readers[node]
        if isinstance(reader.op, Sensor)
    }
    if not any(isinstance(node.op, Edge) for node in graph.operations):
        return graph, {}
    builder = Builder(graph.stage)

    def visit(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Input) and node.op.name in sensors:
            return builder.input(node.op.name, node.type.encoded(sensors[node.op.name].encoding))
        if isinstance(node.op, Edge):
            return builder.convert(operands[0], node.op.encoding)
        return builder.copy(node, operands)

    return builder.transform(graph, visit), sensors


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


def build_in_order(parts: Sequence[Part], target: Target, options: Options, trace: Trace) -> list[Built]:
    """Build parts with their `channels_last` tensors NHWC. A target that assigns no layout itself gets transposes."""
    turned = frozenset[str]().union(*(part.channels_last for part in parts))
    if not turned or target.lays_out_tensors:
        return target.build(parts, options, trace)
    parts = [replace(x, graph=trace.run(transpose_edges, x.graph, turned), channels_last=frozenset()) for x in parts]

    def ports(given: Mapping[str, BuiltPort]) -> dict[str, BuiltPort]:
        return {name: replace(x, permutation=CHANNELS_LAST) if name in turned else x for name, x in given.items()}

    return [replace(x, inputs=ports(x.inputs), outputs=ports(x.outputs)) for x in target.build(parts, options, trace)]


def transpose_edges(graph: Graph, names: frozenset[str]) -> Graph:
    builder, turn = Builder(graph.stage), Permute(CHANNELS_LAST)

    def visit(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Input) and node.op.name in names:
            return builder.add(Permute(inverse(CHANNELS_LAST)), builder.input(node.op.name, turn.infer(node.type)))
        return builder.copy(node, operands)

    made = builder.replay(graph, visit)
    outputs = {name: builder.add(turn, made[x]) if name in names else made[x] for name, x in graph.outputs.items()}
    return builder.finish(outputs, graph.state)


def check_taps(graph: Graph, globs: Iterable[str]) -> None:
    for glob in globs:
        modules = sorted({path for node in graph.operations for path in lineage(node.source.module)})
        if not any(fnmatchcase(path, glob) for path in modules):
            nearest = ", ".join(map(repr, get_close_matches(glob, modules, 5, 0.0)))
            hint = f"The nearest paths are {nearest}." if modules else "The model has no submodule that computes."
            raise Error(f"The tap {glob!r} matches no module that computes anything. {hint}")


def refuse_lost_taps(quantized: Graph, float_graph: Graph, globs: Sequence[str]) -> None:
    for glob in globs:
        if not _add_taps(quantized, float_graph, [glob])[1]:
            raise Error(f"The tap {glob!r} has no tensor: its module became part of another layer. Tap a neighbour.")


def _add_taps(graph: Graph, float_graph: Graph, globs: Sequence[str]) -> tuple[Graph, dict[str, str]]:
    """The quantized `graph` with the taps as outputs; and each tap's module by its name, in the order of running.

    They join the graph only now, so that no encoding changes.
    """
    if not globs:
        return graph, {}
    made = {node.name: node for node in graph.operations}
    tapped: dict[Node, str] = {}
    for node in float_graph.operations:
        for path in _ending_at(float_graph, node):
            if any(fnmatchcase(path, glob) for glob in globs) and (result := _as_quantized(float_graph, node, made)):
                tapped.setdefault(result, path)

    outputs, modules = dict(graph.outputs), {}
    for node in filter(tapped.__contains__, graph.operations):
        name = stem = "tap_" + re.sub(r"\W", "_", tapped[node], flags=re.ASCII)
        repeats = 0
        while name in outputs or name in graph.inputs:
            name = f"{stem}_{(repeats := repeats + 1)}"
        outputs[name], modules[name] = node, tapped[node]
    return replace(graph, outputs=outputs), modules


def _ending_at(graph: Graph, node: Node) -> list[str]:
    """The modules that return `node`, innermost first."""
    return [
        path
        for path in _owners(node)
        if node in graph.results or any(path not in _owners(reader) for reader in graph.readers[node])
    ]


def _owners(node: Node) -> list[str]:
    """A layer that absorbed a batch norm has the source of the one, and holds the value of the other."""
    absorbed = node.origin.rpartition(".")[0]
    return sorted(dict.fromkeys([*lineage(node.source.module), *lineage(absorbed)]), key=lambda x: -x.count("."))


def _as_quantized(graph: Graph, node: Node, made: dict[str, Node]) -> Node | None:
    """A layer is encoded for what its activation keeps, so it is tapped after that."""
    while graph.uses(node) == 1 and (readers := graph.readers[node]) and isinstance(readers[0].op, Clamp | Pin):
        node = readers[0]
    while node.name not in made and isinstance(node.op, Clamp | Pin):
        node = node.inputs[0]
    return made.get(node.name)
