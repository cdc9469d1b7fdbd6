"""The techniques that move factors between activations and weights, aimed at the widths in a plan."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

from requant.data.dataset import Dataset
from requant.ir import Graph, Node, Role
from requant.quantize.calibrated import Calibrated, Precisions
from requant.quantize.executors import BySample
from requant.quantize.plan import Plan
from requant.quantize.scheme import Scheme
from requant.quantize.statistics import calibrate
from requant.quantize.widths import FLOAT_BITS, assign_widths
from requant.recover.equalize import channel_axes, equalize
from requant.recover.estimate import Steps
from requant.recover.smooth import smooth
from requant.recover.tokens import scale_tokens

# By name: the rewrite, and its strength, or None where each place takes its best.
RESCALINGS = {
    f"{name}:{strength}" if strength else name: (rewrite, strength)
    for name, rewrite in (("equalize", equalize), ("smooth", smooth))
    for strength in (None, 0.25, 0.5, 0.75)
}
TOKENS = "tokens"
RANGE_METHODS: dict[str, Literal["minmax", "percentile"]] = {
    "ranges:minmax": "minmax",
    "ranges:percentile": "percentile",
}

# Predicted gains at a layer, in dB: one that is worth a change, and one that is worth a costly calibration.
_SMALL_GAIN, _CLEAR_GAIN = 0.5, 6.0
_FITTING_GAIN = 3.0  # Fitted weights err as if they had this many times the steps.


def rescaled(
    candidate: Calibrated,
    name: str,
    precisions: Precisions,
    scheme: Scheme,
    samples: Dataset,
    *,
    eager: bool,
) -> Calibrated:
    """Returns `candidate` itself if no layer is predicted to gain: clearly, or if `eager`, at all."""
    rewrite, strength = RESCALINGS[name]
    plan = candidate.plan(precisions, scheme)
    steps = {node: _steps(plan, node) for node in plan.graph.operations if node.op.role is Role.WEIGHTED}

    def attempt(threshold: float) -> Graph:
        return rewrite(plan.graph, candidate.statistics, threshold=threshold, strength=strength, steps=steps)

    if rewrite is smooth:
        steps = {layer: own for layer, own in steps.items() if own[0] < 256}
        useful = _reading_narrowed_copies(attempt(_SMALL_GAIN), precisions, scheme)
        steps = {layer: own for layer, own in steps.items() if layer.name in useful}
    if (not eager and attempt(_CLEAR_GAIN) is plan.graph) or (graph := attempt(_SMALL_GAIN)) is plan.graph:
        return candidate
    return _recalibrated(candidate, graph, name, samples)


def by_token(candidate: Calibrated, precisions: Precisions, scheme: Scheme, samples: Dataset) -> Calibrated:
    """Returns `candidate` itself if no layer can have a scale for each token."""
    graph = scale_tokens(candidate.plan(precisions, scheme))
    return candidate if graph is candidate.graph else _recalibrated(candidate, graph, TOKENS, samples)


def _recalibrated(candidate: Calibrated, graph: Graph, name: str, samples: Dataset) -> Calibrated:
    statistics = calibrate(
        BySample(graph, samples, candidate.device), channel_axes(graph), description="Equalizing channels"
    )
    return replace(candidate, graph=graph, statistics=statistics, applied=(*candidate.applied, name))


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
