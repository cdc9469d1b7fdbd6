"""One compile at any effort: the techniques that mend accuracy, the search or a recipe's replay, and the budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Generic, Literal, TypeVar

from requant.codegen.build import Outcome, back
from requant.codegen.checks import finite, refuse, unsupported
from requant.errors import DataError, Error, TooLargeError
from requant.ir import Graph, Node
from requant.ir.evaluate import Feed
from requant.ir.trace import Trace
from requant.options import Options
from requant.pipeline.front import Samples, front, starting_precisions
from requant.precision import Precision
from requant.quantize.noise import layer_noise
from requant.quantize.plan import Plan
from requant.recover.candidate import Effort, PrecisionOf
from requant.recover.improve import Candidate, Judge, balance, round_weights
from requant.recover.quiet import quiet_samples
from requant.recover.work import Subset, count
from requant.reset import Reset
from requant.search import names
from requant.search.bisection import Job, Point, Trust
from requant.search.budget import Budget, Figures
from requant.search.cost_model import multiplications, weight_count
from requant.search.equalization import while_balancing
from requant.search.holdout import Head, hold_out
from requant.search.layers import Layers
from requant.search.recipe import Recipe
from requant.search.rounded import Roundings
from requant.search.search import Search
from requant.search.sensitivity import limiting, sensitivity
from requant.simplify import mask_input_candidates, simplify
from requant.targets.base import Cost, Target

Measured = TypeVar("Measured")
Feeds = Iterable[Feed | Reset]

# Where none are held out, so many calibration samples are scored: the fewer, the more multiplications each takes.
_FEWEST_SCORED, _MOST_SCORED, _SCORED_WORK = 4, 32, 1 << 34
_JUDGED = {"normal": 32, "thorough": 128}
_FEW_FITTED, _FEW_UNSEEN, _ENOUGH_UNSEEN = 4, 2, 64  # Samples.
_QUICK_MODEL = 1 << 28  # In multiplications.
_REFITTED_WEIGHTS = 1 << 22  # Up to this many are rounded again on all the samples, once the judge has spoken.


@dataclass(frozen=True)
class Data:
    fitting: Samples
    judged: Samples  # What a search goes by.
    kind: Literal["evaluation", "held-out", "calibration"]
    graph: Graph
    everything: Samples = None  # The evaluation samples, or else all calibration samples.

    @cached_property
    def quiet(self) -> Sequence[Feed | Reset]:
        """The few samples that are emulated or scored may lack these."""
        return quiet_samples(self.everything or (), self.graph)

    @cached_property
    def scored(self) -> int:
        return count(self.judged or ())

    @property
    def trust(self) -> Trust:
        if self.scored < (_FEW_FITTED if self.kind == "calibration" else _FEW_UNSEEN):
            return "little"
        return "full" if self.kind == "evaluation" and self.scored >= _ENOUGH_UNSEEN else "some"


@dataclass(frozen=True)
class Decisions:
    techniques: tuple[str, ...] = ()
    precisions: Mapping[str, str] = field(default_factory=dict)  # As a recipe spells them.
    balanced_wide: tuple[str, ...] | None = None
    curve: tuple[Point, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tuned(Generic[Measured]):
    outcome: Outcome
    measured: Measured
    figures: Figures
    decisions: Decisions
    plan: Plan

    def noting(self, *notes: str) -> Tuned[Measured]:
        return replace(self, decisions=replace(self.decisions, notes=(*self.decisions.notes, *notes)))


def searches(options: Options) -> bool:
    return options.precision == "auto" and options.effort != "fast"


def divide(graph: Graph, samples: Samples, evaluation: Samples, options: Options) -> Data:
    """Without evaluation data, a search holds samples out. So does its replay, to give the same program."""
    if evaluation is not None:
        kind: Literal["calibration", "evaluation"] = "calibration" if evaluation is samples else "evaluation"
        return Data(samples, evaluation, kind, graph, evaluation)
    if samples is None:
        return Data(None, None, "calibration", graph)
    if not searches(options) or (shares := hold_out(samples, bool(graph.state))) is None:
        work = _SCORED_WORK // 2 if options.effort == "fast" else _SCORED_WORK
        affordable = work // max(sum(map(multiplications, graph.operations)), 1)
        scored = Head(samples, min(max(affordable, _FEWEST_SCORED), _MOST_SCORED))
        return Data(samples, scored, "calibration", graph, samples)
    # Here a refusal can still give the sample's own number.
    try:
        sum(1 for _ in finite(samples))
    except DataError:
        sum(1 for _ in finite(samples, mask_input_candidates(simplify(graph))))
    return Data(*shares, "held-out", graph, samples)


@dataclass(frozen=True)
class Tuner(Generic[Measured]):
    """`measure` runs a built program, and gives its findings with the figures of its accuracy."""

    target: Target
    options: Options
    trace: Trace
    measure: Callable[[Outcome], tuple[Measured, Figures]]
    sample: Feed | None = None  # For the target's own check of a build.

    def tune(self, graph: Graph, data: Data, budget: Budget, recipe: Recipe | None) -> Tuned[Measured]:
        calibrated = front(graph, data.fitting, self.target, self.options, self.trace)
        start = Candidate(calibrated.graph, calibrated.statistics)
        if self.options.effort == "fast" or data.fitting is None or data.judged is None:
            of = (
                self._from(recipe, start.graph)
                if recipe and recipe.precisions and self.options.precision == "auto"
                else self._start
            )
            tuned, _ = self.confirm(start, start, of, last=True)
            if recipe and recipe.techniques:
                tuned = tuned.noting(f'effort="fast" leaves out the recipe\'s {", ".join(recipe.techniques)}.')
        elif not searches(self.options):
            tuned = self._as_given(start, data, self.options.effort, recipe)
        elif recipe is not None:
            tuned = self._replay(start, data.fitting, self.options.effort, recipe)
        else:
            tuned = self._search(start, data, self.options.effort, budget)
        self._enforce(budget, tuned, data, searched=searches(self.options) and recipe is None)
        return tuned

    def price(self, plan: Plan, *, limited: bool) -> Sequence[Cost]:
        changes = {"effort": "fast", "max_sram": self.options.max_sram if limited else None}
        outcome = back(plan, self.target, self.options.model_copy(update=changes), Trace(), None, draft=True)
        return [built.cost for built in outcome.built]

    def confirm(
        self, exact: Candidate, rounded: Candidate, of: PrecisionOf, *, last: bool
    ) -> tuple[Tuned[Measured], Figures]:
        plan = rounded.plan(of, self.target.scheme)
        if last:
            outcome = back(plan, self.target, self.options, self.trace, self.sample)
        else:
            outcome = back(plan, self.target, self.options.model_copy(update={"effort": "fast"}), Trace(), self.sample)
        if rounded.graph is not exact.graph:
            outcome = replace(
                outcome, float_graph=exact.graph, layers=layer_noise(plan, outcome.quantized, exact.graph)
            )
        measured, figures = self.measure(outcome)
        costs = [built.cost for built in outcome.built]
        cycles, flash = sum(x.cycles or 0 for x in costs) or None, sum(x.flash_bytes or 0 for x in costs)
        figures = replace(figures, cycles=cycles, flash=flash)
        chosen = names.written(self._layers.open(exact.graph), of(exact.graph)) if of != self._start else {}
        return Tuned(outcome, measured, figures, Decisions(rounded.applied, chosen), plan), figures

    @property
    def _layers(self) -> Layers:
        return Layers(self.target, self._start, self.options)

    def _start(self, graph: Graph) -> Mapping[Node, Precision]:
        return starting_precisions(graph, self.target, self.options)

    def _from(self, recipe: Recipe, graph: Graph) -> PrecisionOf:
        of = names.read(self._layers, recipe.precisions)
        chosen = set(self._layers.open(graph))
        lacking = unsupported(graph, of(graph), self.target)
        refuse({node: f"{why}, as the recipe asks" for node, why in lacking.items() if node in chosen}, self.target)
        return of

    def _as_given(self, start: Candidate, data: Data, effort: Effort, recipe: Recipe | None) -> Tuned[Measured]:
        scheme, of, samples = self.target.scheme, self._start, data.fitting
        assert samples is not None
        fitting, held = hold_out(samples, bool(start.graph.state)) or (samples, samples)
        only = None if recipe is None else recipe.techniques
        judge = None if recipe else Judge(start.graph, held, scheme, _JUDGED[effort], data.quiet)
        exact = balance(start, of, scheme, samples, judge, only=only, effort=effort)
        refits = effort == "thorough" or sum(map(weight_count, start.graph.operations)) <= _REFITTED_WEIGHTS
        if judge is not None or not refits:
            rounded = round_weights(exact, of, scheme, fitting, judge, only=only, effort=effort)
            only = rounded.applied
        if refits:
            rounded = round_weights(exact, of, scheme, samples, None, only=only, effort=effort)
        return self.confirm(exact, rounded, of, last=True)[0]

    def _search(self, start: Candidate, data: Data, effort: Effort, budget: Budget) -> Tuned[Measured]:
        assert data.fitting is not None and data.judged is not None
        quick = effort == "thorough" or sum(map(multiplications, start.graph.operations)) <= _QUICK_MODEL
        most = _JUDGED["thorough" if quick and data.trust == "full" else effort]
        judge = partial(Judge, start.graph, scheme=self.target.scheme, most=most)
        second = judge(data.fitting) if data.kind == "held-out" and quick else None
        judged = judge(Subset.of(data.judged, most, start.graph), quiet=data.quiet)
        job = Job(self._layers, data.fitting, judged, budget, effort, second, data.trust)

        def run(search: Search[Tuned[Measured]]) -> Tuned[Measured]:
            tuned, curve = search.run()
            decisions = replace(tuned.decisions, balanced_wide=search.balanced_wide, curve=tuple(curve))
            return replace(tuned, decisions=decisions)

        tuned = run(search := Search(job, start, self))
        if budget.met(tuned.figures) or not search.changed_ranges:
            return tuned
        # Channels were balanced for a rough choice of widths, and that can cost the widest choice its last dB.
        plain = run(Search(job, start, self, balanced=False))
        return max(tuned, plain, key=lambda x: (budget.met(x.figures), x.figures.sqnr or 0.0))

    def _replay(self, start: Candidate, fitting: Feeds, effort: Effort, recipe: Recipe) -> Tuned[Measured]:
        of, rough = self._from(recipe, start.graph), while_balancing(self._layers, recipe.balanced_wide)
        exact = balance(start, rough, self.target.scheme, fitting, None, only=recipe.techniques, effort=effort)
        roundings = Roundings(exact, self._layers, fitting, effort, techniques=recipe.techniques)
        tuned, _ = self.confirm(exact, roundings.under(of), of, last=True)
        idle = names.idle(self._layers.open(exact.graph), recipe.precisions)
        tuned = tuned.noting(*(f"The recipe's entry {name!r} names no layer whose precision is open." for name in idle))
        return replace(tuned, decisions=replace(tuned.decisions, balanced_wide=recipe.balanced_wide))

    def _enforce(self, budget: Budget, tuned: Tuned[Measured], data: Data, *, searched: bool) -> None:
        figures, graph = tuned.figures, tuned.outcome.float_graph
        program = "The best program found" if searched else "The program"
        automatic = "" if searched else ' Or let a search choose: precision="auto", without effort="fast" or a recipe.'
        if budget.excess_flash(figures):
            largest = sorted(graph.operations, key=weight_count, reverse=True)[:3]
            raise TooLargeError(
                f"{program} needs {figures.flash:,} bytes of flash, and max_flash allows {budget.max_flash:,}. "
                f"The largest layers are in {'; '.join(dict.fromkeys(str(node.source) for node in largest))}. "
                f"Allow more, or use a smaller model.{automatic}"
            )
        if not budget.binds_accuracy or budget.accurate(figures):
            return
        misses, samples = [], f"{data.scored:,} {data.kind} sample{'s' * (data.scored != 1)}"
        if budget.min_sqnr is not None and figures.sqnr is not None and figures.sqnr < budget.min_sqnr:
            misses.append(
                f"reaches {figures.sqnr:.2f} dB on {figures.basis or samples}, and min_sqnr is {budget.min_sqnr:g}"
            )
        if not replace(budget, min_sqnr=None).accurate(replace(figures, sqnr=None)):
            misses.append(f"lowers the metric by {figures.drop:.6g}, and max_drop is {budget.max_drop:g}")
        worst = limiting(graph, sensitivity(graph, tuned.plan, Head(data.judged, 8))) if data.judged else []
        layers = ", ".join(f"{place} ({share:.0%} of the noise)" for place, share in worst)
        limits = [name for name in ("overrides", "max_sram", "max_flash") if getattr(self.options, name)]
        raise Error(
            f"The budget cannot be met. {program} {'; it '.join(misses)}. "
            + (f"The layers that limit it are {layers}. " if layers else "")
            + f"Loosen {' or '.join(['the budget', *limits])}, or calibrate on more samples.{automatic}"
        )
