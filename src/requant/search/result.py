"""A decision that was built and measured, and its refusal if it misses the user's budget."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel

from requant.budget import Budget, Figures
from requant.codegen.build import Artifact
from requant.data.dataset import Dataset
from requant.errors import Error, TooLargeError
from requant.ir import Node
from requant.ir.evaluate import Feed
from requant.options import Options
from requant.quantize.plan import Plan
from requant.recover.scores import logits
from requant.recover.splits import Splits
from requant.recover.work import weight_count
from requant.runtime.validator import Measurement
from requant.search.decision import Decision
from requant.search.sensitivity import noise_by_layer, sensitivity


class SearchPoint(BaseModel, frozen=True):
    cost: float
    sqnr: float
    label: str = ""


@dataclass(frozen=True)
class Result:
    decision: Decision
    plan: Plan
    artifact: Artifact
    measurement: Measurement
    curve: tuple[SearchPoint, ...] = ()  # The choices that a search tried.

    @property
    def figures(self) -> Figures:
        cycles = sum(x.cycles or 0 for x in self.artifact.slowest_call) or None
        flash = sum(x.flash_bytes or 0 for x in self.artifact.costs)
        return replace(self.measurement.figures, cycles=cycles, flash=flash)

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
            f"Allow more, or use a smaller model.{automatic}"
        )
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
    limits = [name for name in ("overrides", "max_sram", "max_flash") if getattr(options, name)]
    raise Error(
        f"The budget cannot be met. {program} {'; it '.join(misses)}. "
        + (f"The layers that limit it are {layers}. " if layers else "")
        + f"Loosen {' or '.join(['the budget', *limits])}, or calibrate on more samples.{automatic}"
    )
