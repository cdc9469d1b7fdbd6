"""Large tables that are looked up, such as embeddings, at 8 bits under wider activations.

No NPU looks up in a table that has several scales. So the codes and their rows' scales are looked up apart, and then
multiplied. A table that is tied to a linear layer can take that layer's codes, which a file then holds once.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from requant.ir import Builder, Graph, Node
from requant.numerics.encoding import SMALLEST_RANGE, Array, Codes, Encoding
from requant.ops import Gather, Linear, Mul, Reshape
from requant.quantize.plan import Plan
from requant.quantize.statistics import SATURATED
from requant.simplify.folding.lookups import large_tables

# Of noise to signal: 30 dB for the whole table, and 20 dB for each row and column.
_MOST_NOISE, _MOST_NOISE_IN_A_LINE = 1e-3, 1e-2
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class ByteTable:
    """A row is its codes times the gain, times a scale for each of its equal blocks."""

    codes: Array  # int8, [rows, width]
    scales: Array  # [rows, blocks]
    gain: float = 1.0

    def rows(self, chosen: slice) -> Array:
        codes, scales = self.codes[chosen], self.scales[chosen] * np.float32(self.gain)
        return np.asarray(codes.reshape(*scales.shape, -1) * scales[..., None]).reshape(codes.shape)

    def holds(self, values: Array) -> bool:
        """Columns of very different sizes, as a table of features may have, do not fit one scale."""
        signal, noise = np.zeros((2, values.shape[1]))
        for start in range(0, len(values), _ROWS_AT_ONCE):
            chosen = slice(start, start + _ROWS_AT_ONCE)
            squares, errors = np.square(values[chosen]), np.square(values[chosen] - self.rows(chosen))
            if (errors.sum(1) > _MOST_NOISE_IN_A_LINE * squares.sum(1)).any():
                return False
            signal, noise = signal + squares.sum(0), noise + errors.sum(0)
        return bool(noise.sum() <= _MOST_NOISE * signal.sum() and (noise <= _MOST_NOISE_IN_A_LINE * signal).all())

    def look_up(self, builder: Builder, plan: Plan, node: Node, indices: Node) -> Node:
        """On an NPU both factors have 16 bits, of which the codes take the high byte."""
        scheme, result, blocks = plan.scheme, plan.results[node], self.scales.shape[1]
        table = builder.constant(self.codes, Encoding.per_tensor(Codes.full(8), self.gain))
        scales, wide = builder.constant(self.scales), None
        if not scheme.scales_rows_in_float:
            scales = builder.convert(scales, scheme.activation(16, 0.0, float(self.scales.max())))
            wide = scheme.adopt(Encoding.per_tensor(Codes.full(16), self.gain / 256))
        rows, gains = builder.add(node.op, table, indices), builder.add(node.op, scales, indices)
        if blocks > 1:
            rows = builder.add(Reshape((node.shape[0], blocks, node.shape[1] // blocks)), rows)
            gains = builder.add(Reshape((node.shape[0], blocks, 1)), gains)
        # Converted last: onnxruntime fails as it moves a dequantization of signed bytes past a reshape.
        product = builder.add(Mul(), builder.convert(rows, wide), gains, encoding=wide and result)
        return builder.convert(builder.add(Reshape(node.shape), product), result)


def narrow_lookups(plan: Plan) -> dict[Node, list[Node]]:
    """By table, the lookups that are to read bytes. One whose result is bytes on an NPU has them already."""

    def narrows(node: Node) -> bool:
        result = plan.results[node]
        wider = plan.scheme.scales_rows_in_float or (result is not None and result.bits > 8)
        return wider and (plan.precisions[node].weights or 16) <= 8 and node not in plan.pinned

    found = {table: list(filter(narrows, lookups)) for table, lookups in large_tables(plan.graph).items()}
    return {table: lookups for table, lookups in found.items() if lookups}


def in_bytes(values: Array, weights: Iterable[Node]) -> ByteTable | None:
    """With the codes of one of the quantized `weights`, if that is the same table. None if bytes do not hold it."""
    peaks = np.maximum(values.max(1), -values.min(1))
    first = values[:_ROWS_AT_ONCE]
    if not peaks.max() < SATURATED or (first == np.rint(first)).all():  # Masks and whole numbers must stay exact.
        return None
    for weight in weights:
        if (tied := _from_weight(weight, first)) and tied.holds(values):
            return tied
    scales = np.maximum(peaks / Codes.symmetric(8).high, SMALLEST_RANGE).astype(np.float32)
    own = ByteTable(Encoding.per_axis(Codes.symmetric(8), scales, 0).quantize(values), scales[:, None])
    return own if own.holds(values) else None


def _from_weight(weight: Node, first: Array) -> ByteTable | None:
    """The layer may have taken in a gain, as T5's head does. The `first` rows of the table tell it."""
    encoding, (count, width) = weight.encoding, weight.data.shape
    by_row = encoding.axis == (1 if encoding.block else 0) and width % (encoding.block or 1) == 0
    if not by_row or weight.data.dtype != np.int8 or encoding.zero_points.any():
        return None
    scales = encoding.scales.astype(np.float32, copy=False).reshape(count, -1)
    rounded = ByteTable(weight.data, scales).rows(slice(len(first))).astype(np.float64)
    gain = float((rounded * first).sum() / max(np.square(rounded).sum(), SMALLEST_RANGE))
    return ByteTable(weight.data, scales, gain) if gain > 0 else None


def tied_tables(graph: Graph) -> dict[Node, Node]:
    """Of a quantized graph: by a linear layer's weight, the table that has its very codes."""
    tables = (node.inputs[0] for node in graph.operations if isinstance(node.op, Gather))
    stored = {_place(table): table for table in tables if table.is_constant and table.type.encoding}
    weights = (node.inputs[1] for node in graph.operations if isinstance(node.op, Linear))
    return {weight: stored[_place(weight)] for weight in weights if _place(weight) in stored}


def _place(constant: Node) -> tuple[object, ...]:
    return constant.data.ctypes.data, constant.data.shape, constant.data.strides
