"""Attention as products around one Softmax, for every front end."""

from __future__ import annotations

from typing import Any

from requant import ops
from requant.frontends.formulas.movement import repeated
from requant.frontends.formulas.products import matmul
from requant.frontends.value import (
    Value,
    arange,
    number_in,
)
from requant.ir import DType


def for_each_head(x: Value, q: Value) -> Value:
    """Keys or values that groups of query heads share, repeated for each."""
    if min(x.rank, q.rank) < 3 or 1 in (x.shape[-3], q.shape[-3]):
        return x
    return repeated(x, -3, q.shape[-3] // x.shape[-3], each=True)


def attention_weights(q: Value, k: Value, mask: Value | None, causal: bool = False, scale: Any = None) -> Value:
    scores = matmul(q * (q.lift(q.shape[-1]).function("rsqrt") if scale is None else scale), k.transpose())
    keep = None
    if mask is not None and mask.dtype is DType.BOOL:
        keep = mask
    elif mask is not None and number_in(mask) != 0:
        scores = scores + mask
    if causal:
        rows, columns = (arange(q.builder, size) for size in scores.shape[-2:])
        earlier = columns <= rows.unsqueeze(1)
        keep = earlier if keep is None else keep & earlier
    return masked_softmax(scores, keep)


def masked_softmax(scores: Value, keep: Value | None) -> Value:
    if keep is None or (keep.is_constant and keep.tensor.all()):
        return scores.apply(ops.Softmax(scores.rank - 1))
    return scores.apply(ops.Softmax(scores.rank - 1), keep.with_rank(scores.rank).agreeing(scores.shape))
