"""Top-k and sorting."""

from __future__ import annotations

from requant.ir import Node
from requant.ops import TopK
from requant.precision import Precision
from requant.targets.htp.chips import Chip
from requant.targets.onnx.lower.table import spells
from requant.targets.onnx.sizes import sizes
from requant.targets.onnx.writer import Tensor, Writer


def _objection(node: Node, precision: Precision, chip: Chip | None) -> str | None:
    return "requant does not sort on the HTP" if chip else None


@spells(TopK, why_unsupported=_objection)
def _top(w: Writer, node: Node, op: TopK) -> Tensor:
    x = w.dequantize(w[node.inputs[0]])
    values = w.emit("TopK", x, sizes(w, [op.count]), outputs=2, axis=op.axis, largest=int(op.largest))
    producer = values.value.producer()
    assert producer is not None
    return Tensor(producer.outputs[1]) if op.indices else w.quantize(values, node.type.encoding)
