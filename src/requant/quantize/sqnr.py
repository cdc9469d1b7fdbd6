"""The ratio of signal to quantization noise: the one rule for summing it, and its course through a graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from requant.ir import Graph, Node
from requant.ir.evaluate import Feed, Interpreter, round_to
from requant.numerics.encoding import Array
from requant.ops import Clamp
from requant.quantize.statistics import SATURATED

_KEPT_ELEMENTS = 8191  # Of each tensor, to compare.

# JSON has no infinity, so an exact result is given this figure. float32 itself holds about 150 dB.
EXACT_DB = 200.0


def truth_and_error(expected: Array, actual: Array) -> tuple[Array, Array]:
    """In float64. Both are 0 where the float model gives infinity or a mask value, and NaN is the largest error."""
    usable = np.abs(expected) < np.float32(SATURATED)
    truth = np.atleast_1d(np.where(usable, expected, 0)).astype(np.float64)
    return truth, np.nan_to_num(truth - np.where(usable, actual, 0), nan=SATURATED, posinf=SATURATED, neginf=SATURATED)


def energies(expected: Array, actual: Array) -> tuple[float, float]:
    """The sums of squares of signal and of noise."""
    truth, error = truth_and_error(expected, actual)
    return float(np.square(truth).sum()), float(np.square(error).sum())


def decibels(signal: float, noise: float) -> float:
    """The ratio of two sums of squares."""
    if noise == 0:
        return EXACT_DB
    ratio = signal / noise
    return bounded(10 * math.log10(ratio)) if ratio > 0 else -EXACT_DB


def bounded(sqnr: float) -> float:
    return -EXACT_DB if math.isnan(sqnr) else round(min(max(sqnr, -EXACT_DB), EXACT_DB), 2)


def sqnrs_so_far(exact: Graph, quantized: Graph, feeds: Sequence[Feed]) -> dict[str, float]:
    """By the name of each real node: its emulated SQNR, with every earlier layer's error."""
    expected, actual, fused = _excerpts(exact, feeds), _excerpts(quantized, feeds), fused_clamps(exact)
    found = {}
    for node in quantized.nodes:
        name = fused.get(node.name, node.name)
        truth, value = expected.get(name), actual.get(name, actual.get(node.name))
        if truth is not None and value is not None and truth.shape == value.shape:
            found[node.name] = decibels(*energies(truth.numpy(), value.numpy()))
    return found


def fused_clamps(graph: Graph) -> dict[str, str]:
    """The clamp that each node is measured after: all that is kept of a convolution is what its ReLU lets through."""
    return {
        node.inputs[0].name: node.name
        for node in graph.operations
        if isinstance(node.op, Clamp) and graph.uses(node.inputs[0]) == 1
    }


def _excerpts(graph: Graph, feeds: Sequence[Feed]) -> dict[str, Tensor]:
    """Elements from all over each real value, as its readers see them."""
    kept: dict[str, list[Tensor]] = defaultdict(list)

    def observe(node: Node, value: Tensor) -> None:
        if node.is_real:
            size = value.numel()
            # A prime stride visits every channel and position alike.
            excerpt = value.take(torch.arange(min(size, _KEPT_ELEMENTS)) * 2_147_483_647 % size)
            kept[node.name].append(round_to(excerpt, node.encoding) if node.type.encoding else excerpt)

    with torch.no_grad():
        for _ in Interpreter(graph).stream(feeds, observe):
            pass
    return {name: torch.cat(excerpts) for name, excerpts in kept.items()}
