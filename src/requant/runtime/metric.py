"""Call the user's own metric, and say so if it is what fails."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from pydantic import BaseModel

from requant.errors import Error

Metric = Callable[[Callable[..., Any]], float]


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
