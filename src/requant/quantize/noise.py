"""Each layer's own rounding error, estimated from its histogram and its weights without running anything."""

from __future__ import annotations

import math

import numpy as np

from requant.ir import Graph, Node, Role
from requant.ops import Softmax, Table
from requant.quantize.plan import Plan
from requant.quantize.ranges import squared_error
from requant.quantize.statistics import Statistics

_BEST_DB = 120.0
_MEAN_SQUARE_PER_MEDIAN_SQUARE = 2.2  # Of a normal distribution.
_SAMPLED_WEIGHTS, _FEWEST_WEIGHTS = 64, 3  # Of each output channel.


def own_sqnrs(plan: Plan, quantized: Graph, exact: Graph) -> dict[str, float]:
    """SQNRs by node name. Noise is set against a typical element, so that an outlier cannot hide what it drowns.

    `exact` is the plan's graph before its weights were rounded.
    """
    unrounded = {node.name: node for node in exact.nodes}
    originals = {node.name: node for node in plan.graph.nodes}
    errors = {}
    for node in quantized.nodes:
        original = originals.get(node.name)
        if original is None or node.is_constant or node.op.role is Role.SELECTS:
            continue
        noise = _weight_noise(unrounded[node.name], node) if node.op.role is Role.WEIGHTED else 0.0
        if node.type.encoding is not None and original in plan.statistics:
            noise += _rounding_noise(plan.statistics[original], node)
        if noise:
            errors[node.name] = min(-10 * math.log10(noise), _BEST_DB)
    return errors


def _rounding_noise(statistics: Statistics, node: Node) -> float:
    encoding = node.encoding
    if statistics.levels is not None:
        error = np.square(statistics.levels - encoding.dequantize(encoding.quantize(statistics.levels))).mean()
    else:
        error = squared_error(statistics, encoding.range, encoding.scale)
    values, counts = statistics.histogram
    order = np.argsort(np.abs(values))
    squares, counts = values[order] ** 2, (counts * (values != 0))[order]
    typical = squares[np.searchsorted(counts.cumsum(), counts.sum() / 2)] * _MEAN_SQUARE_PER_MEDIAN_SQUARE
    if isinstance(node.op, Softmax | Table):  # Most of what these give is meant to be next to nothing.
        typical = squares @ counts / max(counts.sum(), 1)
    return float(error / typical) if typical else 0.0


def _weight_noise(original: Node, node: Node) -> float:
    """The mean over output channels, each against the bulk of its own weights."""
    exact, rounded = original.inputs[1], node.inputs[1]
    if exact.type.encoding or rounded.type.encoding is None or exact.data[0].size < _FEWEST_WEIGHTS:
        return 0.0
    scales, zero_points = (np.broadcast_to(x, exact.shape) for x in rounded.encoding.spread(exact.shape))
    inputs = slice(None, None, min(max(exact.data[0].size // _SAMPLED_WEIGHTS, 1), -(-exact.shape[1] // 4)))
    weights, codes, scales, zero_points = (
        x[:, inputs].reshape(len(x), -1).astype(np.float64) for x in (exact.data, rounded.data, scales, zero_points)
    )
    noise = np.square(weights - (codes - zero_points) * scales).mean(1)
    # Without the largest, which may be the outlier.
    signal = np.sort(np.square(weights), 1)[:, :-1].mean(1)
    tiny = np.finfo(float).tiny
    liveliness = np.minimum(signal, np.quantile(signal, 0.75)) + tiny  # Near-dead channels count for little.
    return float(np.average(noise / np.maximum(np.maximum(signal, noise), tiny), weights=liveliness))
