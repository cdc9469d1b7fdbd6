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

from requant.budget import AUTO_DB, Budget
from requant.codegen.build import build
from requant.codegen.checks import check_supported
from requant.errors import Error, TooLargeError
from requant.ir import Graph
from requant.ir.evaluate import Interpreter
from requant.ir.trace import Trace
from requant.prune.costs import Draft, Limits
from requant.prune.cuts import Cuts
from requant.prune.pruner import Pruned, Pruner
from requant.prune.refit import Student
from requant.prune.teacher import Teacher, can_be_judged
from requant.prune.units import Units
from requant.prune.unpin import unpinned
from requant.quantize.executors import BySample
from requant.quantize.plan import Calibrated, Plan
from requant.quantize.statistics import calibrate
from requant.quantize.widths import FLOAT_BITS, follows
from requant.recover.scores import probabilities
from requant.recover.splits import Splits
from requant.recover.tally import Tallies
from requant.search.cost_model import CostModel, Profile
from requant.search.layers import Layers
from requant.search.recipe import Recipe
from requant.search.result import Result, SearchPoint
from requant.train import Distiller

# Chooses precisions for a legalized graph, builds it and measures it. The flag says that the graph is cut.
Program = Callable[[Graph, bool], Result]

_LEFT_BY_TRAINING = 0.6  # Of the error after a refit.
_NARROWED_FLASH = 0.8  # What weights of about 6 bits take.
_LEAST_SAVING = 1.03  # Less is worth neither narrower weights nor a cut.
_SAFETY = 0.995
_ATTEMPTS, _BISECTIONS = 3, {"fast": 2, "normal": 4, "thorough": 6}
_TRIAL_SHARE, _DEEPEST = 0.1, 0.2  # Of a full distillation, and of the uncut cost.
_MARGIN_DB = 1.0  # A bisection ends where a few samples just pass.
_CURVE_SHARES, _CURVE_SAMPLES = (1 / 3, 2 / 3, 4 / 3), 128


