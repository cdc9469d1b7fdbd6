"""Means over short axes that are not the last, such as the tiles of a pool. A transpose would leave short rows."""

from __future__ import annotations

import math
from itertools import groupby

from requant.ir import Node
from requant.numerics.encoding import Codes, Encoding
from requant.ops import Window
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I8
from requant.targets.tosa.lower.convolution import Filter, convolve
from requant.targets.tosa.lower.emitter import Emitter

_LONGEST = 32
_MOST_CHANNELS = 1024  # Of a depthwise layer, each of whose channels takes its weights and 10 bytes of flash.
_FEWEST_ROWS = 16  # Fewer do not pay for those weights.
_LONGEST_AXIS = 2**16 - 1


def short_mean(
    emit: Emitter, x: Node, axes: tuple[int, ...], zero_point: int, step: float, result: Encoding
) -> Node | None:
    """The sum of x times `step`, in some shape, or None if the axes do not suit.

    Each run of neighbouring axes is a window across [before, run, after], from the last run to the first. A depthwise
    layer takes int8 to a mean with 7 more bits, and AVG_POOL2D goes on in int16.
    """
    long = [axis for axis in range(x.rank) if x.shape[axis] > 1]
    runs = [list(run) for reduced, run in groupby(long, axes.__contains__) if reduced]
    images, size = [], x.type.size
    for run in reversed(runs):
        before, length = math.prod(x.shape[: run[0]]), math.prod(x.shape[axis] for axis in run)
        size //= length
        images.append((1, before, length, size // before))
    if not images or any(image[2] > _LONGEST or max(image) > _LONGEST_AXIS for image in images):
        return None
    channels = images[0][3]
    if channels == 1 or (x.dtype is I8 and channels > min(_MOST_CHANNELS, x.type.size // _FEWEST_ROWS)):
        return None

    for image in images:
        x, (*_, length, channels) = emit.reshape(x, image), image
        if x.dtype is not I8:
            x, step = emit.add(tosa.AvgPool2d((1, length)), x), step * length
        elif len(images) == 1:
            return convolve(emit, x, zero_point, Filter.summing(channels, Window((1, length)), step), result)
        else:
            finer = Encoding.per_tensor(Codes.full(16), 2**-7)
            x = convolve(emit, x, zero_point, Filter.summing(channels, Window((1, length)), 1 / length), finer)
            step *= length / 128
    return emit.encode(x, step, result)
