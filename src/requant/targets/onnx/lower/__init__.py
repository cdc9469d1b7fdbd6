"""How each operator is written in ONNX, and which cannot be."""

from __future__ import annotations

from requant.ir import DType, Node
from requant.ops import Join, Opaque, Pin
from requant.precision import Precision
from requant.targets.htp.chips import Chip
from requant.targets.onnx.lower import elementwise, movement, normalize, pointwise, products, reduce, sorting  # noqa: F401
from requant.targets.onnx.lower.table import SPELLINGS

__all__ = ["SPELLINGS", "why_unsupported"]


def why_unsupported(node: Node, precision: Precision, chip: Chip | None) -> str | None:
    if isinstance(node.op, Pin | Join):  # They are gone by the time the file is written.
        return None
    if (spelling := SPELLINGS.get(type(node.op))) is None:
        return (node.op.reason if isinstance(node.op, Opaque) else "") or "requant cannot write it in ONNX"
    if chip is not None and (reason := _htp_objection(node, precision, chip, spelling.htp_rank)):
        return reason
    return spelling.why_unsupported(node, precision, chip) if spelling.why_unsupported else None


def _htp_objection(node: Node, precision: Precision, chip: Chip, rank: int) -> str | None:
    tensors = node, *node.inputs
    if not all(x.type.static for x in tensors):
        return "the HTP needs fixed shapes"
    if (highest := max(x.rank for x in tensors)) > rank:
        return f"the HTP takes it up to rank {rank}, and it has rank {highest}"
    if precision.activations is None and any(x.is_real for x in tensors):
        return "requant runs only integers on the HTP"
    if any(x.dtype is DType.INT8 for x in tensors):
        return "the HTP has no plain int8 tensors; use int32"
    low, high = DType.INT32.bounds
    if any(x.is_constant and x.dtype is DType.INT64 and (x.data.min() < low or x.data.max() > high) for x in tensors):
        return "the HTP holds integers in 32 bits, and a constant needs more"
    return None
