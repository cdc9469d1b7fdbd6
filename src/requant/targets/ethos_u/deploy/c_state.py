"""The C that keeps state between calls: plain buffers end to end, and then a ring for each delay line.

A ring is the index of its oldest frame, and then the line's elements, turned along its axis by that many frames.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from requant.manifest import RING_POSITION_BYTES, DelayLine
from requant.targets.ethos_u.deploy.arena import Layout
from requant.targets.ethos_u.deploy.image import Buffer


class StateMemory:
    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self._offsets: dict[str, int] = {}
        self.size = 0
        self.reset: list[str] = []  # Statements.
        self.initial = b""  # The starting values that are not one byte repeated.
        distinct = {x.name: x for x in buffers}.values()
        self.plain = {x.name: x.initial for x in distinct if x.line is None}
        self.has_rings = len(self.plain) < len(distinct)
        for buffer in sorted(distinct, key=lambda x: x.line is not None):
            self._offsets[buffer.name] = self.size
            if buffer.line:
                self._append(bytes(RING_POSITION_BYTES))
            self._append(buffer.initial.tobytes())

    def _append(self, data: bytes) -> None:
        if len(set(data)) == 1:
            self.reset.append(f"memset(state + {self.size}u, {data[0]}, {len(data)}u);")
        else:
            self.reset.append(f"memcpy(state + {self.size}u, initial_state + {len(self.initial)}u, {len(data)}u);")
            self.initial += data
        self.size += len(data)

    def loads(self, buffers: Iterable[Buffer], layout: Layout) -> Iterator[str]:
        for buffer in buffers:
            if (x := buffer.input) is None:
                continue
            if (line := buffer.line) is None:
                yield f"memcpy(arena + {layout.offset(x)}u, state + {self._offsets[buffer.name]}u, {x.nbytes}u);"
                continue
            ring, size, at = self._ring(buffer, line), _frame_bytes(buffer, line), layout.offset(x)
            pitch = len(line.reads) * size
            for first, step, count in _progressions(line.reads):
                if step == 1:
                    yield f"read_frames({ring}, {first}u, {count}u, arena + {at}u, {pitch}u);"
                else:
                    frame = f"{first}u {'+' if step > 0 else '-'} i * {abs(step)}u"
                    yield f"for (size_t i = 0; i < {count}u; ++i) {{"
                    yield f"    read_frames({ring}, {frame}, 1u, arena + {at}u + i * {size}u, {pitch}u);"
                    yield "}"
                at += count * size

    def stores(self, buffers: Iterable[Buffer], layout: Layout) -> Iterator[str]:
        for buffer in buffers:
            if (x := buffer.output) is None:
                continue
            if (line := buffer.line) is None:
                yield f"memcpy(state + {self._offsets[buffer.name]}u, arena + {layout.offset(x)}u, {x.nbytes}u);"
            else:
                yield f"append_frames({self._ring(buffer, line)}, {line.writes}u, arena + {layout.offset(x)}u);"

    def _ring(self, buffer: Buffer, line: DelayLine) -> str:
        rows = math.prod(line.shape[: line.axis])
        return f"state + {self._offsets[buffer.name]}u, {rows}u, {line.frames}u, {_frame_bytes(buffer, line)}u"


def _frame_bytes(buffer: Buffer, line: DelayLine) -> int:
    """In one row."""
    return math.prod(line.shape[line.axis + 1 :]) * buffer.initial.itemsize


def _progressions(frames: Sequence[int]) -> list[tuple[int, int, int]]:
    """(first, step, count) for each stretch of evenly spaced frames."""
    found: list[tuple[int, int, int]] = []
    for frame in frames:
        first, step, count = found[-1] if found else (frame, 0, 0)
        if count == 1 or (count and frame == first + step * count):
            found[-1] = first, (frame - first) // count, count + 1
        else:
            found.append((frame, 1, 1))
    return found
