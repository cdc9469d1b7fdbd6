"""Any function of a quantized tensor, as a Gather from a table that its codes index."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from requant.ir import DType
from requant.numerics.encoding import Array, Codes, Encoding
from requant.targets.onnx.writer import Tensor, Writer, unsigned

_BYTE, _WORD = Codes.full(8, signed=False), Codes.full(16, signed=False)
_LARGEST_TABLE = 1 << 16


def look_up(w: Writer, x: Tensor, function: Callable[[Array], Array], encoding: Encoding | None) -> Tensor:
    """`function` gets every number that `x` can hold. Where it is undefined, it takes its neighbours' values."""
    index, grid = _index(w, x)
    values = function(grid)
    if values.dtype.kind != "f":
        return w.select("Gather", w.constant(values), index)
    values = values.clip(*(encoding.range if encoding else (np.finfo(np.float32).min, np.finfo(np.float32).max)))
    order = np.argsort(grid, kind="stable")
    defined = order[~np.isnan(values[order])]
    filled = np.interp(grid, grid[defined], values[defined]) if len(defined) else 0.0
    return w.select("Gather", w.real(np.where(np.isnan(values), filled, values), encoding), index)


def look_up_integers(w: Writer, x: Tensor, encoding: Encoding) -> Tensor:
    """int32 numbers as real ones. The HTP's own cast goes through fp16, which holds integers only up to 2,048."""
    smallest, largest = (bound // 2 for bound in DType.INT32.bounds)
    low, high = max(math.floor(encoding.range[0]), smallest), min(math.ceil(encoding.range[1]), largest - 1)
    step = (high - low) // _LARGEST_TABLE + 1
    for kind, number in ("Max", low), ("Min", high), ("Sub", low), ("Div", step):
        x = w.emit(kind, x, _int32(w, number))
    return w.select("Gather", w.real(np.arange(low, high + 1, step) + (step - 1) / 2, encoding), x)


def _index(w: Writer, x: Tensor) -> tuple[Tensor, Array]:
    """An int32 index for each element, and the real number for which each index stands."""
    assert x.encoding is not None
    if w.chip is None or x.encoding.bits == 8:
        return w.cast(x.codes, DType.INT32), _grid(x.encoding)

    # The HTP casts only bytes to indices. So x is rounded to a byte, and what is left over to a second one.
    # That spans two coarse steps, since the first rounding may be one off: together they keep 15 bits.
    coarse = unsigned(8, *x.encoding.range)
    fine = Encoding.per_tensor(_BYTE, coarse.scale / 128, 128)
    high = w.cast(w.convert(x, coarse).codes, DType.INT32)
    rounded = w.select("Gather", w.real(_grid(coarse), _widened(coarse)), high)
    low = w.cast(w.convert(w.apply("Sub", x, rounded, to=_widened(fine)), fine).codes, DType.INT32)
    index = w.emit("Add", w.emit("Mul", high, _int32(w, 256)), low)
    return index, (_grid(coarse)[:, None] + _grid(fine)).ravel()


def _grid(encoding: Encoding) -> Array:
    return (np.arange(1 << encoding.bits) - encoding.zero_point) * encoding.scale


def _widened(byte: Encoding) -> Encoding:
    return Encoding.per_tensor(_WORD, byte.scale / 256, byte.zero_point * 256)


def _int32(w: Writer, number: int) -> Tensor:
    return w.constant(np.array(number, np.int32))
