"""What a node costs under some cuts: as a draft build showed, or else scaled from the nearest one that did."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from requant.ir import Graph, Node
from requant.ir.graph import owner
from requant.prune.cuts import DENSE, Form, is_dense
from requant.recover.work import elements, weight_count

_TRAFFIC = 0.25  # The share of a layer's time that follows its tensors' sizes, and not their product.
_CODED = 0.6  # Compressed weights shrink as this power of their density.
_SRAM_POWER = 4  # Makes a sum over the nodes follow their peak.
_OVERFLOW, _ROOM = 1.5, 0.85  # A build that overflows the SRAM has no figure. These steer the next one.


@dataclass(frozen=True)
class Draft:
    """A quick build. On a target with no estimate of its own, the cycles are the cost model's."""

    layers: Mapping[str, float]
    cycles: float = 0
    flash: int = 0
    overflows: bool = False  # The SRAM. Then nothing else is known.


@dataclass(frozen=True)
class Limits:
    cycles: float = math.inf
    flash: float = math.inf
    sram: bool = False  # Whether the uncut graph overflows it.

    def excess(self, draft: Draft) -> float:
        """Over 1 if the draft misses a limit."""
        return max(
            draft.cycles / self.cycles, draft.flash / self.flash, _OVERFLOW if draft.overflows else _ROOM * self.sram
        )

    def times(self, factor: float) -> Limits:
        return Limits(self.cycles * factor, self.flash * factor, self.sram)


class Extent(NamedTuple):
    """The shares that a node keeps."""

    inputs: float = 1.0
    outputs: float = 1.0
    positions: float = 1.0
    form: Form = DENSE


class Costs:
    def __init__(self, graph: Graph) -> None:
        self._nodes = {node.name: node for node in graph.operations}
        self._known: defaultdict[Node, dict[Extent, float]] = defaultdict(dict)
        self._guessed: dict[tuple[Node, Extent], float] = {}
        self._rest = 0.0  # Cycles that belong to no node.
        self._flash_per_weight = 1.0
        self._peak = sum(_footprint(node, Extent()) for node in graph.operations) or 1.0

    def learn(self, extents: Mapping[Node, Extent], draft: Draft) -> None:
        """`extents` are those of the nodes that were cut."""
        extents = dict.fromkeys(self._nodes.values(), Extent()) | dict(extents)
        if draft.overflows:
            return
        cycles = self.by_node(draft)
        for node, extent in extents.items():
            self._known[node][extent] = cycles[node]
        self._guessed.clear()
        self._rest = draft.cycles - cycles.total()
        self._flash_per_weight = draft.flash / (sum(_weights(*pair) for pair in extents.items()) or 1)

    def by_node(self, draft: Draft) -> Counter[Node]:
        """What legalization or a cut adds is charged to the node that it serves."""
        cycles: Counter[Node] = Counter()
        for name, cost in draft.layers.items():
            if node := self._nodes.get(owner(name, self._nodes)):
                cycles[node] += cost  # type: ignore[assignment]
        return cycles

    def load(self, node: Node, extent: Extent, limits: Limits) -> float:
        """The node's share of each limit, summed."""
        if (key := (node, extent)) not in self._guessed:
            self._guessed[key] = self._cycles(node, extent)
        flash = _weights(node, extent) * self._flash_per_weight / limits.flash if limits.flash < math.inf else 0.0
        return (
            self._guessed[key] / limits.cycles + flash + (_footprint(node, extent) / self._peak if limits.sram else 0.0)
        )

    def fixed_load(self, limits: Limits) -> float:
        return self._rest / limits.cycles

    def _cycles(self, node: Node, extent: Extent) -> float:
        def distance(other: Extent) -> float:
            ratios = (a / b for a, b in zip(extent[:3], other[:3], strict=True))
            return (
                sum(abs(math.log(ratio)) for ratio in ratios)
                + 2 * (other.form != extent.form)
                + 9 * (_kind(other) != _kind(extent))
            )

        if (nearest := min(self._known[node], key=distance, default=None)) is None:
            return 0.0
        return self._known[node][nearest] * _work(node, extent) / _work(node, nearest)


def _kind(extent: Extent) -> tuple[bool, bool]:
    return extent.form.rank is None, extent.form.zeros is None


def _share(layer: Node, extent: Extent) -> float:
    """Of a dense layer's weights, those that the form stores."""
    outputs, inputs = len(layer.inputs[1].data) * extent.outputs, layer.inputs[1].data[0].size * extent.inputs
    form = extent.form
    return float(form.rank * (1 / outputs + 1 / inputs) if form.rank else form.density**_CODED)


def _work(node: Node, extent: Extent) -> float:
    if not is_dense(node):
        return extent.positions * extent.outputs
    product = extent.inputs * extent.outputs * _share(node, extent)
    return extent.positions * ((1 - _TRAFFIC) * product + _TRAFFIC * (extent.inputs + extent.outputs) / 2)


def _weights(node: Node, extent: Extent) -> float:
    return weight_count(node) * extent.outputs * (extent.inputs * _share(node, extent) if is_dense(node) else 1)


def _footprint(node: Node, extent: Extent) -> float:
    read = sum(elements(x) for x in node.inputs if not x.is_constant) * (
        extent.inputs if is_dense(node) else extent.outputs
    )
    return float((read + elements(node) * extent.outputs) * extent.positions) ** _SRAM_POWER
