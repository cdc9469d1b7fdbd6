"""Try the techniques that recover accuracy, and keep each only where it measures better.

A few samples cannot tell close candidates apart. So a technique that usually wins is kept unless it loses by more than
the measurement's own error, and any other must win by more than that. How much is tried follows from the graph's
size, never from a clock.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from requant.data.dataset import Dataset
from requant.errors import Error
from requant.ir import Graph, Node, Role
from requant.options import Effort
from requant.quantize.executors import BySample
from requant.quantize.plan import Calibrated, Plan, Precisions
from requant.quantize.scheme import Scheme
from requant.quantize.statistics import calibrate
from requant.quantize.widths import FLOAT_BITS, assign_widths
from requant.recover.equalize import channel_axes, equalize
from requant.recover.estimate import Steps
from requant.recover.evaluator import Evaluator
from requant.recover.quiet import quiet_samples
from requant.recover.rounding import fit, with_rounded
from requant.recover.smooth import smooth
from requant.recover.state import clamp_state
from requant.recover.tokens import scale_tokens
from requant.recover.work import passes

# By name: the rewrite, and its strength, or None where each place takes its best.
RESCALINGS = {
    f"{name}:{strength}" if strength else name: (rewrite, strength)
    for name, rewrite in (("equalize", equalize), ("smooth", smooth))
    for strength in (None, 0.25, 0.5, 0.75)
}
TOKENS, STATE = "tokens", "state:clamp"
RANGE_METHODS: dict[str, Literal["minmax", "percentile"]] = {
    "ranges:minmax": "minmax",
    "ranges:percentile": "percentile",
}

# Predicted gains at a layer, in dB: one that is worth a change, and one that is worth a costly calibration.
_SMALL_GAIN, _CLEAR_GAIN = 0.5, 6.0
_FITTING_GAIN = 3.0  # Fitted weights err as if they had this many times the steps.

# The names that `Calibrated.applied` can hold. "gptq" includes what "bias" does.
_OF_RANGES = (*RESCALINGS, TOKENS, STATE, *RANGE_METHODS)
_ROUNDINGS = ("gptq", "gptq:quiet", "bias")
TECHNIQUES = (*_OF_RANGES, *_ROUNDINGS)

# Candidates are compared before their weights are fitted, which leaves about this much of the weights' error.
_ERROR_AFTER_FITTING = 1 / 3
_LEAST_GAIN, _LEAST_PAID_GAIN = 0.1, 1.5  # dB. The second is for a technique that costs time.
_UNCLAMPED_DB, _LEAST_CLAMPED_GAIN = 30.0, 4.0  # The first is enough with no clamp, and the least under it alone.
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
        if name == STATE:
            made = clamp_state(start)
        elif name == TOKENS:
            made = replace(start, graph=scale_tokens(start.plan(precisions, scheme)))
        else:
            made = replace(start, graph=_rescaled(start, name, precisions, scheme, eager=roomy or only is not None))
        if (graph := made.graph) is start.graph:
            return start
        statistics = calibrate(
            BySample(graph, calibration, start.device), channel_axes(graph), description="Equalizing"
        )
        return replace(made, statistics=statistics, applied=(*start.applied, name))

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

    # State grows with time, so only the whole of the sequences can show what its clamp costs.
    affordable = len(calibration) <= 4 * passes(candidate.graph, effort)
    if affordable and not thrifty and (clamped := apply(best, STATE)) is not best:
        whole = Evaluator(candidate.graph, calibration, scheme, most=len(calibration))
        before, after = (whole.score(x, precisions, _ERROR_AFTER_FITTING) for x in (best, clamped))
        gains = before.sqnr < _UNCLAMPED_DB and after.sqnr > before.sqnr + _LEAST_CLAMPED_GAIN
        if gains and whole.score_graph(clamped.graph).sqnr >= _UNCLAMPED_DB:
            return clamped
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
    executor = BySample(plan.graph, calibration.spread(most), candidate.device)

    def apply(name: str) -> Calibrated:
        exact_on = quiet_samples(calibration, candidate.graph) if name == "gptq:quiet" else None
        if not (fitted := fit(plan, executor, feedback=name != "bias", exact_on=exact_on)):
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


def _rescaled(candidate: Calibrated, name: str, precisions: Precisions, scheme: Scheme, *, eager: bool) -> Graph:
    """Returns its graph itself if no layer is predicted to gain: clearly, or if `eager`, at all."""
    rewrite, strength = RESCALINGS[name]
    plan = candidate.plan(precisions, scheme)
    steps = {node: _steps(plan, node) for node in plan.graph.operations if node.op.role is Role.WEIGHTED}

    def attempt(threshold: float) -> Graph:
        return rewrite(plan.graph, candidate.statistics, threshold=threshold, strength=strength, steps=steps)

    if rewrite is smooth:
        steps = {layer: own for layer, own in steps.items() if own[0] < 256}
        useful = _reading_narrowed_copies(attempt(_SMALL_GAIN), precisions, scheme)
        steps = {layer: own for layer, own in steps.items() if layer.name in useful}
    return attempt(_SMALL_GAIN) if eager or attempt(_CLEAR_GAIN) is not plan.graph else plan.graph


def _steps(plan: Plan, layer: Node) -> Steps:
    x, bits = plan.operands[layer, 0], plan.precisions[layer].weights
    # Half of a 16-bit range is headroom.
    across = math.inf if x is None else 2.0**x.bits - 1 if x.bits <= 8 else 2.0 ** (x.bits - 1)
    return across, math.inf if bits is None else _FITTING_GAIN * (2 ** (bits - 1) - 1)


def _reading_narrowed_copies(graph: Graph, precisions: Precisions, scheme: Scheme) -> set[str]:
    """The layers whose operand is made from a wider tensor. Only there does a copy keep more than the tensor had."""
    asked = precisions.of(graph)
    widths = assign_widths(graph, scheme.adjust(graph, asked), asked, scheme).of_operand
    layers = (node for node in graph.operations if node.op.role is Role.WEIGHTED)
    return {layer.name for layer in layers if widths.get((layer.inputs[0], 0), 0) > widths.get((layer, 0), FLOAT_BITS)}
