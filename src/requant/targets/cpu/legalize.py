"""The CPU's rewrite of a quantized graph. Before calibration it needs only those that ONNX does."""

from __future__ import annotations

from requant.ir import Builder, Node
from requant.ops import Clamp, Div, Linear, Mul


def cancel_row_scales(builder: Builder, node: Node) -> Node | None:
    """`linear(x / s) * s` is `linear(x)`, for a positive `s` in each row of a layer that stayed float.

    A search gives tokens their scales before it chooses the precisions, so this runs on the quantized graph.
    """
    match node:
        case Node(Mul(), (Node(Linear(), (Node(Div(), (x, divisor)) as unit, weight, bias)) as layer, scale)):
            positive = isinstance(scale.op, Clamp) and scale.op.low > 0
            by_row = scale is divisor and scale.shape[-1] == 1 and x.shape == unit.shape
            rounded = any(value.type.encoding for value in (unit, weight, layer, node))
            if positive and by_row and not rounded and not bias.values.any():
                return builder.add(layer.op, x, weight, bias)
    return None
