"""A compiled stack machine for elementwise operators.

The machine runs a whole expression over one block of elements at a time, on int64 rows that stay in the first-level
cache. So any chain of operators is fused, by one function with one signature, which numba compiles once and keeps.
Importing this module imports numba.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from requant.numerics.encoding import Array
from requant.targets.tosa.jit import compiled

BLOCK = 512


class Code(IntEnum):
    """An instruction is a code and four numbers. Its operands are on top of the stack, and its result replaces them.

    The codes are declared here because numba renews its cache only when this file changes.
    """

    LOAD = 0  # Tensor.
    CLAMP = 1  # Low, high.
    WRAP = 2  # Bits.
    TABLE8 = 3  # Tensor.
    TABLE16 = 4  # Tensor.
    SCALE = 5  # Input zero point, multiplier, shift, output zero point. For 31-bit multipliers, rounded once.
    SCALE_EACH = 6  # Input zero point, scale32, double_round, output zero point. Pops multipliers and shifts.
    ADD = 7  # Bits that the result must fit.
    SUB = 8  # The same.
    MUL = 9  # Shift.
    MAXIMUM = 10
    MINIMUM = 11


def _as_pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), generate


_pointer = intrinsic(_as_pointer)


@compiled
def _above(value: int, bits: int) -> Any:
    """0 only if 0 <= value < 2^bits. AVX2 has this shift, and none that keeps the sign of 64 bits."""
    return np.int64(np.uint64(value) >> np.uint64(bits))


@compiled
def _product(a: int, b: int) -> Any:
    """Of two values that fit int32, which AVX2 does in one instruction rather than seven."""
    return np.int64(np.int32(a)) * np.int64(np.int32(b))


@compiled
def _copy(source: Array, destination: Array, count: int) -> None:
    for i in range(count):
        destination[i] = source[i]


@compiled
def _load(row: Array, count: int, tensor: Array, first: int) -> None:
    """Element i of the result reads element (i // repeat) % period of a tensor: that is how it broadcasts."""
    address, width, repeat, period = tensor[0], tensor[1], tensor[2], tensor[3]
    place, phase, done = first // repeat % period, first % repeat, 0
    while done < count:
        start = _pointer(address + place * width)
        run = min(count - done, period - place if repeat == 1 else repeat - phase)
        read = run if repeat == 1 else 1
        part = row[done:]
        if width == 1:
            _copy(numba.carray(start, read, np.int8), part, read)
        elif width == 2:
            _copy(numba.carray(start, read, np.int16), part, read)
        elif width == 4:
            _copy(numba.carray(start, read, np.int32), part, read)
        else:
            _copy(numba.carray(start, read, np.int64), part, read)
        if repeat > 1:
            value = part[0]
            for i in range(run):
                part[i] = value
        place, phase, done = (place + read if place + read < period else 0), 0, done + run


@compiled
def _store(row: Array, count: int, tensor: Array, first: int) -> None:
    width = tensor[1]
    start = _pointer(tensor[0] + first * width)
    if width == 1:
        _copy(row, numba.carray(start, count, np.int8), count)
    elif width == 2:
        _copy(row, numba.carray(start, count, np.int16), count)
    elif width == 4:
        _copy(row, numba.carray(start, count, np.int32), count)
    else:
        _copy(row, numba.carray(start, count, np.int64), count)


@compiled
def evaluate(program: Array, tensors: Array, depth: int, start: int, stop: int) -> bool:
    """Write elements `start` to `stop` of the last tensor. False if TOSA leaves any of them undefined.

    A row of `tensors` is (address, bytes per element, repeat, period). The caller keeps those arrays alive.
    A value fits n bits if value + 2^(n-1) has no bit above them, so `bad` gathers every check without a branch.
    """
    stack = np.empty((depth, BLOCK), np.int64)
    bad = 0
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        top = -1
        for step in range(len(program)):
            code, p, q, r, s = program[step, 0], program[step, 1], program[step, 2], program[step, 3], program[step, 4]
            top += 1 if code == Code.LOAD else -2 if code == Code.SCALE_EACH else -1 if code >= Code.ADD else 0
            a = stack[top]
            if code == Code.LOAD:
                _load(a, count, tensors[p], first)
            elif code == Code.CLAMP:
                for i in range(count):
                    a[i] = min(max(a[i], p), q)
            elif code == Code.WRAP:
                for i in range(count):
                    a[i] = (a[i] << (64 - p)) >> (64 - p)
            elif code == Code.TABLE8:
                int8s = numba.carray(_pointer(tensors[p, 0]), 256, np.int8)
                for i in range(count):
                    a[i] = int8s[(a[i] + 128) & 255]
            elif code == Code.TABLE16:
                int16s = numba.carray(_pointer(tensors[p, 0]), 513, np.int16)
                for i in range(count):
                    index = ((a[i] + 32768) >> 7) & 511
                    base = np.int64(int16s[index])
                    a[i] = (base << 7) + (int16s[index + 1] - base) * (a[i] & 127)
            elif code == Code.SCALE:
                half = 1 << (r - 1)
                for i in range(count):
                    value = a[i] - p
                    bad |= _above(value + half, r)
                    a[i] = ((_product(value, q) + half) >> r) + s
            elif code == Code.SCALE_EACH and q and not r:
                multipliers, shifts = stack[top + 1], stack[top + 2]
                for i in range(count):
                    value, shift = a[i] - p, shifts[i]
                    half = 1 << (shift - 1)
                    bad |= _above(value + half, shift)
                    a[i] = ((_product(value, multipliers[i]) + half) >> shift) + s
            elif code == Code.SCALE_EACH:
                multipliers, shifts = stack[top + 1], stack[top + 2]
                for i in range(count):
                    value, shift = a[i] - p, shifts[i]
                    half = 1 << (shift - 1)
                    nudge = (1 << 30 if value >= 0 else -(1 << 30)) if (r != 0) & (shift > 31) else 0
                    scaled = (value * multipliers[i] + half + nudge) >> shift
                    bad |= _above(value + half, shift) if q else _above((scaled + 2**31) | (scaled + s + 2**31), 32)
                    a[i] = scaled + s
            else:
                b = stack[top + 1]
                if code == Code.ADD:
                    for i in range(count):
                        a[i] += b[i]
                        bad |= _above(a[i] + (1 << (p - 1)), p)
                elif code == Code.SUB:
                    for i in range(count):
                        a[i] -= b[i]
                        bad |= _above(a[i] + (1 << (p - 1)), p)
                elif code == Code.MUL and p:
                    for i in range(count):
                        a[i] = ((_product(a[i], b[i]) >> (p - 1)) + 1) >> 1
                        bad |= _above(a[i] + 2**31, 32)
                elif code == Code.MUL:
                    for i in range(count):
                        a[i] = _product(a[i], b[i])
                elif code == Code.MAXIMUM:
                    for i in range(count):
                        a[i] = max(a[i], b[i])
                else:
                    for i in range(count):
                        a[i] = min(a[i], b[i])
        _store(stack[0], count, tensors[-1], first)
    return bad == 0
