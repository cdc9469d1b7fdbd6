"""Delay lines in a format that keeps nothing between calls: the CPU picks from the whole state, and shifts it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from requant.manifest import DelayLine, State
from requant.numerics.encoding import Array
from requant.targets.ethos_u.deploy.steps import INT32, Steps, Tensor


def frames_read(steps: Steps, state: State, whole: Tensor, line: DelayLine) -> Tensor:
    places = state.places(line).take(line.reads, line.axis)
    order = _as_they_lie(places)
    picked = _pick(steps, [whole], places.transpose(order))
    return steps.transpose(picked, np.argsort(order).tolist())


def shifted(steps: Steps, state: State, whole: Tensor, new: Mapping[DelayLine, Tensor]) -> Tensor:
    sources, indices = [whole], np.arange(whole.count)
    for line, frames in new.items():
        older, newest = np.split(places := state.places(line), [line.frames - line.writes], line.axis)
        order, start = _as_they_lie(newest), sum(x.count for x in sources)
        indices[older] = places.take(range(line.writes, line.frames), line.axis)
        indices[newest.transpose(order).ravel()] = np.arange(start, start + frames.count)
        sources.append(steps.transpose(frames, order))
    return _pick(steps, sources, indices.reshape(whole.shape))


def _as_they_lie(places: Array) -> list[int]:
    """The axes in the state's order."""
    return sorted(range(places.ndim), key=lambda axis: -abs(np.diff(places, axis=axis)).max(initial=0))


def _pick(steps: Steps, sources: Sequence[Tensor], indices: Array) -> Tensor:
    """The elements at `indices` of the sources end to end, by one join and one gather with the fewest indices.

    Those are stored in flash. So what repeats in each row is given once, and neighbours move as one block.
    """
    counts = [x.count for x in sources]
    own = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    for rows in _common_divisors(indices.size, *counts):
        joined = np.concatenate([x.reshape(rows, -1) for x in own], 1)
        row, columns = np.divmod(np.argsort(joined.ravel())[indices].reshape(rows, -1), joined.shape[1])
        if (row == np.arange(rows)[:, None]).all() and (columns == columns[0]).all():
            break
    for block in _common_divisors(columns.shape[1], joined.shape[1]):
        starts = columns[0, ::block] // block
        if np.array_equal(np.add.outer(starts * block, np.arange(block)).ravel(), columns[0]):
            break
    x = steps.concat([x.view(shape=(rows, x.count // rows)) for x in sources], 1)
    if not np.array_equal(starts, np.arange(blocks := joined.shape[1] // block)):
        x = steps.gather(x.view(shape=(rows, blocks, block)), steps.constant(starts, INT32), 1)
    return x.view(shape=indices.shape)


def _common_divisors(*numbers: int) -> list[int]:
    """The greatest first."""
    candidates = np.arange(greatest := math.gcd(*numbers), 0, -1)
    return [int(x) for x in candidates[greatest % candidates == 0]]
