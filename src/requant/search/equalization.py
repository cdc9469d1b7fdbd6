"""The precisions at which "auto" equalizes channels, before it knows the final ones.

Scale migration helps only a narrow layer that reads a wide norm. A rough choice widens the very layers that it would
help most, so those are kept narrow here. Where there are floats, a scale for each token does the same for every linear
layer. The rest is told by one short list, which a recipe keeps.
"""

from __future__ import annotations

from dataclasses import dataclass

from requant.ir import Graph, Node
from requant.ops import ChannelAffine, Conv, Linear, Normalize
from requant.precision import Precision
from requant.quantize.sources import follows
from requant.search.greedy import widenable
from requant.search.layers import NARROW, Choice, Layers


def wide_modules(graph: Graph, layers: Layers, rough: Choice) -> tuple[str, ...] | None:
    """The modules of the convolutions and linear layers to keep wide. None if nothing at all is."""
    wide = [node for node in graph.operations if rough.get(node.name, NARROW) != NARROW]
    kept = (x for x in wide if _may_stay_wide(x) and not (layers.has_floats and isinstance(x.op, Linear)))
    return tuple(dict.fromkeys(node.source.module for node in kept)) if wide else None


@dataclass(frozen=True)
class EqualizingPrecisions:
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
