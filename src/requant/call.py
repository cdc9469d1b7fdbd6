"""A sample for one of the model's methods."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from requant.errors import DataError

FORWARD = "forward"


class Call:
    """`Call("find", frame)` stands for `model.find(frame)`, in `entries` and among the samples."""

    def __init__(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        if not isinstance(method, str):
            raise DataError(f'Call takes the name of a method first, as in Call("find", x), not a {type(method)}.')
        self.method, self.args, self.kwargs = method, args, kwargs

    def sample(self, positions: Sequence[str]) -> tuple[Any, ...] | dict[str, Any]:
        """The arguments as a plain sample. `positions` are the method's parameters."""
        return dict(zip(positions, self.args, strict=False)) | self.kwargs if self.kwargs else self.args

    def __repr__(self) -> str:
        return f"requant.Call({self.method!r}, ...)"
