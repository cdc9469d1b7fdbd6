"""Which samples calibrate, and which validate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from requant.data.dataset import Dataset, Sample
from requant.errors import DataError
from requant.ir import Graph
from requant.options import Options
from requant.recover.quiet import quiet_samples
from requant.recover.work import samples_within
from requant.simplify import mask_input_candidates, simplify

# Where none are held out, so many calibration samples are scored: the fewer, the more multiplications each takes.
_FEWEST_SCORED, _MOST_SCORED, _SCORED_WORK = 4, 32, 1 << 34
_FEW_FITTED, _FEW_UNSEEN, _ENOUGH_UNSEEN = 4, 2, 64  # Samples.


@dataclass(frozen=True)
class Splits:
    graph: Graph
    calibration: Dataset | None  # None will do where every encoding is pinned.
    validation: Dataset | None
    kind: Literal["evaluation", "held-out", "calibration"]  # Of the validation set.
    everything: Dataset | None  # The evaluation samples, or else all calibration samples.

    @classmethod
    def of(cls, graph: Graph, samples: Dataset | None, evaluation: Dataset | None, options: Options) -> Splits:
        """Without evaluation data, a search holds samples out. So does its replay, to give the same program."""
        if evaluation is not None or samples is None:
            return cls(graph, samples, evaluation, "calibration" if evaluation is samples else "evaluation", evaluation)
        if not options.searches or (shares := samples.split()) is None:
            affordable = samples_within(graph, _SCORED_WORK // 2 if options.effort == "fast" else _SCORED_WORK)
            scored = samples.head(min(max(affordable, _FEWEST_SCORED), _MOST_SCORED))
            return cls(graph, samples, scored, "calibration", samples)
        try:  # Here a refusal can still give the sample's own number.
            samples.check_finite()
        except DataError:
            samples.check_finite(mask_input_candidates(simplify(graph)))
        return cls(graph, *shares, "held-out", samples)

    @cached_property
    def quiet(self) -> Sequence[Sample]:
        """The few samples that are emulated or scored may lack these."""
        return quiet_samples(self.everything, self.graph) if self.everything else ()

    @property
    def confidence(self) -> Literal["little", "some", "full"]:
        """How far the validation set speaks for other data. "full" needs no margin, and for "little" none will do."""
        scored = len(self.validation or ())
        if scored < (_FEW_FITTED if self.kind == "calibration" else _FEW_UNSEEN):
            return "little"
        return "full" if self.kind == "evaluation" and scored >= _ENOUGH_UNSEEN else "some"
