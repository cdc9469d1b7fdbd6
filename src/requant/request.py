"""The arguments of `compile`, checked, and the model and the samples that they stand for."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from requant.call import Call
from requant.codegen.checks import check_options
from requant.data.entries import Router
from requant.data.example import Example, example_for
from requant.data.samples import Feeder, Model, Source
from requant.data.training import LabelledFeeder, TrainingSet, check_loss
from requant.errors import DataError, Error
from requant.frontends.entries import check_entries, model_with_entries
from requant.frontends.file import CapturedFile, ModelFile, capture_file
from requant.frontends.file_example import file_example
from requant.frontends.models import read_model_file
from requant.frontends.torch import Captured, capture, open_model
from requant.ir.graph import MAIN
from requant.ir.trace import Trace
from requant.options import Options
from requant.prepared import Prepared
from requant.quantize.executors import checked_device
from requant.recover.splits import Splits
from requant.runtime.validator import Metric, check_metric
from requant.search.memo import ALONE, Memo
from requant.search.recipe import Recipe, read_recipe
from requant.targets.base import Target
from requant.targets.registry import find_target


@dataclass(frozen=True)
class Request:
    arguments: Mapping[str, Any]
    options: Options
    target: Target
    recipe: Recipe | None
    metric: Metric | None
    device: torch.device
    trace: Trace
    memo: Memo = ALONE

    @classmethod
    def checked(cls, arguments: Mapping[str, Any]) -> Request:
        (request := cls.read(arguments)).check_target()
        return request

    @classmethod
    def read(cls, arguments: Mapping[str, Any]) -> Request:
        """With the checks that every target would fail alike."""
        if isinstance(arguments["model"], Prepared):
            arguments = arguments["model"].arguments(arguments)
        recipe = None if arguments["recipe"] is None else read_recipe(arguments["recipe"], Recipe)
        options = _options(arguments, recipe)
        check_metric(arguments["metric"], options.max_drop)
        check_loss(arguments["loss"], arguments["training"])
        if arguments["entries"] is not None:
            check_entries(arguments)
        target = find_target(options.target)
        trace = Trace(None if arguments["debug"] is None else Path(arguments["debug"]))
        return cls(arguments, options, target, recipe, arguments["metric"], checked_device(arguments["device"]), trace)

    def check_target(self) -> None:
        check_options(self.target, self.options)
        if self.arguments["dynamic_shapes"] is not None and not self.target.free_axes:
            raise Error(f'{self.target.name} needs static shapes. Leave out dynamic_shapes, or use target="cpu".')

    def capture(self) -> tuple[Model, Splits]:
        calibration, evaluation, example = (self.arguments[name] for name in ("calibration", "evaluation", "example"))
        file = read_model_file(self.arguments["model"], self.options.cut_at)
        opened = file or open_model(self.arguments["model"])
        training = None if self.arguments["training"] is None else Source(self.arguments["training"], "training")
        if training is not None:  # Its samples calibrate if no others do. Those that it has seen cannot judge.
            evaluation = None if any(evaluation is x for x in (calibration, self.arguments["training"])) else evaluation
            calibration = None if calibration is self.arguments["training"] else calibration
        calibrating = None if calibration is None else Source(calibration, "calibration")
        evaluating = None if evaluation is None or evaluation is calibration else Source(evaluation, "evaluation")
        first = source.first if example is None and (source := calibrating or training) else example
        if first is None and file is not None and evaluating is not None:
            first = evaluating.first
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            model = self._model(opened, first)
        for warning in {str(warning.message): warning for warning in caught}.values():
            warnings.warn(warning.message, stacklevel=4)
        remarks = (str(x.message) for x in caught if Path(x.filename).is_relative_to(Path(__file__).parent))
        model = replace(model, notes=(*model.notes, *remarks))

        feeder = Router(model.graph, model.feeders) if model.graph.entries else model.feeders[MAIN]
        samples = None if calibrating is None else feeder.dataset(calibrating)
        unseen = None if evaluation is None else samples  # It may be the calibration data itself, all of it.
        if evaluating is not None:
            feeder.check(evaluating)
            unseen = feeder.dataset(evaluating)
        if training is None:
            return model, Splits.of(model.graph, samples, unseen, self.options)
        loss, own = self.arguments["loss"], model.feeders[MAIN]
        reader = own if loss is None else LabelledFeeder(model.graph, own.signature, own.call_example)
        tuning = TrainingSet.of(reader.dataset(training), unseen, loss, own.batch)
        return model, Splits.with_training(model.graph, samples, unseen, tuning)

    def options_for(self, model: Model) -> Options:
        """What is NHWC in the model itself is not transposed again."""
        asked, tensors = self.options.channels_last, model.graph.untag({**model.graph.inputs, **model.graph.outputs})
        if not (asked and model.channels_last):
            return self.options
        names = [name for name, node in tensors.items() if node.rank == 4] if asked is True else asked
        left = tuple(name for name in names if name not in model.channels_last)
        return self.options.model_copy(update={"channels_last": left})

    def _model(self, opened: nn.Module | ExportedProgram | ModelFile, sample: Any) -> Model:
        if isinstance(opened, Prepared):
            return opened.captured(self.options)
        if self.arguments["entries"] is not None:
            return model_with_entries(opened, self.arguments["entries"], self.options.state)
        if isinstance(sample, Call):
            raise DataError(f'The samples call methods. Name each, as in entries={{"{sample.method}": {sample}}}.')
        call, captured = self._captured(opened, sample)
        feeders, notes = {MAIN: Feeder(captured.graph, captured.signature, call)}, (*call.notes, *captured.notes)
        return Model(
            captured.graph, feeders, captured.reference, notes, captured.reference_name, captured.channels_last
        )

    def _captured(
        self, model: nn.Module | ExportedProgram | ModelFile, sample: Any
    ) -> tuple[Example, Captured | CapturedFile]:
        state, free_axes = self.options.state, self.arguments["dynamic_shapes"]
        if not isinstance(model, nn.Module | ExportedProgram):
            if free_axes is not None:
                raise Error("dynamic_shapes is for PyTorch models. Leave it out: a sample fixes a file's free axes.")
            call = file_example(model, sample, state)
            return call, capture_file(model, call, state)
        if sample is None and isinstance(model, nn.Module):
            raise DataError("There are no samples. Pass calibration data or, for a model that needs none, example=.")
        call = example_for(model, sample, explicit=self.arguments["example"] is not None)
        return call, capture(model, call.args, call.kwargs, state=state, dynamic_shapes=free_axes)


def _options(arguments: Mapping[str, Any], recipe: Recipe | None) -> Options:
    """Each parameter of `compile` that is a field of `Options` goes there. None leaves the recipe's or the default."""
    given = {name: value for name, value in arguments.items() if name in Options.model_fields and value is not None}
    if recipe is not None:
        given = recipe.options | given
        if arguments["metric"] is None and recipe.options.get("max_drop") is not None:
            raise Error(
                f"The recipe has the budget max_drop={recipe.options['max_drop']}, which needs its metric. "
                'Pass metric= to requant.compile again, or delete "max_drop" from the recipe.'
            )
    if "target" not in given:
        raise Error('No target was given. Pass one, such as target="ethos-u55-128"; `requant targets` lists them.')
    # One name may stand alone. Left a string, "y" would be read as a boolean.
    listed = "channels_last", "quantized_io", "tap", "cut_at"
    alone = {name: (given[name],) for name in listed if isinstance(given.get(name), str)}
    return Options.checked(**given | alone)
