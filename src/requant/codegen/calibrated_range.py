"""What the manifest keeps of an input's calibration data: four rounded figures, and nothing of any one sample."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from requant import ops
from requant.ir import Graph, Node
from requant.ir.evaluate import Feed
from requant.manifest import Calibrated
from requant.quantize.plan import Plan
from requant.quantize.statistics import Statistics, passes_through

_DIGITS = 3
_UNREAD_MARGIN = 4


def calibrated_ranges(plan: Plan, example: Feed) -> dict[str, Calibrated]:
    """For each real input that was calibrated."""
    inputs = {name: node for name, node in plan.graph.inputs.items() if name in example and node.is_real}
    return {
        name: _calibrated(plan.graph, node, plan.statistics[node], example[name])
        for name, node in inputs.items()
        if node in plan.statistics
    }


def _calibrated(graph: Graph, node: Node, seen: Statistics, example: Tensor) -> Calibrated:
    low, high = min(seen.low, 0.0), max(seen.high, 0.0)
    floor, ceiling = _clamps(graph, node)
    kept = example.double().clamp(floor, ceiling).nan_to_num(0, 0, 0)
    if _partly_read(graph, node) and ((kept < low) | (kept > high)).any():
        # The statistics are of the part that is read. Of the rest, the example gives only the order of magnitude.
        reach = 2.0 ** math.ceil(math.log2(_UNREAD_MARGIN * float(kept.abs().max())))
        low, high = min(low, -reach), max(high, reach)
    values, counts = seen.histogram
    mean = float(np.average(values, weights=counts))
    return Calibrated(
        low=None if floor >= seen.low else 0.0 - _rounded_up(-low),
        high=None if ceiling <= seen.high else _rounded_up(high),
        mean=float(f"{mean:.{_DIGITS}g}"),
        std=_rounded_up(math.sqrt(np.average((values - mean) ** 2, weights=counts))),
    )


def _clamps(graph: Graph, node: Node) -> tuple[float, float]:
    """The bounds past which the model itself clamps `node`, on every path."""
    if node in graph.results or not all(map(passes_through, graph.readers[node])):
        return -math.inf, math.inf
    floor, ceiling = math.inf, -math.inf
    for reader in graph.readers[node]:
        low, high = _clamps(graph, reader)
        if isinstance(reader.op, ops.Clamp):  # The statistics hold these as float32.
            low, high = max(low, float(np.float32(reader.op.low))), min(high, float(np.float32(reader.op.high)))
        floor, ceiling = min(floor, low), max(ceiling, high)
    return floor, ceiling


def _partly_read(graph: Graph, node: Node) -> bool:
    readers = graph.readers[node]
    return all(map(passes_through, readers)) and any(
        not isinstance(x.op, ops.Reshape | ops.Permute | ops.Clamp) or _partly_read(graph, x) for x in readers
    )


def _rounded_up(value: float) -> float:
    if value <= 0:
        return 0.0
    step = 10.0 ** (math.floor(math.log10(value)) + 1 - _DIGITS)
    return float(f"{math.ceil(value / step) * step:.{_DIGITS}g}")
