"""Make one convolution of several that read one tensor and give only a few channels each, as a detector's heads do.

The MAC array gives eight channels in a step, however few are wanted. Wider layers are left apart: slicing their joint
result costs more than it saves. Each head keeps its own encoding, since a RESCALE has a multiplier for each channel.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Array
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I32

_OUTPUTS = 8
# With a shorter dot product, or fewer positions, the slices take longer than the steps that are saved.
_LEAST_PRODUCTS, _LEAST_POSITIONS = 512, 64
_COARSEST = 1 / 16  # The most, in steps of the result, that one unit of a bias may stand for.


def merge_narrow_heads(graph: Graph) -> Graph:
    merged: dict[str, tuple[Array, Array, tosa.Rescale, int]] = {}
    for heads in _groups(graph):
        if (layer := _joined(heads)) is not None:
            starts = np.cumsum([0, *(head.shape[3] for head in heads[:-1])]).tolist()
            merged |= {head.name: (*layer, start) for head, start in zip(heads, starts, strict=True)}

    def sliced(builder: Builder, head: Node) -> Node | None:
        if head.name not in merged:
            return None
        (weights, biases, rescale, start), (conv,) = merged[head.name], head.inputs
        x, weight, bias = conv.inputs
        constants = builder.constant(weights, dtype=weight.dtype), builder.constant(biases, dtype=bias.dtype)
        whole = builder.add(rescale, builder.add(conv.op, x, *constants))
        return builder.add(tosa.Slice((0, 0, 0, start), head.shape), whole)

    return rewrite(graph, sliced) if merged else graph


def _groups(graph: Graph) -> Iterator[list[Node]]:
    """The RESCALEs of convolutions that fit in one step together."""
    alike: dict[Hashable, list[list[Node]]] = defaultdict(lambda: [[]])
    for head in graph.operations:
        conv = head.inputs[0]
        if not (isinstance(head.op, tosa.Rescale) and isinstance(conv.op, tosa.Conv2d) and graph.uses(conv) == 1):
            continue
        kernel = conv.inputs[1].shape[1:]
        if math.prod(kernel) >= _LEAST_PRODUCTS and math.prod(head.shape[:3]) >= _LEAST_POSITIONS:
            groups = alike[conv.inputs[0], conv.op, kernel, head.dtype]
            if head.shape[3] + sum(other.shape[3] for other in groups[-1]) <= _OUTPUTS:
                groups[-1].append(head)
            elif head.shape[3] < _OUTPUTS:
                groups.append([head])
    return (group for groups in alike.values() for group in groups if len(group) > 1)


def _joined(heads: Sequence[Node]) -> tuple[Array, Array, tosa.Rescale] | None:
    """The weights, biases and RESCALE. That has one zero point, so the other heads' go into their biases."""
    rescales = [head.op for head in heads if isinstance(head.op, tosa.Rescale)]
    weights, biases = (np.concatenate([head.inputs[0].inputs[index].data for head in heads]) for index in (1, 2))
    multipliers, shifts, zero_points = (
        np.concatenate([np.broadcast_to(getattr(head.op, field), head.shape[3]) for head in heads]).astype(np.int64)
        for field in ("multipliers", "shifts", "output_zp")
    )
    if (moves := zero_points - rescales[0].output_zp).any():
        ratios = np.maximum(multipliers, 1) / 2.0**shifts
        biases = biases + np.rint(moves / ratios)
        layer = heads[0].inputs[0].op
        assert isinstance(layer, tosa.Convolution)
        bounds = 255 * np.abs(weights.astype(np.int64) - layer.weight_zp).sum((1, 2, 3)) + np.abs(biases)
        defined = heads[0].inputs[0].dtype is I32 and (bounds < 2.0 ** np.minimum(shifts - 1, 31)).all()
        if not defined or ratios[moves != 0].max() > _COARSEST:
            return None
    return weights, biases, replace(rescales[0], multipliers=tuple(multipliers.tolist()), shifts=tuple(shifts.tolist()))
