"""Any function of a 16-bit code, as the fewest interpolated tables that follow it.

One table on the code itself is free on the chip, and is used if it is good. Next comes one table stretched over the
codes that matter. Where that is poor, or the function jumps, the codes are cut into pieces with a table each. A table
is level outside its piece, so their sum less a constant is the function. A piece of 512 codes has a knot for each and
is exact, so every function can be covered. A piece may instead be indexed by the number of a step of a staircase, or by
the place within that step, which covers any number of evenly spaced jumps or periods at once.

Every table is checked at every code, in the integer arithmetic that will run it.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from requant.numerics.encoding import Array
from requant.numerics.fixed_point import multiplier_and_shift
from requant.numerics.tables import CELL, HIGHEST, LOWEST, fit, interpolate, limit_steps, sample

CODES = np.arange(LOWEST, HIGHEST + 1)

# Largest errors, in steps of a 16-bit result.
_GOOD = 2.75  # Worth no further pass over the tensor.
_FAIR = 7.0  # What a continuous function keeps to, once it costs a pass of its own.
_POOR = 32.0  # Worth several tables in place of a free one.
_SHORTEST = 254  # This many codes fall on every other knot, so even a jump over the whole range fits.

Span = tuple[int, int]  # A first and a last code.


@dataclass(frozen=True, eq=False)
class Staircase:
    """A hint: the function may depend only on `steps`, which rises by `slope` a code, or only on the way up a step."""

    slope: float
    steps: Array


@dataclass(frozen=True, eq=False)
class Problem:
    """`wanted` is the result at each code, saturated to `bounds` and not rounded. `slack` widens each tolerance."""

    wanted: Array
    domain: Span
    bounds: tuple[int, int] = LOWEST, HIGHEST
    slack: float = 1.0
    staircases: tuple[Staircase, ...] = ()

    @property
    def key(self) -> Hashable:
        """Equal for equal problems, and without their large arrays."""
        slopes = tuple(staircase.slope for staircase in self.staircases)
        return hashlib.sha256(self.wanted.tobytes()).digest(), self.domain, self.bounds, self.slack, slopes


@dataclass(frozen=True)
class Fold:
    """code * ratio + offset, rounded at `fraction` bits: the whole part, or with `rest` what that leaves."""

    ratio: float
    offset: int
    fraction: int
    rest: bool

    def __call__(self, codes: Array) -> Array:
        fixed = _rescaled(codes, self.ratio) + self.offset
        whole = (fixed + (1 << (self.fraction - 1))) >> self.fraction
        return fixed - (whole << self.fraction) if self.rest else whole


@dataclass(frozen=True, eq=False)
class Piece:
    """A table on (u - centre) * ratio, saturated. u is the code, or the fold of the code clamped to `span`."""

    entries: Array
    span: Span
    centre: int = 0
    ratio: float = 1.0
    fold: Fold | None = None

    def index(self, codes: Array) -> Array:
        variable = self.fold(codes.clip(*self.span)) if self.fold else codes
        return _rescaled(variable - self.centre, self.ratio).clip(LOWEST, HIGHEST)

    def __call__(self, codes: Array) -> Array:
        return interpolate(self.entries, self.index(codes))


@dataclass(frozen=True)
class Approximation:
    """The sum of the pieces, less `offset`. `error` is the largest over the domain."""

    pieces: tuple[Piece, ...]
    offset: int
    error: float


def approximate(problem: Problem) -> Approximation:
    """A graph is lowered several times, and an unrolled layer has hundreds of tables, so the results are kept."""
    if not (kept := _kept(problem.key)):
        kept.append(_approximated(problem))
    return kept[0]


@lru_cache(maxsize=2048)
def _kept(key: Hashable) -> list[Approximation]:
    return []


def _approximated(problem: Problem) -> Approximation:
    jumps = _jumps(problem)
    span = (LOWEST, HIGHEST) if jumps else _reach(problem)
    if not jumps:
        best = plain = _checked(problem, [_fitted(problem, Piece(np.empty(0), (LOWEST, HIGHEST)))])
        for window in dict.fromkeys([(LOWEST, HIGHEST), span]):
            if best.error > _GOOD * problem.slack:
                stretched = _checked(problem, [_fitted(problem, _stretched(problem, window))])
                best = stretched if stretched.error < best.error / 1.5 else best
        if best.error <= (_POOR if best is plain else _FAIR) * problem.slack:
            return best
    return _checked(problem, _cover(replace(problem, domain=span), (_GOOD if jumps else _FAIR) * problem.slack))


def _rescaled(values: Array, ratio: float) -> Array:
    (multiplier,), (shift,) = multiplier_and_shift(ratio)
    scaled: Array = (values * multiplier + (1 << (shift - 1))) >> shift
    return scaled


def _over(values: Array, span: Span) -> Array:
    return values[span[0] - LOWEST : span[1] - LOWEST + 1]


def _jumps(problem: Problem) -> bool:
    """Whether some rise in the domain is far larger than those two codes away."""
    rises = np.pad(np.abs(np.diff(_over(problem.wanted, problem.domain))), 2)
    return bool((rises[2:-2] > problem.slack + 4 * np.maximum(rises[:-4], rises[4:])).any())


def _reach(problem: Problem) -> Span:
    """The domain and a margin, which ends early where the result saturates: a pole may lie beyond."""
    first, last = problem.domain
    margin = (last - first) // 16 + 1
    saturated = CODES[(problem.wanted <= problem.bounds[0]) | (problem.wanted >= problem.bounds[1])]
    return (
        int(saturated[saturated <= first].max(initial=max(first - margin, LOWEST))),
        int(saturated[saturated >= last].min(initial=min(last + margin, HIGHEST))),
    )


def _stretched(problem: Problem, span: Span, fold: Fold | None = None) -> Piece:
    """A piece, as yet without entries, whose index saturates just where the result stops changing."""
    variable, wanted = _over(CODES, span), _over(problem.wanted, span)
    if fold:
        order = np.argsort(variable := fold(variable), kind="stable")
        variable, wanted = variable[order], wanted[order]
    rounded = np.rint(wanted)
    changes = np.flatnonzero(rounded[1:] != rounded[:-1])
    start, stop = (changes[0], changes[-1] + 1) if len(changes) else (0, 0)
    low, high = int(variable[start]), int(variable[stop])
    if fold or high - low < 2 * 256:
        # Up to 512 values each fall on a knot.
        half = 128 if high - low < 2 * 128 else max((high - low + 1) // 2, 256)
        return Piece(np.empty(0), span, low + half, -LOWEST / half, fold)
    # The centre is whole, so only the steeper end is met exactly. If the result saturates there, that is between codes.
    half = (high - low) // 2
    ends = (wanted[start : start + 3], low + half), (wanted[stop::-1][:3], high - half)
    edge, centre = max(ends, key=lambda end: abs(end[0][-1] - end[0][0]))
    outer, inner = abs(edge[1] - edge[0]), abs(edge[-1] - edge[1])
    short = 1 - outer / inner if edge[0] in problem.bounds and outer < inner else 0
    return Piece(np.empty(0), span, centre, float(-LOWEST / (half - short)))


def _fitted(problem: Problem, piece: Piece, *, quick: bool = False) -> Piece:
    """Sampled over the whole piece, then fitted over its part of the domain."""
    codes = _over(CODES, piece.span)
    index = piece.index(codes)
    order = np.argsort(index, kind="stable")
    codes, index, wanted = codes[order], index[order], _over(problem.wanted, piece.span)[order]
    counts = (problem.domain[0] <= codes) & (codes <= problem.domain[1])
    entries = fit(sample(index, wanted), index[counts], wanted[counts], problem.bounds, quick=quick)
    return replace(piece, entries=entries)


def _checked(problem: Problem, pieces: list[Piece]) -> Approximation:
    codes = _over(CODES, problem.domain)
    offset = sum(int(piece(np.array(LOWEST))) for piece in pieces[1:])
    result = (sum((piece(codes) for piece in pieces), np.array(-offset))).clip(*problem.bounds)
    return Approximation(tuple(pieces), offset, float(np.abs(result - _over(problem.wanted, problem.domain)).max()))


def _cover(problem: Problem, tolerance: float) -> list[Piece]:
    """From the first code of the domain on, each piece is the longest that keeps to the tolerance."""

    def passes(span: Span, fold: Fold | None = None) -> bool:
        piece = _fitted(problem, _stretched(problem, span, fold), quick=True)
        return bool(np.abs(piece(_over(CODES, span)) - _over(problem.wanted, span)).max() <= tolerance)

    def longest(first: int, last: int) -> tuple[Span, Fold | None]:
        folds = (found for staircase in problem.staircases for found in _folds(staircase, (first, last)))
        folded = next((found for found in folds if found[0][1] - first > 4 * CELL and passes(*found)), None)
        good, bad = min(_SHORTEST, last - first), last - first
        if folded and folded[0][1] == last:
            return folded
        if passes((first, last)):
            good = bad
        while bad > 1.03 * good:
            length = round(math.sqrt(good * bad))
            good, bad = (length, bad) if passes((first, first + length)) else (good, length)
        return folded if folded and folded[0][1] > first + good else ((first, first + good), None)

    pieces: list[Piece] = []
    first, last = problem.domain
    while first < last or not pieces:
        pieces.append(_fitted(problem, _stretched(problem, *longest(first, last))))
        first = pieces[-1].span[1]
    pieces = [piece for piece in pieces if np.ptp(piece.entries)] or pieces[:1]
    for place in range(1, len(pieces)):
        pieces[place] = _starting_at(pieces[place], int(pieces[place - 1](np.array(HIGHEST))), problem.bounds)
    return pieces


def _folds(staircase: Staircase, span: Span) -> list[tuple[Span, Fold]]:
    """Both folds, over as much of the start of `span` as one offset puts every code on its step."""
    fraction = min(14 - math.frexp(staircase.slope)[1], 29)  # Keeps code * ratio within 2**29.
    if fraction < 1:
        return []
    ratio = math.ldexp(staircase.slope, fraction)
    fixed, steps = _rescaled(_over(CODES, span), ratio), _over(staircase.steps, span)
    least = ((steps - steps[0]) << fraction) - fixed - (1 << (fraction - 1))
    lowest, highest = np.maximum.accumulate(least), np.minimum.accumulate(least) + (1 << fraction) - 1
    end = int(np.count_nonzero(lowest <= highest)) - 1
    offset = int(lowest[end]) % (1 << fraction)
    return [((span[0], span[0] + end), Fold(ratio, offset, fraction, rest)) for rest in (False, True)]


def _starting_at(piece: Piece, value: int, bounds: tuple[int, int]) -> Piece:
    """Neighbours must agree where they meet, or the difference would stay in the sum from there on."""
    cell, part = divmod(int(piece.index(np.array(LOWEST))) - LOWEST, CELL)
    entries = piece.entries.copy()
    entries[cell : cell + 1 + (part > 0)] += value - piece(np.array(LOWEST))
    return replace(piece, entries=limit_steps(entries.clip(*bounds), cell))
