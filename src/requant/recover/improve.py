"""Try the techniques that mend accuracy, and keep each only where it measures better.

A few samples cannot tell close candidates apart. So a technique that usually wins is kept unless it loses by more than
the measurement's own error, and any other must win by more than that. How much is tried follows from the graph's
size, never from a clock.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from requant.errors import Error
from requant.ir.evaluate import Feed
from requant.quantize.executors import BySample
from requant.quantize.scheme import Scheme
from requant.recover.candidate import Candidate, Effort, PrecisionOf
from requant.recover.evaluator import Judge, Score
from requant.recover.quiet import quiet_samples
from requant.recover.rescale import RANGE_METHODS, RESCALINGS, TOKENS, by_token, rescaled
from requant.recover.rounding import fit, with_rounded
from requant.recover.work import Subset, count, passes
from requant.reset import Reset

__all__ = ["TECHNIQUES", "Candidate", "Judge", "Score", "balance", "known_techniques", "round_weights"]

# The names that `Candidate.applied` can hold. "gptq" includes what "bias" does.
_BALANCING = (*RESCALINGS, TOKENS, *RANGE_METHODS)
_ROUNDINGS = ("gptq", "gptq:quiet", "bias")
TECHNIQUES = (*_BALANCING, *_ROUNDINGS)

# Candidates are compared before their weights are fitted, which leaves about this much of the weights' error.
_ERROR_AFTER_FITTING = 1 / 3
_LEAST_GAIN, _LEAST_PAID_GAIN = 0.1, 1.5  # dB. The second is for a technique that costs time.
_QUIET_ENOUGH_DB, _LEAST_QUIET_GAIN = 25.0, 1.0
_FEWEST_SAMPLES, _MOST_SAMPLES = 32, {"normal": 256, "thorough": 2048}


def balance(
    candidate: Candidate,
    precision_of: PrecisionOf,
    scheme: Scheme,
    fitting: Iterable[Feed | Reset],
    judge: Judge | None,
    *,
    only: Sequence[str] | None = None,
    effort: Effort = "normal",
    thrifty: bool = False,
) -> Candidate:
    """The techniques that change ranges. A graph that changes is calibrated again on `fitting`.

    With `only`, those that it names are applied and nothing is measured. With no judge either, none is.
    If `thrifty`, the candidate is accurate enough, and is not worth slowing down.
    """
    roomy = passes(candidate.graph, effort) >= 4 * count(fitting)

    def apply(start: Candidate, name: str) -> Candidate:
        if name in RANGE_METHODS:
            # The judge's samples made the ranges, so to it a range with no room to spare would always look best.
            policy = replace(start.policy, method=RANGE_METHODS[name], cautious=True)
            return replace(start, policy=policy, applied=(*start.applied, name))
        if name == TOKENS:
            return by_token(start, precision_of, scheme, fitting)
        return rescaled(start, name, precision_of, scheme, fitting, eager=roomy or only is not None)

    if only is not None or judge is None:
        for name in known_techniques(only or ()):
            if name in _BALANCING and name not in candidate.applied:
                candidate = apply(candidate, name)
        return candidate

    if roomy:  # Ranges have seen every sample already, and more of them measure better.
        judge = Judge(candidate.graph, Subset.of(fitting, _FEWEST_SAMPLES, candidate.graph), scheme)
    measure = partial(judge.score, precision_of=precision_of, weight_error=_ERROR_AFTER_FITTING)
    rounds = [["equalize:0.5", "equalize"] if roomy else ["equalize:0.5"], ["smooth"], ["ranges:minmax"] * roomy]
    if effort == "thorough":
        rounds[0] += ["equalize:0.25", "equalize:0.75"]
        rounds[1] += ["smooth:0.5"]
        rounds[2] = list(RANGE_METHODS)
    if not thrifty:
        rounds.insert(1, [TOKENS])
    best, score = candidate, None
    for rivals in rounds:
        start = best
        for name in rivals:
            if (tried := apply(start, name)) is not start:
                score, new = score or measure(best), measure(tried)
                gain, error = new.gain_over(score)
                doubt = 0 if best is start and name not in RANGE_METHODS else error
                if gain > (_LEAST_PAID_GAIN if name == TOKENS else _LEAST_GAIN) + doubt:
                    best, score = tried, new
    return best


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
    """The techniques that choose the weights' codes. The weights' widths must be final.

    They are fitted to `fitting`, so the judge should hold other samples. With neither a judge nor `only`, GPTQ is used.
    """
    plan = candidate.plan(precision_of, scheme)
    most = min(max(passes(candidate.graph, effort), _FEWEST_SAMPLES), _MOST_SAMPLES[effort])
    samples = Subset.of(fitting, most, candidate.graph)

    def apply(name: str) -> Candidate:
        exact_on = quiet_samples(fitting, candidate.graph) if name == "gptq:quiet" else None
        if not (fitted := fit(plan, BySample(plan.graph, samples), feedback=name != "bias", exact_on=exact_on)):
            return candidate
        return replace(candidate, graph=with_rounded(plan, fitted), applied=(*candidate.applied, name))

    if only is not None:
        return next((apply(name) for name in known_techniques(only) if name in _ROUNDINGS), candidate)
    if (best := apply("gptq")) is candidate or judge is None:
        return best
    nearest, score = (judge.score(x, precision_of) for x in (candidate, best))
    gain, error = score.gain_over(nearest)
    if gain <= -error:
        score = judge.score(best := apply("bias"), precision_of)
        gain, error = score.gain_over(nearest)
        best, score = (best, score) if gain > error else (candidate, nearest)
    if score.quiet_sqnr < _QUIET_ENOUGH_DB:  # A bias that suits the loud samples is an offset on the quiet ones.
        rival = apply("gptq:quiet")
        if judge.score(rival, precision_of).quiet_sqnr > max(score.quiet_sqnr, 0.0) + _LEAST_QUIET_GAIN:
            return rival
    return best


def known_techniques(names: Sequence[str]) -> Sequence[str]:
    if unknown := [name for name in names if name not in TECHNIQUES]:
        raise Error(f"The recipe names the technique {unknown[0]!r}. Use one of {', '.join(TECHNIQUES)}.")
    return names
