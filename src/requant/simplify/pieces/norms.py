"""Recognize norms and softmax that are written out by hand, so that their insides are never calibrated.

A norm's divisor is read as (gain * mean(x * x) + epsilon) ** power, whatever the order of its steps. A tiny floor or
term outside the root is moved inside it. That is the one inexact step: it shows only in rows that are as tiny.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from requant import ops
from requant.ir import Builder, DType, Node, Op, Rule
from requant.simplify.pieces.terms import multiplied_out
from requant.simplify.support.edit import scalar

_SQUARE = ops.Pointwise("pow", (2.0,))
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
_LARGEST_GUARD = 1.001e-3
_LARGEST_TERM = 1.001e-5
_LONGEST_DIVISOR = 8
_DEEPEST_PRODUCT = 5


def hand_written_norm(builder: Builder, node: Node) -> Node | None:
    """A sum of products that comes to gain * (x - mean) * factor + shift, however it is multiplied out."""
    if not isinstance(node.op, ops.Mul | ops.Div | ops.Add | ops.Sub) or not node.is_real:
        return None
    for factor, power in dict.fromkeys(_factors(node, _DEEPEST_PRODUCT)):
        if (found := _mean_square(factor, -0.5 * power)) is None:
            continue
        x, axes, gain, epsilon = found
        x, mean = _centred(x, axes) or (x, None)
        terms = multiplied_out(node, {x, mean, factor}, _DEEPEST_PRODUCT)
        if terms is None or node.shape != x.shape:
            continue
        weight, shift = terms.pop(frozenset({(x, 1), (factor, power)}), None), terms.pop(frozenset(), None)
        opposite = terms.pop(frozenset({(mean, 1), (factor, power)}), None) if mean else None
        if weight is None or terms or (mean and (opposite is None or (weight != -opposite).any())):
            continue
        if (y := along_axes(builder, x, axes, partial(_normalize, mean is not None, epsilon / gain))) is not None:
            y = builder.add(ops.Scale(gain**-0.5), y)
            if (weight != 1).any():
                y = builder.add(ops.Mul(), y, builder.constant(weight))
            return y if shift is None else builder.add(ops.Add(), y, builder.constant(shift))
    return None


def _normalize(centred: bool, epsilon: float, axis: int) -> Op:
    return ops.Normalize(axis, centred, epsilon)


def _factors(node: Node, reach: int) -> Iterator[tuple[Node, int]]:
    """What the sums and products that make `node` multiply by, with 1, or divide by, with -1."""
    if reach and isinstance(node.op, ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Scale | ops.ChannelAffine):
        for index, x in enumerate(node.inputs):
            if isinstance(node.op, ops.Div) and index:
                yield x, -1
                continue
            if isinstance(node.op, ops.Mul):
                yield x, 1
            yield from _factors(x, reach - 1)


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


def _centred(difference: Node, axes: tuple[int, ...]) -> tuple[Node, Node] | None:
    """(x, mean), if it is x less its mean, or the opposite."""
    operands = _subtracted(difference)
    pairs = (operands, operands[::-1]) if operands else ()
    return next(((x, mean) for x, mean in pairs if _applies(mean, ops.Mean(axes), x)), None)


def _subtracted(node: Node) -> tuple[Node, Node] | None:
    """(a, b), if it is a - b."""
    match node:
        case (
            Node(op=ops.Sub(), inputs=(a, b))
            | Node(op=ops.Add(), inputs=(a, Node(op=ops.Scale(-1, 0), inputs=(b,))))
            | Node(op=ops.Add(), inputs=(Node(op=ops.Scale(-1, 0), inputs=(b,)), a))
        ):
            return a, b
    return None


def _applies(node: Node, op: Op, operand: Node) -> bool:
    return node.op == op and node.inputs[0] is operand


def along_axes(builder: Builder, x: Node, axes: tuple[int, ...], op: Callable[[int], Op]) -> Node | None:
    """An operator on one axis, applied to neighbouring axes as if they were one."""
    axes = tuple(axis for axis in axes if x.shape[axis] != 1) or axes
    first, end = axes[0], axes[-1] + 1
    if any(x.shape[axis] != 1 for axis in range(first, end) if axis not in axes):
        return None
    rows = builder.add(ops.Reshape((*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])), x)
    return builder.add(ops.Reshape(x.shape), builder.add(op(first), rows))


def centred_norm(builder: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if isinstance(node.op, ops.Normalize) and (found := _centred(x, (node.op.axis,))) and found == _subtracted(x):
        return builder.add(ops.Normalize(node.op.axis, True, node.op.epsilon), found[0])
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
            | Node(op=ops.Mul(), inputs=(Node(op=ops.Pointwise("reciprocal"), inputs=(total,)), powers))
        ):
            return _shares(builder, powers, total)
        case Node(op=ops.Sub(), inputs=(x, other)):
            if (found := _log_sum_exp(other)) is not None and found[0] is x:
                return along_axes(builder, _unshifted(x, found[1]), found[1], ops.LogSoftmax)
        case Node(op=ops.Pointwise("exp"), inputs=(Node(op=ops.LogSoftmax(axis), inputs=(x,)),)):
            return builder.add(ops.Softmax(axis), x)
        case Node(op=ops.Pointwise("log"), inputs=(Node(op=ops.Softmax(axis), inputs=(x,)),)):
            return builder.add(ops.LogSoftmax(axis), x)
        case Node(op=ops.Softmax(axis) | ops.LogSoftmax(axis), inputs=(x, *keep)):
            gain, inner = (x.op.gain, x.inputs[0]) if isinstance(x.op, ops.Scale) else (1.0, x)
            if (plain := _unshifted(inner, (axis,))) is not inner:
                return builder.add(node.op, builder.add(ops.Scale(gain), plain), *keep)
    return None


def _shares(builder: Builder, powers: Node, total: Node) -> Node | None:
    """powers / total as a Softmax, if they are exponentials and their sum. Some may be set to zero."""
    gain, guard = 1.0, 0.0
    if isinstance(total.op, ops.Scale):
        gain, guard, total = total.op.gain, total.op.offset, total.inputs[0]
    elif isinstance(total.op, ops.Clamp) and total.op.high == math.inf:
        guard, total = total.op.low, total.inputs[0]
    if not isinstance(total.op, ops.Sum | ops.Mean) or total.inputs[0] is not powers:
        return None
    axes = total.op.axes
    keep: Node | None = None
    if gain != (math.prod(powers.shape[axis] for axis in axes) if isinstance(total.op, ops.Mean) else 1):
        return None
    match powers:
        case (
            Node(op=ops.Mul(), inputs=(kept, Node(op=ops.Cast(), inputs=(keep,))))
            | Node(op=ops.Mul(), inputs=(Node(op=ops.Cast(), inputs=(keep,)), kept))
        ) if keep.dtype is DType.BOOL:
            powers = kept
        case Node(op=ops.Where(), inputs=(keep, kept, zero)) if scalar(zero) == 0:
            powers = kept
    if powers.op != ops.Pointwise("exp") or powers.shape != total.inputs[0].shape:
        return None
    (x,) = powers.inputs
    if keep is not None:
        return builder.add(ops.Softmax(axes[0]), x, keep) if len(axes) == 1 and not guard else None
    # Below its row's maximum, the sum is at least 1, and a tiny term or floor does not show.
    below_peak = (parts := _subtracted(x)) is not None and _applies(parts[1], ops.Amax(axes), parts[0])
    if guard and not (below_peak and 0 < guard <= _LARGEST_TERM):
        return None
    return along_axes(builder, _unshifted(x, axes), axes, ops.Softmax)


def _unshifted(x: Node, axes: tuple[int, ...]) -> Node:
    """Without a subtrahend that is the same along each row, such as its maximum. A softmax cancels that."""
    parts = _subtracted(x)
    return parts[0] if parts and parts[0].shape == x.shape and all(parts[1].shape[a] == 1 for a in axes) else x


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
                if _subtracted(x) == (plain := _unshifted(x, axes), peak):
                    return plain, axes
    return None


RULES: tuple[Rule, ...] = (hand_written_norm, centred_norm, variance_by_moments, hand_written_softmax)
