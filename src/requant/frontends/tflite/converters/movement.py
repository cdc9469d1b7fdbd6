"""Operators that move elements to places that are known once shapes are fixed, and those that give shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from ethosu.vela.tflite.MirrorPadMode import MirrorPadMode

from requant import ops
from requant.frontends.formulas.movement import padded, repeated, take
from requant.frontends.tflite.call import Call, converts, integers
from requant.frontends.value import Value, concat, stack
from requant.ir.limits import check_shape
from requant.ir.types import with_size


def checked_axis(x: Value, axis: int, added: int = 0) -> int:
    """Of `x` with `added` more axes."""
    return range(x.rank + added)[axis]


def sliced(call: Call, x: Value, axis: int, places: range) -> Value:
    """A loop that fills a list slices and joins parts with no elements."""
    if not places or 0 in x.shape:
        return call.filled(with_size(x.shape, axis, len(places)), x.dtype)
    part = x.slice(axis, min(places), max(places) + 1, abs(places.step) if places[1:] else 1)
    return part.apply(ops.Flip(axis)) if places.step < 0 else part


converts("SHAPE")(lambda call, x: call.lift(torch.tensor(x.shape, dtype=torch.int64)))
converts("RANK")(lambda call, x: call.lift(x.rank))
converts("BROADCAST_ARGS")(lambda call, *shapes: call.lift(torch.tensor(np.broadcast_shapes(*map(integers, shapes)))))
converts("ZEROS_LIKE")(lambda call, x: call.filled(x.shape, x.dtype))
converts("EXPAND_DIMS", copies_codes=True)(lambda call, x, axis: x.unsqueeze(checked_axis(x, integers(axis)[0], 1)))
converts("TRANSPOSE", copies_codes=True)(lambda call, x, order: x.permute(*integers(order)))
converts("PACK", copies_codes=True)(lambda call, *parts: stack(parts, checked_axis(parts[0], call.option("Axis"), 1)))


@converts("BROADCAST_TO", copies_codes=True)
def broadcast(call: Call, x: Value, shape: Value) -> Value:
    return x.expand(*np.broadcast_shapes(integers(shape)))


converts("FILL", copies_codes=True)(lambda call, shape, x: broadcast(call, x, shape))


@converts("RANGE")
def arithmetic_series(call: Call, start: Value, stop: Value, step: Value) -> Value:
    first, last, delta = (x.tensor.item() for x in (start, stop, step))
    check_shape("The result of RANGE", (count := math.ceil((last - first) / delta),))
    return call.lift(first + delta * torch.arange(count))


@converts("RESHAPE", copies_codes=True)
def reshape(call: Call, x: Value, shape: Value | None = None) -> Value:
    """Old files have the shape as an option, in which [0] is a scalar's."""
    if shape is not None and shape.rank == 1 and not shape.is_real:
        sizes = integers(shape)
    else:
        sizes = [] if call.option("NewShape", [0]) == [0] else call.option("NewShape")
    return x.reshape(*torch.empty(x.shape, device="meta").reshape(sizes).shape)


@converts("SQUEEZE", copies_codes=True)
def squeeze(call: Call, x: Value) -> Value:
    named = [checked_axis(x, axis) for axis in call.option("SqueezeDims", [])]
    return x.reshape(*(size for axis, size in enumerate(x.shape) if (axis not in named if named else size != 1)))


@converts("CONCATENATION")
def concatenate(call: Call, *parts: Value) -> Value:
    filled = [part for part in parts if 0 not in part.shape] or parts
    return call.activated(concat(filled, checked_axis(parts[0], call.option("Axis"))))


