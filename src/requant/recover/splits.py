"""Which samples calibrate and which validate, and how far they can be relied on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from requant.data.dataset import Dataset, Sample
from requant.data.training import TrainingSet, without_labels
from requant.errors import DataError
from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.options import Options
from requant.quantize.plan import Plan, make_plan
from requant.quantize.ranges import RangePolicy
from requant.recover.quiet import quiet_samples
from requant.recover.work import samples_within, to_score
from requant.simplify import mask_input_candidates, simplify

# Where none are held out, so many calibration samples are scored: the fewer, the more multiplications each takes.
_FEWEST_SCORED, _MOST_SCORED, _SCORED_WORK = 4, 32, 1 << 34
_FEW_FITTED, _FEW_UNSEEN, _ENOUGH_UNSEEN = 4, 2, 64  # Samples.
_WAY_OUT = "Ranges from it will clip real inputs. Calibrate on a few dozen samples like those that the model will see."


@dataclass(frozen=True)
class Splits:
    graph: Graph
    calibration: Dataset | None  # None will do where every encoding is pinned.
    validation: Dataset | None
    kind: Literal["evaluation", "held-out", "calibration"]  # Of the validation set.
    everything: Dataset | None  # The evaluation samples, or else all calibration samples.
    training: TrainingSet | None = None

    @classmethod
    def of(cls, graph: Graph, samples: Dataset | None, evaluation: Dataset | None, options: Options) -> Splits:
        """Without evaluation data, a search holds samples out. So does its replay, to give the same program."""
        if evaluation is not None or samples is None:
            return cls(graph, samples, evaluation, "calibration" if evaluation is samples else "evaluation", evaluation)
        if not options.searches or (shares := samples.split()) is None:
            share = 0.5 if options.effort == "fast" else 1.0
            affordable = samples_within(graph, int(share * _SCORED_WORK))
            scored = samples.spread(to_score(graph, min(max(affordable, _FEWEST_SCORED), _MOST_SCORED), share))
            return cls(graph, samples, scored, "calibration", samples)
        try:  # Here a refusal can still give the sample's own number.
            samples.check_finite()
        except DataError:
            samples.check_finite(mask_input_candidates(simplify(graph)))
        return cls(graph, *shares, "held-out", samples)

    @classmethod
    def with_training(
        cls, graph: Graph, samples: Dataset | None, evaluation: Dataset | None, training: TrainingSet
    ) -> Splits:
        """A trained model knows its samples by heart, so others validate at every effort."""
        held = evaluation or without_labels(training.held)
        calibration = training.unseen_by(samples, held)
        return cls(graph, calibration, held, "evaluation" if evaluation else "held-out", held, training)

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


def calibration_warnings(splits: Splits, plan: Plan) -> list[str]:
    """Of calibration data that cannot set ranges. A score on such data looks fine, and says nothing."""
    samples = splits.everything if splits.kind == "held-out" and not splits.training else splits.calibration
    return [warning for entry in plan.graph.views for warning in _warnings(samples, plan, entry)]


def _warnings(samples: Dataset | None, plan: Plan, entry: str) -> list[str]:
    graph, carried = plan.graph.views[entry], {state.input for state in plan.graph.state}
    read = [name for name, node in graph.inputs.items() if name not in carried and graph.uses(node)]
    # Zeros are a mask's usual value.
    zeros = {name for name in read if graph.inputs[name].is_real} - set(mask_input_candidates(graph))
    first: Feed = {}
    count, repeated = 0, bool(read)
    for feed in (x for x in samples.feeds() if plan.graph.entry_called_with(x) == entry) if samples else ():
        first, count = first or feed, count + 1
        zeros = {name for name in zeros if not feed[name].any()}
        repeated = repeated and all(torch.equal(feed[name], first[name]) for name in read)
        if not (zeros or repeated):
            return []
    if not count or not make_plan(plan.graph, plan.precisions, {}, plan.scheme, RangePolicy()).uncalibrated:
        return []  # No range comes from the data.
    if count == 1:  # One batch may hold the copies.
        count = min((len(first[name]) if first[name].ndim > 1 else 1 for name in read), default=1)
        repeated = count > 1 and all((first[name] == first[name][:1]).all() for name in read)
    if zeros:
        return [f"The calibration data is all zeros in {', '.join(sorted(zeros))}. {_WAY_OUT}"]
    return [f"The calibration data is one sample, repeated {count:,} times. {_WAY_OUT}"] * repeated
