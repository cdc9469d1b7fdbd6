"""An RMS norm in opset 21, which has no operator for it.

On a CPU it is the six operators that onnxruntime fuses into its kernel. Qualcomm's provider fuses nothing between
quantized tensors, but knows the norm by onnxruntime's name for that kernel. So there the file defines a function of
that name, and any other runtime runs its body.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as onnx

from requant.numerics.encoding import Encoding
from requant.targets.onnx.writer import CONTRIB, OPSET, Tensor, Writer

FUNCTION = "SimplifiedLayerNormalization"


def rms_norm(w: Writer, x: Tensor, gain: Tensor, *, epsilon: float, to: Encoding | None) -> Tensor:
    """Along the last axis."""
    if w.chip:
        return w.apply(f"{CONTRIB}.{FUNCTION}", x, gain, to=to, axis=-1, epsilon=epsilon)
    constants = w.real(2, None), w.integers([-1]), w.real(epsilon, None)
    return w.quantize(_steps(w.emit, w.dequantize(x), w.dequantize(gain), *constants), to)


def definition() -> onnx.Function:
    x, gain, nodes = onnx.Value(name="x"), onnx.Value(name="gain"), []

    def emit(kind: str, *inputs: Any, **attributes: Any) -> onnx.Value:
        nodes.append(onnx.node(kind, inputs, attributes))
        return nodes[-1].outputs[0]

    constants = (
        emit("Constant", value=onnx.tensor(np.array(2, np.float32))),
        emit("Constant", value=onnx.tensor(np.array([-1], np.int64))),
        emit("Constant", value_float=onnx.RefAttr("value_float", "epsilon", onnx.AttributeType.FLOAT)),
    )
    result = _steps(emit, x, gain, *constants)
    body = onnx.Graph([x, gain], [result], nodes=nodes, opset_imports={"": OPSET})
    attributes = onnx.AttrInt64("axis", -1), onnx.AttrFloat32("epsilon", 0.0)
    return onnx.Function(CONTRIB, FUNCTION, graph=body, attributes=attributes)


def _steps(emit: Callable[..., Any], x: Any, gain: Any, two: Any, axes: Any, epsilon: Any) -> Any:
    root = emit("Sqrt", emit("Add", emit("ReduceMean", emit("Pow", x, two), axes), epsilon))
    return emit("Mul", emit("Div", x, root), gain)
