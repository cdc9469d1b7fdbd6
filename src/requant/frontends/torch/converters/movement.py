"""Operators that view, copy, join, pad or create tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from requant import ops
from requant.frontends.formulas import movement
from requant.frontends.formulas.movement import padded, repeated, take, wrapped
from requant.frontends.torch.call import Call, converts
from requant.frontends.value import DataDependentError, NoCounterpartError, Operand, Value, arange, concat, stack
from requant.ir import Dim
from requant.ir.types import plain

converts(
    "alias clone contiguous detach lift_fresh lift_fresh_copy positive resolve_conj resolve_neg conj _conj real "
    "to _to_copy type_as requires_grad prims::convert_element_type prims::clone prims::view_of "
    "dropout feature_dropout alpha_dropout feature_alpha_dropout"
)(lambda call, x: x)
converts("native_dropout")(lambda call, x: [x, lambda: call.lift(True).expand(*x.shape)])
converts("item _local_scalar_dense")(lambda call, x: x.reshape())
converts(
    "view view_as _unsafe_view reshape reshape_as _reshape_alias flatten unflatten ravel squeeze unsqueeze "
    "prims::reshape prims::squeeze prims::collapse_view prims::split_dim"
)(lambda call, x: x.reshape(*call.shape))
converts("expand expand_as broadcast_to")(lambda call, x: x.expand(*call.shape))
converts("copy")(lambda call, x, source: call.lift(source, call.dtype).expand(*call.shape))
converts("permute prims::transpose")(lambda call, x, order: x.permute(*order))
converts("transpose swapaxes swapdims")(lambda call, x, first, second: x.transpose(first, second))
converts("t numpy_T")(lambda call, x: x.permute(*reversed(range(x.rank))))
converts("mT mH adjoint")(lambda call, x: x.transpose())
converts("movedim.int moveaxis.int")(lambda call, x, source, destination: x.move(source, destination))
converts("stack")(lambda call, values, axis: stack(values, axis))

converts("zeros zeros_like new_zeros zero empty empty_like new_empty")(lambda call: _filled(call, 0))
converts("ones ones_like new_ones")(lambda call: _filled(call, 1))
converts("full full_like fill")(lambda call, _, value: _filled(call, value))
converts("new_full")(lambda call, x, size, value: _filled(call, value))
converts("scalar_tensor")(lambda call, value: _filled(call, value))


def _filled(call: Call, value: Operand) -> Value:
    return call.lift(value, call.dtype).expand(*call.shape)


@converts("view.dtype")
def reinterpret(call: Call, x: Value, dtype: torch.dtype) -> Value:
    operand: Any = call.node.args[0]
    if operand.meta["val"].dtype != dtype:
        raise NoCounterpartError("it reads a tensor's bits as another dtype")
    return x


@converts("prims::broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Value, shape: Sequence[Dim], axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return x.reshape(*(sizes.get(axis, 1) for axis in range(len(shape)))).expand(*shape)


converts("arange.default")(lambda call: arange(call.builder, call.shape[0]))
converts("arange.start")(lambda call, start: arange(call.builder, call.shape[0]) + start)
converts("arange.start_step")(lambda call, start, _, step: arange(call.builder, call.shape[0]) * step + start)


def position(index: Dim, size: Dim) -> Dim:
    """Where a slice that is not empty starts: counted from the end if it is negative, and never before 0."""
    if isinstance(index, Value):
        raise DataDependentError
    if index < 0 if isinstance(index, int) else index.is_negative:
        return max(index + size, 0) if isinstance(index + size, int) else plain(sympy.Max(index + size, 0))
    return index


@converts("slice")
def slice_axis(call: Call, x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Value:
    first = position(start or 0, x.shape[axis])
    return x.slice(axis, first, first + (call.shape[axis] - 1) * step + 1, step)


@converts("narrow")
def narrow(call: Call, x: Value, axis: int, start: Operand) -> Value:
    if isinstance(start, Value):
        return take(x, axis, arange(call.builder, call.shape[axis]) + wrapped(start, x.shape[axis]))
    return slice_axis(call, x, axis, start, None)


@converts("select")
def select(call: Call, x: Value, axis: int, index: Operand) -> Value:
    if isinstance(index, Value):
        return take(x, axis, wrapped(index, x.shape[axis]).reshape(1))
    return x.select(axis, index + x.shape[axis] if sympy.sympify(index).is_negative else index)


@converts("split split_with_sizes unsafe_split unsafe_split_with_sizes chunk unsafe_chunk tensor_split.sections")
def split(call: Call, x: Value, _: Any, axis: int) -> Any:
    sizes = [call.sizes.dim(part.shape[axis]) for part in call.node.meta["val"]]
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [lambda a=start, n=size: x.slice(axis, a, a + n) for start, size in zip(starts, sizes, strict=True)]


@converts("unbind")
def unbind(call: Call, x: Value, axis: int) -> Any:
    return [lambda index=index: x.select(axis, index) for index in range(x.fixed(axis))]


@converts("cat concat concatenate prims::cat")
def cat(call: Call, values: Sequence[Value], axis: int) -> Value:
    return concat([value.cast(call.dtype) for value in values if 0 not in value.shape], axis)


@converts("flip prims::rev")
def flip(call: Call, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.rank else ():
        x = x.apply(ops.Flip(x.axis(axis)))
    return x


@converts("roll")
def roll(call: Call, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value:
    if not axes:
        x, axes = x.reshape(-1), [0]
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        if (cut := -shift % size) != 0:
            x = concat([x.slice(axis, cut, size), x.slice(axis, 0, cut)], axis)
    return x


@converts("repeat tile")
def repeat(call: Call, x: Value, counts: Sequence[Dim]) -> Value:
    x = x.with_rank(len(call.shape))
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = repeated(x, axis, count, each=False)
    return x


@converts("repeat_interleave.self_int repeat_interleave.self_Tensor")
def repeat_interleave(call: Call, x: Value, counts: Operand, axis: int | None) -> Value:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    if not isinstance(counts, Value):
        return repeated(x, axis, counts, each=True)
    if not counts.is_constant:
        raise DataDependentError
    return take(x, axis, x.lift(torch.arange(x.fixed(axis)).repeat_interleave(counts.tensor)))


@converts("pad")
def pad(call: Call, x: Value, amounts: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    sides = {-1 - index: (amounts[2 * index], amounts[2 * index + 1]) for index in range(len(amounts) // 2)}
    if mode == "constant":
        return x.pad(sides, value or 0) if 0 not in x.shape else _filled(call, value or 0)
    for axis, (before, after) in sides.items():
        x = padded(x, axis, before, after, mode)
    return x


converts("constant_pad_nd")(lambda call, x, amounts, value: pad(call, x, amounts, "constant", value))
converts("reflection_pad1d reflection_pad2d reflection_pad3d")(
    lambda call, x, amounts: pad(call, x, amounts, "reflect")
)
converts("replication_pad1d replication_pad2d replication_pad3d")(lambda call, x, n: pad(call, x, n, "replicate"))


@converts("pixel_shuffle")
def pixel_shuffle(call: Call, x: Value, factor: int) -> Value:
    blocks = x.reshape(math.prod(x.shape[:-3]), call.shape[-3], factor, factor, *x.shape[-2:])
    return blocks.permute(0, 1, 4, 2, 5, 3)


@converts("pixel_unshuffle")
def pixel_unshuffle(call: Call, x: Value, factor: int) -> Value:
    blocks = x.reshape(math.prod(x.shape[:-3]), x.shape[-3], call.shape[-2], factor, call.shape[-1], factor)
    return blocks.permute(0, 1, 3, 5, 2, 4)


@converts("channel_shuffle native_channel_shuffle")
def channel_shuffle(call: Call, x: Value, groups: int) -> Value:
    return x.regroup(1, 2, groups, x.shape[1] // groups).transpose(1, 2)


@converts("tril triu")
def triangle(call: Call, x: Value, diagonal: int) -> Value:
    return movement.triangle(x, diagonal, upper=call.name == "triu")


@converts("diagonal")
def diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    others = [axis for axis in range(x.rank) if axis not in (x.axis(first), x.axis(second))]
    width = x.fixed(second)
    start = offset if offset >= 0 else -offset * width
    flat = x.permute(*others, first, second).regroup(x.rank - 2, x.rank)
    return flat.slice(-1, start, start + (call.shape[-1] - 1) * (width + 1) + 1, width + 1)


def strided_places(
    call: Call, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> tuple[list[int], Value]:
    """The order in which memory holds the axes of the first operand `x`, and the view's flat places there."""
    operand: Any = call.node.args[0]
    layout = operand.meta["val"]
    order = sorted(range(x.rank), key=lambda axis: -layout.stride(axis))
    size = math.prod(map(x.fixed, range(x.rank)))
    start = 0 if offset is None else offset - layout.storage_offset()
    reach = start + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
    if not layout.permute(order).is_contiguous() or start < 0 or reach >= size:
        raise NoCounterpartError("it reads memory outside its operand")
    return order, x.lift(torch.arange(size).as_strided(shape, strides, start).flatten())


@converts("as_strided")
def as_strided(call: Call, x: Value, *view: Any) -> Value:
    order, places = strided_places(call, x, *view)
    return take(x.permute(*order).reshape(-1), 0, places)
