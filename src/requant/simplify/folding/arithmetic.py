"""Give each piece of arithmetic one canonical form, so that later rules and the targets meet few forms."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Builder, Node, Rule
from requant.simplify.folding.affine import Affine
from requant.simplify.support.axes import compact
from requant.simplify.support.edit import is_plain, scalar


def constant_operand(builder: Builder, node: Node) -> Node | None:
    """Arithmetic with a constant that is uniform, or varies along a channel axis, is a Scale or a ChannelAffine."""
    if not isinstance(node.op, ops.Add | ops.Sub | ops.Mul | ops.Div) or not node.is_real:
        return None
    first = is_plain(node.inputs[0])
    constant, x = node.inputs if first else node.inputs[::-1]
    if not is_plain(constant) or x.shape != node.shape:
        return None
    values = compact(constant.data)
    if values.size > max(values.shape, default=1):
        return None
    values, one = values.astype(np.float64), np.ones((1,) * x.rank)
    match node.op:
        case ops.Add():
            affine = Affine(one, values)
        case ops.Sub():
            affine = Affine(-one, values) if first else Affine(one, -values)
        case ops.Mul():
            affine = Affine(values, 0 * one)
        case _ if not first and values.all():
            affine = Affine(1 / values, 0 * one)
        case _:
            return None
    if affine.axes and not (affine.is_moderate and affine.axes <= {1, x.rank - 1}):
        return None
    return affine.apply(builder, x)


def uniform_affine(builder: Builder, node: Node) -> Node | None:
    if isinstance(node.op, ops.ChannelAffine) and (affine := Affine.of(node)) and not affine.axes:
        return affine.apply(builder, node.inputs[0])
    return None


def scalar_bound(builder: Builder, node: Node) -> Node | None:
    if isinstance(node.op, ops.Maximum | ops.Minimum) and node.is_real:
        for x, other in (node.inputs, node.inputs[::-1]):
            if (bound := scalar(other)) is not None and x.shape == node.shape:
                return builder.add(
                    ops.Clamp(low=bound) if isinstance(node.op, ops.Maximum) else ops.Clamp(high=bound), x
                )
    return None


def merge_clamps(builder: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if not (isinstance(outer := node.op, ops.Clamp) and isinstance(inner := x.op, ops.Clamp)):
        return None
    low, high = (min(max(min(bound, inner.high), outer.low), outer.high) for bound in (inner.low, inner.high))
    if (low, high) == (inner.low, inner.high):
        return x
    # A shared first clamp is fused into its producer only while it is the producer's one reader.
    return builder.add(ops.Clamp(low, high), x.inputs[0]) if builder.is_private(x) else None


def same_operands(builder: Builder, node: Node) -> Node | None:
    if len(node.inputs) != 2 or node.inputs[0] is not node.inputs[1] or not node.is_real:
        return None
    if isinstance(node.op, ops.Mul):
        return builder.add(ops.Pointwise("pow", (2.0,)), node.inputs[0])
    return builder.add(ops.Scale(2.0), node.inputs[0]) if isinstance(node.op, ops.Add) else None


def conjugate_product(builder: Builder, node: Node) -> Node | None:
    """x * -x is a square, and a - -b a sum. So z * conj(z) becomes a sum of squares."""
    match node:
        case Node(ops.Sub(), (x, Node(ops.Scale(-1, 0), (y,)))) if node.is_real:
            return builder.add(ops.Add(), x, y)
        case Node(ops.Mul(), (x, Node(ops.Scale(-1, 0), (y,))) | (Node(ops.Scale(-1, 0), (y,)), x)) if x is y:
            return builder.add(ops.Scale(-1.0), builder.add(ops.Pointwise("pow", (2.0,)), x))
    return None


def named_power(builder: Builder, node: Node) -> Node | None:
    match node.op:
        case ops.Pointwise("pow", (2,)) if node.inputs[0].op == ops.Pointwise("abs"):
            return builder.add(node.op, node.inputs[0].inputs[0])
        case ops.Pointwise("pow", (1,)):
            return node.inputs[0]
        case ops.Pointwise("pow", (0.5 | -0.5 | -1 as exponent,)):
            return builder.add(ops.Pointwise({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent]), node.inputs[0])
    return None


def global_pool(builder: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    match node.op:
        case ops.AvgPool(window, channels_last=False) if window.kernel == x.shape[2:] and not window.padded:
            return builder.add(ops.Mean((2, 3)), x)
    return None


def scaled_sum(builder: Builder, node: Node) -> Node | None:
    total = node.inputs[0]
    if not (isinstance(node.op, ops.Scale) and isinstance(total.op, ops.Sum) and builder.is_private(total)):
        return None
    count = math.prod(total.inputs[0].shape[axis] for axis in total.op.axes)
    if not isinstance(count, int):
        return None
    gain = node.op.gain * count
    mean = builder.add(ops.Mean(total.op.axes), total.inputs[0])
    return builder.add(replace(node.op, gain=1.0 if math.isclose(gain, 1, rel_tol=1e-6) else gain), mean)


def merge_reductions(builder: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if isinstance(node.op, ops.Reduce) and isinstance(x.op, type(node.op)) and builder.is_private(x):
        return builder.add(replace(node.op, axes=tuple(sorted({*node.op.axes, *x.op.axes}))), x.inputs[0])
    return None


RULES: tuple[Rule, ...] = (
    constant_operand,
    uniform_affine,
    scalar_bound,
    merge_clamps,
    same_operands,
    conjugate_product,
    named_power,
    global_pool,
    scaled_sum,
    merge_reductions,
)
