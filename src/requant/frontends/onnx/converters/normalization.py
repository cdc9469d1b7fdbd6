"""Norms and softmax."""

from __future__ import annotations

import math
from typing import Any

from requant import ops
from requant.frontends.formulas.movement import repeated
from requant.frontends.formulas.products import affine
from requant.frontends.formulas.windows import Sweep, pool
from requant.frontends.onnx.call import Call, converts
from requant.frontends.onnx.converters.reduction import rows_of
from requant.frontends.value import NoCounterpartError, Value


@converts("Softmax LogSoftmax")
def softmax(call: Call, x: Value, axis: int | None = None) -> Value:
    rows, axis = rows_of(call, x, axis)
    return rows.apply((ops.Softmax if call.name == "Softmax" else ops.LogSoftmax)(axis)).reshape(*x.shape)


@converts("BatchNormalization")
def batch_norm(
    call: Call,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode or any(output.name for output in call.node.outputs[1:]):
        raise NoCounterpartError("it is in training mode. Export the model in eval mode")
    gain = (variance + epsilon).function("rsqrt") * scale
    channels = x if spatial and x.rank > 1 else x.regroup(1, x.rank)
    return affine(channels, 1, gain, bias - mean * gain).reshape(*x.shape)


def normalized(x: Value, axis: int, epsilon: float, scale: Value, bias: Value | None, centred: bool = True) -> Value:
    """Over all the axes from `axis` on."""
    axis = x.axis(axis)
    y = x.regroup(axis, x.rank).apply(ops.Normalize(axis, centred, epsilon))
    given = [part.with_rank(x.rank) for part in (scale, bias) if part is not None]
    if all(math.prod(part.shape[:axis]) == 1 for part in given):
        scale, *rest = (part.expand(*(1,) * axis, *x.shape[axis:]) for part in given)
        return affine(y, axis, scale, rest[0] if rest else None).reshape(*x.shape)
    y = y.reshape(*x.shape) * scale
    return y if bias is None else y + bias


@converts("LayerNormalization")
def layer_norm(
    call: Call, x: Value, scale: Value, bias: Value | None = None, axis: int = -1, epsilon: float = 1e-5
) -> Any:
    axes = range(x.axis(axis), x.rank)

    def inverse_deviation() -> Value:
        return ((x - x.reduce(ops.Mean, axes)).function("pow", 2).reduce(ops.Mean, axes) + epsilon).function("rsqrt")

    return [lambda: normalized(x, axis, epsilon, scale, bias), lambda: x.reduce(ops.Mean, axes), inverse_deviation]


@converts("RMSNormalization SimplifiedLayerNormalization")
def rms_norm(call: Call, x: Value, scale: Value, axis: int = -1, epsilon: float = 1e-5) -> Value:
    return normalized(x, axis, epsilon, scale, None, centred=False)


@converts("GroupNormalization InstanceNormalization")
def group_norm(call: Call, x: Value, scale: Value, bias: Value, num_groups: int = 0, epsilon: float = 1e-5) -> Value:
    rows = x.reshape(x.shape[0], num_groups or x.shape[1], -1)
    # Opset 18 has a scale for each group.
    scale, bias = (repeated(part, 0, x.shape[1] // part.shape[0], each=True) for part in (scale, bias))
    return affine(rows.apply(ops.Normalize(2, True, epsilon)).reshape(*x.shape), 1, scale, bias)


@converts("MeanVarianceNormalization")
def standardize(call: Call, x: Value, axes: list[int] | None = None) -> Value:
    reduced = [x.axis(axis) for axis in axes or (0, 2, 3)]
    order = [axis for axis in range(x.rank) if axis not in reduced] + reduced
    moved, last = x.permute(*order), x.rank - len(reduced)
    y = moved.regroup(last, x.rank).apply(ops.Normalize(last, True, 1e-18))
    return y.reshape(*moved.shape).permute(*map(order.index, range(x.rank)))


@converts("LpNormalization")
def unit(call: Call, x: Value, axis: int = -1, p: int = 2) -> Value:
    """A row of zeros stays zero."""
    if p == 2:
        return x.apply(ops.Normalize(x.axis(axis), False, 1e-24 / x.fixed(axis))) / math.sqrt(x.fixed(axis))
    return x / x.function("abs").reduce(ops.Sum, [axis]).apply(ops.Clamp(low=1e-12))


@converts("LRN")
def local_response(call: Call, x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Value:
    squares = x.function("pow", 2).reshape(x.shape[0], 1, x.shape[1], -1)
    means = pool(squares, [Sweep(size, 1, (size - 1) // 2, size // 2), Sweep()], ops.AvgPool)
    return x * means.reshape(*x.shape).scale(alpha, bias).function("pow", -beta)
