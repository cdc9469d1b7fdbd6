"""Find the state that only shifts: each call drops its oldest frames, and appends as many new ones."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Graph, Node
from requant.numerics.encoding import Array
from requant.simplify.support.provenance import ORIGIN, Provenance, reaches

_NEW = -1


@dataclass(frozen=True)
class DelayLine:
    """A part of a state, or all of it."""

    # Each element's index in the flat state, at even strides. The first axis counts frames, the oldest first.
    places: Array
    writes: dict[str, int]  # For each entry, how many frames a call appends.


def find_delay_lines(graph: Graph, state: str) -> list[DelayLine]:
    """The lines that make up the input `state` of a float graph, but for elements that no call changes.

    A part that each call replaces is a line of one frame. The list is empty unless something shifts.
    """
    before = graph.inputs[state]
    afters = {
        entry: view.outputs[pair.output]
        for entry, view in graph.views.items()
        for pair in view.state
        if pair.input == state
    }
    shifting = [after for after in afters.values() if reaches(before, after)]
    if not (before.is_real and before.type.static and shifting):
        return []
    provenance, unchanged = Provenance(graph, [before]), np.arange(before.type.size)
    sources = {
        entry: _sources(provenance, before, afters[entry]) if entry in afters else unchanged for entry in graph.views
    }
    for after in shifting:
        parts = _parts(provenance, before, after)
        lines = [DelayLine(part, {entry: _writes(part, x) for entry, x in sources.items()}) for part in parts]
        if any(len(part) > 1 for part in parts) and _explains(lines, sources):
            return lines
    return []


def strides_of(places: Array) -> tuple[int, ...]:
    """From its first element, the step to the next along each axis."""
    ahead = (places.take(min(1, size - 1), axis).flat[0] for axis, size in enumerate(places.shape))
    return tuple(int(place - places.flat[0]) for place in ahead)


def _sources(provenance: Provenance, before: Node, after: Node) -> Array:
    """For each element of the next state, which of the old one it is. Rounding it a second time changes nothing."""
    names = provenance.of(after).ravel()
    kept = [
        number
        for number, origin in provenance.origins_of(names).items()
        if origin.source is before and all(isinstance(step.op, ops.Pin) for step in origin.steps)
    ]
    return np.where(np.isin(names // ORIGIN, kept), names % ORIGIN, _NEW)


def _parts(provenance: Provenance, before: Node, after: Node) -> list[Array]:
    """A guess at the places of each line: one for each tensor that new elements come from."""
    names, sources = provenance.of(after).ravel(), _sources(provenance, before, after)
    moved = np.flatnonzero((sources != _NEW) & (sources != np.arange(sources.size)))
    moves_to = np.full(sources.size, _NEW)
    moves_to[sources[moved]] = moved
    parts = []
    for number, origin in provenance.origins_of(names[sources == _NEW]).items():
        newest = np.flatnonzero(names // ORIGIN == number)
        newest = newest[np.argsort(names[newest])]
        indices = np.unravel_index(names[newest] % ORIGIN, origin.source.shape or (1,))
        shape = [size for along in indices if (size := len(np.unique(along))) > 1]
        parts.append(_with_history(newest.reshape(shape if math.prod(shape) == newest.size else -1), moves_to, before))
    return parts


def _with_history(newest: Array, moves_to: Array, state: Node) -> Array:
    """The places that the elements at `newest` pass in later calls, and their own."""
    count, reached = 0, newest.ravel()
    while reached.size:
        count, reached = count + reached.size, moves_to[reached][moves_to[reached] != _NEW]
    if count == newest.size:
        return newest[None]
    first = newest[moves_to[newest] != _NEW].flat[0]
    shift, strides = int(first - moves_to[first]), strides_of(newest)
    # An axis of the new elements that spans the shift is time, unless the state has an axis of its own for that.
    spans = [axis for axis, size in enumerate(newest.shape) if abs(strides[axis] * size) == abs(shift)]
    own_axis = any(math.prod(state.shape[axis + 1 :]) == abs(shift) for axis in range(state.rank))
    if spans and not (own_axis and count % newest.size == 0):
        frames = np.moveaxis(newest, spans[0], 0)[:: np.sign(shift * strides[spans[0]])]
    else:
        frames = newest[None]
    ages = np.arange(count // frames[0].size)[::-1]
    return np.asarray(np.add.outer(-ages * (shift // len(frames)), frames[-1]))


def _writes(places: Array, sources: Array) -> int:
    return int((sources.take(places, mode="clip").reshape(len(places), -1) == _NEW).any(1).sum())


def _explains(lines: list[DelayLine], sources: dict[str, Array]) -> bool:
    """Whether shifting the lines is all that each entry does to the state."""
    places, size = np.concatenate([line.places.ravel() for line in lines]), len(next(iter(sources.values())))
    if places.min() < 0 or places.max() >= size or len(np.unique(places)) < places.size:
        return False
    for line in lines:
        offsets = np.tensordot(strides_of(line.places), np.indices(line.places.shape), 1)
        if not np.array_equal(line.places, line.places.flat[0] + offsets):
            return False
    for entry, actual in sources.items():
        expected = np.arange(size)
        for line in lines:
            kept = len(line.places) - line.writes[entry]
            expected[line.places[:kept]], expected[line.places[kept:]] = line.places[line.writes[entry] :], _NEW
        if not np.array_equal(expected, actual):
            return False
    return True
