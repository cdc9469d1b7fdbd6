"""Operators that create, reshape, cut, join or pad tensors, and those that give their sizes."""

from __future__ import annotations

import math
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from requant import ops
from requant.frontends.formulas.movement import padded, repeated, take, triangle
from requant.frontends.onnx.call import Call, converts
from requant.frontends.onnx.tensors import Numbers, constant, dtype_for, empty, integer, integers, numbers, sizes
from requant.frontends.value import Value, concat
from requant.ir import DType
from requant.ir.limits import check_shape
from requant.ir.types import with_size
from requant.numerics.encoding import Array


@converts("Constant")
def literal(call: Call, **attributes: Any) -> Value:
    ((name, value),) = attributes.items()
    return constant(call.scope.builder, np.asarray(value, np.float32 if "float" in name else None))


@converts("ConstantOfShape")
def filled(call: Call, shape: Value, value: Array | None = None) -> Value:
    fill = call.constant(0.0) if value is None else constant(call.scope.builder, value).reshape()
    return fill.expand(*integers(shape))


@converts("Range")
def steps(call: Call, start: Value, limit: Value, delta: Value) -> Value:
    (first,), (last,), (step,) = map(numbers, (start, limit, delta))
    count = max(math.ceil((last - first) / step), 0)
    check_shape("The result of Range", [count])
    return call.constant(first + np.arange(count) * step, start.dtype)


@converts("EyeLike")
def eye(call: Call, x: Value, dtype: int | None = None, k: int = 0) -> Value:
    return call.constant(np.eye(x.fixed(0), x.fixed(1), k), x.dtype if dtype is None else dtype_for(dtype))


converts("Shape")(lambda call, x, start=0, end=None: call.constant(sizes(x)[start:end], DType.INT64))
converts("Size")(lambda call, x: call.constant(math.prod(sizes(x)), DType.INT64))
converts("Transpose")(lambda call, x, perm=None: x.permute(*(perm or reversed(range(x.rank)))))
converts("Flatten")(lambda call, x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Reshape")
def reshape(call: Call, x: Value, shape: Numbers, allowzero: int = 0) -> Value:
    stated = [size if size or allowzero else x.fixed(axis) for axis, size in enumerate(integers(shape))]
    if min(stated, default=0) < -1 or stated.count(-1) > 1:
        raise ValueError(f"{stated} is no shape")
    return x.reshape(*stated)


@converts("Squeeze")
def squeeze(call: Call, x: Value, axes: Numbers | None = None) -> Value:
    dropped = set(map(x.axis, integers(axes))) or {axis for axis, size in enumerate(x.shape) if size == 1}
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in dropped))


@converts("Unsqueeze")
def unsqueeze(call: Call, x: Value, axes: Numbers) -> Value:
    return x.reshape(*np.expand_dims(np.broadcast_to(0, sizes(x)), integers(axes)).shape)


converts("Expand")(lambda call, x, shape: x.expand(*np.broadcast_shapes(tuple(sizes(x)), tuple(integers(shape)))))


@converts("Tile")
def tile(call: Call, x: Value, counts: Value) -> Value:
    for axis, count in enumerate(integers(counts)):
        x = repeated(x, axis, count, each=False)
    return x


@converts("Concat")
def join(call: Call, *parts: Value, axis: int) -> Value:
    return concat([part for part in parts if 0 not in part.shape] or parts, axis)


def sliced(x: Value, axis: int, indices: range) -> Value:
    if not indices:
        return empty(x, list(with_size(x.shape, x.axis(axis), 0)))
    first, last = sorted((indices[0], indices[-1]))
    part = x.slice(axis, first, last + 1, abs(indices.step) if first < last else 1)
    return part.apply(ops.Flip(x.axis(axis))) if indices.step < 0 else part


@converts("Slice")
def slice_axes(
    call: Call, x: Value, starts: Numbers, ends: Numbers, axes: Numbers | None = None, steps: Numbers | None = None
) -> Value:
    count = len(integers(starts))
    settings = integers(axes) or range(count), integers(starts), integers(ends), integers(steps) or [1] * count
    for axis, start, end, step in zip(*settings, strict=True):
        size = x.fixed(axis)
        # Going backwards, a start before the first element is the first, and the largest end means to the very end.
        end = -size - 1 if step < 0 and end in (2**31 - 1, 2**63 - 1) else end
        x = sliced(x, axis, range(size)[max(start, -size) : end : step])
    return x


def parts_of(x: Value, axis: int, lengths: list[int]) -> list[Any]:
    if sum(lengths) != x.shape[axis] or min(lengths, default=0) < 0:
        raise ValueError(f"parts of {lengths} do not make up axis {axis}")
    ends = zip(lengths, accumulate(lengths), strict=True)
    return [partial(sliced, x, axis, range(end - length, end)) for length, end in ends]


def even_lengths(size: int, each: int, count: int) -> list[int]:
    """The last part may be shorter."""
    return [max(min(each, size - index * each), 0) for index in range(count)]


@converts("Split")
def split_axis(call: Call, x: Value, split: Numbers | None = None, axis: int = 0, num_outputs: int = 0) -> Any:
    size, count = x.fixed(axis), len(call.node.outputs)
    return parts_of(x, axis, integers(split) or even_lengths(size, -(-size // count), count))


@converts("Pad")
def pad(
    call: Call, x: Value, pads: Numbers, value: Numbers | None = None, axes: Value | None = None, mode: str = "constant"
) -> Value:
    amounts = integers(pads)
    half = len(amounts) // 2
    sides = dict(zip(integers(axes) or range(x.rank), zip(amounts[:half], amounts[half:], strict=True), strict=True))
    if mode == "constant":
        if isinstance(value, Value) and not value.is_constant:
            return x.lift(True).expand(*x.shape).pad(sides).where(x.pad(sides), value.reshape())
        return x.pad(sides, (numbers(value or 0) or [0])[0])
    for axis, (before, after) in sides.items():
        x = x.pad({axis: (min(before, 0), min(after, 0))})
        size, before, after = x.fixed(axis), max(before, 0), max(after, 0)
        if max(before, after) < size or mode == "edge":
            x = padded(x, axis, before, after, {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}[mode])
        else:
            check_shape("The result of Pad", [before + size + after])
            sources = np.pad(np.arange(size), (before, after), "wrap" if mode == "wrap" else "reflect")
            x = take(x, axis, call.constant(sources))
    return x


@converts("DepthToSpace")
def depth_to_space(call: Call, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    if mode == "DCR":
        blocks = x.regroup(1, 2, blocksize, blocksize, -1).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.regroup(1, 2, -1, blocksize, blocksize).permute(0, 1, 4, 2, 5, 3)
    return blocks.regroup(4, 6).regroup(2, 4)


@converts("SpaceToDepth")
def space_to_depth(call: Call, x: Value, blocksize: int) -> Value:
    blocks = x.regroup(3, 4, -1, blocksize).regroup(2, 3, -1, blocksize)
    return blocks.permute(0, 3, 5, 1, 2, 4).regroup(1, 4)


@converts("Trilu")
def trilu(call: Call, x: Value, k: Value | None = None, upper: int = 1) -> Value:
    return triangle(x, 0 if k is None else integer(k) if k.is_constant else k.reshape(), upper=bool(upper))
