"""Programs that were not chosen, measured so that the report can compare with them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from requant.codegen.build import build
from requant.codegen.checks import check_supported
from requant.data.dataset import Dataset
from requant.errors import Error
from requant.ir import Graph, Node
from requant.ir.trace import Trace
from requant.options import Options
from requant.precision import Precision
from requant.quantize.plan import Precisions
from requant.quantize.precisions import overridden
from requant.recover.evaluator import Evaluator
from requant.recover.splits import Splits
from requant.recover.work import samples_within, to_score, weight_count
from requant.search.layers import WIDE, Layers
from requant.search.result import Result
from requant.targets.base import Cost

_SAMPLES, _WORK = 8, 1 << 32  # The most samples and multiplications for one emulation.
_MANY_WEIGHTS = 1 << 25  # With more, one more build takes minutes.


@dataclass(frozen=True)
class _Overridden:
    base: Precisions
    overrides: Mapping[str, str]

    def of(self, graph: Graph) -> dict[Node, Precision]:
        given = self.base.of(graph).items()
        return {node: (overridden(node, self.overrides) if node.inputs else None) or own for node, own in given}


@dataclass(frozen=True)
class Alternatives:
    """An emulation gives the lowest SQNR, pooled or not, with weights rounded to nearest. None where it cannot run."""

    result: Result
    splits: Splits
    options: Options

    @cached_property
    def emulated(self) -> float | None:
        """The program's own precisions."""
        return self._lowest(self._evaluator, self.result.decision.precisions)

    def with_overrides(self, overrides: Mapping[str, str]) -> float | None:
        taken = self._layers(overrides={**self.options.overrides, **overrides})
        return self._lowest(self._evaluator, _Overridden(self.result.decision.precisions, overrides)) if taken else None

    def at_16_bits(self) -> float | None:
        wide = self._layers(precision=str(WIDE))
        return self._lowest(self._evaluator, wide) if wide else None

    def on_calibration(self) -> float | None:
        if self.splits.kind != "evaluation" or self.splits.calibration is None:
            return None
        return self._lowest(self._evaluator_on(self.splits.calibration), self.result.decision.precisions)

    def costs_at_16_bits(self) -> list[Cost]:
        """Where the compiler counts bytes and no cycles. A build is cheap only beside a search, so it follows one."""
        artifact, exact = self.result.artifact, self.result.decision.exact
        counted = not artifact.target.estimates_cycles and any(cost.figures for cost in artifact.costs)
        small = sum(map(weight_count, exact.graph.operations)) <= _MANY_WEIGHTS or self.options.effort == "thorough"
        searched = self.options.precision == "auto" and self.result.curve
        if not (counted and small and searched and (wide := self._layers(precision=str(WIDE)))):
            return []
        if wide.of(exact.graph) == self.result.decision.precisions.of(exact.graph):
            return artifact.costs
        with suppress(Error):
            plan = exact.plan(wide, artifact.target.scheme)
            return build(plan, artifact.target, wide.options, Trace(), None, draft=True).costs
        return []

    def _layers(self, **changes: object) -> Layers | None:
        """None if the target would refuse those options."""
        layers = Layers(self.result.artifact.target, self.options.model_copy(update=changes))
        with suppress(Error):
            check_supported(self.result.decision.exact.graph, layers.target, layers.options)
            return layers
        return None

    @cached_property
    def _evaluator(self) -> Evaluator | None:
        samples = self.splits.validation
        return None if samples is None else self._evaluator_on(samples, quiet=True)

    def _evaluator_on(self, samples: Dataset, *, quiet: bool = False) -> Evaluator:
        graph = self.result.decision.exact.graph
        most = to_score(graph, min(max(samples_within(graph, _WORK), 1), _SAMPLES), 1 / 8)
        scheme = self.result.artifact.target.scheme
        return Evaluator(graph, samples.spread(most), scheme, most, self.splits.quiet if quiet else ())

    def _lowest(self, evaluator: Evaluator | None, precisions: Precisions) -> float | None:
        if evaluator is not None:
            with suppress(Error):
                score = evaluator.score(self.result.decision.exact, precisions)
                return min(score.sqnr, *score.weakest)
        return None
