"""A decision that was built and measured, and its refusal if it misses the user's budget."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel

from requant.budget import Budget, Figures, duration
from requant.codegen.build import Artifact
from requant.data.dataset import Dataset
from requant.errors import Error, TooLargeError
from requant.ir import Node
from requant.ir.evaluate import Feed
from requant.options import Options
from requant.quantize.plan import Plan
from requant.recover.scores import logits
from requant.recover.splits import Splits
from requant.recover.tally import OutputAccuracy
from requant.recover.work import weight_count
from requant.runtime.validator import Measurement
from requant.search.decision import Decision
from requant.search.sensitivity import noise_by_layer, sensitivity
from requant.simplify.prune import DeadChannels


class SearchPoint(BaseModel, frozen=True):
    cost: float
    sqnr: float
    label: str = ""
    agreement: float | None = None

    @classmethod
    def of(cls, label: str, cost: float, outputs: Sequence[OutputAccuracy]) -> Iterator[SearchPoint]:
        """By the worst output. There is no point where none holds real numbers."""
        if sqnrs := [x.sqnr for x in outputs if x.sqnr is not None]:
            agreement = min((x.agreement for x in outputs if x.agreement is not None), default=None)
            yield cls(cost=cost, sqnr=min(sqnrs), label=label, agreement=agreement)


@dataclass(frozen=True)
class Result:
    decision: Decision
    plan: Plan
    artifact: Artifact
    measurement: Measurement
    curve: tuple[SearchPoint, ...] = ()  # The choices that a search tried.
    dead: tuple[DeadChannels, ...] = ()

    @property
    def figures(self) -> Figures:
        built = self.artifact.figures
        return replace(
            self.measurement.figures, cycles=built.cycles, milliseconds=built.milliseconds, flash=built.flash
        )

    def noise_by_layer(self, samples: Dataset | Sequence[Feed]) -> dict[Node, float]:
        """The ratio of noise to signal that each layer's own rounding gives the outputs.

        Logits count too: a saturated softmax has no gradient, yet an error that is large enough flips it.
        """
        exact = self.decision.exact.graph
        return noise_by_layer(
            exact, sensitivity(exact, self.plan, self.artifact.quantized, samples, also=logits(exact))
        )


def enforce_budget(result: Result, splits: Splits, options: Options, *, searched: bool) -> None:
    budget, figures, graph = Budget.of(options), result.figures, result.decision.exact.graph
    program = "The best program found" if searched else "The program"
    automatic = "" if searched else ' Or let a search choose: precision="auto", without effort="fast" or a recipe.'
    if budget.excess_flash(figures):
        largest = sorted(graph.operations, key=weight_count, reverse=True)[:3]
        raise TooLargeError(
            f"{program} needs {figures.flash:,} bytes of flash, and max_flash allows {budget.max_flash:,}. "
            f"The largest layers are in {'; '.join(dict.fromkeys(str(node.source) for node in largest))}. "
            f"Allow more, or use a smaller model{'' if splits.training else ' or training='}.{automatic}"
        )
    if not budget.fits(figures):
        raise Error(_too_slow(result, options, program, trained=splits.training is not None) + automatic)
    if not budget.binds_accuracy or budget.accurate(figures):
        return
    scored = len(splits.validation or ())
    misses, samples = [], f"{scored:,} {splits.kind} sample{'s' * (scored != 1)}"
    if budget.min_sqnr is not None and figures.sqnr is not None and figures.sqnr < budget.min_sqnr:
        misses.append(
            f"reaches {figures.sqnr:.2f} dB on {figures.basis or samples}, and min_sqnr is {budget.min_sqnr:g}"
        )
    if not replace(budget, min_sqnr=None).accurate(replace(figures, sqnr=None)):
        misses.append(f"lowers the metric by {figures.drop:.6g}, and max_drop is {budget.max_drop:g}")
    places: defaultdict[str, float] = defaultdict(float)
    for node, noise in result.noise_by_layer(splits.validation.head(8)).items() if splits.validation else ():
        places[node.source.module or (f"{node.name} in forward" if node.inputs else f"argument {node.name}")] += noise
    worst = sorted(places, key=places.__getitem__, reverse=True)[:3]
    layers = ", ".join(f"{place} ({places[place] / sum(places.values()):.0%} of the noise)" for place in worst)
    limits = [
        name
        for name in ("overrides", "max_sram", "max_flash", "max_cycles", "max_milliseconds")
        if getattr(options, name)
    ]
    raise Error(
        f"The budget cannot be met. {program} {'; it '.join(misses)}. "
        + (f"The layers that limit it are {layers}. " if layers else "")
        + f"Loosen {' or '.join(['the budget', *limits])}, or calibrate on more samples.{automatic}"
    )


def _too_slow(result: Result, options: Options, program: str, *, trained: bool) -> str:
    budget, figures = Budget.of(options), result.figures
    limit = f"max_cycles allows {budget.max_cycles or 0:,}"
    if budget.cycle_limit(figures) != budget.max_cycles:
        limit = f"max_milliseconds allows {budget.max_milliseconds:g} ms"
    modules, places = {node.name: node.source.module for node in result.artifact.quantized.nodes}, Counter[str]()
    for layer in (layer for cost in result.artifact.slowest_call for layer in cost.layers):
        places[modules.get(layer.node) or "forward"] += layer.cycles
    slowest = ", ".join(f"{place} ({cycles / places.total():.0%})" for place, cycles in places.most_common(3))
    cut = ", cut as far as it can be," * bool(result.decision.cuts and not budget.binds_accuracy)
    return (
        f"The budget cannot be met. {program}{cut} takes {figures.cycles:,} cycles "
        + f"({duration(figures.cycles, figures.milliseconds)})"
        + ("" if figures.sqnr is None else f" at {figures.sqnr:.1f} dB")
        + f", and {limit}. The slowest layers are in {slowest}. Allow more, "
        + "ask for less accuracy, " * budget.binds_accuracy
        + ("or use a smaller model." if trained else "or pass training= so that the model may be pruned.")
    )
