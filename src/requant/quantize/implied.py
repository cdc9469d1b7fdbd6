"""Encodings for the tensors between a quantized model's own, where there are no samples.

A converter or a target may write one operator of the model as several. What lies between those is bounded by interval
arithmetic from the pinned tensors before it, and held at 16 bits: no input can clip it, and the 8 bits to spare pay for
the bound being loose. A tensor whose bound may be looser than that is left to ask for calibration data.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from requant import ops
from requant.ir import Builder, Graph, Node, Role
from requant.numerics.encoding import Codes, Encoding
from requant.simplify.support.pins import channel_bounds, pinned_encodings

_LOOSEST = 256.0
_POINTS = 1 << 16  # At which a function is tried.


@dataclass(frozen=True)
class _Bound:
    low: float
    high: float
    looseness: float = 1.0  # About how many times wider it is than the values that usually occur.

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def pin_implied(graph: Graph) -> Graph:
    pinned = pinned_encodings(graph)
    bounds: dict[Node, _Bound] = {}
    added: dict[Node, Encoding] = {}
    for node in graph.operations if pinned else ():
        if node in pinned:
            bounds[node] = _Bound(*pinned[node].range)
        elif node.is_real and not isinstance(node.op, ops.Edge | ops.Join) and (bound := _bound(node, bounds, pinned)):
            bounds[node] = bound
            if not _takes_its_readers_encoding(graph, node):
                added[node] = _encoding(node, bound, pinned)
    if not added:
        return graph
    builder = Builder(graph.stage)

    def visit(node: Node, inputs: list[Node]) -> Node:
        made = builder.copy(node, inputs)
        return builder.add(ops.Pin(added[node]), made) if node in added else made

    return builder.transform(graph, visit)


def _takes_its_readers_encoding(graph: Graph, node: Node) -> bool:
    readers = graph.readers[node]
    if len(readers) != 1 or node in graph.results:
        return False
    return isinstance(readers[0].op, ops.Pin) or (readers[0].op.role is Role.SELECTS and readers[0].is_real)


def _encoding(node: Node, bound: _Bound, pinned: dict[Node, Encoding]) -> Encoding:
    if isinstance(node.op, ops.Scale) and node.op.gain > 0 and not node.op.offset and node.inputs[0] in pinned:
        return pinned[node.inputs[0]].times(node.op.gain)
    return Encoding.covering(Codes.full(16), bound.low, bound.high, symmetric=True)


def _bound(node: Node, bounds: dict[Node, _Bound], pinned: dict[Node, Encoding]) -> _Bound | None:
    operands = node.inputs[:1] if node.op.role is Role.WEIGHTED else [x for x in node.inputs if x.is_real]
    if not node.type.static or not all(x in bounds or x.is_constant for x in operands):
        return None
    given = [bounds.get(x) or _spanning(torch.tensor(x.values)) for x in operands]
    bound = _propagated(node, given, pinned.get(operands[0])) if given else _of_integers(node)
    return bound if bound and bound.looseness <= _LOOSEST and math.isfinite(bound.peak) else None


def _of_integers(node: Node) -> _Bound | None:
    narrow = isinstance(node.op, ops.Cast) and node.inputs[0].dtype.bits <= 8
    return _Bound(*node.inputs[0].dtype.bounds) if narrow else None


def _spanning(values: torch.Tensor, looseness: float = 1.0) -> _Bound:
    """Infinities saturate."""
    finite = values[values.isfinite()]
    return _Bound(float(finite.min()), float(finite.max()), looseness) if finite.numel() else _Bound(0.0, 0.0)


def _propagated(node: Node, given: list[_Bound], codes: Encoding | None) -> _Bound | None:
    """`codes` is the first operand's encoding, if it has one. A sum of n terms is usually √n times one of them."""
    op, x = node.op, given[0]
    ends = [torch.tensor([bound.low, bound.high], dtype=torch.float64) for bound in given]
    loosest = max(bound.looseness for bound in given)
    match op:
        case ops.Conv() | ops.Linear() | ops.ChannelAffine():
            lowest, highest = channel_bounds(node, x.low, x.high)
            rows = node.inputs[1].values.reshape(len(lowest), -1)
            spread = np.linalg.norm(rows, 1, 1).max() / (np.linalg.norm(rows, 2, 1).max() or 1.0)
            return _Bound(lowest.min(), highest.max(), loosest * max(float(spread), 1.0))
        case ops.Add() | ops.Sub() | ops.Maximum() | ops.Minimum():
            return _spanning(op.evaluate(ends[0][:, None], ends[1]), loosest)
        case ops.Mul() | ops.MatMul():
            terms = node.inputs[0].shape[-1] if isinstance(op, ops.MatMul) else 1
            return _spanning(
                ends[0][:, None] * ends[1] * terms, 2 * x.looseness * given[1].looseness * math.sqrt(terms)
            )
        case ops.Scale() | ops.Clamp():
            return _spanning(op.evaluate(ends[0]), loosest)
        case ops.Pointwise() | ops.Table():
            count = codes.codes.high - codes.codes.low + 1 if codes else _POINTS
            values = op.evaluate(torch.linspace(x.low, x.high, min(count, _POINTS))).nan_to_num(0, 0, 0)
            # Near a pole, the peak says nothing of the usual values.
            usual = float(values.abs().quantile(0.9)) or math.inf
            return _spanning(values, loosest * max(float(values.abs().max()) / usual, 1.0))
        case ops.Sum() | ops.CumSum() | ops.L2Norm():
            axes = (op.axis,) if isinstance(op, ops.CumSum) else op.axes
            terms = math.prod(node.inputs[0].shape[axis] for axis in axes)
            if isinstance(op, ops.L2Norm):
                return _Bound(0.0, x.peak * math.sqrt(terms), loosest)
            return _Bound(min(x.low, 0) * terms, max(x.high, 0) * terms, loosest * math.sqrt(terms))
        case ops.Softmax():
            return _Bound(0.0, 1.0, loosest)
        case ops.LogSoftmax(axis):
            return _Bound(x.low - x.high - math.log(node.shape[axis]), 0.0, loosest)
        case ops.Normalize(axis):
            return _Bound(-(root := math.sqrt(node.shape[axis])), root, max(loosest, root))
        case ops.Pad(value=value):
            return _spanning(torch.cat([*ends, torch.tensor([value])]), loosest)
        case _ if op.role is Role.SELECTS or isinstance(op, ops.Mean | ops.AvgPool | ops.Resize):
            return _spanning(torch.cat([*ends, torch.zeros(1)]), loosest)
    return None
