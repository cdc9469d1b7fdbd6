"""The chip's view of memory, with every access checked: its bounds, that it reads written bytes, and its waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream.commands import Hardware, StreamError

WEIGHTS, ARENA, FAST_ARENA, INTERNAL = 0, 1, 2, 256  # The regions. A DMA names the last with bit 8.
_NAMES = {WEIGHTS: "the weights", ARENA: "the arena", FAST_ARENA: "the fast arena", INTERNAL: "the table memory"}
_KERNELS_IN_FLIGHT = 2
BYTE = np.dtype(np.int8)


class Span(NamedTuple):
    """Elements at regular strides, in bytes."""

    region: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] = (1,)
    dtype: np.dtype[Any] = BYTE

    @property
    def extent(self) -> tuple[int, int]:
        low, high = self.address, self.address + self.dtype.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            low, high = (low + (size - 1) * stride, high) if stride < 0 else (low, high + (size - 1) * stride)
        return low, high

    def of(self, rows: Array) -> Array:
        """A view of each row of bytes."""
        return np.ndarray((len(rows), *self.shape), self.dtype, rows, self.address, (rows.strides[0], *self.strides))

    def of_flags(self, flags: Array) -> Array:
        """A view in which an element is -1 if each of its bytes is."""
        return np.ndarray(self.shape, f"i{self.dtype.itemsize}", flags, self.address, self.strides)


@dataclass
class Region:
    data: Array  # Bytes, a row for each sample. The weights have one row for all.
    written: Array | None = None  # -1 for each byte that was written; None if all were.

    @classmethod
    def noise(cls, size: int, samples: int) -> Region:
        row = np.frombuffer(np.random.default_rng(size).bytes(size), BYTE)
        return cls(np.tile(row, (samples, 1)), np.zeros(size, BYTE))


@dataclass
class Accesses:
    """Those of one operation, chain of operations or DMA."""

    reads: list[Span] = field(default_factory=list)
    writes: list[Span] = field(default_factory=list)


class Memory:
    def __init__(self, regions: Mapping[int, Region], hardware: Hardware) -> None:
        self._regions = regions
        self.current = Accesses()
        self._kernels: deque[Accesses] = deque(maxlen=_KERNELS_IN_FLIGHT)
        self._transfers: deque[Accesses] = deque(maxlen=hardware.transfers_in_flight)

    def read(self, span: Span) -> Array:
        """A view, with a leading axis of samples."""
        region = self._region(span, "reads")
        if region.written is not None and not (span.of_flags(region.written) == -1).all():
            raise StreamError(f"it reads bytes of {_NAMES[span.region]} that nothing has written")
        self.current.reads.append(span)
        return span.of(region.data)

    def write(self, span: Span, values: Array) -> None:
        region = self._writable(span)
        span.of(region.data)[...] = values
        if region.written is not None:
            span.of_flags(region.written)[...] = -1

    def copy(self, source: Span, target: Span) -> None:
        """Unwritten bytes may be copied, and stay unwritten: Vela rounds a DMA's length up."""
        origin, destination = self._region(source, "reads"), self._writable(target)
        self.current.reads.append(source)
        target.of(destination.data)[...] = source.of(origin.data)
        if destination.written is not None:
            flags = -1 if origin.written is None else source.of_flags(origin.written)
            target.of_flags(destination.written)[...] = flags

    def spoil(self, span: Span) -> None:
        """The chip itself uses these bytes."""
        if (written := self._writable(span).written) is not None:
            span.of_flags(written)[...] = 0

    def overlap(self, firsts: Iterable[Span], seconds: list[Span]) -> bool:
        return any(self._share_a_byte(first, second) for first in firsts for second in seconds)

    def start_kernel(self) -> None:
        """The accesses so far are one operation's. BLOCKDEP orders it against other operations."""
        self._start(self._kernels, self._transfers)

    def start_transfer(self) -> None:
        self._start(self._transfers, [*self._kernels, *self._transfers])

    def wait(self, *, kernels: bool, outstanding: int) -> None:
        queue = self._kernels if kernels else self._transfers
        while len(queue) > outstanding:
            queue.popleft()

    def _start(self, queue: deque[Accesses], running: Iterable[Accesses]) -> None:
        new, self.current = self.current, Accesses()
        for old in running:
            if self.overlap(old.writes, new.reads + new.writes) or self.overlap(old.reads, new.writes):
                raise StreamError("it does not wait for an earlier operation or DMA that uses the same bytes")
        queue.append(new)

    def _share_a_byte(self, first: Span, second: Span) -> bool:
        if self._regions[first.region] is not self._regions[second.region]:
            return False
        (low, high), (other_low, other_high) = first.extent, second.extent
        if high <= other_low or other_high <= low:
            return False
        flags = np.zeros(max(high, other_high), BYTE)
        first.of_flags(flags)[...] = -1
        return bool(second.of_flags(flags).any())

    def _writable(self, span: Span) -> Region:
        if span.region == WEIGHTS:
            raise StreamError("it writes to the weights, which may be in flash")
        region = self._region(span, "writes")
        self.current.writes.append(span)
        return region

    def _region(self, span: Span, verb: str) -> Region:
        if span.region not in self._regions:
            raise StreamError(f"it {verb} region {span.region}, for which the driver gets no address")
        region, (low, high) = self._regions[span.region], span.extent
        if low < 0 or high > (size := region.data.shape[1]):
            raise StreamError(f"it {verb} bytes {low:,} to {high:,} of {_NAMES[span.region]}, which has {size:,}")
        return region
