"""Lookups in a table of vectors, and reductions over runs of rows."""

from __future__ import annotations

import math
from typing import Any

import torch

from requant import ops
from requant.frontends.formulas.arithmetic import clamp
from requant.frontends.formulas.movement import take
from requant.frontends.formulas.reductions import length
from requant.frontends.formulas.scatter import AnyReduction, scatter, scatter_slices
from requant.frontends.torch.call import Call, converts
from requant.frontends.value import NoCounterpartError, Value, arange
from requant.ir import DType
from requant.ir.types import with_size

_MODES: tuple[AnyReduction, ...] = "sum", "mean", "amax"
# For each reduction of segments, the scatter's, and what an empty segment gives.
_SEGMENTS: dict[str, tuple[AnyReduction, float]] = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}

converts("embedding")(lambda call, table, ids: take(table, 0, ids.reshape(-1)))


@converts("embedding_renorm")
def limit_norms(call: Call, table: Value, ids: Value, limit: float, order: float) -> Value:
    """`max_norm` shortens the rows that are read, in the table itself."""
    read = scatter_slices(call.lift(False).expand(table.shape[0], 1), 0, ids, True)
    gains = clamp((length(table, [1], order) + 1e-7).function("reciprocal") * limit, None, 1.0)
    return table * read.where(gains, 1.0)


@converts("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(call: Call, table: Value, ids: Value, starts: Value, _: bool, mode: int) -> Any:
    """An empty bag gives zeros."""
    (bags, width), count, ids = call.shape, ids.node.type.size, ids.reshape(-1)
    rows, weights, skipped = (
        take(table, 0, ids),
        call.arguments["per_sample_weights"],
        call.arguments.get("padding_idx"),
    )
    rows = rows if weights is None else rows * weights.reshape(-1, 1)
    skipped = None if skipped is None or skipped < 0 else skipped

    def pooled() -> Value:
        even = starts.is_constant and isinstance(count, int) and count % bags == 0
        if (
            even
            and skipped is None
            and torch.equal(starts.tensor.long(), torch.arange(starts.fixed(0)) * (count // bags))
        ):
            return rows.reshape(bags, -1, width).reduce((ops.Sum, ops.Mean, ops.Amax)[mode], [1])
        # One more bag takes the padding, and what lies past the last offset.
        owners = (starts.unsqueeze(1) <= arange(call.builder, count)).cast(DType.INT64).reduce(ops.Sum, [0]) - 1
        owners = owners if skipped is None else ids.equals(skipped).where(bags, owners)
        zeros = call.lift(0.0).expand(bags + 1, width)
        return scatter_slices(zeros, 0, owners, rows, _MODES[mode], include_self=False).slice(0, 0, bags)

    def for_training() -> Value:
        raise NoCounterpartError("the statistics that it saves for training are read")

    return [pooled, for_training, for_training, for_training]


@converts("segment_reduce")
def segment_reduce(call: Call, x: Value, kind: str) -> Value:
    """One more segment takes the rows that belong to none."""
    lengths, offsets, initial = (call.arguments[name] for name in ("lengths", "offsets", "initial"))
    axis, (reduction, empty) = x.axis(call.arguments["axis"]), _SEGMENTS[kind]
    bounds = lengths.apply(ops.CumSum(axis)).pad({axis: (1, 0)}) if offsets is None else offsets
    count, rows = call.shape[axis], arange(call.builder, x.shape[axis])
    passed = (bounds.unsqueeze(-1) <= rows).cast(DType.INT64).reduce(ops.Sum, [axis])
    owners = passed.equals(0).where(count, passed - 1).reshape(*x.shape[: axis + 1], *(1,) * (x.rank - axis - 1))
    start = call.lift(float(empty if initial is None else initial)).expand(*with_size(x.shape, axis, count + 1))
    result = scatter(start, axis, owners.expand(*x.shape), x, reduction).slice(axis, 0, count)
    if kind != "mean":
        return result
    sizes = bounds.slice(axis, 1, count + 1) - bounds.slice(axis, 0, count)
    return result / clamp(sizes, 1, None).reshape(*sizes.shape, *(1,) * (x.rank - axis - 1))
