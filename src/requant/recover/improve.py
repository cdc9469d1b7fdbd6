"""Try the techniques that cost no cycles, and keep each only where it measures better."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from requant.ir.evaluate import Feed
from requant.quantize.scheme import Scheme
from requant.recover.candidate import Candidate, Effort, PrecisionOf
from requant.recover.judge import Judge, Score
from requant.reset import Reset

__all__ = ["Candidate", "Judge", "Score", "balance", "round_weights"]


def balance(
    candidate: Candidate,
    precision_of: PrecisionOf,
    scheme: Scheme,
    fitting: Iterable[Feed | Reset],
    judge: Judge | None,
    *,
    only: Sequence[str] | None = None,
    effort: Effort = "normal",
) -> Candidate:
    """The techniques that change ranges. With `only`, those that it names are applied and nothing is measured."""
    other = replace(
        candidate, policy=replace(candidate.policy, method="minmax"), applied=(*candidate.applied, "ranges:minmax")
    )
    if only is not None or judge is None:
        return other if "ranges:minmax" in (only or ()) else candidate
    gain, error = judge.score(other, precision_of).gain_over(judge.score(candidate, precision_of))
    return other if gain > 2 * error else candidate


def round_weights(
    candidate: Candidate,
    precision_of: PrecisionOf,
    scheme: Scheme,
    fitting: Iterable[Feed | Reset],
    judge: Judge | None,
    *,
    only: Sequence[str] | None = None,
    effort: Effort = "normal",
) -> Candidate:
    """The techniques that choose the weights' codes. Call it last, once the precisions are final."""
    return candidate
