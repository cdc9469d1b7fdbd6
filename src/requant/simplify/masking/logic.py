"""Boolean algebra, and guards that can never fire."""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import Builder, DType, Graph, Node, Rule, rewrite
from requant.simplify.folding.broadcast import widened
from requant.simplify.support.edit import is_plain, scalar

# A bound or threshold this large stands for the end of the floats.
_ENDLESS = 1e30
# Functions that are finite wherever their operand is.
_TOTAL = frozenset({"abs", "cos", "erf", "gelu", "hardswish", "leaky_relu", "sigmoid", "silu", "sin", "tanh"})


def constant_logic(builder: Builder, node: Node) -> Node | None:
    if isinstance(node.op, ops.Maximum | ops.Minimum) and node.dtype is DType.BOOL:
        for x, other in (node.inputs, node.inputs[::-1]):
            if x is other:
                return x
            if (value := scalar(other)) is not None:
                decides = bool(value) == isinstance(node.op, ops.Maximum)
                return widened(builder, other if decides else x, node)
    return None


def plain_choice(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.op, ops.Where):
        return None
    condition, if_true, if_false = node.inputs
    if (value := scalar(condition)) is not None or if_true is if_false:
        return widened(builder, if_true if value else if_false, node)
    if isinstance(condition.op, ops.Not):
        return builder.add(node.op, condition.inputs[0], if_false, if_true)
    if isinstance(condition.op, ops.Cast) and condition.inputs[0] is if_false:
        return builder.add(node.op, condition, if_true, builder.constant(np.zeros((1,) * node.rank), dtype=node.dtype))
    if node.dtype is not DType.BOOL:
        return None
    for fixed, other, when in ((if_false, if_true, False), (if_true, if_false, True)):
        if (value := scalar(fixed)) is not None:
            test = condition if bool(value) == when else builder.add(ops.Not(), condition)
            return widened(builder, builder.add(ops.Maximum() if value else ops.Minimum(), test, other), node)
    return None


def all_of_not(builder: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if isinstance(node.op, ops.Amin) and isinstance(x.op, ops.Not):
        return builder.add(ops.Not(), builder.add(ops.Amax(node.op.axes), x.inputs[0]))
    return None


def needless_mask(builder: Builder, node: Node) -> Node | None:
    """A Softmax needs no mask that keeps everything, and no zeros written where it gives them already."""
    if isinstance(node.op, ops.Softmax) and len(node.inputs) == 2 and scalar(node.inputs[1]) == 1:
        return builder.add(node.op, node.inputs[0])
    if not isinstance(node.op, ops.Where):
        return None
    condition, softmax, zero = node.inputs
    if not isinstance(softmax.op, ops.Softmax) or len(softmax.inputs) < 2 or softmax.shape != node.shape:
        return None
    keep = softmax.inputs[1]
    if keep.is_constant and condition.is_constant:
        covered = bool((condition.data | ~keep.data).all())
    else:
        covered = condition is keep or (isinstance(condition.op, ops.Amax) and condition.inputs[0] is keep)
    return softmax if covered and scalar(zero) == 0 else None


def drop_guards(graph: Graph, unbounded: set[str]) -> Graph:
    """Settle the tests for NaN and infinity on values that are finite. Only the `unbounded` inputs may not be."""
    if not any(map(_is_guard, graph.operations)):
        return graph
    wild = {graph.inputs[name] for name in unbounded}
    for node in graph.operations:
        if _may_overflow(node) or (not _is_bounded(node) and any(x in wild or _is_endless(x) for x in node.inputs)):
            wild.add(node)
    settled = {node.name for node in graph.operations if _is_guard(node) and wild.isdisjoint(node.inputs)}

    def settle(builder: Builder, node: Node) -> Node | None:
        if node.name not in settled:
            return None
        if isinstance(node.op, ops.Clamp):
            low, high = (np.copysign(np.inf, x) if abs(x) > _ENDLESS else x for x in (node.op.low, node.op.high))
            return builder.add(ops.Clamp(float(low), float(high)), node.inputs[0])
        zero = builder.constant(np.zeros((1,) * node.rank))
        return widened(builder, builder.add(node.op, *(x if x.is_constant else zero for x in node.inputs)), node)

    return rewrite(graph, settle) if settled else graph


def _is_guard(node: Node) -> bool:
    if isinstance(node.op, ops.Clamp):
        return _ENDLESS < -node.op.low < np.inf or _ENDLESS < node.op.high < np.inf
    if not isinstance(node.op, ops.Compare) or not node.inputs[0].is_real:
        return False
    return node.inputs[0] is node.inputs[1] or any(abs(scalar(x) or 0) > _ENDLESS for x in node.inputs)


def _is_endless(node: Node) -> bool:
    return is_plain(node) and node.is_real and not -_ENDLESS < node.data.min() <= node.data.max() < _ENDLESS


def _is_bounded(node: Node) -> bool:
    """Masks are the only source of infinity in an input, and they are negative."""
    from_input = isinstance(node.op, ops.Clamp) and not node.inputs[0].inputs and node.op.low > -_ENDLESS
    return from_input or not node.is_real


def _may_overflow(node: Node) -> bool:
    match node.op:
        case ops.Pointwise(function, arguments):
            return function not in _TOTAL and (function, arguments) not in (("pow", (2,)), ("pow", (3,)))
        case ops.Scale(gain, offset):
            return max(abs(gain), abs(offset)) > _ENDLESS
        case ops.Pad(value=value):
            return not abs(value) < _ENDLESS
        case ops.Normalize(epsilon=epsilon):
            return epsilon == 0
    return isinstance(node.op, ops.Div | ops.Table | ops.Opaque)


RULES: tuple[Rule, ...] = (constant_logic, plain_choice, all_of_not, needless_mask)
