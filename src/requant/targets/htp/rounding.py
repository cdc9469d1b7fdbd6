"""Real numbers to plain integers. The HTP's own cast goes through fp16, so they are looked up."""

from __future__ import annotations

import math

import numpy as np
import torch

from requant import ops
from requant.ir import DType, Node
from requant.numerics.encoding import Array
from requant.targets.htp.writer import HtpWriter
from requant.targets.onnx.lower.pointwise import look_up
from requant.targets.onnx.writer import QTensor, Writer

_INDEX_ERROR = 4  # How many steps a table's index may lie from a 16-bit code.


@HtpWriter.lowers(ops.ToInteger)
def _to_integer(w: Writer, node: Node, op: ops.ToInteger) -> QTensor:
    """Only whole numbers get a power of two for their step. Others lose nothing to the index's error but by chance."""
    (operand,) = node.inputs
    whole = math.frexp(operand.encoding.scale)[0] == 0.5
    return w.cast(rounded(w, operand, op, 0.5 if whole else 0.0), DType.INT64)


def rounded(w: Writer, operand: Node, op: ops.ToInteger, reach: float) -> QTensor:
    """In int32. A whole number within `reach` steps counts as reached."""
    encoding = operand.encoding
    steps = reach + _INDEX_ERROR if reach and encoding.bits == 16 else reach

    def function(grid: Array) -> Array:
        nearest = np.rint(grid)
        real = np.where(np.abs(grid - nearest) <= steps * encoding.scale, nearest, grid)
        return op.evaluate(torch.from_numpy(real).float()).int().numpy()

    return look_up(w, w[operand], function, None)
