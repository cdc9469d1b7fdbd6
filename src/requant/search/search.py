"""The search behind precision="auto".

1. A rough choice, by the proxy, says where the wide tensors will be. `balance` is judged there.
2. The ladder orders every step by noise removed for each cycle, and emulated runs bisect it.
3. The real program confirms the choice. If it falls short, or does not fit, the aim or the limits move.

A user's metric cannot be emulated, so there the real program does the bisection. Nothing depends on a timing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Generic, Protocol, TypeVar

from requant.errors import TooLargeError, ToolError
from requant.precision import Precision
from requant.quantize.plan import Plan
from requant.recover.candidate import PrecisionOf
from requant.recover.improve import Candidate, balance
from requant.search.bisection import PACES, Emulation, Job, Point, bisect, summary, top_of
from requant.search.budget import AUTO_DB, Figures
from requant.search.cost_model import Column, Prices, VelaPrices, weight_count
from requant.search.equalization import while_balancing, wide_modules
from requant.search.greedy import Ladder, Limits, footprint, has_free_weights, widenable
from requant.search.layers import NARROW, Choice
from requant.search.rounded import Roundings
from requant.search.sensitivity import Sensitivity
from requant.targets.base import Cost

Result = TypeVar("Result", covariant=True)

_RECOVERABLE_DB = 4.0  # What the techniques are expected to add to the rough choice.
_LUCK_DB = 5.0  # By how much a few samples can flatter, even after their margin.
_FLASH_WORTH = 0.02  # All of the flash, as a share of the cycles, unless max_flash is short.
_MANY_WEIGHTS = 1 << 23  # Beyond this, rounding them once more takes long.
_CONFIRMATIONS = 3
_ALIKE_DB, _UNSEEN_DB = 2.0, 10.0  # Between the emulation's weakest figure and the real program's.


class Workshop(Protocol[Result]):
    """Builds real programs."""

    def price(self, plan: Plan, *, limited: bool) -> Sequence[Cost]:
        """Quickly, and for its figures alone. Unless `limited`, max_sram does not hold."""

    def confirm(self, exact: Candidate, rounded: Candidate, of: PrecisionOf, *, last: bool) -> tuple[Result, Figures]:
        """Build, run and measure. What is not the `last` is built quickly."""


def _balanced(job: Job, calibrated: Candidate) -> tuple[Candidate, tuple[str, ...] | None]:
    """With the modules that were wide meanwhile."""
    scheme = job.layers.target.scheme
    rough = Emulation(job, calibrated, lambda _: calibrated, lambda: (Prices(scheme), 0.0), (8,))
    aim = job.budget.aim or AUTO_DB
    choice = rough.cheapest(aim - _RECOVERABLE_DB, -math.inf, rough.base, Limits(), tolerance=0.05)
    wide = wide_modules(calibrated.graph, job.layers, choice)
    of = while_balancing(job.layers, wide)
    enough = rough.score(rough.base)[1] >= aim + (0 if job.trust == "full" else _LUCK_DB)
    exact = balance(calibrated, of, scheme, job.fitting, job.judge, effort=job.effort, thrifty=enough)
    return exact, None if exact.graph is calibrated.graph else wide


class Search(Generic[Result]):
    def __init__(self, job: Job, calibrated: Candidate, workshop: Workshop[Result], *, balanced: bool = True) -> None:
        self._job, self._workshop, self._scheme = job, workshop, job.layers.target.scheme
        self._has_vela = "max_flash" in job.layers.target.own_options
        self._columns: dict[Precision, Column] = {}
        self._limits = Limits()
        self._tried: Choice = {}  # The last that was built.

        self._exact, self.balanced_wide = _balanced(job, calibrated) if balanced else (calibrated, None)
        self.changed_ranges = self._exact is not calibrated
        self._open = job.layers.open(self._exact.graph)
        self._roundings = Roundings(self._exact, job.layers, job.fitting, job.effort, judge=job.judge)
        self._widths = self._weight_widths()
        self._emulation = Emulation(job, self._exact, self._roundings.under, self._prices, self._widths)

    def run(self) -> tuple[Result, list[Point]]:
        """The cheapest program that meets the budget, or else the nearest to it; and the choices that were tried."""
        budget, emulation = self._job.budget, self._emulation
        self._roundings.at(self._widths[0])  # The techniques are judged where they show most.
        if budget.max_flash:
            self._limits = Limits(flash=budget.max_flash - self._column(NARROW).flash)
        while True:
            base = emulation.base
            if not budget.binds_accuracy and self._widths[0] < 8:  # Weights are narrowed only as far as flash demands.
                base = top_of(emulation.ladder.climb(base, replace(self._limits, elements=0)))
            self._tried = base
            try:
                result, figures = self._by_sqnr(base) if budget.max_drop is None else self._by_metric(base)
            except TooLargeError:
                if self._narrow_the_largest():
                    continue
                raise
            if not (excess := budget.excess_flash(figures)) or not (
                self._spare_flash(excess) or self._narrow_the_largest()
            ):
                break
        if budget.accurate(figures) and (plain := self._plainer(figures)) is not None:
            result, figures = plain
        cost = figures.cycles or self._proxy()
        real = [] if figures.sqnr is None else [Point(cost, figures.sqnr, f"The program, {summary(self._tried)}")]
        return result, emulation.curve() + real

    def _by_sqnr(self, base: Choice) -> tuple[Result, Figures]:
        budget, emulation = self._job.budget, self._emulation
        aim = wanted = budget.aim or 0.0
        weakest_aim = budget.weakest_aim
        best: tuple[Choice, Result, Figures] | None = None
        for attempt in range(_CONFIRMATIONS + 1):
            choice = emulation.cheapest(aim, weakest_aim, base, self._limits)
            stalled = best is not None and choice == best[0]
            unmet = best is not None and budget.binds_accuracy and not budget.accurate(best[2])
            if stalled and not unmet:
                break
            if stalled or (attempt == _CONFIRMATIONS and unmet):
                choice = top_of(emulation.ladder.climb(base, self._limits))
            if best is not None and choice == best[0]:
                break
            result, figures = self._confirm(choice, last=True)
            if budget.accurate(figures) and figures.weakest >= budget.weakest_aim - _ALIKE_DB:
                return result, figures
            assert figures.sqnr is not None
            if best is None or budget.merit(figures) > budget.merit(best[2]):
                best = choice, result, figures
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
        self._tried, result, figures = best
        return result, figures

    def _by_metric(self, base: Choice) -> tuple[Result, Figures]:
        budget, emulation = self._job.budget, self._emulation
        if budget.min_sqnr is not None:
            base = emulation.cheapest(budget.min_sqnr, budget.weakest_aim, base, self._limits)
        passed: list[tuple[Choice, Result, Figures]] = []

        def passes(choice: Choice) -> bool:
            result, figures = self._confirm(choice, last=False)
            emulation.score(choice)  # For the curve.
            if budget.accurate(figures):
                passed[:] = [(choice, result, figures)]
            return budget.accurate(figures)

        if not passes(base):
            rungs = emulation.ladder.climb(base, self._limits)
            # A metric does not rise steadily, so plain 8 bits may pass where the top does not.
            if not passes(top_of(rungs)):
                fits = self._limits.flash >= 0
                if not (fits and emulation.narrow not in (base, top_of(rungs)) and passes(emulation.narrow)):
                    return self._confirm(top_of(rungs), last=True)
            else:
                bisect(rungs, passes, 4 * PACES[self._job.effort].tolerance)
        ((choice, result, figures),) = passed
        final = self._confirm(choice, last=True)
        return final if budget.accurate(final[1]) else (result, figures)

    def _plainer(self, found: Figures) -> tuple[Result, Figures] | None:
        """Prices are estimates for a mix, but exact for one precision. Never be slower than one that would do."""
        budget, kept = self._job.budget, self._tried
        weakest = min(budget.weakest_aim, found.weakest)
        for cycles, precision in sorted(
            ((sum(x.cycles.values()), key) for key, x in self._columns.items()), key=itemgetter(0)
        ):
            choice = self._uniform(precision)
            if (
                cycles >= (found.cycles or 0)
                or choice == kept
                or (precision.weights != 8 and not budget.binds_accuracy)
            ):
                continue
            emulation = self._emulation
            if budget.aim is None or (
                emulation.score(choice)[1] >= budget.aim and emulation.weakest(choice) >= weakest
            ):
                if precision == NARROW and budget.min_sqnr is not None and budget.max_drop is None:
                    only_weights = replace(self._limits, elements=0)
                    choice = emulation.cheapest(budget.min_sqnr, budget.weakest_aim, emulation.base, only_weights)
                with suppress(TooLargeError):
                    result, figures = self._confirm(choice, last=True)
                    faster = (figures.cycles or 0) < (found.cycles or 0)
                    accurate = budget.accurate(figures) and figures.weakest >= weakest
                    if faster and accurate and not budget.excess_flash(figures):
                        return result, figures
        self._tried = kept
        return None

    def _confirm(self, choice: Choice, *, last: bool) -> tuple[Result, Figures]:
        self._tried, of = choice, self._job.layers.under(choice)
        return self._workshop.confirm(self._exact, self._roundings.under(of), of, last=last)

    def _narrow_the_largest(self) -> bool:
        """Keep the largest of the wide layers narrow from now on. False if none is wide."""
        largest = max((footprint(x) for x in self._open if self._tried[x.name].activations != 8), default=0)
        self._limits = replace(self._limits, elements=0.9 * largest)
        return largest > 0

    def _spare_flash(self, excess: int) -> bool:
        """Allow the weights less than they took. False if they are as narrow as they can be."""
        if all(self._tried[name].weights == least.weights for name, least in self._emulation.base.items()):
            return False
        taken = self._emulation.ladder.flash(self._tried)
        self._limits = replace(self._limits, flash=taken - excess - 0.005 * (self._job.budget.max_flash or 0))
        return True

    def _weight_widths(self) -> tuple[int, ...]:
        """Narrow ones only under a user's budget, and only where the target has something to gain by them."""
        target, budget = self._job.layers.target, self._job.budget
        wider = (16,) if target.takes(Precision(16, 16)) and budget.binds_accuracy else ()
        if not (self._narrows() and any(map(has_free_weights, self._open))):
            return 8, *wider
        if not self._has_vela:
            return 4, 8, *wider
        if self._job.effort == "thorough" or sum(map(weight_count, self._open)) <= _MANY_WEIGHTS:
            return 4, 5, 6, 7, 8
        return (4, 6, 8) if self._short_of_flash() else (6, 8)

    def _narrows(self) -> bool:
        binding = self._job.budget.binds_accuracy and self._job.trust != "little"
        if self._has_vela:
            return binding or self._short_of_flash()
        # Beside floats, 4 bits are slower than 8.
        return binding and not self._job.layers.has_floats and self._scheme.weight_codes(4, 8).bits < 8

    def _short_of_flash(self) -> bool:
        limit = self._job.budget.max_flash
        return limit is not None and self._column(NARROW).flash > 0.98 * limit

    def _prices(self) -> tuple[Prices, float]:
        if not self._has_vela:
            return Prices(self._scheme), 0.0
        narrow, wide = self._column(NARROW), None
        with suppress(TooLargeError, ToolError):
            wide = self._column(Precision(16, 8))
        thin = self._column(Precision(8, self._widths[0]))
        worth = 1.0 if self._short_of_flash() else _FLASH_WORTH
        prices = VelaPrices(self._exact.graph, narrow, wide, thin, self._widths[0])
        return prices, worth * sum(narrow.cycles.values()) / max(narrow.flash, 1)

    def _column(self, precision: Precision) -> Column:
        if precision not in self._columns:
            of, narrow = self._job.layers.under(self._uniform(precision)), precision.activations == 8
            candidate = self._roundings.under(of) if precision.weights != 8 else self._exact
            self._columns[precision] = Column.of(self._workshop.price(candidate.plan(of, self._scheme), limited=narrow))
        return self._columns[precision]

    def _uniform(self, precision: Precision) -> Choice:
        if precision.activations == 8:
            able = set(filter(has_free_weights, self._open))
        else:
            able = set(widenable(self._exact.graph, self._job.layers))
        return {x.name: self._job.layers.accepted(x, precision) if x in able else NARROW for x in self._open}

    def _proxy(self) -> float:
        ladder = Ladder(self._exact.graph, self._job.layers, Sensitivity(), (8,), Prices(self._scheme), 0.0)
        return round(ladder.cost(self._tried))
