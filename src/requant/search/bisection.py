"""Find the first step of the greedy order that is good enough, by bisection with emulated runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import ge

import numpy as np

from requant.budget import Budget
from requant.data.dataset import Dataset
from requant.precision import Precision
from requant.progress import step
from requant.quantize.materialize import materialize
from requant.quantize.plan import Calibrated, Precisions
from requant.quantize.sqnr import bounded
from requant.recover.evaluator import Evaluator
from requant.recover.splits import Splits
from requant.search.cost_model import CostModel
from requant.search.greedy import GreedyOrder, Limits, Step, has_free_weights
from requant.search.layers import NARROW, Choice, ChosenPrecisions, Layers
from requant.search.result import SearchPoint
from requant.search.sensitivity import sensitivity

_NEAR_DB = 0.5  # Where the aim is out of reach, a program this near the best will do.


@dataclass(frozen=True)
class Pace:
    ranked: int  # Samples for the backward pass.
    probes: int
    tolerance: float  # Of the total cost, at which a bisection stops.
    detours: int  # How often a costly last step is traded for cheaper ones.


PACES = {"normal": Pace(8, 1, 0.005, 2), "thorough": Pace(32, 4, 0.001, 8)}


@dataclass(frozen=True)
class Job:
    layers: Layers
    calibration: Dataset
    evaluator: Evaluator
    budget: Budget
    # On the calibration set. It flatters, but may hold a hard input of a kind that the few validation samples lack.
    second: Evaluator | None
    splits: Splits


class Emulation:
    """The choices for one candidate, from the cheapest up, and their emulated accuracy."""

    def __init__(
        self,
        job: Job,
        exact: Calibrated,
        rounded: Callable[[Precisions], Calibrated],
        cost_model: Callable[[], CostModel],
        widths: Sequence[int],
    ) -> None:
        self._job, self._exact, self._rounded, self._cost_model, self._widths = job, exact, rounded, cost_model, widths
        self._pace = PACES[job.layers.options.effort]
        layers = job.layers.open(exact.graph)
        self.narrow: Choice = {node.name: NARROW for node in layers}
        thin = Precision(8, widths[0])
        self.base: Choice = {x.name: job.layers.accepted(x, thin) if has_free_weights(x) else NARROW for x in layers}
        self._scores: dict[tuple[Precision, ...], tuple[float, ...]] = {}

    @cached_property
    def order(self) -> GreedyOrder:
        job, pace, graph, of = self._job, self._pace, self._exact.graph, ChosenPrecisions(self._job.layers, self.narrow)
        with step("Ranking the layers"):
            plan = self._rounded(of).plan(of, job.layers.target.scheme)
            noise = sensitivity(graph, plan, materialize(plan), job.calibration.head(pace.ranked), pace.probes)
        return GreedyOrder(graph, job.layers, noise, self._widths, self._cost_model())

    def score(self, choice: Choice) -> tuple[float, ...]:
        """The SQNR, what other data can be expected to reach, and then `Score.weakest`."""
        if (key := tuple(choice[name] for name in self.narrow)) not in self._scores:
            of = ChosenPrecisions(self._job.layers, choice)
            candidate = self._rounded(of)
            with step("Trying precisions"):
                score = self._job.evaluator.score(candidate, of)
                second = score if self._job.second is None else self._job.second.score(candidate, of)
            room = 0.0 if self._job.splits.confidence == "full" else score.margin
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
        steps = self.order.steps_from(base, limits)
        top = self.score(top_of(steps))
        aims = aim, aim, *[weakest_aim] * len(top[2:])
        least = [wanted if best >= wanted else best - _NEAR_DB for wanted, best in zip(aims, top, strict=True)]

        def passes(choice: Choice) -> bool:
            return all(map(ge, self.score(choice), least))

        if passes(base):
            return base
        detours, tolerance = 0 if tolerance else self._pace.detours, tolerance or self._pace.tolerance
        while True:
            low, high = bisect(steps, passes, tolerance)
            found, detours = choice_at(steps, high), detours - 1
            ceiling = steps[high].total * (1 - 2 * tolerance)
            if detours < 0 or steps[low].total >= ceiling:
                return found
            steps = self.order.steps_from(choice_at(steps, low), replace(limits, total=ceiling))
            if not passes(top_of(steps)):
                return found

    def sample(self, steps: Sequence[Step], count: int) -> None:
        """Emulate choices from the first step to the last, for the curve. The first steps gain most."""
        for total in steps[0].total + (steps[-1].total - steps[0].total) * np.linspace(0, 1, count) ** 1.5:
            self.score(choice_at(steps, int(np.argmin([abs(step.total - total) for step in steps]))))

    def curve(self) -> list[SearchPoint]:
        if "order" not in vars(self):
            return []
        choices = ((dict(zip(self.narrow, key, strict=True)), sqnr) for key, (sqnr, *_) in self._scores.items())
        return [point("Emulated", choice, round(self.order.cost(choice)), sqnr) for choice, sqnr in choices]


def choice_at(steps: Sequence[Step], index: int) -> Choice:
    return {name: precision for step in steps[: index + 1] for name, precision in step.changes.items()}


def top_of(steps: Sequence[Step]) -> Choice:
    return choice_at(steps, len(steps) - 1)


def bisect(steps: Sequence[Step], passes: Callable[[Choice], bool], tolerance: float) -> tuple[int, int]:
    """A step that fails and a later one that passes: neighbours, or as good as equal in cost.

    The first step is known to fail, and the last to pass.
    """
    low, high = 0, len(steps) - 1
    while high - low > 1 and steps[high].total - steps[low].total > tolerance * abs(steps[high].total):
        middle = (steps[low].total + steps[high].total) / 2
        index = min((abs(steps[index].total - middle), index) for index in range(low + 1, high))[1]
        low, high = (low, index) if passes(choice_at(steps, index)) else (index, high)
    return low, high


def point(kind: str, choice: Choice, cost: float, sqnr: float) -> SearchPoint:
    counts = ", ".join(f"{count} at {name}" for name, count in Counter(map(str, choice.values())).most_common())
    return SearchPoint(cost=cost, sqnr=bounded(sqnr), label=f"{kind}, {counts or 'as given'}")
