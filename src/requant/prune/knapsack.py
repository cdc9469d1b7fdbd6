"""Pick one option at each site, for the least error within a load."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from requant.ir import Node
from requant.prune.costs import Costs, Extent, Limits
from requant.prune.cuts import DENSE
from requant.prune.sites import Site
from requant.prune.units import Group, Units

Positions = Mapping[Node, float]  # The share that strides leave, where that is not all.
Picks = tuple[int, ...]  # An option of each site.
_NOTHING = 1e-9


@dataclass(frozen=True)
class Solution:
    picks: Picks
    error: float
    load: float


class Knapsack:
    """A layer's cost depends on the sites on both sides of it. So a move has its neighbours costed again."""

    def __init__(self, units: Units, sites: Sequence[Site], costs: Costs) -> None:
        self._nodes, self.sites, self._costs = units.graph.operations, sites, costs
        # By node, each site that narrows it, and the share of its channels in one unit.
        self._shares: defaultdict[Node, list[tuple[int, float]]] = defaultdict(list)
        self._forms: dict[Node, int] = {}
        self._touched: list[Sequence[Node]] = []
        for index, site in enumerate(sites):
            if isinstance(group := site.place, Group):
                for node in group.nodes:
                    self._shares[node].append((index, float(np.mean(units.channels[node].units == group.units[0]))))
                self._touched.append(list(dict.fromkeys((*group.nodes, *group.readers))))
            else:
                self._forms[group] = index
                self._touched.append([group])
        sets = list(map(set, self._touched))
        self._near = [[index for index, other in enumerate(sets) if not own.isdisjoint(other)] for own in sets]

    def extent(self, node: Node, picks: Sequence[int], positions: Positions) -> Extent:
        def kept(x: Node) -> float:
            return 1 - sum(share * len(self.sites[at].options[picks[at]].removed) for at, share in self._shares[x])

        form = DENSE if (at := self._forms.get(node)) is None else self.sites[at].options[picks[at]].form
        return Extent(kept(node.inputs[0]) if node.inputs else 1.0, kept(node), positions.get(node, 1.0), form)

    def load(self, picks: Sequence[int], positions: Positions, limits: Limits) -> float:
        return self._load(self._nodes, picks, positions, limits) + self._costs.fixed_load(limits)

    def solve(self, positions: Positions, limits: Limits, aim: float) -> Solution:
        """With the least load that there is, if `aim` is out of reach."""
        picks = [0] * len(self.sites)
        load = self.load(picks, positions, limits)

        def moves_at(at: int) -> list[tuple[float, float, int, int]]:
            """Each adds an error and a load."""
            options, now = self.sites[at].options, picks[at]
            loads = []
            for picks[at] in range(len(options)):
                loads.append(self._load(self._touched[at], picks, positions, limits))
            picks[at] = now
            return [(x.error - options[now].error, loads[to] - loads[now], at, to) for to, x in enumerate(options)]

        moves = list(map(moves_at, range(len(picks))))
        while True:
            every = (move for own in moves for move in own)
            if (over := load - aim) > 0:  # What is saved beyond the aim is worth nothing.
                chosen = min(
                    (x for x in every if x[1] < -_NOTHING), key=lambda x: x[0] / min(-x[1], over), default=None
                )
            else:  # Then the room that is left buys accuracy back.
                chosen = min((x for x in every if x[0] < 0 and x[1] < -over - _NOTHING), default=None)
            if chosen is None:
                return Solution(
                    tuple(picks), sum(x.options[at].error for x, at in zip(self.sites, picks, strict=True)), load
                )
            _, added, at, picks[at] = chosen
            load += added
            for other in self._near[at]:
                moves[other] = moves_at(other)

    def _load(self, nodes: Sequence[Node], picks: Sequence[int], positions: Positions, limits: Limits) -> float:
        return sum(self._costs.load(node, self.extent(node, picks, positions), limits) for node in nodes)
