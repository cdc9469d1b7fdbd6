"""Top-k and sorting."""

from __future__ import annotations

from typing import Any

from requant import ops
from requant.frontends.torch.call import Call, converts
from requant.frontends.torch.converters.reduction import extreme_with_index
from requant.frontends.torch.training import bound_arguments
from requant.frontends.value import Value
from requant.ir import DType


def _ordered(x: Value, axis: int, count: int | None, largest: bool) -> Any:
    """The values and the indices."""
    x = x.with_rank(max(x.rank, 1))
    x = x if x.dtype in (DType.FLOAT, DType.INT64) else x.cast(DType.INT32)
    axis, count = x.axis(axis), x.shape[axis] if count is None else count
    return [lambda flag=flag: x.apply(ops.TopK(axis, count, bool(largest), flag)) for flag in (False, True)]


@converts("topk")
def top(call: Call, x: Value, count: int, axis: int, largest: bool) -> Any:
    if count != 1:
        return _ordered(x, axis, count, largest)
    return extreme_with_index(Call(call.builder, "max" if largest else "min", call.node, call.sizes), x, axis)


@converts("sort argsort")
def sort(call: Call, x: Value) -> Any:
    arguments = bound_arguments(call.node)
    results = _ordered(x, arguments["dim"], None, arguments["descending"])
    return results[1]() if call.name == "argsort" else results
