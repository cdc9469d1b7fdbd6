"""Keep values in their smallest shape: an Expand moves after its readers, until one of them broadcasts anyway."""

from __future__ import annotations

from dataclasses import replace

from requant import ops
from requant.ir import Builder, Node, Rule
from requant.ir.types import broadcast, with_size
from requant.simplify.support.axes import compact, groups
from requant.simplify.support.edit import is_plain


def implicit_broadcast(builder: Builder, node: Node) -> Node | None:
    """An operator that broadcasts reads the small form of an Expand or a constant."""
    if not isinstance(node.op, ops.Elementwise | ops.MatMul | ops.Softmax):
        return None
    inputs = list(node.inputs)
    if isinstance(node.op, ops.MatMul):
        for index, x in enumerate(node.inputs):
            if isinstance(x.op, ops.Expand) and x.inputs[0].shape[-2:] == x.shape[-2:]:
                inputs[index] = x.inputs[0]
    else:
        first = 1 if isinstance(node.op, ops.Softmax) else 0
        inputs[first:] = [_small(builder, x) for x in inputs[first:]]
    if tuple(inputs) == node.inputs:
        return None
    return builder.add(ops.Expand(node.shape), builder.add(node.op, *inputs))


def _small(builder: Builder, x: Node) -> Node:
    if is_plain(x) and (data := compact(x.data)).shape != x.shape:
        return builder.constant(data.copy(), dtype=x.dtype)
    return x.inputs[0] if isinstance(x.op, ops.Expand) else x


def sink_expand(builder: Builder, node: Node) -> Node | None:
    """Rearrange the small tensor, and repeat it afterwards."""
    wide = node.inputs[0]
    if not isinstance(wide.op, ops.Expand):
        return None
    x = wide.inputs[0]
    match node.op:
        case ops.Expand():
            pass
        case ops.Slice(axis) | ops.Flip(axis) | ops.Gather(axis) if x.shape[axis] == 1:
            pass
        case ops.Slice() | ops.Flip() | ops.Gather() | ops.Permute() | ops.Amax() | ops.Amin() | ops.Mean():
            x = builder.add(node.op, x, *node.inputs[1:])
        case ops.Reshape(shape):
            small = list(shape)
            for old, new in groups(wide.shape, shape):
                if set(x.shape[old]) <= {1}:
                    small[new] = [1] * len(shape[new])
                elif x.shape[old] != wide.shape[old]:
                    return None
            x = builder.add(replace(node.op, shape=tuple(small)), x)
        case _:
            return None
    return builder.add(ops.Expand(node.shape), x)


def repeated_part(builder: Builder, node: Node) -> Node | None:
    """A mask that is joined to copies of itself is an Expand."""
    x = node.inputs[0]
    if not isinstance(node.op, ops.Concat) or node.is_real or set(node.inputs) != {x} or x.shape[node.op.axis] != 1:
        return None
    return builder.add(ops.Expand(with_size(x.shape, node.op.axis, len(node.inputs))), x)


def widened(builder: Builder, x: Node, like: Node) -> Node:
    return builder.add(ops.Expand(broadcast(x.shape, like.shape)), x)


RULES: tuple[Rule, ...] = (implicit_broadcast, sink_expand, repeated_part)