def _split(call: Call, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"parts of {list(sizes)} do not make {x.shape[axis]}")
    return [sliced(call, x, axis, range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


@converts("SPLIT", copies_codes=True)
def split(call: Call, axis: Value, x: Value) -> list[Value]:
    at, count = checked_axis(x, *integers(axis)), len(call.operator.outputs)
    return _split(call, x, at, [x.shape[at] // count] * count)


@converts("SPLIT_V", copies_codes=True)
def split_unevenly(call: Call, x: Value, sizes: Value, axis: Value) -> list[Value]:
    at, given = checked_axis(x, *integers(axis)), integers(sizes)
    return _split(call, x, at, [x.shape[at] - sum(given) - 1 if size == -1 else size for size in given])


@converts("UNPACK", copies_codes=True)
def unpack(call: Call, x: Value) -> list[Value]:
    axis = checked_axis(x, call.option("Axis"))
    return [part.select(axis, 0) for part in _split(call, x, axis, [1] * len(call.operator.outputs))]


@converts("SLICE", copies_codes=True)
def slice_box(call: Call, x: Value, starts: Value, sizes: Value) -> Value:
    for axis, size in zip(range(x.rank), integers(sizes), strict=True):
        if starts.is_constant:
            start = integers(starts)[axis]
            x = sliced(call, x, axis, range(start, x.shape[axis] if size == -1 else start + size))
        elif size != x.shape[axis]:
            if size < 0:
                integers(starts)  # The result's shape depends on them.
            x = take(x, axis, starts.select(0, axis) + call.lift(torch.arange(size), starts.dtype))
    return x


@converts("STRIDED_SLICE", copies_codes=True)
def strided_slice(call: Call, x: Value, *bounds: Value) -> Value:
    """NumPy's indexing. Bit i of each mask says what entry i of the bounds is."""
    entries = list(zip(*map(integers, bounds), strict=True))

    def marked(mask: str, entry: int) -> bool:
        return bool(call.option(f"{mask}Mask") >> entry & 1)

    named = sum(not (marked("NewAxis", entry) or marked("Ellipsis", entry)) for entry in range(len(entries)))
    axis, shape = 0, list[int]()
    for entry, (start, stop, step) in enumerate(entries):
        if marked("Ellipsis", entry):
            shape += x.shape[axis : axis + x.rank - named]
            axis += x.rank - named
        elif marked("NewAxis", entry):
            shape.append(1)
        else:
            places = range(x.shape[axis])
            stop = stop + start if call.option("Offset") else stop
            if marked("ShrinkAxis", entry):
                place = places[0 if marked("Begin", entry) else start]
                places = range(place, place + 1)
            else:
                places = places[
                    None if marked("Begin", entry) else start : None if marked("End", entry) else stop : step
                ]
                shape.append(len(places))
            x, axis = sliced(call, x, axis, places), axis + 1
    return x.reshape(*shape, *x.shape[axis:])


def _sides(amounts: Value, first: int = 0) -> dict[int, tuple[int, int]]:
    """(before, after) by axis."""
    numbers = integers(amounts)
    if min(numbers, default=0) < 0:
        raise ValueError("it pads or crops by a negative amount")
    return dict(enumerate(zip(numbers[::2], numbers[1::2], strict=True), first))


@converts("PAD PADV2", copies_codes=True)
def pad(call: Call, x: Value, amounts: Value, fill: Value | None = None) -> Value:
    return x.pad(_sides(amounts), 0.0 if fill is None else fill.tensor.item())


@converts("MIRROR_PAD", copies_codes=True)
def mirror_pad(call: Call, x: Value, amounts: Value) -> Value:
    for axis, (before, after) in _sides(amounts).items():
        if call.option("Mode") == MirrorPadMode.REFLECT:
            x = padded(x, axis, before, after, "reflect")
        else:
            size = x.shape[axis]
            first, last = (
                sliced(call, x, axis, range(*ends, -1)) for ends in ((before - 1, -1), (size - 1, size - 1 - after))
            )
            x = concat([part for part in (first, x, last) if part.shape[axis]], axis)
    return x


@converts("TILE", copies_codes=True)
def tile(call: Call, x: Value, counts: Value) -> Value:
    for axis, count in zip(range(x.rank), integers(counts), strict=True):
        if count < 1:
            raise ValueError(f"it repeats an axis {count} times")
        x = repeated(x, axis, count, each=False)
    return x


@converts("REVERSE_V2", copies_codes=True)
def reverse(call: Call, x: Value, axes: Value) -> Value:
    for axis in integers(axes):
        x = x.apply(ops.Flip(checked_axis(x, axis)))
    return x


@converts("REVERSE_SEQUENCE", copies_codes=True)
def reverse_sequences(call: Call, x: Value, lengths: Value) -> Value:
    time, batch = (checked_axis(x, call.option(name)) for name in ("SeqDim", "BatchDim"))
    steps = torch.arange(x.shape[time])
    rows = [
        take(x.slice(batch, row, row + 1), time, call.lift(torch.where(steps < length, length - 1 - steps, steps)))
        for row, length in zip(range(x.shape[batch]), integers(lengths), strict=True)
    ]
    return concat(rows, batch)


@converts("SPACE_TO_DEPTH", copies_codes=True)
def space_to_depth(call: Call, x: Value) -> Value:
    (batch, height, width, channels), block = x.shape, call.option("BlockSize")
    y = x.reshape(batch * height // block, block, width // block, block * channels).transpose(1, 2)
    return y.reshape(batch, height // block, width // block, block * block * channels)


@converts("DEPTH_TO_SPACE", copies_codes=True)
def depth_to_space(call: Call, x: Value) -> Value:
    (batch, height, width, channels), block = x.shape, call.option("BlockSize")
    y = x.reshape(batch * height, width, block, channels // block).transpose(1, 2)
    return y.reshape(batch, height * block, width * block, channels // block**2)


@converts("SPACE_TO_BATCH_ND", copies_codes=True)
def space_to_batch(call: Call, x: Value, blocks: Value, amounts: Value) -> Value:
    x = x.pad(_sides(amounts, 1))
    for axis, block in reversed(list(enumerate(integers(blocks), 1))):
        x = x.regroup(axis, axis + 1, x.shape[axis] // block, block).move(axis + 1, 0).regroup(0, 2)
    return x


@converts("BATCH_TO_SPACE_ND", copies_codes=True)
def batch_to_space(call: Call, x: Value, blocks: Value, crops: Value) -> Value:
    for axis, block in enumerate(integers(blocks), 1):
        x = x.regroup(0, 1, block, x.shape[0] // block).move(0, axis + 1).regroup(axis, axis + 2)
    return x.pad({axis: (-before, -after) for axis, (before, after) in _sides(crops, 1).items()})
