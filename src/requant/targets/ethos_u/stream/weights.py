"""A layer's weights, biases and scales, read from wherever its registers point."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream.commands import Registers, StreamError
from requant.targets.ethos_u.stream.memory import Memory, Span
from requant.targets.ethos_u.stream.weight_order import Layout, orders

_RECORD = 10  # The bytes of one channel's bias, multiplier and shift.
_MOST_CACHED = 1 << 24  # Weights.
Value = TypeVar("Value")


class WeightReader:
    """It keeps the latest results, since each stripe of a cascade reads the same weights and blocks repeat."""

    def __init__(self) -> None:
        self._cache: dict[Hashable, object] = {}
        self._cached = 0

    def __call__(self, registers: Registers, memory: Memory, layout: Layout) -> Array:
        """[outputs, rows, columns, inputs], as int16."""
        count = math.prod(layout.shape)
        order = self._remembered(layout, 2 * count, lambda: orders(layout))
        streams = [_stream(registers, memory, "WEIGHT", index) for index in range(len(order))]
        key = layout, *(stream.tobytes() for stream in streams)
        return self._remembered(key, count, lambda: _unpacked(layout, order, streams))

    def _remembered(self, key: Hashable, size: int, make: Callable[[], Value]) -> Value:
        if key not in self._cache:
            if self._cached + size > _MOST_CACHED:
                self._cache, self._cached = {}, 0
            self._cache[key], self._cached = make(), self._cached + size
        return self._cache[key]  # type: ignore[return-value]


def _unpacked(layout: Layout, order: list[Array], streams: list[Array]) -> Array:
    from requant.targets.ethos_u.stream.codec import decode_fast, decode_standard  # numba is slow to import.

    weights = np.zeros(math.prod(layout.shape) + 1, np.int16)
    nonzero = 0
    for indices, stream in zip(order, streams, strict=True):
        weights[indices] = decoded = (decode_fast if layout.fast else decode_standard)(stream, len(indices))
        nonzero += np.count_nonzero(decoded)
    if nonzero != np.count_nonzero(weights[:-1]):
        raise StreamError("its weights are padded with other numbers than zero")
    return weights[:-1].reshape(layout.shape)


def _stream(registers: Registers, memory: Memory, kind: str, index: int) -> Array:
    """It comes from flash, directly or by DMA, so all samples have the same."""
    length = registers.bits(f"{kind}{index}_LENGTH", 0, 32)
    span = Span(registers[f"{kind}_REGION"], registers.address(f"{kind}{index}_BASE"), (length,))
    return np.asarray(memory.read(span)[0])


def channel_scales(registers: Registers, memory: Memory, depth: int) -> tuple[Array, Array, Array]:
    """Each output's bias, multiplier and shift."""
    u85 = registers.hardware.u85
    cores = 1 if u85 else min(registers.hardware.weight_streams, depth)
    records = np.empty((depth, _RECORD), np.uint8)
    for core in range(cores):
        stream, own = _stream(registers, memory, "SCALE", core), records[core::cores]
        if len(stream) < own.size:
            raise StreamError(f"it needs the scales of {len(own):,} channels, and has {len(stream):,} bytes of them")
        own[...] = stream[: own.size].view(np.uint8).reshape(own.shape)
    bias_end, multiplier_end = (6 if registers.bits("ACC_FORMAT", 0, 2) else 4, 8) if u85 else (5, 9)
    biases, multipliers = (
        field.astype(np.int64) @ 256 ** np.arange(field.shape[1])
        for field in (records[:, :bias_end], records[:, bias_end:multiplier_end])
    )
    spare = 64 - 8 * bias_end
    return biases << spare >> spare, multipliers, records[:, multiplier_end].astype(np.int64) & 63
