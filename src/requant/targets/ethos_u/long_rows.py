"""A transpose of a few long rows that lie in DRAM. No integer changes.

Vela has Ethos-U85 read whole rows for each block of the result, so its cycles are quadratic in their length. With the
rows cut into short runs along a third axis, the same move is still one pass, and linear.
"""

from __future__ import annotations

from requant.ir import Graph, Node
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.lower.emitter import Emitter, rewritten

_LONG_ROW, _RUN = 1024, 64
_MANY_ROWS = 256  # From here on Vela takes square blocks.


def transpose_in_runs(graph: Graph, chip: Chip) -> Graph:
    return graph if chip.u55_backend else rewritten(graph, chip, _in_runs)


def _in_runs(emit: Emitter, node: Node) -> Node | None:
    if not isinstance(node.op, tosa.Transpose):
        return None
    (x,) = node.inputs
    sizes = [size for size in x.shape if size > 1]
    if len(sizes) != 2 or sizes[0] >= _MANY_ROWS or sizes[1] < _LONG_ROW:
        return None
    count, length = sizes
    rows, whole = emit.reshape(x, (1, 1, count, length)), length - length % _RUN
    runs = emit.reshape(emit.slice(rows, 3, 0, whole), (1, count, whole // _RUN, _RUN))
    columns = emit.reshape(emit.transpose(runs, (0, 2, 3, 1)), (1, 1, whole, count))
    if whole < length:
        columns = emit.concat([columns, emit.transpose(emit.slice(rows, 3, whole, length), (0, 1, 3, 2))], 2)
    return emit.reshape(columns, node.shape)
