"""Operators that combine the elements of an axis: reductions, norms, softmax and the Fourier transform."""

from __future__ import annotations

import math

import torch

from requant import ops
from requant.frontends.formulas.arithmetic import truncated_quotient
from requant.frontends.formulas.fourier import Complex, real_transform
from requant.frontends.formulas.products import along
from requant.frontends.formulas.reductions import arg_extreme, ordered, product
from requant.frontends.tflite.call import Call, converts, integers
from requant.frontends.tflite.converters.movement import checked_axis
from requant.frontends.value import Value
from requant.ir.limits import check_shape

_KINDS = {"SUM": ops.Sum, "MEAN": ops.Mean, "REDUCE_MAX": ops.Amax, "REDUCE_MIN": ops.Amin}
_KINDS |= {"REDUCE_ANY": ops.Amax, "REDUCE_ALL": ops.Amin}
_SHORTEST_VECTOR = 1e-6  # L2_NORMALIZATION divides by no less.


@converts(f"{' '.join(_KINDS)} REDUCE_PROD")
def reduce(call: Call, x: Value, named: Value) -> Value:
    axes = sorted({checked_axis(x, axis) for axis in integers(named)})
    if call.name == "REDUCE_PROD":
        y = product(x, axes)
    elif call.name == "MEAN" and not x.is_real:
        y = truncated_quotient(x.reduce(ops.Sum, axes), math.prod(x.shape[axis] for axis in axes))
    else:
        y = call.finished(x.reduce(_KINDS[call.name], axes))
    return y if call.option("KeepDims") else y.reshape(*(n for axis, n in enumerate(x.shape) if axis not in axes))


@converts("ARG_MAX ARG_MIN")
def extreme_index(call: Call, x: Value, axis: Value) -> Value:
    at = checked_axis(x, *integers(axis))
    return arg_extreme(x, at, largest=call.name == "ARG_MAX").select(at, 0)


@converts("TOPK_V2", copies_codes=True)
def top(call: Call, x: Value, k: Value) -> list[Value]:
    (count,) = integers(k)
    if not 0 < count <= x.shape[-1]:
        raise ValueError(f"it takes {count} of {x.shape[-1]} elements")
    if count == 1:
        return [x.reduce(ops.Amax, [-1]), arg_extreme(x, -1, largest=True)]
    return [result() for result in ordered(x, -1, count, largest=True)]


@converts("CUMSUM")
def running_sum(call: Call, x: Value, axis: Value) -> Value:
    at = checked_axis(x, *integers(axis))
    x = x.apply(ops.Flip(at)) if call.option("Reverse") else x
    if call.option("Exclusive"):
        x = x.pad({at: (1, 0)}).slice(at, 0, x.shape[at])
    y = x.apply(ops.CumSum(at))
    return y.apply(ops.Flip(at)) if call.option("Reverse") else y


converts("SOFTMAX")(lambda call, x: x.scale(call.option("Beta")).apply(ops.Softmax(checked_axis(x, -1))))
converts("LOG_SOFTMAX")(lambda call, x: x.real().apply(ops.LogSoftmax(checked_axis(x, -1))))


@converts("L2_NORMALIZATION")
def unit_vectors(call: Call, x: Value) -> Value:
    size = x.shape[-1]
    return call.activated(x.apply(ops.Normalize(x.rank - 1, False, _SHORTEST_VECTOR**2 / size)) / math.sqrt(size))


@converts("LOCAL_RESPONSE_NORMALIZATION")
def local_response(call: Call, x: Value) -> Value:
    check_shape(f"The matrix for {call.name}", (x.shape[-1],) * 2)
    channels = torch.arange(x.shape[-1])
    near = (channels[:, None] - channels).abs() <= call.option("Radius")
    energy = along(x.function("pow", 2), -1, near.float()).scale(call.option("Alpha"), call.option("Bias"))
    return x * energy.function("pow", -call.option("Beta"))


@converts("RFFT2D")
def fourier_transform(call: Call, x: Value, lengths: Value) -> Complex:
    """A transform of one axis is one of height 1."""
    sizes = dict(zip((x.rank - 2, x.rank - 1), integers(lengths), strict=True))
    x = x.pad({axis: (0, size - x.shape[axis]) for axis, size in sizes.items()})
    return real_transform(x, [axis for axis, size in sizes.items() if size > 1 or axis == x.rank - 1], 0, True)
