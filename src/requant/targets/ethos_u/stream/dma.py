"""Transfers of up to three dimensions. Ethos-U85 can look up the source's rows by int32 indices."""

from __future__ import annotations

import numpy as np

from requant.targets.ethos_u.stream.commands import Registers, StreamError
from requant.targets.ethos_u.stream.memory import INTERNAL, Memory, Span

_INDEXED = 11  # The bit.


def transfer(registers: Registers, memory: Memory) -> None:
    u85 = registers.hardware.u85
    axes = max(registers.bits(f"DMA_{side}_REGION", 9, 2) for side in ("SRC", "DST"))
    if axes > 2 or registers.bits("DMA_DST_REGION", _INDEXED) or (axes > 1 and not u85):
        raise StreamError("it has an unknown mode")
    planes, rows = (registers[f"DMA_SIZE{axis}"] if axis < axes else 1 for axis in (1, 0))
    length = registers.address("DMA_LEN")
    if min(planes, rows, length) < 1:
        raise StreamError("it moves no bytes")

    def span(side: str) -> Span:
        region = f"DMA_{side}_REGION"
        if u85:
            strides = [registers.address(f"DMA_{side}_STRIDE{axis}") if axis < axes else 0 for axis in (1, 0)]
        else:
            strides = [0, length + (registers.address("DMA_SKIP0") if registers.bits(region, 9, 2) else 0)]
        number = INTERNAL if registers.bits(region, 8) else registers.bits(region, 0, 3)
        return Span(number, registers.address(f"DMA_{side}"), (planes, rows, length), (*strides, 1))

    source, target = span("SRC"), span("DST")
    if not registers.bits("DMA_SRC_REGION", _INDEXED):
        memory.copy(source, target)
        return
    if axes > 1:
        raise StreamError("it looks up rows in three dimensions")
    place = Span(registers["DMA_IDX_REGION"], registers.address("DMA_IDX"), (rows,), (4,), np.dtype("<i4"))
    indices, count = memory.read(place), registers.bits("DMA_IDX_MAX", 0, 31) + 1
    if indices.min() < 0 or indices.max() >= count:
        raise StreamError(f"it looks up a row outside 0 to {count - 1:,}")
    strides = registers.address("DMA_SRC_STRIDE0"), 1
    table = memory.read(Span(source.region, source.address, (count, length), strides))
    memory.write(target, table[np.arange(len(table))[:, None], indices][:, None])
