"""What the CPU copies in a call, to carry state to the next."""

from __future__ import annotations

import math

import numpy as np

from requant.manifest import Manifest, Shape, State
from requant.report.data import StateCopies


def state_copies(manifest: Manifest) -> StateCopies | None:
    """Of the entry that copies the most, in the format "c"."""
    calls = [_copies(view) for view in manifest.views.values() if view.state]
    return max(calls, key=lambda call: call.copied_bytes, default=None)


def _copies(view: Manifest) -> StateCopies:
    lines = [(state, line) for state in view.state for line in state.lines]
    others = [state for state in view.state if not state.lines]
    return StateCopies(
        delay_lines=len(lines),
        history_bytes=sum(_bytes(x, line.shape) for x, line in lines),
        read_bytes=sum(_bytes(x, x.reader(line).shape) for x, line in lines),
        new_bytes=sum(_bytes(x, x.writer(line).shape) for x, line in lines),
        other_bytes=sum(_bytes(x, x.shape) for x in others for end in (x.name, x.output) if end is not None),
    )


def _bytes(state: State, shape: Shape) -> int:
    return math.prod(map(int, shape)) * np.dtype(state.dtype).itemsize
