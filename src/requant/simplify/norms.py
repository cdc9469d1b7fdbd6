"""Recognize norms and softmax that are written out by hand, so that their insides are never calibrated.

A norm's divisor is read as (gain * mean(x * x) + epsilon) ** power, whatever the order of its steps. A tiny floor or
term outside the root is moved inside it. That is the one inexact step: it shows only in rows that are as tiny.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from requant import ops
from requant.ir import Builder, Node, Op, Rule
from requant.simplify.affine import Affine
from requant.simplify.edit import remake

_SQUARE = ops.Pointwise("pow", (2.0,))
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
_LARGEST_GUARD = 1.001e-3
_LONGEST_DIVISOR = 8


def hand_written_norm(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, ops.Mul | ops.Div):
        return None
    divides = isinstance(node.op, ops.Div)
    for numerator, factor in (node.inputs,) if divides else (node.inputs, node.inputs[::-1]):
        if (found := _mean_square(factor, 0.5 if divides else -0.5)) is None:
            continue
        x, axes, gain, epsilon = found
        weighs = (affine := Affine.of(numerator)) is not None and not affine.shifts and numerator.inputs[0] is x
        if numerator is not x and not weighs:
            continue
        centred = _is_centred(x, axes)
        source = x.inputs[0] if centred else x
        if (y := _along(builder, source, axes, lambda axis: ops.Normalize(axis, centred, epsilon / gain))) is not None:  # noqa: B023
            y = builder.add(ops.Scale(gain**-0.5), y)
            return y if numerator is x else remake(builder, numerator, y, *numerator.inputs[1:])
    return None


def _mean_square(factor: Node, wanted_power: float) -> tuple[Node, tuple[int, ...], float, float] | None:
    """(x, axes, gain, epsilon), if `factor` is (gain * mean(x * x) + epsilon) ** wanted_power."""
    steps: list[Op] = []
    total = factor
    while isinstance(total.op, ops.Scale | ops.Clamp | ops.Pointwise | ops.Reshape) and len(steps) < _LONGEST_DIVISOR:
        steps.append(total.op)
        total = total.inputs[0]
    if not isinstance(total.op, ops.Mean | ops.Sum | ops.L2Norm) or total.shape != factor.shape:
        return None
    x, axes = total.inputs[0], total.op.axes
    count = 1 if isinstance(total.op, ops.Mean) else math.prod(x.shape[axis] for axis in axes)
    if not isinstance(count, int) or not (isinstance(total.op, ops.L2Norm) or x.op == _SQUARE):
        return None
    x, power = (x, 0.5) if isinstance(total.op, ops.L2Norm) else (x.inputs[0], 1.0)
    gain, epsilon = float(count), 0.0
    for step in reversed(steps):
        match step:
            case ops.Reshape():
                pass
            case ops.Pointwise(function) if function in _POWERS:
                power *= _POWERS[function]
            case ops.Scale(by, term) if by > 0 and (power == 1 or not term or _is_guard(term, power)):
                gain, epsilon = gain * by ** (1 / power), epsilon * by ** (1 / power)
                epsilon += term ** (1 / power) if term else 0
            case ops.Clamp(floor, math.inf) if _is_guard(floor, power):
                epsilon += floor ** (1 / power)
            case _:
                return None
    return (x, axes, gain, epsilon) if power == wanted_power and epsilon >= 0 else None


def _is_guard(number: float, power: float) -> bool:
    return power > 0 and number >= 0 and number ** (0.5 / power) <= _LARGEST_GUARD


def _is_centred(x: Node, axes: tuple[int, ...]) -> bool:
    return isinstance(x.op, ops.Sub) and _applies(x.inputs[1], ops.Mean(axes), x.inputs[0])


def _applies(node: Node, op: Op, operand: Node) -> bool:
    return node.op == op and node.inputs[0] is operand


def _along(builder: Builder, x: Node, axes: tuple[int, ...], op: Callable[[int], Op]) -> Node | None:
    """An operator on one axis, applied to neighbouring axes as if they were one."""
    first, end = axes[0], axes[-1] + 1
    if any(x.shape[axis] != 1 for axis in range(first, end) if axis not in axes):
        return None
    rows = builder.add(ops.Reshape((*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])), x)
    return builder.add(ops.Reshape(x.shape), builder.add(op(first), rows))


def centred_norm(builder: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if isinstance(node.op, ops.Normalize) and _is_centred(x, (node.op.axis,)):
        return builder.add(ops.Normalize(node.op.axis, True, node.op.epsilon), x.inputs[0])
    return None


def variance_by_moments(builder: Builder, node: Node) -> Node | None:
    """mean(x * x) - mean(x) ** 2 is the mean square of the centred x, which also rounds better."""
    match node:
        case Node(op=ops.Sub(), inputs=(Node(op=ops.Mean() as mean, inputs=(squares,)), squared)):
            if squares.op == squared.op == _SQUARE and _applies(squared.inputs[0], mean, squares.inputs[0]):
                centred = builder.add(ops.Sub(), squares.inputs[0], squared.inputs[0])
                return builder.add(mean, builder.add(_SQUARE, centred))
    return None


def hand_written_softmax(builder: Builder, node: Node) -> Node | None:
    match node:
        case (
            Node(op=ops.Div(), inputs=(powers, total))
            | Node(op=ops.Mul(), inputs=(powers, Node(op=ops.Pointwise("reciprocal"), inputs=(total,))))
        ):
            if isinstance(total.op, ops.Sum) and total.inputs[0] is powers and powers.op == ops.Pointwise("exp"):
                return _along(builder, _unshifted(powers.inputs[0], total.op.axes), total.op.axes, ops.Softmax)
        case Node(op=ops.Sub(), inputs=(x, other)):
            if (found := _log_sum_exp(other)) is not None and found[0] is x:
                return _along(builder, _unshifted(x, found[1]), found[1], ops.LogSoftmax)
        case Node(op=ops.Pointwise("exp"), inputs=(Node(op=ops.LogSoftmax(axis), inputs=(x,)),)):
            return builder.add(ops.Softmax(axis), x)
        case Node(op=ops.Pointwise("log"), inputs=(Node(op=ops.Softmax(axis), inputs=(x,)),)):
            return builder.add(ops.LogSoftmax(axis), x)
        case Node(op=ops.Softmax(axis) | ops.LogSoftmax(axis), inputs=(x, *keep)):
            if (plain := _unshifted(x, (axis,))) is not x:
                return builder.add(node.op, plain, *keep)
    return None


def _unshifted(x: Node, axes: tuple[int, ...]) -> Node:
    """Without a subtrahend that is the same along each row, such as its maximum. A softmax cancels that."""
    if isinstance(x.op, ops.Sub) and x.inputs[0].shape == x.shape and all(x.inputs[1].shape[a] == 1 for a in axes):
        return x.inputs[0]
    return x


def _log_sum_exp(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """(x, axes), if `node` is log(sum(exp(x))), or that of x - m with m added back."""
    for log, peak in (node.inputs, node.inputs[::-1]) if isinstance(node.op, ops.Add) else ((node, None),):
        match log:
            case Node(
                op=ops.Pointwise("log"),
                inputs=(Node(op=ops.Sum(axes), inputs=(Node(op=ops.Pointwise("exp"), inputs=(x,)),)),),
            ):
                if peak is None:
                    return x, axes
                if _unshifted(x, axes) is not x and x.inputs[1] is peak:
                    return x.inputs[0], axes
    return None


RULES: tuple[Rule, ...] = (hand_written_norm, centred_norm, variance_by_moments, hand_written_softmax)
