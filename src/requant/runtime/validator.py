"""Run built programs beside the float model: on the validation set, on the vendor's emulator, and under a metric."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import BaseModel

from requant.budget import Budget, Figures
from requant.data.dataset import Dataset
from requant.data.samples import Model
from requant.errors import DataError, Error
from requant.ir import Graph
from requant.manifest import Manifest
from requant.options import Options
from requant.progress import bar
from requant.recover.splits import Splits
from requant.runtime.accuracy import Accuracy, independent_rows, measure
from requant.runtime.emulator import EmulatorCheck, check_on_emulator
from requant.runtime.integer_model import IntegerModel
from requant.runtime.runner import Runner

Metric = Callable[[Callable[..., Any]], float]
_TRACED_SAMPLES = 2


class LabelError(DataError):
    """From the command line's own metric. Its message stands alone."""


class MetricResult(BaseModel, frozen=True):
    """The user's own metric."""

    float_model: float
    program: float
    max_drop: float


def check_metric(metric: Metric | None, max_drop: float | None) -> None:
    if metric is not None and not callable(metric):
        raise Error(f"metric is a {type(metric).__name__}. Pass a function that takes a model and returns a number.")
    if metric is not None and max_drop is None:
        raise Error("metric needs max_drop: the largest drop from the float model's figure that you accept.")
    if metric is None and max_drop is not None:
        raise Error("max_drop needs metric: a function that takes a model and returns a number, higher being better.")


def scored_by(metric: Metric, model: Callable[..., Any], which: str) -> float:
    try:
        with torch.no_grad():
            result = metric(model)
    except LabelError:
        raise
    except Exception as error:
        raise Error(
            f"The metric raised {type(error).__name__} on {which}: {error}. "
            "It gets something to call like the model, which is not an nn.Module, and must return a number."
        ) from error
    try:
        value = float(result)
    except (TypeError, ValueError, RuntimeError):
        raise Error(f"The metric returned a {type(result).__name__} for {which}. It must return one number.") from None
    if not math.isfinite(value):
        raise Error(
            f"The metric returned {'NaN' if math.isnan(value) else 'infinity'} for {which}. Correct the metric."
        )
    return value


@dataclass(frozen=True)
class Measurement:
    runner: Runner
    accuracy: Accuracy
    figures: Figures
    emulator: EmulatorCheck | None  # None where the budget did not need it.
    metric: MetricResult | None


class Validator:
    """Make it before the long work: it refuses a sample of the wrong form, and a metric that fails."""

    def __init__(self, model: Model, splits: Splits, options: Options, metric: Metric | None) -> None:
        self._model, self._splits, self._options, self._metric = model, splits, options, metric
        graph = model.graph
        examples = {entry: graph.tag(feeder.example, entry) for entry, feeder in model.feeders.items()}
        self._samples = splits.validation or Dataset(lambda: iter(examples.values()), entries=len(examples))
        self.traced = list(self._samples.head(_TRACED_SAMPLES).feeds())  # A few, for what is done layer by layer.
        # Those of each entry, or else its example, by the model's own names.
        self.calls = {
            entry: [graph.untag(x) for x in self.traced if graph.entry_called_with(x) == entry][:_TRACED_SAMPLES]
            or [feeder.example]
            for entry, feeder in model.feeders.items()
        }
        self._in_float = 0.0 if metric is None else scored_by(metric, model.reference(), "the float model")

    def measure(self, manifest: Manifest, files: Mapping[str, bytes], graph: Graph) -> Measurement:
        """`graph` is the program's float graph."""
        model, splits, budget = self._model, self._splits, Budget.of(self._options)
        batches = {
            entry: model.feeders[entry].batch if independent_rows(view, model, entry, self.calls[entry]) else None
            for entry, view in manifest.views.items()
        }
        runner = Runner(manifest.with_batches(batches), files)
        quiet = () if splits.validation is splits.everything else splits.quiet
        accuracy = measure(runner, graph, model, bar(self._samples, "Measuring accuracy"), quiet)
        figures, emulator, metric = Figures(accuracy.sqnr, weakest=accuracy.weakest), None, None
        if budget.aim is not None and budget.accurate(figures):
            emulator = self.on_emulator(runner, graph)
            figures = emulator.applied_to(figures)
        if self._metric is not None and budget.max_drop is not None:
            program = IntegerModel(runner, model.result_trees)
            value = scored_by(self._metric, program, "the integer program")
            runner.reset()
            metric = MetricResult(float_model=self._in_float, program=value, max_drop=budget.max_drop)
            figures = replace(figures, drop=self._in_float - value)
        return Measurement(runner, accuracy, figures, emulator, metric)

    def on_emulator(self, runner: Runner, graph: Graph) -> EmulatorCheck:
        return check_on_emulator(runner, graph, self._model, self._samples, self._options)
