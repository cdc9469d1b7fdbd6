"""The arguments of `compile`, checked, and the model and the samples that they stand for."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from requant.codegen.checks import check_options
from requant.data.example import example_for
from requant.data.samples import Feeder, Model, Source
from requant.errors import DataError, Error
from requant.frontends.torch import capture, open_model
from requant.ir.trace import Trace
from requant.options import Options
from requant.quantize.executors import checked_device
from requant.recover.splits import Splits
from requant.runtime.validator import Metric, check_metric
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

    @classmethod
    def checked(cls, arguments: Mapping[str, Any]) -> Request:
        recipe = None if arguments["recipe"] is None else read_recipe(arguments["recipe"], Recipe)
        options = _options(arguments, recipe)
        check_metric(arguments["metric"], options.max_drop)
        target = find_target(options.target)
        check_options(target, options)
        if arguments["dynamic_shapes"] is not None and not target.free_axes:
            raise Error(f'{target.name} needs static shapes. Leave out dynamic_shapes, or use target="cpu".')
        trace = Trace(None if arguments["debug"] is None else Path(arguments["debug"]))
        return cls(arguments, options, target, recipe, arguments["metric"], checked_device(arguments["device"]), trace)

    def capture(self) -> tuple[Model, Splits]:
        calibration, evaluation, example = (self.arguments[name] for name in ("calibration", "evaluation", "example"))
        opened = open_model(self.arguments["model"])
        calibrating = None if calibration is None else Source(calibration, "calibration")
        evaluating = None if evaluation is None or evaluation is calibration else Source(evaluation, "evaluation")
        if example is None and calibrating is None and not isinstance(opened, ExportedProgram):
            raise DataError("There are no samples. Pass calibration data or, for a model that needs none, example=.")
        first = calibrating.first if example is None and calibrating is not None else example
        call = example_for(opened, first, explicit=example is not None)
        free_axes = self.arguments["dynamic_shapes"]
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            captured = capture(opened, call.args, call.kwargs, state=self.options.state, dynamic_shapes=free_axes)
        for warning in {str(warning.message): warning for warning in caught}.values():
            warnings.warn(warning.message, stacklevel=4)
        remarks = (str(x.message) for x in caught if Path(x.filename).is_relative_to(Path(__file__).parent))
        feeder = Feeder(captured.graph, captured.signature, call)
        if self.recipe is not None:
            self.recipe.check(captured.graph, self.target)

        samples = None if calibrating is None else feeder.dataset(calibrating)
        unseen = None if evaluation is None else samples  # It may be the calibration data itself, all of it.
        if evaluating is not None:
            feeder.check(evaluating)
            unseen = feeder.dataset(evaluating)
        model = Model(captured.graph, feeder, captured.reference, (*call.notes, *remarks))
        return model, Splits.of(model.graph, samples, unseen, self.options)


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
    alone = {
        name: (given[name],) for name in ("channels_last", "quantized_io", "tap") if isinstance(given.get(name), str)
    }
    return Options.checked(**given | alone)
