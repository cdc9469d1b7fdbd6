"""Find the cuts that meet some limits with the least error.

1. Draft builds show which layers gain from zeros or a low rank, and what narrower ones cost.
2. A beam search goes over sets of larger strides. Each is judged by a refit, with the best other cuts that it needs.
3. The best sets are solved again and again, each time with the true costs of the last solution, until one fits.
4. Those are refitted, and the one with the least error on the judging samples is taken.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from requant.ir import Graph, Node
from requant.ops.spatial import Pair
from requant.options import Effort
from requant.progress import bar, step
from requant.prune.costs import Costs, Draft, Extent, Limits
from requant.prune.cuts import TWO_OF_FOUR, Cut, Cuts, Form, as_ranges, is_dense
from requant.prune.knapsack import Knapsack, Positions, Solution
from requant.prune.refit import Student
from requant.prune.sites import Site, survey
from requant.prune.strides import larger_strides, strided
from requant.prune.teacher import Teacher, count
from requant.prune.units import Group, Units
from requant.recover.rows import extent
from requant.recover.work import elements, weight_count
from requant.targets.base import Target

Strides = frozenset[tuple[str, int, int]]  # Each a layer, an axis of its window, and the stride.

_TRIAL_WORK = {"fast": 1 << 35, "normal": 1 << 39, "thorough": 1 << 42}  # For all refits that only judge strides.
_BUILD_SECONDS = {"fast": 2, "normal": 6, "thorough": 30}  # For one solution, by an estimate from the graph's size.
_TRIAL_SAMPLES, _MOST_TRIALS, _BEAM, _FINALISTS = 96, 10, 2, 3
_REFIT_LEAVES = 0.3  # Of a stride's error, where no refit has measured it.
_FEWEST_BUILDS, _MOST_BUILDS = 2, 24
_WORTHWHILE = 0.85  # A form must leave a layer at most this share of its cycles.
_NARROWEST = 16  # Channels, under which no form pays.


@dataclass(frozen=True)
class Pruned:
    cuts: Cuts
    graph: Graph  # Refitted.
    draft: Draft


class Pruner:
    """`build` makes a draft, or gives None for a graph that the target refuses."""

    def __init__(
        self,
        teacher: Teacher,
        units: Units,
        target: Target,
        effort: Effort,
        build: Callable[[Graph], Draft | None],
        uncut: Draft,
        *,
        saves_flash: bool,
    ) -> None:
        graph = teacher.graph
        self._teacher, self._target, self._build, self._uncut, self._saves_flash = (
            teacher,
            target,
            build,
            uncut,
            saves_flash,
        )
        self._units, self._costs, self._nodes = units, Costs(graph), {node.name: node for node in graph.operations}
        self._costs.learn({}, uncut)
        self._drafts: dict[tuple[Strides, tuple[int, ...]], Draft | None] = {}
        self._positions: dict[Strides, Positions | None] = {frozenset(): {}}
        self._errors: dict[Strides, float] = {frozenset(): 0.0}  # Of the strides alone, after a refit.
        self._refused: set[Strides] = set()

        seconds = 0.3 + sum(map(weight_count, graph.operations)) / 4e6 + len(graph.operations) / 200
        self._builds = min(max(int(_BUILD_SECONDS[effort] / seconds), _FEWEST_BUILDS), _MOST_BUILDS)
        self._trial_batches = -(-_TRIAL_SAMPLES // count(teacher.fitting[0]))
        trial = 3 * _TRIAL_SAMPLES * teacher.work + sum(4 * extent(layer)[1] ** 3 for layer in teacher.layers)
        self._trials = min(_TRIAL_WORK[effort] // (4 * trial), _MOST_TRIALS)  # At each depth of the beam search.

    @property
    def is_quick(self) -> bool:
        """Whether refits are cheap enough to make more than are needed."""
        return self._trials >= _FINALISTS

    def expected_error(self, limits: Limits) -> float:
        """Without larger strides. Infinite if the limits are out of reach."""
        solution = self._knapsack.solve({}, limits, aim := self._aim(limits))
        return solution.error if solution.load <= aim else float("inf")

    def within(self, limits: Limits, *, finalists: int = _FINALISTS, builds: int | None = None) -> Pruned | None:
        """Or else the cuts that come nearest. None if there are none."""
        found: list[Pruned] = []
        for strides in self._ranked_strides(limits):
            if (pruned := self._fitted(strides, limits, builds or self._builds)) is not None:
                found.append(pruned)
            if len(found) >= (finalists if self.is_quick else 1) or (found and limits.excess(found[0].draft) > 1):
                break
        return min(
            found,
            key=lambda x: (max(limits.excess(x.draft), 1), found[1:] and self._teacher.error(x.graph)),
            default=None,
        )

    @cached_property
    def _sites(self) -> list[Site]:
        return survey(self._units, self._teacher, self._forms())

    @cached_property
    def _knapsack(self) -> Knapsack:
        return Knapsack(self._units, self._sites, self._costs)

    def _forms(self) -> dict[Node, list[Form]]:
        """Those that pay in each layer. Of each kind, one build tries the strongest in all layers at once."""
        layers = [x for x in self._teacher.layers if is_dense(x) and x.inputs[1].data.shape[1] >= _NARROWEST]
        kinds = [{layer: _ranks(layer) for layer in layers}]
        if self._target.skips_two_of_four:
            kinds.append({layer: [Form(zeros=TWO_OF_FOUR)] for layer in layers})
        if self._target.compresses_weights:
            kinds.append({layer: [Form(zeros="50%"), Form(zeros="75%")] for layer in layers})
        worthwhile: dict[Node, list[Form]] = {}
        for kind in bar(kinds, "Costing the cuts"):
            strongest = {layer: forms[-1] for layer, forms in kind.items() if forms}
            cuts = {layer.name: Cut(**dict(form)) for layer, form in strongest.items()}
            if not cuts or (draft := self._build(Student.of(self._units, cuts).sketch())) is None or draft.overflows:
                continue
            self._costs.learn({layer: Extent(form=form) for layer, form in strongest.items()}, draft)
            before, after = self._costs.by_node(self._uncut), self._costs.by_node(draft)
            for layer in strongest:
                if self._saves_flash or after[layer] < _WORTHWHILE * before[layer]:
                    worthwhile.setdefault(layer, []).extend(kind[layer])
        self._costs.learn({}, self._uncut)
        return worthwhile

    def _aim(self, limits: Limits) -> float:
        return self._knapsack.load([0] * len(self._sites), {}, limits) / limits.excess(self._uncut)

    def _ranked_strides(self, limits: Limits) -> list[Strides]:
        aim, none = self._aim(limits), Strides()
        solved: dict[Strides, Solution] = {}

        def merit(strides: Strides) -> tuple[float, float]:
            if strides not in solved:
                solved[strides] = self._knapsack.solve(self._positions_under(strides) or {}, limits, aim)
            return max(solved[strides].load - aim, 0.0), solved[strides].error + self._stride_error(strides)

        ranked, beam = [none], [none]
        with step("Trying larger strides"):
            while True:
                wider = (x | {one} for x in beam for one in self._singles if all(one[:2] != y[:2] for y in x))
                possible = [x for x in dict.fromkeys(wider) if self._positions_under(x) and x not in self._refused]
                tried = sorted(possible, key=merit)[: self._trials or _BEAM]
                for strides in tried if self._trials else ():
                    if strides not in self._errors and not merit(strides)[0]:
                        student = Student.of(self._units, self._cuts(strides))
                        self._errors[strides] = self._teacher.error(
                            student.refitted(self._teacher, self._trial_batches)
                        )
                beam, best = sorted(tried, key=merit)[:_BEAM], min(map(merit, ranked))
                ranked += tried
                if not beam or merit(beam[0]) >= best:
                    return sorted(ranked, key=merit)

    @cached_property
    def _singles(self) -> dict[tuple[str, int, int], float]:
        """The strides that the shapes allow, each with a guess at its error."""
        allowed = (x for x in larger_strides(self._teacher.graph) if self._positions_under(frozenset([x])))
        students = {x: Student.of(self._units, self._cuts(frozenset([x]))) for x in allowed}
        return {x: _REFIT_LEAVES * self._teacher.error(student.graph, 1) for x, student in students.items()}

    def _stride_error(self, strides: Strides) -> float:
        if strides in self._errors:
            return self._errors[strides]
        alone = {x: self._errors.get(frozenset([x]), self._singles[x]) for x in sorted(strides)}
        return max(sum(alone.values()), *(self._errors.get(strides - {x}, 0.0) + alone[x] for x in alone))

    def _positions_under(self, strides: Strides) -> Positions | None:
        if strides not in self._positions:
            made = strided(self._teacher.graph, self._pairs(strides))
            self._positions[strides] = made and dict(self._shares(made[0]))
        return self._positions[strides]

    def _shares(self, cut: Graph) -> Iterator[tuple[Node, float]]:
        """A mean's work follows its operand."""
        for node in cut.operations:
            if (old := self._nodes.get(node.name)) and old.inputs:
                new, before = (x if node.shape != old.shape else x.inputs[0] for x in (node, old))
                if (share := elements(new) / elements(before)) < 1:
                    yield old, share

    def _fitted(self, strides: Strides, limits: Limits, builds: int) -> Pruned | None:
        """A refit changes how well the weights compress, so its result is built too."""
        asked = limits
        for _ in range(3):
            if (picks := self._picks(strides, asked, builds)) is None or not (cuts := self._cuts(strides, picks)):
                return None
            graph = Student.of(self._units, cuts).refitted(self._teacher, description="Refitting")
            if (draft := self._build(graph)) is None:
                return None
            sketched = self._drafts[strides, picks]
            if limits.excess(draft) <= 1 or sketched is None or asked.excess(sketched) > 1:
                break
            asked = limits.times(limits.excess(sketched) / limits.excess(draft) * 0.998)
        return Pruned(cuts, graph, draft)

    def _picks(self, strides: Strides, limits: Limits, builds: int) -> tuple[int, ...] | None:
        """Of the solutions that were built, the best that fits, or else the nearest."""
        knapsack, positions, aim = self._knapsack, self._positions_under(strides) or {}, self._aim(limits)
        built: dict[tuple[int, ...], tuple[float, float]] = {}
        margin = 0.002
        for attempt in bar(range(builds + _MOST_BUILDS), "Checking the cuts' gains"):
            solution = knapsack.solve(positions, limits, aim)
            picks, fitting = solution.picks, any(excess == 1 for excess, _ in built.values())
            if (fitting and (picks in built or attempt >= builds)) or (picks in built and solution.load > aim):
                break
            stalled = picks in built or attempt + 1 >= builds
            if (key := (strides, picks)) not in self._drafts:
                self._drafts[key] = self._build(Student.of(self._units, self._cuts(*key)).sketch())
            if (draft := self._drafts[key]) is None:
                self._refused.add(strides)
                break
            self._costs.learn({x: knapsack.extent(x, picks, positions) for x in self._nodes.values()}, draft)
            built[picks] = max(limits.excess(draft), 1), solution.error
            margin *= 1 + (stalled and built[picks][0] > 1)
            aim = knapsack.load(picks, positions, limits) / limits.excess(draft) * (1 - min(margin, 0.5) * stalled)
        return min(built, key=built.__getitem__, default=None)

    def _pairs(self, strides: Strides) -> dict[str, Pair]:
        pairs: dict[str, Pair] = {}
        for name, axis, stride in sorted(strides):
            old = pairs.get(name, self._nodes[name].op.window.stride)  # type: ignore[attr-defined]
            pairs[name] = (old[0], stride) if axis else (stride, old[1])
        return pairs

    def _cuts(self, strides: Strides, picks: Sequence[int] = ()) -> Cuts:
        fields: dict[str, dict[str, object]] = {name: {"stride": pair} for name, pair in self._pairs(strides).items()}
        removed: dict[Node, list[int]] = {}
        for site, option in ((site, site.options[at]) for site, at in zip(self._sites, picks, strict=False) if at):
            if isinstance(site.place, Group):
                removed.setdefault(site.place.nodes[0], []).extend(option.removed)
            else:
                fields.setdefault(site.place.name, {}).update(option.form)
        for layer, units in removed.items():
            channels = np.flatnonzero(np.isin(self._units.channels[layer].units, units))
            fields.setdefault(layer.name, {})["removed"] = as_ranges(channels.tolist())
        return {name: Cut.model_validate(fields[name]) for name in self._nodes if name in fields}


def _ranks(layer: Node) -> list[Form]:
    """Those that store a half and a quarter of the weights."""
    outputs, inputs = len(layer.inputs[1].data), extent(layer)[1]
    ranks = (outputs * inputs // (outputs + inputs) // (8 * parts) * 8 for parts in (2, 4))
    return [Form(rank=rank) for rank in dict.fromkeys(ranks) if rank]
