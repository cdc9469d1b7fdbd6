"""Try the techniques that recover accuracy, and keep each only where it measures better.

A few samples cannot tell close candidates apart. So a technique that usually wins is kept unless it loses by more than
the measurement's own error, and any other must win by more than that. How much is tried follows from the graph's
size, never from a clock.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from requant.data.dataset import Dataset
from requant.errors import Error
from requant.options import Effort
from requant.quantize.calibrated import Calibrated, Precisions
from requant.quantize.executors import BySample
from requant.quantize.scheme import Scheme
from requant.recover.evaluator import Evaluator
from requant.recover.quiet import quiet_samples
from requant.recover.rescale import RANGE_METHODS, RESCALINGS, TOKENS, by_token, rescaled
from requant.recover.rounding import fit, with_rounded
from requant.recover.work import passes

# The names that `Calibrated.applied` can hold. "gptq" includes what "bias" does.
_OF_RANGES = (*RESCALINGS, TOKENS, *RANGE_METHODS)
_ROUNDINGS = ("gptq", "gptq:quiet", "bias")
TECHNIQUES = (*_OF_RANGES, *_ROUNDINGS)

# Candidates are compared before their weights are fitted, which leaves about this much of the weights' error.
_ERROR_AFTER_FITTING = 1 / 3
_LEAST_GAIN, _LEAST_PAID_GAIN = 0.1, 1.5  # dB. The second is for a technique that costs time.
_QUIET_ENOUGH_DB, _LEAST_QUIET_GAIN = 25.0, 1.0
_FEWEST_SAMPLES, _MOST_SAMPLES = 32, {"normal": 256, "thorough": 2048}


def equalize_ranges(
    candidate: Calibrated,
    precisions: Precisions,
    scheme: Scheme,
    calibration: Dataset,
    evaluator: Evaluator | None,
    *,
    only: Sequence[str] | None = None,
    effort: Effort = "normal",
    thrifty: bool = False,
) -> Calibrated:
    """The techniques that change ranges. A graph that changes is calibrated again on `calibration`.

    With `only`, those that it names are applied and nothing is measured. With no evaluator either, none is.
    If `thrifty`, the candidate is accurate enough, and is not worth slowing down.
    """
    roomy = passes(candidate.graph, effort) >= 4 * len(calibration)

    def apply(start: Calibrated, name: str) -> Calibrated:
        if name in RANGE_METHODS:
            # The evaluator's samples made the ranges, so on them a range with no headroom would always look best.
            policy = replace(start.policy, method=RANGE_METHODS[name], cautious=True)
            return replace(start, policy=policy, applied=(*start.applied, name))
        if name == TOKENS:
            return by_token(start, precisions, scheme, calibration)
        return rescaled(start, name, precisions, scheme, calibration, eager=roomy or only is not None)

    if only is not None or evaluator is None:
        for name in known_techniques(only or ()):
            if name in _OF_RANGES and name not in candidate.applied:
                candidate = apply(candidate, name)
        return candidate

    if roomy:  # Ranges have seen every sample already, and more of them measure better.
        evaluator = Evaluator(candidate.graph, calibration.spread(_FEWEST_SAMPLES), scheme)
    measure = partial(evaluator.score, precisions=precisions, weight_error=_ERROR_AFTER_FITTING)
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
    candidate: Calibrated,
    precisions: Precisions,
    scheme: Scheme,
    calibration: Dataset,
    evaluator: Evaluator | None,
    *,
    only: Sequence[str] | None = None,
    effort: Effort = "normal",
) -> Calibrated:
    """The techniques that choose the weights' codes. The weights' widths must be final.

    The evaluator should hold other samples than `calibration`. With neither it nor `only`, GPTQ is used.
    """
    plan = candidate.plan(precisions, scheme)
    most = min(max(passes(candidate.graph, effort), _FEWEST_SAMPLES), _MOST_SAMPLES[effort])
    samples = calibration.spread(most)

    def apply(name: str) -> Calibrated:
        exact_on = quiet_samples(calibration, candidate.graph) if name == "gptq:quiet" else None
        if not (
            fitted := fit(
                plan, BySample(plan.graph, samples, candidate.device), feedback=name != "bias", exact_on=exact_on
            )
        ):
            return candidate
        return replace(candidate, graph=with_rounded(plan, fitted), applied=(*candidate.applied, name))

    if only is not None:
        return next((apply(name) for name in known_techniques(only) if name in _ROUNDINGS), candidate)
    if (best := apply("gptq")) is candidate or evaluator is None:
        return best
    nearest, score = (evaluator.score(x, precisions) for x in (candidate, best))
    gain, error = score.gain_over(nearest)
    if gain <= -error:
        score = evaluator.score(best := apply("bias"), precisions)
        gain, error = score.gain_over(nearest)
        best, score = (best, score) if gain > error else (candidate, nearest)
    if score.quiet_sqnr < _QUIET_ENOUGH_DB:  # A bias that suits the loud samples is an offset on the quiet ones.
        rival = apply("gptq:quiet")
        if evaluator.score(rival, precisions).quiet_sqnr > max(score.quiet_sqnr, 0.0) + _LEAST_QUIET_GAIN:
            return rival
    return best


def known_techniques(names: Sequence[str]) -> Sequence[str]:
    if unknown := [name for name in names if name not in TECHNIQUES]:
        raise Error(f"The recipe names the technique {unknown[0]!r}. Use one of {', '.join(TECHNIQUES)}.")
    return names
