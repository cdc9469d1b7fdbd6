"""Models that are already quantized, for every front end. An activation's Q/DQ pair is a Pin."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from requant import ops
from requant.errors import DataError
from requant.frontends.value import (
    NoCounterpartError,
    Value,
)
from requant.ir import DType, Node
from requant.numerics.encoding import Codes, Encoding


def fitting_codes(low: int, high: int, smallest: int) -> Codes:
    """The narrowest storage, of `smallest` bits or more, for a range."""
    widths = (bits for bits in (4, 8, 16, 32) if bits >= smallest)
    fitting = (Codes.full(bits, low < 0) for bits in widths)
    storage = next(codes for codes in fitting if codes.low <= low and high <= codes.high)
    return Codes(storage.bits, storage.signed, low, high)


def weight_codes(bits: int, lowest: int) -> Codes:
    return Codes.symmetric(bits) if lowest > Codes.full(bits).low else Codes.full(bits)


def block_encoding(codes: Codes, scales: Tensor, zeros: Tensor | None, shape: Any, block: Sequence[Any]) -> Encoding:
    """`block` is the extent, on each axis, of the elements that share a scale."""
    counts = [-(-size // extent) for size, extent in zip(shape, block, strict=True)]
    scale_array = scales.detach().float().numpy().reshape(counts)
    if not (np.isfinite(scale_array) & (scale_array > 0)).all():
        raise DataError("A scale in the quantized model is not a positive number. Calibrate it before converting it.")
    if zeros is not None and (zeros != zeros.round()).any():
        raise NoCounterpartError("its zero points are not whole numbers")
    zero_array = np.zeros(counts, np.int64) if zeros is None else zeros.long().numpy().reshape(counts)
    varying = [axis for axis, count in enumerate(counts) if count > 1]
    if not varying:
        return Encoding(codes, scale_array.reshape(()), zero_array.reshape(()))
    if len(varying) == 1 and block[varying[0]] == 1:
        return Encoding(codes, scale_array.ravel(), zero_array.ravel(), varying[0])
    axis = max(range(len(block)), key=lambda axis: (block[axis] > 1, axis))
    others = [np.arange(size) // (1 if index == axis else block[index]) for index, size in enumerate(shape)]
    others[axis] = np.arange(counts[axis])
    return Encoding(codes, scale_array[np.ix_(*others)], zero_array[np.ix_(*others)], axis, block[axis])


def _spread(x: Value, encoding: Encoding) -> tuple[Value, Value]:
    scales, zero_points = encoding.spread(x.shape)
    return x.lift(torch.from_numpy(scales)), x.lift(torch.from_numpy(zero_points), DType.FLOAT)


def pinned(x: Value, encoding: Encoding) -> Value:
    if x.is_constant:
        return Value(x.builder, x.builder.constant(encoding.quantize(x.node.values), encoding))
    if encoding.axis is None:
        return x if x.node.op == ops.Pin(encoding) else x.apply(ops.Pin(encoding))
    # Only constants have several scales, so the codes themselves are pinned.
    scales, zero_points = _spread(x, encoding)
    return (pinned(x / scales + zero_points, Encoding.per_tensor(encoding.codes, 1.0)) - zero_points) * scales


def real_source(codes: Node, encoding: Encoding) -> Node | None:
    """The pinned value whose codes these are."""
    if not isinstance(codes.op, ops.Cast) or codes.inputs[0].op != ops.Pointwise("round"):
        return None
    source = codes.inputs[0].inputs[0]
    if encoding.axis is None and source.op == ops.Scale(1 / encoding.scale, encoding.zero_point):
        source = source.inputs[0]
    elif encoding.axis is not None or (encoding.scale, encoding.zero_point) != (1, 0):
        return None
    return source if source.op == ops.Pin(encoding) else None


def warn_of_run_time_scales() -> None:
    warnings.warn(
        "The model chooses activation scales at run time. They are replaced by those of the requested precision.",
        stacklevel=1,
    )


def quantized(x: Value, encoding: Encoding) -> Value:
    """The codes, as real numbers. Once they are cast to integers, `dequantized` reads through them."""
    scales, zero_points = _spread(x, encoding)
    if encoding.axis is not None:
        return pinned(x / scales + zero_points, Encoding.per_tensor(encoding.codes, 1.0)).function("round")
    return pinned(x, encoding).scale(1 / encoding.scale, encoding.zero_point).function("round")


def dequantized(codes: Value, encoding: Encoding) -> Value:
    if codes.is_constant:
        data = codes.node.data
        if data.min() < encoding.codes.low or data.max() > encoding.codes.high:
            raise DataError(f"The weight {codes.node.name} holds integers outside its stated range. Convert it again.")
        return Value(codes.builder, codes.builder.constant(data, encoding))
    if (source := real_source(codes.node, encoding)) is not None:
        return Value(codes.builder, source)
    scales, zero_points = _spread(codes, encoding)
    if encoding.axis is None:
        return pinned((codes.real() - zero_points) * scales, encoding)
    steps = real_source(codes.node, Encoding.per_tensor(encoding.codes, 1.0))
    return ((codes.real() if steps is None else Value(codes.builder, steps)) - zero_points) * scales
