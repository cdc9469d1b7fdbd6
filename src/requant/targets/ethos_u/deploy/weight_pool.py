"""The weights of several command streams in one block, with what Vela encoded alike for them stored once."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream import Interpreter, StreamError, StreamProgram
from requant.targets.ethos_u.stream.commands import Commands
from requant.targets.ethos_u.stream.memory import WEIGHTS, Accesses
from requant.targets.ethos_u.vela import CACHE_LINE

_ALIGNMENT = 16  # A piece keeps its address modulo this.


@dataclass(frozen=True)
class Placed:
    """A stream, and the part of the pool that is its region of weights."""

    commands: bytes
    offset: int
    size: int


class WeightPool:
    def __init__(self) -> None:
        self.data = b""
        self._whole: dict[bytes, int] = {}
        self._pieces: dict[bytes, int] = {}

    def add(self, program: StreamProgram, sample: Mapping[str, Array] | None) -> Placed:
        """With a `sample` of its inputs, the stream may be pointed at pieces of others' weights, and they at its."""
        weights = program.weights
        if weights not in self._whole:
            reads = None if sample is None else _Reads.of(program, sample)
            pieces = {start: weights[start:stop] for start, stop in (reads.ranges if reads else ())}
            if reads and sample is not None and (placed := self._among_others(program, sample, reads, pieces)):
                return placed
            self.data += bytes(-len(self.data) % CACHE_LINE)
            self._whole[weights] = len(self.data)
            self._pieces |= {piece: len(self.data) + start for start, piece in pieces.items()}
            self.data += weights
        return Placed(program.commands, self._whole[weights], len(weights))

    def _among_others(
        self, program: StreamProgram, sample: Mapping[str, Array], reads: _Reads, pieces: Mapping[int, bytes]
    ) -> Placed | None:
        """None unless that saves flash, and the stream then reads the very bytes that it did."""
        if self._pieces.keys().isdisjoint(pieces.values()):
            return None
        data, known, starts = bytearray(self.data), dict(self._pieces), list(pieces)
        for piece in pieces.values():
            if piece not in known:
                data += bytes(-len(data) % _ALIGNMENT)
                known[piece] = len(data)
                data += piece

        def moved(address: int) -> int:
            start = starts[bisect_right(starts, address) - 1]
            return known[pieces[start]] + address - start if 0 <= address - start < len(pieces[start]) else address

        after = replace(program, commands=Commands(program.commands).relocated(WEIGHTS, moved), weights=bytes(data))
        if len(after.commands) + len(data) >= len(program.commands) + len(self.data) + len(program.weights):
            return None
        try:
            if _Reads.of(after, sample).digest != reads.digest:
                return None
        except StreamError:
            return None
        self.data, self._pieces = after.weights, known
        return Placed(after.commands, 0, len(data))


@dataclass(frozen=True)
class _Reads:
    """What a stream reads of its weights. No input changes that: a lookup counts as reading its whole table."""

    ranges: list[tuple[int, int]]
    digest: bytes

    @classmethod
    def of(cls, program: StreamProgram, sample: Mapping[str, Array]) -> _Reads:
        accesses: list[Accesses] = []
        Interpreter(program, log=accesses.append)({name: array[None] for name, array in sample.items()})
        weights, digest, extents = np.frombuffer(program.weights, np.int8)[None], hashlib.sha256(), []
        for spans in ([span for span in each.reads if span.region == WEIGHTS] for each in accesses):
            for span in spans:
                digest.update(span.of(weights).tobytes())
            extents += [span.extent for span in spans if len(span.shape) < 4]
            # The pieces of a feature map can have one base address, so they stay together.
            if maps := [span.extent for span in spans if len(span.shape) == 4]:
                extents.append((min(maps)[0], max(stop for _, stop in maps)))
        return cls(_merged(extents), digest.digest())


def _merged(extents: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    for start, stop in sorted((start - start % _ALIGNMENT, stop) for start, stop in extents):
        if ranges and start < ranges[-1][1]:
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], stop)
        else:
            ranges.append((start, stop))
    return ranges
