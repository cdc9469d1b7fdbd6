"""Walk up a ladder with emulated runs, and find by bisection the lowest rung that is good enough."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import ge
from typing import Literal

from requant.ir.evaluate import Feed
from requant.precision import Precision
from requant.progress import step
from requant.recover.candidate import Effort, PrecisionOf
from requant.recover.improve import Candidate, Judge
from requant.reset import Reset
from requant.search.budget import Budget, margin
from requant.search.cost_model import Prices
from requant.search.greedy import Ladder, Limits, Rung, has_free_weights
from requant.search.holdout import Head
from requant.search.layers import NARROW, Choice, Layers
from requant.search.sensitivity import sensitivity

_NEAR_DB = 0.5  # Where the aim is out of reach, a program this near the best will do.


# How far the judge's samples speak for other data. With "full" they need no margin, and with "little" none is enough.
Trust = Literal["little", "some", "full"]


@dataclass(frozen=True)
class Pace:
    ranked: int  # Samples for the backward pass.
    probes: int
    tolerance: float  # Of the price, at which a bisection stops.
    detours: int  # How often a dear last step is traded for cheaper ones.


PACES = {"normal": Pace(8, 1, 0.005, 2), "thorough": Pace(32, 4, 0.001, 8)}


@dataclass(frozen=True)
class Point:
    cost: float
    sqnr: float
    label: str


@dataclass(frozen=True)
class Job:
    layers: Layers
    fitting: Iterable[Feed | Reset]
    judge: Judge
    budget: Budget
    effort: Effort
    # On the fitting samples. They flatter, but may hold a hard input of a kind that the judge's few lack.
    second: Judge | None = None
    trust: Trust = "some"


class Emulation:
    """The choices for one candidate, from the cheapest up, and their emulated accuracy."""

    def __init__(
        self,
        job: Job,
        exact: Candidate,
        rounded: Callable[[PrecisionOf], Candidate],
        prices: Callable[[], tuple[Prices, float]],
        widths: Sequence[int],
    ) -> None:
        self._job, self._exact, self._rounded, self._prices, self._widths = job, exact, rounded, prices, widths
        self._pace = PACES[job.effort]
        layers = job.layers.open(exact.graph)
        self.narrow: Choice = {node.name: NARROW for node in layers}
        thin = Precision(8, widths[0])
        self.base: Choice = {x.name: job.layers.accepted(x, thin) if has_free_weights(x) else NARROW for x in layers}
        self._scores: dict[tuple[Precision, ...], tuple[float, ...]] = {}

    @cached_property
    def ladder(self) -> Ladder:
        job, graph, of = self._job, self._exact.graph, self._job.layers.under(self.narrow)
        with step("Ranking the layers"):
            plan = self._rounded(of).plan(of, job.layers.target.scheme)
            noise = sensitivity(graph, plan, Head(job.fitting, self._pace.ranked), self._pace.probes)
        return Ladder(graph, job.layers, noise, self._widths, *self._prices())

    def score(self, choice: Choice) -> tuple[float, ...]:
        """The SQNR, what other data can be expected to reach, and then `Score.weakest`."""
        if (key := tuple(choice[name] for name in self.narrow)) not in self._scores:
            of = self._job.layers.under(choice)
            candidate = self._rounded(of)
            with step("Trying precisions"):
                score = self._job.judge.score(candidate, of)
                second = score if self._job.second is None else self._job.second.score(candidate, of)
            room = 0.0 if self._job.trust == "full" else margin(score)
            weakest = map(min, score.weakest, second.weakest)
            self._scores[key] = score.sqnr, min(score.sqnr - room, second.sqnr), *weakest
        return self._scores[key]

    def weakest(self, choice: Choice) -> float:
        return min(self.score(choice)[2:])

    def cheapest(
        self, aim: float, weakest_aim: float, base: Choice, limits: Limits, tolerance: float | None = None
    ) -> Choice:
        """Each figure that is out of reach yields alone. With a `tolerance` of the caller's, no detours are tried."""
        if self.score(base)[1] >= aim and self.weakest(base) >= weakest_aim:
            return base
        rungs = self.ladder.climb(base, limits)
        top = self.score(top_of(rungs))
        aims = aim, aim, *[weakest_aim] * len(top[2:])
        least = [wanted if best >= wanted else best - _NEAR_DB for wanted, best in zip(aims, top, strict=True)]

        def passes(choice: Choice) -> bool:
            return all(map(ge, self.score(choice), least))

        if passes(base):
            return base
        detours, tolerance = 0 if tolerance else self._pace.detours, tolerance or self._pace.tolerance
        while True:
            low, high = bisect(rungs, passes, tolerance)
            found, detours = choice_at(rungs, high), detours - 1
            ceiling = rungs[high].price * (1 - 2 * tolerance)
            if detours < 0 or rungs[low].price >= ceiling:
                return found
            rungs = self.ladder.climb(choice_at(rungs, low), replace(limits, price=ceiling))
            if not passes(top_of(rungs)):
                return found

    def curve(self) -> list[Point]:
        if "ladder" not in vars(self):
            return []
        choices = ((dict(zip(self.narrow, key, strict=True)), sqnr) for key, (sqnr, *_) in self._scores.items())
        return [
            Point(round(self.ladder.cost(choice)), sqnr, f"Emulated, {summary(choice)}") for choice, sqnr in choices
        ]


def choice_at(rungs: Sequence[Rung], index: int) -> Choice:
    return {name: precision for rung in rungs[: index + 1] for name, precision in rung.changes.items()}


def top_of(rungs: Sequence[Rung]) -> Choice:
    return choice_at(rungs, len(rungs) - 1)


def bisect(rungs: Sequence[Rung], passes: Callable[[Choice], bool], tolerance: float) -> tuple[int, int]:
    """A rung that fails and a higher one that passes: neighbours, or as good as equal in price.

    The first rung is known to fail, and the last to pass.
    """
    low, high = 0, len(rungs) - 1
    while high - low > 1 and rungs[high].price - rungs[low].price > tolerance * abs(rungs[high].price):
        middle = (rungs[low].price + rungs[high].price) / 2
        index = min((abs(rungs[index].price - middle), index) for index in range(low + 1, high))[1]
        low, high = (low, index) if passes(choice_at(rungs, index)) else (index, high)
    return low, high


def summary(choice: Choice) -> str:
    return (
        ", ".join(f"{count} at {name}" for name, count in Counter(map(str, choice.values())).most_common())
        or "as given"
    )
