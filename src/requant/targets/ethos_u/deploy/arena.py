"""Where an entry's tensors lie in the one arena.

Every command stream has the start of the arena to itself while it runs, with its inputs and outputs in slots that Vela
chose. A tensor lives in such a slot if nothing else needs those bytes meanwhile. Otherwise it is copied in and out.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from requant.manifest import Manifest
from requant.targets.ethos_u.deploy.image import Entry, Image, slots_of
from requant.targets.ethos_u.deploy.steps import Operation, Tensor
from requant.targets.ethos_u.vela import whole_lines
from requant.targets.ethos_u.vela_settings import Ini

_ALIGNMENT = 16
_TICKS = 3  # Of an operation: a stream's inputs are copied in, it runs, and its outputs are copied out.


@dataclass(frozen=True)
class Layout:
    operations: tuple[Operation, ...]  # With the copies. A stream's tensors are in its slots.
    offsets: Mapping[Tensor, int]
    size: int

    def offset(self, tensor: Tensor) -> int:
        return self.offsets[tensor.root]


class _Use(NamedTuple):
    """Bytes from `start` up to `stop`, from the tick `first` through `last`."""

    start: int
    stop: int
    first: int
    last: int
    tensor: Tensor | None = None


def lay_out(entry: Entry) -> Layout:
    ticks: dict[Tensor, list[int]] = defaultdict(list, {x.root: [-1] for x in entry.inputs})
    uses: list[_Use] = []
    slots: dict[Tensor, list[int]] = defaultdict(list)
    for index, operation in enumerate(entry.operations):
        now, is_stream = _TICKS * index + 1, operation.kind == "Stream"
        sides = (operation.inputs, now - is_stream), (operation.outputs, now + is_stream)
        for tensors, tick in sides:
            for x in tensors:
                ticks[x.root].append(tick)
        if is_stream:
            uses.append(_Use(0, whole_lines(operation.attributes["program"].arena_size), now, now))
            for (tensors, tick), places in zip(sides, slots_of(operation), strict=True):
                for x, place in zip(tensors, places, strict=True):
                    uses.append(_Use(place.offset, place.offset + x.nbytes, tick, tick, x.root))
                    slots[x.root].append(place.offset)
    for x in entry.outputs:
        ticks[x.root].append(_TICKS * len(entry.operations))

    offsets = {}
    for x in sorted((x for x in ticks if x.data is None), key=lambda x: (x not in slots, -x.nbytes)):
        first, last = min(ticks[x]), max(ticks[x])
        others = [use for use in uses if use.first <= last and first <= use.last]
        starts = [*slots.get(x, ()), 0, *sorted(use.stop + -use.stop % _ALIGNMENT for use in others)]
        offsets[x] = next(start for start in starts if all(_fits(x, start, use) for use in others))
        uses.append(_Use(offsets[x], offsets[x] + x.nbytes, first, last))
    operations = tuple(step for operation in entry.operations for step in _with_copies(operation, offsets))
    return Layout(operations, offsets, whole_lines(max((use.stop for use in uses), default=1)))


def warn_of_sram(file: str, manifest: Manifest, image: Image, needed: int) -> None:
    """`needed` has the arena and the state. A compile holds only each command stream to max_sram."""
    limit, settings = manifest.tools.get("max_sram"), image.settings
    if limit is None or all(len(entry.operations) == 1 for entry in image.entries.values()):
        return
    memory = Ini(text=settings.config).section("Memory_Mode", settings.memory_mode, "memory_mode")
    constants, arena, cache = (memory.get(f"{use}_mem_area", "Axi0") for use in ("const", "arena", "cache"))
    needed += sum(len(x.commands) + len(x.weights) for x in image.streams.values()) if constants == cache else 0
    if arena == cache and needed > limit:
        warnings.warn(
            f"{file} needs {needed:,} bytes of SRAM, and max_sram was {limit:,}: its arena also holds the host's "
            f"tensors, those that pass between graphs, and any state that is passed whole. "
            f"For a board with {limit:,} bytes, try a lower max_sram.",
            stacklevel=2,
        )


def warn_of_whole_state(file: str, view: Manifest, entry: Entry, needed: int) -> None:
    """For a format that has no rings. `needed` is the memory of all its tensors, but for the fast arena."""
    if any(state.lines for state in view.state) and needed > (counted := stream_arena_size(entry)):
        warnings.warn(
            f"{file} needs an arena of {needed:,} bytes, since the CPU shifts its delay lines whole. The report counts "
            f'an arena of {counted:,}. You also keep the state between calls. The format "c" keeps rings instead.',
            stacklevel=2,
        )


def stream_arena_size(entry: Entry) -> int:
    """The largest arena of the entry's command streams."""
    sizes = (x.attributes["program"].arena_size for x in entry.operations if x.kind == "Stream")
    return whole_lines(max(sizes, default=0))


def _fits(x: Tensor, start: int, use: _Use) -> bool:
    return start + x.nbytes <= use.start or use.stop <= start or (use.tensor, use.start) == (x, start)


def _with_copies(operation: Operation, offsets: dict[Tensor, int]) -> list[Operation]:
    if operation.kind != "Stream":
        return [operation]

    def in_slot(x: Tensor, offset: int) -> Tensor:
        if offsets.get(x.root) == offset:
            return x
        offsets[slot := x.root.like(x.root.shape)] = offset
        return slot

    inputs, outputs = (
        tuple(in_slot(x, place.offset) for x, place in zip(tensors, places, strict=True))
        for tensors, places in zip((operation.inputs, operation.outputs), slots_of(operation), strict=True)
    )
    before = (Operation("Copy", (x.root,), (y,)) for x, y in zip(operation.inputs, inputs, strict=True) if x is not y)
    after = (Operation("Copy", (x,), (y,)) for x, y in zip(outputs, operation.outputs, strict=True) if x is not y)
    return [*before, replace(operation, inputs=inputs, outputs=outputs), *after]
