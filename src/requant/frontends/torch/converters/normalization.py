"""Norms and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from requant import ops
from requant.errors import DataError
from requant.frontends.formulas.movement import repeated
from requant.frontends.formulas.products import affine
from requant.frontends.torch.call import Call, converts
from requant.frontends.torch.source import source_of
from requant.frontends.value import NoCounterpartError, Value


def _normalized(x: Value, epsilon: float, centred: bool = True) -> Value:
    return x.apply(ops.Normalize(x.rank - 1, centred, float(epsilon)))


def with_statistics(call: Call, y: Any, rows: Value | None = None, epsilon: float = 0.0) -> Any:
    """The native forms also return each row's mean and inverse deviation."""
    if not isinstance(call.node.meta["val"], tuple | list):
        return y()

    def mean() -> Value:
        if rows is None:
            raise NoCounterpartError("the statistics that it saves for training are read")
        return rows.reduce(ops.Mean, [-1])

    def inverse_deviation() -> Value:
        return ((-mean() + rows).function("pow", 2).reduce(ops.Mean, [-1]) + epsilon).function("rsqrt")

    return [y, mean, inverse_deviation]


def _with_running_statistics(
    call: Call, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, epsilon: float
) -> Value:
    gain = (variance + epsilon).function("rsqrt")
    if gain.is_constant and not gain.tensor.isfinite().all():
        raise DataError(
            f"The running variance in {source_of(call.node)} is not positive. Load a checkpoint with valid statistics."
        )
    gain = gain if weight is None else gain * weight
    return affine(x, 1, gain, -(mean * gain) if bias is None else bias - mean * gain)


@converts(
    "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_native_batch_norm_legit_functional _batch_norm_no_update instance_norm"
)
def batch_norm(call: Call, x: Value, weight: Value | None, bias: Value | None, *rest: Any) -> Any:
    epsilon = call.arguments["eps"]
    mean, variance = rest[:2]

    def normalized() -> Value:
        if isinstance(mean, Value) and not (call.arguments.get("training") or call.arguments.get("use_input_stats")):
            return _with_running_statistics(call, x, weight, bias, mean, variance, epsilon)
        if call.name == "instance_norm" or x.shape[0] == 1:
            y = _normalized(x.regroup(2, x.rank), epsilon).reshape(*x.shape)
        else:
            channels = x.transpose(0, 1)
            y = _normalized(channels.regroup(1, x.rank), epsilon).reshape(*channels.shape).transpose(0, 1)
        return affine(y, 1, weight, bias)

    results = with_statistics(call, normalized)
    return [*results, mean, variance] if call.name.endswith("functional") else results


@converts("layer_norm native_layer_norm")
def layer_norm(call: Call, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float) -> Any:
    rows = x.regroup(x.rank - len(shape), x.rank)
    return with_statistics(call, lambda: affine(_normalized(rows, eps), -1, weight, bias), rows, eps)


@converts("rms_norm _fused_rms_norm")
def rms_norm(call: Call, x: Value, shape: Sequence[int], weight: Value | None, epsilon: float | None) -> Any:
    if epsilon is None:
        epsilon = torch.finfo(torch.promote_types(call.example.dtype, torch.float32)).eps
    rows = x.regroup(x.rank - len(shape), x.rank)
    return with_statistics(call, lambda: affine(_normalized(rows, epsilon, centred=False), -1, weight, None))


@converts("group_norm")
def group_norm(call: Call, x: Value, groups: int, weight: Value | None, bias: Value | None, epsilon: float) -> Any:
    rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    return with_statistics(
        call, lambda: affine(_normalized(rows, epsilon).reshape(*x.shape), 1, weight, bias), rows, epsilon
    )


converts("native_group_norm")(lambda call, x, weight, bias, *n: group_norm(call, x, n[3], weight, bias, n[4]))


def _unit(x: Value, axis: int, floor: float) -> Value:
    """x divided by its length, where a length below `floor` counts as about `floor`."""
    size = x.fixed(axis)
    return x.apply(ops.Normalize(x.axis(axis), False, floor**2 / size)) / math.sqrt(size)


@converts("cosine_similarity")
def cosine_similarity(call: Call, x: Value, y: Value, axis: int, epsilon: float) -> Value:
    shape = (x + y).shape
    x, y = (v.with_rank(len(shape)) for v in (x, y))
    x, y = (v if v.shape[axis] == shape[axis] else repeated(v, axis, shape[axis], each=True) for v in (x, y))
    return (_unit(x, axis, epsilon) * _unit(y, axis, epsilon)).reduce(ops.Sum, [axis])


@converts("softmax _softmax special_softmax _safe_softmax log_softmax _log_softmax special_log_softmax")
def softmax(call: Call, x: Value, axis: int) -> Value:
    x = x.real().with_rank(max(x.rank, 1))
    return x.apply((ops.LogSoftmax if "log" in call.name else ops.Softmax)(x.axis(axis)))
