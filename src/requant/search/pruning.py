"""The search around the choice of precisions, where training samples allow the model itself to be cut.

Under a limit on cycles or memory, the uncut program comes first. Its curve of accuracy against cycles says how much is
better saved by widths, and the cuts save the rest. Under an accuracy budget alone, the depth of the cuts is bisected.
Every candidate is refitted, distilled, built and measured on the held-out samples.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from requant.budget import AUTO_DB, Budget, Figures
from requant.errors import Error, TooLargeError
from requant.ir import Graph
from requant.prune.costs import Draft, Limits
from requant.prune.cuts import Cuts
from requant.prune.pruner import Pruned, Pruner
from requant.prune.refit import Student
from requant.prune.teacher import Teacher
from requant.prune.units import Units
from requant.prune.unpin import unpinned
from requant.recover.splits import Splits
from requant.search.drafts import accuracy_in_float, cost_of, draft_of
from requant.search.layers import Layers
from requant.search.recipe import Recipe
from requant.search.result import Result, SearchPoint
from requant.train import Distiller

# Chooses precisions for a legalized graph, builds it and measures it. The flag says that the graph is cut.
Program = Callable[[Graph, bool], Result]

_LEFT_BY_TRAINING = 0.6  # Of the error after a refit.
_NARROWED_FLASH = 0.8  # What weights of about 6 bits take.
_LEAST_SAVING = 1.03  # Less is worth neither narrower weights nor a cut.
_ATTEMPTS, _SAFETY = 3, 0.995  # For a program that misses a limit which its draft met.
_BISECTIONS = {"fast": 2, "normal": 4, "thorough": 6}
_TRIAL_SHARE, _DEEPEST = 0.1, 0.2  # Of a full distillation, and of the uncut cost.
_MARGIN_DB = 1.0  # A bisection ends where a few samples just pass.
_CURVE_SHARES, _CURVE_SAMPLES = (1 / 3, 2 / 3, 4 / 3), 128  # The first are of the saving that the budget needs.


class Pruning:
    def __init__(self, layers: Layers, splits: Splits, distiller: Distiller, program: Program) -> None:
        if layers.options.min_sqnr is not None:  # Labels would lead away from the float model's values.
            distiller = replace(distiller, training=replace(distiller.training, loss=None))
        self._layers, self._splits, self._distiller, self._program = layers, splits, distiller, program
        self._graph, self._options, self._budget = distiller.teacher, layers.options, Budget.of(layers.options)
        self._curve: list[SearchPoint] = []

    def replay(self, recipe: Recipe) -> Result:
        if not recipe.cuts:
            return self._program(self._graph, False)
        graph = Student.of(self._units, recipe.cuts).refitted(self._teacher, description="Refitting")
        return self._realized(recipe.cuts, graph, recipe.distilled)

    def search(self) -> Result:
        """The best program that meets the budget, or else the nearest to it."""
        try:
            uncut = self._program(self._graph, False)
        except TooLargeError:
            if (found := self._within_limits(None)) is None:
                raise
            return replace(found, curve=tuple(self._curve))
        budget, figures = self._budget, uncut.figures
        poor = not budget.accurate(figures) or _noise(figures.sqnr) > _noise(AUTO_DB)
        if not budget.fits(figures) or (poor and self._options.searches and (budget.binds_time or budget.max_flash)):
            found = self._within_limits(uncut)  # Where it fits, cuts may still make room for wider integers.
        elif budget.binds_accuracy and budget.met(figures) and not budget.binds_time and self._teacher.can_judge:
            found = self._cheapest(uncut)
        else:
            return uncut
        if found is None:
            return uncut
        plain = sorted(uncut.curve[:-1], key=lambda point: abs(point.cost - self._uncut.cycles))[:1]
        first = [x.model_copy(update={"label": f"Uncut. {x.label}"}) for x in plain if x.cost > cost_of(uncut)]
        return replace(found, curve=(*first, *point_of("Uncut", uncut), *self._curve))

    def _within_limits(self, uncut: Result | None) -> Result | None:
        if not self._teacher.can_judge or (limits := self._limits(uncut)) is None:
            return None
        budget, results = self._budget, [] if uncut is None else [uncut]
        for _ in range(_ATTEMPTS):
            if (pruned := self._pruner.within(limits)) is None:
                break
            if exhausted := limits.excess(pruned.draft) > 1:  # Training is worth its time only if narrow weights do.
                results.append(self._realized(pruned.cuts, pruned.graph, 0.0))
                if not budget.fits(results[-1].figures):
                    break
            results.append(result := self._realized(pruned.cuts, pruned.graph, 1.0))
            if budget.fits(result.figures):
                self._trace_curve(limits, pruned)
            if budget.fits(result.figures) or exhausted:
                break
            if limits.cycles == math.inf:  # Only a program that fits the SRAM tells the clock.
                limits = replace(limits, cycles=budget.cycle_limit(result.figures))
            limits = limits.times(limits.excess(pruned.draft) / self._excess(result) * _SAFETY)

        def shortfall(result: Result) -> tuple[float, bool, float]:
            return max(self._excess(result), 1), not budget.met(result.figures), _noise(result.figures.sqnr)

        return None if (best := min(results, key=shortfall, default=None)) is uncut else best

    def _limits(self, uncut: Result | None) -> Limits | None:
        """For drafts, whose precisions are not those that a search will choose. None if no cut is expected to gain."""
        budget, draft = self._budget, self._uncut
        flash = (budget.max_flash or math.inf) / (_NARROWED_FLASH if self._options.searches else 1)
        limits = Limits(budget.cycle_limit(uncut.figures if uncut else Figures()), flash, draft.overflows)
        if uncut is None:
            return limits if draft.overflows else None

        def error(widths: SearchPoint) -> float:
            left = beside(limits, draft, widths.cost)
            cuts = self._pruner.expected_error(left) if left.excess(draft) > 1 else 0.0
            return _noise(widths.sqnr) + _LEFT_BY_TRAINING * cuts

        curve = uncut.curve if budget.binds_time and self._in_float is self._graph else ()  # Pinned widths say nothing.
        best = min(curve, key=error, default=None)
        chosen = beside(limits, draft, best.cost) if best and error(best) < math.inf else limits
        if chosen.excess(draft) > 1:
            return chosen
        return None if budget.fits(uncut.figures) else chosen.times(chosen.excess(draft) / _LEAST_SAVING)

    def _cheapest(self, uncut: Result) -> Result | None:
        """Short trainings bisect. A full one then goes to the last cut that failed, or else to the last that passed."""
        budget, passing, passed, failed = self._budget, [uncut], None, None
        least = -math.inf if budget.min_sqnr is None else budget.min_sqnr + _MARGIN_DB

        def passes(pruned: Pruned, share: float) -> bool:
            graph = self._distiller.run(pruned.graph, share=share)
            self._curve += (point := self._point("Cut and trained, in float", graph, pruned.draft))
            if any(x.sqnr < least for x in point):
                return False
            if met := budget.met((result := self._built(pruned.cuts, graph, share)).figures):
                passing.append(result)
            return met

        low, high = _DEEPEST, 1.0
        for _ in range(_BISECTIONS[self._options.effort] // (1 if self._pruner.is_quick else 2)):
            middle = (low + high) / 2
            if (pruned := self._pruner.within(Limits(middle * self._uncut.cycles), hasty=True)) is None:
                break
            if passes(pruned, _TRIAL_SHARE):
                high, passed = middle, pruned
            else:
                low, failed = middle, pruned
        if not (failed and passes(failed, 1.0)) and passed:
            passes(passed, 1.0)
        best = min(passing, key=lambda result: (cost_of(result), _noise(result.figures.sqnr)))
        return None if best is uncut else best

    def _realized(self, cuts: Cuts, refitted: Graph, share: float) -> Result:
        return self._built(cuts, self._distiller.run(refitted, share=share) if share else refitted, share)

    def _built(self, cuts: Cuts, graph: Graph, share: float) -> Result:
        result = self._program(self._layers.target.legalize(graph), True)
        recipe = result.decision.recipe.model_copy(update={"cuts": dict(cuts), "distilled": share})
        layers = tuple(Student.of(self._units, cuts).changes(self._teacher.graph))
        return replace(result, decision=replace(result.decision, recipe=recipe, cuts=layers))

    def _trace_curve(self, limits: Limits, chosen: Pruned) -> None:
        """Where refits are quick, other depths show what more or fewer cycles would give."""
        found, saved = [chosen], 1 - 1 / limits.excess(self._uncut)
        if self._pruner.is_quick and not limits.sram and self._options.effort != "fast":
            others = (limits.times(max(1 - share * saved, _DEEPEST / 2) / (1 - saved)) for share in _CURVE_SHARES)
            found += filter(None, (self._pruner.within(other, hasty=True) for other in others))
        self._curve += (y for x in found for y in self._point("Cut and refitted, in float", x.graph, x.draft))

    def _point(self, label: str, graph: Graph, draft: Draft) -> list[SearchPoint]:
        assert self._splits.validation is not None
        samples = self._splits.validation.spread(_CURVE_SAMPLES)
        outputs = accuracy_in_float(graph, self._graph, samples, self._distiller.device)
        return [] if draft.overflows else list(SearchPoint.of(label, round(draft.cycles), outputs))

    def _excess(self, result: Result) -> float:
        figures, flash = result.figures, self._budget.max_flash or math.inf
        return max((figures.cycles or 0) / self._budget.cycle_limit(figures), (figures.flash or 0) / flash)

    def _draft(self, graph: Graph) -> Draft:
        assert self._splits.calibration is not None
        return draft_of(graph, self._layers, self._splits.calibration, self._distiller.device)

    @cached_property
    def _in_float(self) -> Graph:
        return unpinned(self._graph)

    @cached_property
    def _teacher(self) -> Teacher:
        graph = self._layers.target.legalize(self._in_float)
        return Teacher(graph, self._distiller.training, self._options.effort, self._distiller.device)

    @cached_property
    def _units(self) -> Units:
        return Units(self._teacher.graph)

    @cached_property
    def _uncut(self) -> Draft:
        return self._draft(self._teacher.graph)

    @cached_property
    def _pruner(self) -> Pruner:
        def draft(graph: Graph) -> Draft | None:
            try:
                return self._draft(graph)
            except Error:  # The target lacks such a stride, or Vela fails on such a shape.
                return None

        target, short = self._layers.target, self._uncut.flash > (self._budget.max_flash or math.inf)
        return Pruner(self._teacher, self._units, target, self._options.effort, draft, self._uncut, saves_flash=short)


def beside(limits: Limits, draft: Draft, cycles: float) -> Limits:
    """The limits for drafts, given widths at which the uncut model takes these cycles.

    Narrow weights save a share of the cycles. Wide tensors mostly lie where no cut reaches.
    """
    if 1 / _LEAST_SAVING < draft.cycles / cycles < _LEAST_SAVING:  # They are only an estimate.
        return limits
    extra = cycles - draft.cycles
    return replace(limits, cycles=max(limits.cycles - extra, 1) if extra > 0 else limits.cycles * draft.cycles / cycles)


def point_of(label: str, result: Result) -> Iterator[SearchPoint]:
    return SearchPoint.of(label, cost_of(result), result.measurement.accuracy.outputs)


def _noise(sqnr: float | None) -> float:
    return 10 ** (-(AUTO_DB if sqnr is None else sqnr) / 10)
