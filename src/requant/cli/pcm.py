"""Tell a model that takes PCM from one that takes floats, where it runs on both."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from requant.errors import DataError
from requant.numerics.encoding import Array

_POWERS = {"mul": 1, "multiply": 1, "rmul": 1, "imul": 1, "div": -1, "divide": -1, "truediv": -1, "itruediv": -1}


class _Watch(TorchFunctionMode):
    """Notes whether the frame itself is divided by the full scale of 16 bits."""

    def __init__(self, frame: Array) -> None:
        super().__init__()
        self.frame, self.divided = torch.tensor(frame).flatten(), False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        power = _POWERS.get(getattr(function, "__name__", "").partition(".")[0].strip("_"))
        if power and len(args) == 2 and isinstance(args[0], Tensor) and math.prod(getattr(args[1], "shape", ())) == 1:
            scales = math.isclose(abs(args[1]), 2.0 ** (-15 * power), rel_tol=1e-4)  # Some divide by 32767.
            self.divided |= scales and torch.equal(args[0].flatten().float(), self.frame)
        return function(*args, **(kwargs or {}))


def check_takes_floats(run: Callable[[], object], name: str, frame: Array) -> None:
    """`run` calls the model with that frame, from -1 to 1. Others report a model that fails."""
    watch = _Watch(frame)
    with suppress(Exception), watch:
        run()
    if watch.divided:
        raise DataError(f"The model divides {name} by 32768, so it takes the numbers of PCM. Give --full-scale 32768.")
