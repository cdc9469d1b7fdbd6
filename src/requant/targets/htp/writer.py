"""The writer for Qualcomm's provider, which must see the encoding of every tensor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as onnx

from requant import ops
from requant.ir import DType, Graph, Node
from requant.numerics.encoding import Array, Codes, Encoding
from requant.targets.htp.chips import Chip
from requant.targets.onnx.lower.movement import window_attributes
from requant.targets.onnx.lower.products import as_unsigned, layer_operands
from requant.targets.onnx.writer import CONTRIB, OPSET, QTensor, Writer, grid_of, rms_steps, unsigned

_MOST_GAINS = 256  # The channels of a depthwise 1x1 convolution of 16 bits, on the HTP.
_RMS_NORM = "SimplifiedLayerNormalization"


class HtpWriter(Writer):
    integer_bits = 32
    passes_codes = False  # It has no Identity on codes, and takes an input straight to an output through fp16.

    def __init__(self, graph: Graph, chip: Chip) -> None:
        super().__init__(graph)
        self.widest_norm_gains = 16 if chip.has_wide_products else 8

    def storage(self, codes: Codes) -> np.dtype[Any]:
        return onnx.DataType.INT4.numpy() if codes.bits == 4 and codes.signed else codes.dtype

    def dequantize(self, x: QTensor, shared: bool = True) -> QTensor:
        """Never shared: the provider sees a file that has a function before onnxruntime gives each reader its own."""
        return super().dequantize(x, shared=False)

    def table_index(self, x: QTensor) -> tuple[QTensor, Array]:
        if x.encoding is None or x.encoding.bits == 8:
            return super().table_index(x)
        # The HTP casts only bytes to indices. So x is rounded to a byte, and what is left over to a second one.
        # That spans two coarse steps, since the first rounding may be one off: together they keep 15 bits.
        coarse = unsigned(8, *x.encoding.range)
        fine = Encoding.per_tensor(coarse.codes, coarse.scale / 128, 128)
        high = self.cast(self.convert(x, coarse).codes, DType.INT32)
        rounded = self.select("Gather", self.real(grid_of(coarse), _widened(coarse)), high)
        low = self.cast(self.convert(self.apply("Sub", x, rounded, to=_widened(fine)), fine).codes, DType.INT32)
        index = self.emit("Add", self.emit("Mul", high, self.constant(np.int32(256))), low)
        return index, (grid_of(coarse)[:, None] + grid_of(fine)).ravel()

    def rms_norm(self, x: QTensor, gain: QTensor, *, epsilon: float, to: Encoding | None) -> QTensor:
        """The provider fuses nothing between quantized tensors, but knows the norm by onnxruntime's name for it.

        So the file defines a function of that name, and any other runtime runs its body.
        """
        self.functions[_RMS_NORM] = _rms_norm_function()
        return self.apply(f"{CONTRIB}.{_RMS_NORM}", x, gain, to=to, axis=-1, epsilon=epsilon)

    def weights(self, weight: Node, codes: Array) -> QTensor:
        encoding = weight.encoding
        if encoding.codes.signed and encoding.zero_points.any():  # It takes an offset only on unsigned weights.
            codes, encoding = codes.astype(np.int16) + 128, as_unsigned(encoding)
        if encoding.bits == 4 and encoding.scales.size == 1:  # Its compiler refuses 4 bits with one scale.
            encoding = replace(encoding, codes=Codes.full(8, encoding.codes.signed))
        return self.constant(codes, encoding, owner=weight)

    def convolve(self, node: Node, x: QTensor, codes: Array, window: ops.Window, groups: int) -> QTensor:
        if x.encoding and x.encoding.bits == 16 and codes.size == len(codes) > _MOST_GAINS and groups > 1:
            # Qualcomm's compiler crashes on these. It takes them with a second tap, of zeros.
            zeros = np.broadcast_to(node.inputs[1].encoding.spread(codes.shape)[1], codes.shape).astype(codes.dtype)
            rows, (left, right) = window.padding
            codes = np.concatenate([codes, zeros], 3)
            window = ops.Window((1, 2), window.stride, (rows, (left, right + 1)))
        operands = layer_operands(self, node, x, codes)
        return self.apply("Conv", *operands, to=node.type.encoding, group=groups, **window_attributes(window))


def _widened(byte: Encoding) -> Encoding:
    return Encoding.per_tensor(Codes.full(16, signed=False), byte.scale / 256, byte.zero_point * 256)


def _rms_norm_function() -> onnx.Function:
    x, gain, nodes = onnx.Value(name="x"), onnx.Value(name="gain"), []

    def emit(kind: str, *inputs: Any, **attributes: Any) -> onnx.Value:
        nodes.append(onnx.node(kind, inputs, attributes))
        return nodes[-1].outputs[0]

    constants = (
        emit("Constant", value=onnx.tensor(np.array(2, np.float32))),
        emit("Constant", value=onnx.tensor(np.array([-1], np.int64))),
        emit("Constant", value_float=onnx.RefAttr("value_float", "epsilon", onnx.AttributeType.FLOAT)),
    )
    result = rms_steps(emit, x, gain, *constants)
    body = onnx.Graph([x, gain], [result], nodes=nodes, opset_imports={"": OPSET})
    attributes = onnx.AttrInt64("axis", -1), onnx.AttrFloat32("epsilon", 0.0)
    return onnx.Function(CONTRIB, _RMS_NORM, graph=body, attributes=attributes)