class Pruning:
    def __init__(self, layers: Layers, splits: Splits, distiller: Distiller, program: Program) -> None:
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
        budget = self._budget
        if not can_be_judged(self._graph):
            return self._program(self._graph, False)
        try:
            uncut = self._program(self._graph, False)
        except TooLargeError:
            if (found := self._within_limits(None)) is None:
                raise
            return replace(found, curve=tuple(self._curve))
        poor = self._options.searches and (
            not budget.accurate(uncut.figures) or _noise(uncut.figures.sqnr) > _noise(budget.aim)
        )
        if not budget.fits(uncut.figures) or (poor and (budget.binds_time or budget.max_flash)):
            found = self._within_limits(uncut)
        else:
            found = (
                self._cheapest(uncut)
                if budget.binds_accuracy and budget.met(uncut.figures) and not budget.binds_time
                else None
            )
        if found is None:
            return uncut
        plain = sorted(uncut.curve[:-1], key=lambda point: abs(point.cost - self._uncut.cycles))[:1]
        first = [x.model_copy(update={"label": f"Uncut. {x.label}"}) for x in plain if x.cost > cost_of(uncut)]
        return replace(found, curve=(*first, *point_of("Uncut", uncut), *self._curve))

    def _within_limits(self, uncut: Result | None) -> Result | None:
        if (limits := self._limits(uncut)) is None:
            return None
        results = [] if uncut is None else [uncut]
        for _ in range(_ATTEMPTS):
            if (pruned := self._pruner.within(limits)) is None:
                break
            if exhausted := limits.excess(pruned.draft) > 1:  # Narrower weights may still do. If not, why train?
                results.append(self._realized(pruned.cuts, pruned.graph, 0.0))
                if not self._budget.fits(results[-1].figures):
                    break
            results.append(self._realized(pruned.cuts, pruned.graph, 1.0))
            if self._budget.fits(results[-1].figures):
                self._trace_curve(limits, pruned)
            if self._budget.fits(results[-1].figures) or exhausted:
                break
            if limits.cycles == math.inf:  # Only a program that fits the SRAM tells the clock.
                limits = replace(limits, cycles=self._budget.cycle_limit(results[-1].figures))
            limits = limits.times(limits.excess(pruned.draft) / self._excess(results[-1]) * _SAFETY)
        best = min(
            results,
            key=lambda x: (max(self._excess(x), 1), not self._budget.met(x.figures), _noise(x.figures.sqnr)),
            default=None,
        )
        return None if best is uncut else best

    def _limits(self, uncut: Result | None) -> Limits | None:
        """For drafts, whose precisions are not those that a search will choose. None if no cut is expected to gain."""
        budget, draft = self._budget, self._uncut
        flash = (budget.max_flash or math.inf) / (_NARROWED_FLASH if self._options.searches else 1)
        limits = Limits(
            budget.cycle_limit(uncut.figures) if uncut else budget.max_cycles or math.inf, flash, draft.overflows
        )
        if uncut is None:
            return limits if draft.overflows else None

        def error(point: SearchPoint) -> float:
            own = replace(limits, cycles=limits.cycles * draft.cycles / point.cost)
            return _noise(point.sqnr) + (
                _LEFT_BY_TRAINING * self._pruner.expected_error(own) if own.excess(draft) > 1 else 0
            )

        points = [x for x in uncut.curve if budget.binds_time and not 1.001 < draft.cycles / x.cost < _LEAST_SAVING]
        if points and error(best := min(points, key=error)) < math.inf:
            limits = replace(limits, cycles=limits.cycles * draft.cycles / best.cost)
        if limits.excess(draft) > 1:
            return limits
        return None if budget.fits(uncut.figures) else limits.times(limits.excess(draft) / _LEAST_SAVING)

    def _cheapest(self, uncut: Result) -> Result | None:
        """Short trainings bisect. The deepest cut that passed is then trained in full, after the first that failed."""
        budget, best, passed, failed = self._budget, uncut, None, None
        least = budget.min_sqnr and budget.min_sqnr + _MARGIN_DB * (self._splits.confidence != "full")

        def improves(pruned: Pruned, share: float) -> bool:
            nonlocal best
            graph = self._distiller.run(pruned.graph, share=share)
            point = self._point("Cut and trained, in float", graph, pruned.draft)
            self._curve += point
            if least is not None and any(x.sqnr < least for x in point):
                return False
            result = self._described(pruned.cuts, graph, share)
            if (better := budget.met(result.figures)) and cost_of(result) <= cost_of(best) * (
                1 if best is uncut else 1.01
            ):
                best = result
            return better

        low, high = _DEEPEST, 1.0
        for _ in range(_BISECTIONS[self._options.effort] // (1 if self._pruner.is_quick else 2)):
            limits = Limits((middle := (low + high) / 2) * self._uncut.cycles)
            if (pruned := self._pruner.within(limits, finalists=1)) is None:
                break
            if improves(pruned, _TRIAL_SHARE):
                high, passed = middle, pruned
            else:
                low, failed = middle, pruned
        if not (failed and improves(failed, 1.0)) and passed:
            improves(passed, 1.0)
        return None if best is uncut else best

    def _realized(self, cuts: Cuts, refitted: Graph, share: float) -> Result:
        return self._described(cuts, self._distiller.run(refitted, share=share) if share else refitted, share)

    def _described(self, cuts: Cuts, graph: Graph, share: float) -> Result:
        result = self._program(self._layers.target.legalize(graph), True)
        recipe = result.decision.recipe.model_copy(update={"cuts": dict(cuts), "distilled": share})
        layers = tuple(Student.of(self._units, cuts).changes(self._teacher.graph))
        return replace(result, decision=replace(result.decision, recipe=recipe, cuts=layers))

    def _trace_curve(self, limits: Limits, chosen: Pruned) -> None:
        """Where refits are quick, other depths show what more or fewer cycles would give."""
        found, saved = [chosen], 1 - 1 / limits.excess(self._uncut)
        for share in (
            _CURVE_SHARES if self._pruner.is_quick and not limits.sram and self._options.effort != "fast" else ()
        ):
            other = limits.times(max(1 - share * saved, _DEEPEST / 2) / (1 - saved))
            found += filter(None, [self._pruner.within(other, finalists=1, builds=1)])
        self._curve += (y for x in found for y in self._point("Cut and refitted, in float", x.graph, x.draft))

    def _point(self, label: str, graph: Graph, draft: Draft) -> list[SearchPoint]:
        assert self._splits.validation is not None
        samples = self._splits.validation.spread(_CURVE_SAMPLES)
        tallies = Tallies({state.output for state in graph.state}, probabilities(graph))
        streams = (Interpreter(x, self._distiller.device).stream(samples) for x in (self._graph, graph))
        for expected, actual in zip(*streams, strict=True):
            for name in expected:
                tallies.add(name, [(expected[name].cpu().numpy(), actual[name].cpu().numpy())], [])
        return list(SearchPoint.of(label, round(draft.cycles), tallies.results()))

    def _excess(self, result: Result) -> float:
        figures, budget = result.figures, self._budget
        return max(
            (figures.cycles or 0) / budget.cycle_limit(figures), (figures.flash or 0) / (budget.max_flash or math.inf)
        )

    @cached_property
    def _teacher(self) -> Teacher:
        graph = self._layers.target.legalize(unpinned(self._graph))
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

        short = self._uncut.flash > (self._budget.max_flash or math.inf)
        return Pruner(
            self._teacher, self._units, self._layers.target, self._options.effort, draft, self._uncut, saves_flash=short
        )

    def _draft(self, graph: Graph) -> Draft:
        assert self._splits.calibration is not None
        target, options = self._layers.target, self._options.model_copy(update={"effort": "fast"})
        check_supported(graph := target.legalize(graph), target, options)
        statistics = calibrate(BySample(graph, self._splits.calibration.head(2), self._distiller.device))
        plan = Calibrated(graph, statistics).plan(self._layers, target.scheme)
        if not target.estimates_cycles:
            layers = dict(_estimated(plan))
            return Draft(layers, sum(layers.values()))
        try:
            profile = Profile.of(build(plan, target, options, Trace(), None, draft=True))
        except TooLargeError:
            return Draft({}, overflows=True)
        return Draft(profile.cycles, profile.figures.cycles or 0, profile.figures.flash or 0)


def point_of(label: str, result: Result) -> Iterator[SearchPoint]:
    return SearchPoint.of(label, round(cost_of(result)), result.measurement.accuracy.outputs)


def cost_of(result: Result) -> float:
    return result.figures.cycles or sum(cost for _, cost in _estimated(result.plan))


def _estimated(plan: Plan) -> Iterator[tuple[str, float]]:
    """By the cost model, for a target that gives no cycles."""
    model = CostModel(plan.scheme)
    for node in (node for node in plan.graph.operations if not follows(node)):
        precision = plan.precisions[node]
        yield node.name, model.layer(node, precision) + model.tensor(node, precision.activations or FLOAT_BITS)


def _noise(sqnr: float | None) -> float:
    return 10 ** (-(AUTO_DB if sqnr is None else sqnr) / 10)
