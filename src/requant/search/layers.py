"""The layers whose precision is open, and the precisions that a search gives them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

from requant.codegen.checks import asked_precisions, unsupported
from requant.codegen.host import falls_back, host_precisions
from requant.ir import Graph, Node
from requant.ops import ChannelAffine, Conv, Join, Linear, Normalize, Pin
from requant.ops.boundary import parts_of
from requant.options import Options, chosen
from requant.precision import FLOAT, Precision
from requant.quantize.plan import Calibrated
from requant.quantize.precisions import assign_precisions, overridden
from requant.quantize.widths import activations, follows, returned, sources_of
from requant.search.memo import ALONE, Memo, Value
from requant.targets.base import Target

NARROW, WIDE = Precision(8, 8), Precision(16, 8)

# A precision for each open layer, by node name.
Choice = Mapping[str, Precision]


@dataclass(frozen=True)
class Layers:
    """As `Precisions`, it is what the options ask for."""

    target: Target
    options: Options
    memo: Memo = ALONE

    def once(self, step: Hashable, start: Calibrated, compute: Callable[[], Value]) -> Value:
        """For a step that builds nothing. Targets share it if they have one scheme, and take the same of its layers."""
        if not self.memo.keeps:
            return compute()
        target, precisions = self.target, [FLOAT, *map(Precision.parse, self.target.precisions)]
        lacking = tuple(bool(target.why_unsupported(node, x)) for node in start.graph.operations for x in precisions)
        return self.memo.once((step, start, target.scheme, lacking), compute)

    def of(self, graph: Graph) -> dict[Node, Precision]:
        """With "auto" as a8w8. A search changes no node that is FLOAT here, or overridden."""
        asked = asked_precisions(graph, self.options)
        if self.target.has_floats:
            chains = (node for node in graph.operations if node.source.wide)
            asked |= {node: FLOAT for node in chains if not overridden(node, self.options.overrides)}
        if falls_back(self.target, self.options):
            asked |= host_precisions(graph, unsupported(graph, asked, self.target))
        return asked

    def open(self, graph: Graph) -> list[Node]:
        """Those that round, and that no override, pinned encoding or rule of the target has settled."""
        start = self.target.scheme.adjust(graph, self.of(graph))
        narrow, wide = (assign_precisions(graph, default, self.options.overrides) for default in (NARROW, WIDE))
        # An input has its readers' width, unless it is returned as it is.
        sources, integer_edges = sources_of(graph), self._integer_edges(graph)
        passed = set() if self.target.has_floats else {source for node in returned(graph) for source in sources[node]}
        return [
            node
            for node in graph.nodes
            if (node.inputs or node in passed)
            and node not in integer_edges
            and (node.is_real or activations(node))
            and not (follows(node) or isinstance(node.op, Join | Pin))
            and narrow[node] != wide[node]
            and start[node] == NARROW
        ]

    def widened(self, node: Node) -> Precision | None:
        """The wide choice for a layer. Where there are floats, they are faster than 16-bit integers."""
        wide = FLOAT if self.target.has_floats else WIDE
        return None if node.inputs and self.target.why_unsupported(node, wide) else wide

    def accepted(self, node: Node, precision: Precision) -> Precision:
        """With 8-bit weights, if the target lacks the others in this layer."""
        lacking = precision.weights not in (8, None) and node.inputs and self.target.why_unsupported(node, precision)
        return replace(precision, weights=8) if lacking else precision

    def base(self, graph: Graph) -> dict[Node, Precision]:
        """Before any choice. Where there are floats, rounding an edge that no integer kernel touches gains nothing."""
        precisions = self.of(graph)
        if self.target.has_floats:
            kept = {*self.open(graph), *self._integer_edges(graph)}
            for node in (*graph.inputs.values(), *returned(graph)):
                settled = isinstance(node.op, Pin) or (node.inputs and overridden(node, self.options.overrides))
                if node.is_real and not (node in kept or settled) and precisions[node] == NARROW:
                    precisions[node] = FLOAT
        return precisions

    def _integer_edges(self, graph: Graph) -> set[Node]:
        """Those that must not become floats."""
        edges = {**graph.inputs, **graph.outputs} if self.target.has_floats else {}
        named = [node for name, node in edges.items() if chosen(self.options.quantized_io, graph.untagged(name))]
        return {x for node in named for x in parts_of(node)}


@dataclass(frozen=True)
class ChosenPrecisions:
    """A search's choice. A layer that a technique adds later is wide if the one that feeds it is."""

    layers: Layers
    choice: Choice

    def of(self, graph: Graph) -> dict[Node, Precision]:
        precisions = self.layers.base(graph)
        for node in self.layers.open(graph):
            if node.name in self.choice:
                precisions[node] = self.layers.accepted(node, self.choice[node.name])
            elif any(precisions[operand].activations == 16 for operand in node.inputs):
                precisions[node] = self.layers.widened(node) or NARROW
        return precisions


def widenable(graph: Graph, layers: Layers) -> Mapping[Node, Precision]:
    """Each open layer's wide precision. It has none if its wish would reach an operator that cannot be wide."""
    stuck: set[Node] = set()
    for node in filter(follows, graph.operations):
        if node.is_real and (layers.widened(node) is None or not stuck.isdisjoint(node.inputs)):
            stuck.add(node)
    sources = sources_of(graph)
    stuck.update(source for node in returned(graph) if node in stuck for source in sources[node])
    wide = {node: layers.widened(node) for node in layers.open(graph) if node not in stuck}
    return {node: x for node, x in wide.items() if x and not any(y in stuck and follows(y) for y in node.inputs)}


def wide_modules(graph: Graph, layers: Layers, rough: Choice) -> tuple[str, ...] | None:
    """The modules of the convolutions and linear layers to keep wide. None if nothing at all is."""
    wide = [node for node in graph.operations if rough.get(node.name, NARROW) != NARROW]
    kept = (x for x in wide if _may_stay_wide(x) and not (layers.target.has_floats and isinstance(x.op, Linear)))
    return tuple(dict.fromkeys(node.source.module for node in kept)) if wide else None


@dataclass(frozen=True)
class EqualizingPrecisions:
    """The precisions at which "auto" equalizes channels, before it knows the final ones.

    Scale migration helps only a narrow layer that reads a wide norm. A rough choice widens the very layers that it
    would help most, so those are kept narrow here. Where there are floats, a scale for each token does the same for
    every linear layer. The rest is told by one short list, which a recipe keeps.
    """

    layers: Layers
    modules: tuple[str, ...] | None  # As `wide_modules` gives them.

    def of(self, graph: Graph) -> dict[Node, Precision]:
        wide = {} if self.modules is None else widenable(graph, self.layers)
        return self.layers.base(graph) | {
            node: precision
            for node, precision in wide.items()
            if not isinstance(node.op, Conv | Linear)
            or (node.source.module in (self.modules or ()) and _may_stay_wide(node))
        }


def _may_stay_wide(node: Node) -> bool:
    if not isinstance(node.op, Conv | Linear):
        return False
    source = node.inputs[0]
    while follows(source):
        source = source.inputs[0]
    return not isinstance(source.op, Normalize | ChannelAffine)
