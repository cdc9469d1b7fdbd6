"""Run built programs beside the float model: on the validation set, on the vendor's emulator, and under a metric."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from requant.budget import Budget, Figures
from requant.data.dataset import Dataset
from requant.data.samples import Model
from requant.ir import Graph
from requant.manifest import Manifest
from requant.options import Options
from requant.progress import bar
from requant.recover.splits import Splits
from requant.runtime.accuracy import Accuracy, independent_rows, measure
from requant.runtime.emulator import EmulatorCheck, check_on_emulator
from requant.runtime.integer_model import IntegerModel
from requant.runtime.metric import Metric, MetricResult, scored_by
from requant.runtime.runner import Runner

_TRACED_SAMPLES = 2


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
        self._samples = splits.validation or Dataset(lambda: iter([model.feeder.example]))
        self.traced = list(self._samples.head(_TRACED_SAMPLES).feeds())  # A few, for what is done layer by layer.
        self._in_float = 0.0 if metric is None else scored_by(metric, model.reference(), "the float model")

    def measure(self, manifest: Manifest, files: Mapping[str, bytes], graph: Graph) -> Measurement:
        """`graph` is the program's float graph."""
        model, splits, budget = self._model, self._splits, Budget.of(self._options)
        if independent_rows(manifest, model, self.traced):
            manifest = manifest.model_copy(update={"batch": model.feeder.batch})
        runner = Runner(manifest, files)
        quiet = () if splits.validation is splits.everything else splits.quiet
        accuracy = measure(runner, graph, model, bar(self._samples, "Measuring accuracy"), quiet)
        figures, emulator, metric = Figures(accuracy.sqnr, weakest=accuracy.weakest), None, None
        if budget.aim is not None and budget.accurate(figures):
            emulator = self.on_emulator(runner, graph)
            figures = emulator.applied_to(figures)
        if self._metric is not None and budget.max_drop is not None:
            program = IntegerModel(runner, model.feeder.signature.output_tree)
            value = scored_by(self._metric, program, "the integer program")
            runner.reset()
            metric = MetricResult(float_model=self._in_float, program=value, max_drop=budget.max_drop)
            figures = replace(figures, drop=self._in_float - value)
        return Measurement(runner, accuracy, figures, emulator, metric)

    def on_emulator(self, runner: Runner, graph: Graph) -> EmulatorCheck:
        return check_on_emulator(runner, graph, self._model, self._samples, self._options)
