"""The search behind precision="auto".

1. A rough choice, by the proxy, says where the wide tensors will be. Equalization is tried there.
2. Every step is ordered by noise removed for each cycle, and emulated runs bisect that order.
3. The choice's recipe is built and measured. If it falls short, or does not fit, the aim or the limits move.

Under a cycle budget, the last step that fits is taken, and the real program's cycles move that limit.

With no budget, a second search narrows the weights that layers wait for, if the program has accuracy to spare.

A user's metric cannot be emulated, so there the real program does the bisection. Nothing depends on a timing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from requant.budget import AUTO_DB, NARROWING_DB, Budget, Figures
from requant.codegen.build import build
from requant.errors import TooLargeError, ToolError
from requant.ir.trace import Trace
from requant.precision import Precision
from requant.quantize.plan import Calibrated
from requant.recover.evaluator import Evaluator
from requant.recover.improve import equalize_ranges
from requant.recover.splits import Splits
from requant.recover.work import samples_within, weight_count
from requant.search.bisection import PACES, Emulation, Job, bisect, point, top_of
from requant.search.cost_model import CostModel, CycleModel, Profile
from requant.search.decision import Decision, Roundings, evaluated
from requant.search.greedy import GreedyOrder, Limits, footprint, has_free_weights
from requant.search.layers import (
    NARROW,
    Choice,
    ChosenPrecisions,
    EqualizingPrecisions,
    Layers,
    wide_modules,
    widenable,
)
from requant.search.result import Result
from requant.search.sensitivity import Sensitivity
from requant.search.waiting import waiting_layers

# Builds and measures a decision. What is not final is built quickly.
Realize = Callable[[Decision, bool], Result]

_RECOVERABLE_DB = 4.0  # What the techniques are expected to add to the rough choice.
_LUCK_DB = 5.0  # By how much a few samples can flatter, even after their margin.
_FLASH_WORTH = 0.02  # All of the flash, as a share of the cycles, unless max_flash is short.
_MANY_WEIGHTS = 1 << 23  # Beyond this, rounding them once more takes long.
_QUICK_MODEL = 1 << 28  # In multiplications.
_CONFIRMATIONS = 3
_NEARLY, _FULL = 1.05, 0.99  # Of a cycle budget: a miss that may be mended, and what leaves nothing to spend.
_SPARE_DB, _UNSEEN_ROOM_DB = 3.0, 1.0  # Above NARROWING_DB: where narrowing is tried, and where it stops.
_WORTH_NARROWING = 0.95  # Of the cycles before.
_CURVE_POINTS = 7
_ALIKE_DB, _UNSEEN_DB = 2.0, 10.0  # Between the emulation's weakest figure and the real program's.


def cheapest(
    calibrated: Calibrated, layers: Layers, splits: Splits, realize: Realize, *, pruned: bool = False
) -> Result:
    """The cheapest program that meets the budget, or the most accurate within its cycles. Else the nearest to it."""
    assert splits.calibration is not None and splits.validation is not None
    budget, effort = replace(Budget.of(layers.options), pruned=pruned), layers.options.effort
    quick = effort == "thorough" or samples_within(calibrated.graph, _QUICK_MODEL) > 0
    most = evaluated(calibrated.graph, "thorough" if quick and splits.confidence == "full" else effort)
    evaluator = partial(Evaluator, calibrated.graph, scheme=layers.target.scheme, most=most)
    on_calibration, scored = partial(evaluator, splits.calibration), splits.validation.spread(most)
    second = layers.once("second", calibrated, on_calibration) if splits.kind == "held-out" and quick else None
    first = layers.once("first", calibrated, partial(evaluator, scored, quiet=splits.quiet))
    job = Job(layers, splits.calibration, first, budget, second, splits)
    exact, wide = layers.once(_equalized, calibrated, partial(_equalized, job, calibrated))
    result = Search(job, exact, wide, realize).run()
    far = (result.figures.cycles or 0) > _NEARLY * budget.cycle_limit(result.figures)
    if budget.met(result.figures) or exact is calibrated or far:
        return result
    # Channels were equalized for a rough choice of widths, and that can cost the last dB or the last cycles.
    plain = Search(job, calibrated, None, realize).run()
    return max(result, plain, key=lambda x: (budget.met(x.figures), x.figures.sqnr or 0.0))


def _equalized(job: Job, calibrated: Calibrated) -> tuple[Calibrated, tuple[str, ...] | None]:
    """With the modules that were wide meanwhile."""
    scheme, effort = job.layers.target.scheme, job.layers.options.effort
    rough = Emulation(job, calibrated, lambda _: calibrated, lambda: CostModel(scheme), (8,))
    aim = job.budget.aim or AUTO_DB
    choice = rough.cheapest(aim - _RECOVERABLE_DB, -math.inf, rough.base, Limits(), tolerance=0.05)
    of = EqualizingPrecisions(job.layers, wide_modules(calibrated.graph, job.layers, choice))
    enough = rough.score(rough.base)[1] >= aim + (0 if job.splits.confidence == "full" else _LUCK_DB)
    exact = equalize_ranges(calibrated, of, scheme, job.calibration, job.evaluator, effort=effort, thrifty=enough)
    return exact, None if exact.graph is calibrated.graph else of.modules


class Search:
    """`wide` is what `_equalized` gave with `exact`."""

    def __init__(self, job: Job, exact: Calibrated, wide: tuple[str, ...] | None, realize: Realize) -> None:
        self._job, self._exact, self._wide, self._realize = job, exact, wide, realize
        self._layers, self._target, self._options = job.layers, job.layers.target, job.layers.options
        self._profiles: dict[Precision, Profile] = {}
        self._limits = Limits()
        self._tried: Choice = {}  # The last that was built.
        self._open = job.layers.open(exact.graph)
        self._roundings = Roundings(exact, job.layers, job.calibration, evaluator=job.evaluator)
        self._widths = self._weight_widths()
        self._emulation = Emulation(job, exact, self._roundings.under, self._cost_model, self._widths)

    def run(self) -> Result:
        budget, emulation = self._job.budget, self._emulation
        self._roundings.at(self._widths[0])  # The techniques are measured where they show most.
        if budget.max_flash:
            self._limits = Limits(flash=budget.max_flash - self._profile(NARROW).flash)
        while True:
            base = emulation.base
            if not (budget.binds_accuracy or budget.binds_time) and self._widths[0] < 8:  # Only as flash demands.
                base = top_of(emulation.order.steps_from(base, replace(self._limits, elements=0)))
            self._tried = base
            try:
                result = self._by_cycles(base) if budget.binds_time else self._by_accuracy(base)
            except TooLargeError:
                if self._narrow_the_largest():
                    continue
                raise
            if not (excess := budget.excess_flash(result.figures)) or not (
                self._save_flash(excess) or self._narrow_the_largest()
            ):
                break
        if budget.accurate(result.figures) and not (budget.binds_time and budget.fits(result.figures)):
            result = self._plainer(result.figures) or result
        return self._with_less_waiting(result) or self._with_curve(result)

    def _with_curve(self, result: Result) -> Result:
        cost, sqnr = result.figures.cycles or self._proxy(), result.figures.sqnr
        real = [] if sqnr is None else [point("The program", self._tried, cost, sqnr)]
        return replace(result, curve=(*self._emulation.curve(), *real))

    def _with_less_waiting(self, found: Result) -> Result | None:
        job, budget, figures = self._job, self._job.budget, found.figures
        if budget.binds_accuracy or budget.binds_time or budget.pruned or self._widths[0] < 8:
            return None
        if job.splits.confidence == "little" or not (waiting := waiting_layers(self._open, Profile.of(found.artifact))):
            return None
        if min(figures.sqnr or 0.0, self._emulation.score(self._tried)[1]) < NARROWING_DB + _SPARE_DB:
            return None
        job = replace(job, budget=replace(budget, min_sqnr=NARROWING_DB + _UNSEEN_ROOM_DB, floor_room=_UNSEEN_ROOM_DB))
        with suppress(TooLargeError):
            return Search(job, self._exact, self._wide, self._realize)._narrowed(self._tried, waiting, figures)
        return None

    def _narrowed(self, start: Choice, waiting: Collection[str], before: Figures) -> Result | None:
        """A layer that Vela finds no faster keeps its weights. Activations may widen, where that costs fewer cycles."""
        budget, bits = self._job.budget, self._widths[0]
        self._roundings.at(bits)
        narrow, thin = (self._profile(Precision(8, width)).cycles for width in (8, bits))
        faster = {name for name in waiting if thin.get(name, 0) < _WORTH_NARROWING * narrow.get(name, 0)}
        if not faster:
            return None
        changes = {x.name: self._layers.accepted(x, replace(start[x.name], weights=bits)) for x in self._open}
        result = self._by_sqnr({name: changes[name] if name in faster else own for name, own in start.items()})
        after = result.figures
        accurate = budget.accurate(after) and after.weakest >= min(budget.weakest_aim, before.weakest - _ALIKE_DB)
        if not (accurate and budget.fits(after) and (after.cycles or 0) < _WORTH_NARROWING * (before.cycles or 0)):
            return None
        note = (
            f"Layers that wait for their weights got narrower ones: {after.cycles:,} cycles, where 8 bits take "
            f"{before.cycles:,} and give {before.sqnr:.1f} dB. A higher min_sqnr keeps more bits."
        )
        return self._with_curve(replace(result, decision=replace(result.decision, notes=(note,))))

    def _by_cycles(self, base: Choice) -> Result:
        budget, emulation, narrow = self._job.budget, self._emulation, self._profile(NARROW)
        steps, limit = emulation.order.steps_from(base, self._limits), budget.cycle_limit(narrow.figures)
        emulation.sample(steps, _CURVE_POINTS)
        emulation.score(emulation.narrow)
        calls = sum(narrow.cycles.values()) / (narrow.figures.cycles or 1)  # The order's costs count every entry.
        total = steps[0].total + limit * calls - emulation.order.cost(base)
        built: list[tuple[Choice, Result]] = []

        def build(choice: Choice) -> int:
            if all(choice != x for x, _ in built):
                built.append((choice, self._confirm(choice, final=True)))
            return next(result.figures.cycles or 0 for x, result in built if x == choice)

        for attempt in range(_CONFIRMATIONS):
            taken = emulation.order.steps_from(base, replace(self._limits, total=total))
            spare = limit - build(top_of(taken))
            if 0 <= spare <= (1 - _FULL) * limit:
                break
            total = taken[-1].total + calls * spare * (1 if spare > 0 else 1.25 * 2**attempt)
        # Costs are estimates for a mix, but exact for one precision.
        fitting = [x for x, result in built if budget.fits(result.figures)]
        best = max((emulation.score(x)[0] for x in fitting), default=-math.inf)
        if budget.fits(narrow.figures) and emulation.score(emulation.narrow)[0] > best:
            build(emulation.narrow)
        if not any(budget.fits(result.figures) for _, result in built):
            build(base)

        def merit(choice: Choice, figures: Figures) -> tuple[bool, bool, float]:
            fits = (figures.cycles or 0) <= limit
            return budget.met(figures), fits, emulation.score(choice)[0] if fits else -(figures.cycles or 0)

        self._tried, result = max(built, key=lambda x: merit(x[0], x[1].figures))
        if budget.fits(result.figures) and not budget.met(result.figures) and not budget.pruned:
            return self._by_accuracy(base)  # A refusal then gives the cycles that this accuracy takes.
        return result

    def _by_accuracy(self, base: Choice) -> Result:
        return self._by_sqnr(base) if self._job.budget.max_drop is None else self._by_metric(base)

    def _by_sqnr(self, base: Choice) -> Result:
        budget, emulation = self._job.budget, self._emulation
        aim = wanted = budget.aim or 0.0
        weakest_aim = budget.weakest_aim
        best: tuple[Choice, Result] | None = None
        for attempt in range(_CONFIRMATIONS + 1):
            choice = emulation.cheapest(aim, weakest_aim, base, self._limits)
            stalled = best is not None and choice == best[0]
            unmet = best is not None and budget.binds_accuracy and not budget.accurate(best[1].figures)
            if stalled and not unmet:
                break
            if stalled or (attempt == _CONFIRMATIONS and unmet):
                choice = top_of(emulation.order.steps_from(base, self._limits))
            if best is not None and choice == best[0]:
                break
            figures = (result := self._confirm(choice, final=True)).figures
            if budget.accurate(figures) and (budget.pruned or figures.weakest >= budget.weakest_aim - _ALIKE_DB):
                return result
            assert figures.sqnr is not None
            if best is None or budget.merit(figures) > budget.merit(best[1].figures):
                best = choice, result
            if stalled:
                break
            extra, short = 0.25 * 2**attempt, budget.weakest_aim - figures.weakest
            if not budget.accurate(figures):
                aim = max(aim, emulation.score(choice)[1]) + (wanted - figures.sqnr) + extra
            elif emulation.weakest(choice) < min(weakest_aim, figures.weakest + _ALIKE_DB):
                break  # The emulation foresaw it, and found nothing better.
            elif emulation.weakest(choice) < figures.weakest + _UNSEEN_DB:
                weakest_aim = emulation.weakest(choice) + short + extra
            else:  # The emulated samples lack the weak ones, so only less noise on all can help.
                aim = max(aim, emulation.score(choice)[1]) + short + extra
        assert best is not None
        self._tried, result = best
        return result

    def _by_metric(self, base: Choice) -> Result:
        budget, emulation = self._job.budget, self._emulation
        if budget.min_sqnr is not None:
            base = emulation.cheapest(budget.min_sqnr, budget.weakest_aim, base, self._limits)
        passed: list[tuple[Choice, Result]] = []

        def passes(choice: Choice) -> bool:
            result = self._confirm(choice, final=False)
            emulation.score(choice)  # For the curve.
            if accurate := budget.accurate(result.figures):
                passed[:] = [(choice, result)]
            return accurate

        if not passes(base):
            steps = emulation.order.steps_from(base, self._limits)
            # A metric does not rise steadily, so plain 8 bits may pass where the top does not.
            if not passes(top_of(steps)):
                fits = self._limits.flash >= 0
                if not (fits and emulation.narrow not in (base, top_of(steps)) and passes(emulation.narrow)):
                    return self._confirm(top_of(steps), final=True)
            else:
                bisect(steps, passes, 4 * PACES[self._options.effort].tolerance)
        ((choice, result),) = passed
        final = self._confirm(choice, final=True)
        return final if budget.accurate(final.figures) else result

    def _plainer(self, found: Figures) -> Result | None:
        """Costs are estimates for a mix, but exact for one precision. Never be slower than one that would do."""
        budget, emulation, kept = self._job.budget, self._emulation, self._tried
        aim, weakest = budget.aim, min(budget.weakest_aim, found.weakest)
        cycles = {precision: sum(profile.cycles.values()) for precision, profile in self._profiles.items()}
        for precision in sorted(cycles, key=cycles.__getitem__):
            choice, allowed = self._uniform(precision), precision.weights == 8 or budget.binds_accuracy
            if cycles[precision] >= (found.cycles or 0) or choice == kept or not allowed:
                continue
            if aim is None or (emulation.score(choice)[1] >= aim and emulation.weakest(choice) >= weakest):
                if precision == NARROW and budget.min_sqnr is not None and budget.max_drop is None:
                    only_weights = replace(self._limits, elements=0)
                    choice = emulation.cheapest(budget.min_sqnr, budget.weakest_aim, emulation.base, only_weights)
                with suppress(TooLargeError):
                    figures = (result := self._confirm(choice, final=True)).figures
                    faster = (figures.cycles or 0) < (found.cycles or 0)
                    accurate = budget.accurate(figures) and figures.weakest >= weakest
                    if faster and accurate and not budget.excess_flash(figures):
                        return result
        self._tried = kept
        return None

    def _confirm(self, choice: Choice, *, final: bool) -> Result:
        self._tried, of = choice, ChosenPrecisions(self._layers, choice)
        return self._realize(Decision.of(self._layers, of, self._exact, self._roundings.under(of), self._wide), final)

    def _narrow_the_largest(self) -> bool:
        """Keep the largest of the wide layers narrow from now on. False if none is wide."""
        largest = max((footprint(x) for x in self._open if self._tried[x.name].activations != 8), default=0)
        self._limits = replace(self._limits, elements=0.9 * largest)
        return largest > 0

    def _save_flash(self, excess: int) -> bool:
        """Allow the weights less than they took. False if they are as narrow as they can be."""
        if all(self._tried[name].weights == least.weights for name, least in self._emulation.base.items()):
            return False
        taken = self._emulation.order.flash(self._tried)
        self._limits = replace(self._limits, flash=taken - excess - 0.005 * (self._job.budget.max_flash or 0))
        return True

    def _weight_widths(self) -> tuple[int, ...]:
        """Narrow ones only under a user's budget, and only where the target has something to gain by them."""
        wider = (16,) if self._target.takes(Precision(16, 16)) and self._job.budget.binds_accuracy else ()
        if not (self._narrows() and any(map(has_free_weights, self._open))):
            return 8, *wider
        if not self._target.estimates_cycles:
            return 4, 8, *wider
        if self._options.effort == "thorough" or sum(map(weight_count, self._open)) <= _MANY_WEIGHTS:
            return 4, 5, 6, 7, 8
        return (4, 6, 8) if self._short_of_flash() or self._short_of_time() else (6, 8)

    def _narrows(self) -> bool:
        binding = self._job.budget.binds_accuracy and self._job.splits.confidence != "little"
        if self._target.estimates_cycles:
            return binding or self._short_of_flash() or self._short_of_time()
        # Beside floats, 4 bits are slower than 8.
        return binding and not self._target.has_floats and self._target.scheme.weight_codes(4, 8).bits < 8

    def _short_of_flash(self) -> bool:
        limit = self._job.budget.max_flash
        return limit is not None and self._profile(NARROW).flash > 0.98 * limit

    def _short_of_time(self) -> bool:
        if not self._job.budget.binds_time:
            return False
        figures = self._profile(NARROW).figures
        return (figures.cycles or 0) > _FULL * self._job.budget.cycle_limit(figures)

    def _cost_model(self) -> CostModel:
        if not self._target.estimates_cycles:
            return CostModel(self._target.scheme)
        narrow, wide = self._profile(NARROW), None
        with suppress(TooLargeError, ToolError):
            wide = self._profile(Precision(16, 8))
        thin = self._profile(Precision(8, self._widths[0]))
        worth = 1.0 if self._short_of_flash() else _FLASH_WORTH
        return CycleModel(self._exact.graph, narrow, wide, thin, self._widths[0], worth)

    def _profile(self, precision: Precision) -> Profile:
        if precision not in self._profiles:
            of = ChosenPrecisions(self._layers, self._uniform(precision))
            candidate = self._roundings.under(of) if precision.weights != 8 else self._exact
            # A draft is built for its figures alone, and a wide one need not fit.
            changes = {"effort": "fast", "max_sram": self._options.max_sram if precision.activations == 8 else None}
            plan, options = candidate.plan(of, self._target.scheme), self._options.model_copy(update=changes)
            self._profiles[precision] = Profile.of(build(plan, self._target, options, Trace(), None, draft=True))
        return self._profiles[precision]

    def _uniform(self, precision: Precision) -> Choice:
        if precision.activations == 8:
            able = set(filter(has_free_weights, self._open))
        else:
            able = set(widenable(self._exact.graph, self._layers))
        return {x.name: self._layers.accepted(x, precision) if x in able else NARROW for x in self._open}

    def _proxy(self) -> float:
        order = GreedyOrder(self._exact.graph, self._layers, Sensitivity(), (8,), CostModel(self._target.scheme))
        return round(order.cost(self._tried))
