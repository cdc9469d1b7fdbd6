"""Lookup tables: 256 entries for an 8-bit index, or 513 that a 16-bit index interpolates between.

A 16-bit table has an entry, a knot, at every 128th index. Samples of a curved function all err to one side, so the
entries are fitted instead: each is moved until the largest error in the two cells beside it stops falling.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from requant.numerics.encoding import Array, Encoding

LOWEST, HIGHEST = -(2**15), 2**15 - 1
CELL = 128
KNOTS = np.arange(LOWEST, HIGHEST + 2, CELL)

# The moves that a knot tries, as parts of the error beside it. The least move is one step.
_MOVES = 1 / 2, 1 / 4, 1 / 4, 1 / 8, 1 / 16, 0


def ideal_codes(real: Array, to: Encoding) -> Array:
    """A function's values along its input, as codes that are saturated but not rounded.

    Where it is undefined it keeps its nearest defined value, as if the input had saturated there.
    """
    defined = np.flatnonzero(~np.isnan(real))
    if not len(defined):
        return np.full(len(real), float(to.zero_point))
    nearest = defined[np.searchsorted((defined[1:] + defined[:-1]) / 2, np.arange(len(real)))]
    with np.errstate(over="ignore"):
        codes: Array = np.clip(real[nearest] / to.scale + to.zero_point, to.codes.low, to.codes.high)
    return codes


def interpolate(entries: Array, index: Array) -> Array:
    """What TABLE gives once it is rounded to 16 bits, ties up."""
    cell, part = (index - LOWEST) >> 7, index & (CELL - 1)
    found: Array = entries[cell] + ((np.diff(entries)[cell] * part + CELL // 2) >> 7)
    return found


def tabulate(function: Callable[[Array], Array], first: int, last: int) -> Array:
    """The entries for a function of the indices from `first` to `last`."""
    index = np.arange(first, last + 1)
    wanted = function(index)
    return fit(sample(index, wanted), index, wanted)


def sample(index: Array, wanted: Array) -> Array:
    """Entries that join the points (index, wanted), which are in order, and stay level beyond their cells."""
    entries = np.interp(KNOTS, index, wanted)
    cell, part = divmod(int(index[-1]) - LOWEST, CELL)
    if part:
        entries[cell + 1 :] = entries[cell] + (wanted[-1] - entries[cell]) * CELL / part
    return np.rint(entries).clip(LOWEST, HIGHEST).astype(np.int64)


def fit(
    entries: Array, index: Array, wanted: Array, bounds: tuple[int, int] = (LOWEST, HIGHEST), *, quick: bool = False
) -> Array:
    """`entries`, moved to lower the largest error at the points (index, wanted). Saturated entries stay so.

    `quick` makes the first move alone.
    """
    cells, starts = np.unique((index - LOWEST) >> 7, return_index=True)
    lengths, parts = np.diff(starts, append=len(index)), (index & (CELL - 1)).astype(np.int32)

    def beside(per_point: Array, join: np.ufunc) -> Array:
        """Joined over the cell before each knot, and over the cell after it."""
        per_cell = np.zeros(len(KNOTS) + 1)
        per_cell[cells + 1] = join.reduceat(per_point, starts)
        return np.stack([per_cell[:-1], per_cell[1:]])

    def error(candidate: Array) -> Array:
        # As `interpolate`, but faster where the points are in order. A slope of 17 bits times 7 bits fits int32.
        lines = np.array([candidate[cells] * CELL + CELL // 2, np.diff(candidate)[cells]], np.int32)
        firsts, slopes = np.repeat(lines, lengths, axis=1)
        missed = wanted - ((firsts + slopes * parts) >> 7)
        worst: Array = beside(np.abs(missed, out=missed), np.maximum).max(0)
        return worst

    # Centre the error of each cell. Where a knot's two cells disagree, the smaller correction is the safe one.
    residual = wanted - np.interp(index, KNOTS, entries)
    middles = (beside(residual, np.maximum) + beside(residual, np.minimum)) / 2
    free = (bounds[0] < entries) & (entries < bounds[1])
    entries = np.clip(entries + free * np.rint(np.median([*middles, 0 * entries], axis=0)).astype(np.int64), *bounds)

    for part in () if quick else _MOVES:
        for parity in (0, 1):  # Every other knot has cells of its own, so they all move at once.
            least = error(entries)
            move = np.maximum(np.rint(least * part), 1).astype(np.int64) * free * (np.arange(len(KNOTS)) % 2 == parity)
            for candidate in (np.clip(entries + move, *bounds), np.clip(entries - move, *bounds)):
                reached = error(candidate)
                entries = np.where((reached < least) & (move > 0), candidate, entries)
                least = np.minimum(least, reached)
    return limit_steps(entries, int(cells[len(cells) // 2]))


def limit_steps(entries: Array, anchor: int) -> Array:
    """TOSA wants neighbouring entries to differ by an int16. Those further from entry `anchor` give way."""
    if np.abs(np.diff(entries)).max() <= HIGHEST:
        return entries
    limited = entries.tolist()
    for knot in (*range(anchor + 1, len(limited)), *range(anchor - 1, -1, -1)):
        inner = limited[knot - 1 if knot > anchor else knot + 1]
        limited[knot] = min(max(limited[knot], inner - HIGHEST), inner + HIGHEST)
    return np.array(limited)
