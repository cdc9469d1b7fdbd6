"""Find the cuts that meet some limits with the least error.

1. Draft builds show which layers gain from zeros or a low rank.
2. Sets of larger strides are ranked, each with the best other cuts that it needs.
3. The best sets are solved again and again, each time with the true costs of the last solution, until one fits.
4. Those are refitted, and the one with the least error on the judging samples is taken.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from requant.ir import Graph, Node
from requant.options import Effort
from requant.progress import bar, step
from requant.prune.beam import Beam, Strides
from requant.prune.costs import Costs, Draft, Extent, Limits
from requant.prune.cuts import TWO_OF_FOUR, Cut, Cuts, Form, as_ranges, is_dense
from requant.prune.knapsack import Knapsack, Picks
from requant.prune.refit import Student
from requant.prune.sites import survey
from requant.prune.teacher import Teacher
from requant.prune.units import Group, Units
from requant.recover.rows import extent
from requant.recover.work import weight_count
from requant.targets.base import Target

_BUILD_SECONDS = {"fast": 1, "normal": 6, "thorough": 30}  # For one solution, by an estimate from the graph's size.
_FEWEST_BUILDS, _MOST_BUILDS = 6, 24
_FINALISTS, _REFITS = 3, 3
_MARGIN = 0.002  # Of a limit, after a near miss. It doubles with each further one.
_SURPRISE = 1.5  # A refit often leaves this much more than the expected error.
_WORTHWHILE = 0.85  # A form must leave a layer at most this share of its cycles.
_NARROWEST = 16  # Input channels, under which no form pays.


@dataclass(frozen=True)
class Pruned:
    cuts: Cuts
    graph: Graph  # Refitted.
    draft: Draft


@dataclass(frozen=True)
class Pruner:
    teacher: Teacher
    units: Units
    target: Target
    effort: Effort
    build: Callable[[Graph], Draft | None]  # None for a graph that the target refuses.
    uncut: Draft
    saves_flash: bool
    _drafts: dict[tuple[Strides, Picks], Draft | None] = field(default_factory=dict)

    @property
    def is_quick(self) -> bool:
        """Whether refits are cheap enough to make more than are needed."""
        return self._beam.trials >= _FINALISTS

    def expected_error(self, limits: Limits) -> float:
        """Without larger strides. Infinite if the limits are out of reach."""
        solution = self._knapsack.solve({}, limits, aim := self._aim(limits))
        return solution.error if solution.load <= aim else math.inf

    def within(self, limits: Limits, *, hasty: bool = False) -> Pruned | None:
        """Or else the cuts that come nearest. None if there are none. If `hasty`, the first that fit will do."""
        aim, graph = self._aim(limits), self.teacher.graph
        seconds = 0.3 + sum(map(weight_count, graph.operations)) / 4e6 + len(graph.operations) / 200
        builds = min(max(int(_BUILD_SECONDS[self.effort] / seconds), _FEWEST_BUILDS), _MOST_BUILDS)
        with step("Trying larger strides"):
            ranked = self._beam.ranked(partial(self._knapsack.solve, limits=limits, aim=aim), aim)
        finalists = _FINALISTS if self.is_quick and not hasty and self.effort != "fast" else 1
        found: list[Pruned] = []
        for pruned in filter(None, (self._fitted(strides, limits, 1 if hasty else builds) for strides in ranked)):
            found.append(pruned)
            if len(found) == finalists or limits.excess(found[0].draft) > 1:
                break
        # Where refits are too slow to rank the strides, their error was a guess.
        guessed = not (self._beam.trials or hasty) and found and any(cut.stride for cut in found[0].cuts.values())
        if guessed and self.teacher.error(found[0].graph) > _SURPRISE * self.expected_error(limits):
            found += filter(None, [self._fitted(Strides(), limits, builds)])
        return min(found, key=lambda x: (max(limits.excess(x.draft), 1), self.teacher.error(x.graph)), default=None)

    @cached_property
    def _beam(self) -> Beam:
        return Beam(self.teacher, self.units, self.effort)

    @cached_property
    def _costs(self) -> Costs:
        return Costs(self.teacher.graph)

    @cached_property
    def _knapsack(self) -> Knapsack:
        sites = survey(self.units, self.teacher, self._forms())
        self._costs.learn({}, self.uncut)
        return Knapsack(self.units, sites, self._costs)

    def _forms(self) -> dict[Node, list[Form]]:
        """Those that pay in each layer. Of each kind, one build tries the strongest in all layers at once."""
        layers = [x for x in self.teacher.layers if is_dense(x) and x.inputs[1].data.shape[1] >= _NARROWEST]
        kinds = [{layer: _ranks(layer) for layer in layers}]
        if self.target.skips_two_of_four:
            kinds.append({layer: [Form(zeros=TWO_OF_FOUR)] for layer in layers})
        if self.target.compresses_weights:
            kinds.append({layer: [Form(zeros="50%"), Form(zeros="75%")] for layer in layers})
        worthwhile: dict[Node, list[Form]] = {}
        for kind in bar(kinds, "Costing the cuts"):
            strongest = {layer: forms[-1] for layer, forms in kind.items() if forms}
            cuts = {layer.name: Cut(**dict(form)) for layer, form in strongest.items()}
            if not cuts or (draft := self.build(Student.of(self.units, cuts).sketch())) is None or draft.overflows:
                continue
            self._costs.learn({layer: Extent(form=form) for layer, form in strongest.items()}, draft)
            before, after = self._costs.by_node(self.uncut), self._costs.by_node(draft)
            for layer in strongest:
                if self.saves_flash or after[layer] < _WORTHWHILE * before[layer]:
                    worthwhile.setdefault(layer, []).extend(kind[layer])
        return worthwhile

    def _aim(self, limits: Limits) -> float:
        return self._knapsack.load([0] * len(self._knapsack.sites), {}, limits) / limits.excess(self.uncut)

    def _fitted(self, strides: Strides, limits: Limits, builds: int) -> Pruned | None:
        """A refit changes how well the weights compress, so its result is built too."""
        asked = limits
        for _ in range(_REFITS):
            if (picks := self._picks(strides, asked, builds)) is None or not (cuts := self._cuts(strides, picks)):
                return None
            graph = Student.of(self.units, cuts).refitted(self.teacher, description="Refitting")
            if (draft := self.build(graph)) is None:
                return None
            pruned, sketched = Pruned(cuts, graph, draft), self._drafts[strides, picks]
            if limits.excess(draft) <= 1 or sketched is None or asked.excess(sketched) > 1:
                break
            asked = limits.times(limits.excess(sketched) / limits.excess(draft) * (1 - _MARGIN))
        return pruned

    def _picks(self, strides: Strides, limits: Limits, builds: int) -> Picks | None:
        """Of the solutions that were built, the best that fits, or else the nearest."""
        knapsack, positions, aim, margin = self._knapsack, self._beam.positions(strides), self._aim(limits), _MARGIN
        built: dict[Picks, tuple[float, float]] = {}  # Each one's excess and error.
        for attempt in bar(range(builds + _MOST_BUILDS), "Checking the cuts' gains"):
            solution = knapsack.solve(positions, limits, aim)
            picks, fitting = solution.picks, any(excess == 1 for excess, _ in built.values())
            if (fitting and (picks in built or attempt >= builds)) or (picks in built and solution.load > aim):
                break
            stalled = picks in built or attempt + 1 >= builds
            if (key := (strides, picks)) not in self._drafts:
                self._drafts[key] = self.build(Student.of(self.units, self._cuts(*key)).sketch())
            if (draft := self._drafts[key]) is None:
                break
            self._costs.learn({x: knapsack.extent(x, picks, positions) for x in self.units.graph.operations}, draft)
            built[picks] = max(limits.excess(draft), 1), solution.error
            aim = knapsack.load(picks, positions, limits) / limits.excess(draft)
            if stalled:
                aim, margin = aim * (1 - margin), min(2 * margin, 0.5)
        return min(built, key=built.__getitem__, default=None)

    def _cuts(self, strides: Strides, picks: Picks) -> Cuts:
        fields: defaultdict[str, dict[str, object]] = defaultdict(dict)
        removed: defaultdict[Node, list[int]] = defaultdict(list)
        for name, pair in self._beam.by_layer(strides).items():
            fields[name]["stride"] = pair
        for site, at in zip(self._knapsack.sites, picks, strict=True):
            if at and isinstance(site.place, Group):
                removed[site.place.nodes[0]] += site.options[at].removed
            elif at and isinstance(site.place, Node):
                fields[site.place.name].update(site.options[at].form)
        for layer, units in removed.items():
            channels = np.flatnonzero(np.isin(self.units.channels[layer].units, units))
            fields[layer.name]["removed"] = as_ranges(channels.tolist())
        return {x.name: Cut.model_validate(fields[x.name]) for x in self.units.graph.operations if x.name in fields}


def _ranks(layer: Node) -> list[Form]:
    """Those that store a half and a quarter of the weights."""
    outputs, inputs = len(layer.inputs[1].data), extent(layer)[1]
    ranks = (outputs * inputs // (outputs + inputs) // (8 * parts) * 8 for parts in (2, 4))
    return [Form(rank=rank) for rank in dict.fromkeys(ranks) if rank]
