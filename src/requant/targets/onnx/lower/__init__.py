"""The lowerings that both ONNX targets share. Importing this registers them with the writer."""

from __future__ import annotations

from requant.ir import Node
from requant.ops import Opaque
from requant.targets.onnx.lower import elementwise, movement, normalize, products, reduce  # noqa: F401


def why_no_lowering(node: Node) -> str:
    return (node.op.reason if isinstance(node.op, Opaque) else "") or "requant cannot write it in ONNX"
