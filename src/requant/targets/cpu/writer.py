"""The writer for onnxruntime's CPU kernels, in the patterns that its optimizer fuses and keeps exact."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as onnx

from requant import ops
from requant.ir import Node
from requant.numerics.encoding import Array, Encoding
from requant.quantize.lookups import tied_tables
from requant.targets.onnx.lower.movement import window_attributes
from requant.targets.onnx.lower.products import as_unsigned, layer_operands
from requant.targets.onnx.writer import QTensor, Writer, is_dequantized

# The description of a CPU's file. Those of requant 0.1 lack it.
NO_OPTIONS = "This file needs no session options."

_DOT_CHANNELS, _FEWEST_DIRECT_OUTPUTS, _MOST_PADDED_TAPS = 4, 16, 49
_LARGEST_SAFE_WEIGHT = 64  # 2 x 255 x 64 < 2^15
_PROBE_SIZE = 4  # Several rows, so that it runs on the kernel for matrices.


class CpuWriter(Writer):
    description = NO_OPTIONS

    @cached_property
    def tied(self) -> dict[Node, Node]:
        """A layer reads its table through operators that onnxruntime folds as it loads the file."""
        return tied_tables(self.graph)

    def select(self, kind: str, *operands: QTensor | None, **attributes: Any) -> QTensor:
        """Bytes need no Q and DQ."""
        encoding = next((x.encoding for x in operands if x and x.encoding), None)
        if encoding and encoding.bits == 8:
            return QTensor(self.emit(kind, *operands, **attributes).value, encoding)
        return super().select(kind, *operands, **attributes)

    def quantize(self, x: QTensor, encoding: Encoding | None) -> QTensor:
        if encoding and is_dequantized(x):
            x = self.emit("Sum", x)  # A copy. onnxruntime would merge the two encodings into a third.
        return super().quantize(x, encoding)

    def clip(self, x: QTensor, low: float, high: float) -> QTensor:
        if x.encoding and x.encoding.bits == 8:
            return self.select("Clip", x, *map(self.constant, x.encoding.quantize(np.array([low, high], np.float32))))
        return super().clip(x, low, high)

    def weights(self, weight: Node, codes: Array) -> QTensor:
        """The option `session.x64quantprecision`, which a user may set, fails on signed weights that layers share."""
        shared = weight.encoding.codes.signed and len(self.graph.readers[weight]) > 1
        if weight in self.tied:
            table = QTensor(self[self.tied[weight]].value, weight.encoding)
            table = table if codes is weight.data else replace(table, value=self.emit("Transpose", table).value)
            return flipped(self, table) if shared else table
        if shared:
            return self.constant(codes.astype(np.int16) + 128, as_unsigned(weight.encoding), owner=weight)
        return self.constant(codes, weight.encoding, owner=weight)

    def convolve(self, node: Node, x: QTensor, codes: Array, window: ops.Window, groups: int) -> QTensor:
        x, weights, bias = layer_operands(self, node, x, codes)
        if groups == 1 and (missing := _missing_channels(x, weights, codes)):
            amounts = self.integers([0, 0, 0, 0, 0, missing, 0, 0])
            x = self.select("Pad", x, amounts, self.real(0.0, x.encoding))
            weights = replace(weights, value=self.emit("Pad", weights, amounts).value)  # Folded as the file is loaded.
        return self.product("Conv", node, x, weights, bias, group=groups, **window_attributes(window))

    def product(self, kind: str, node: Node, x: QTensor, weights: QTensor, bias: QTensor, **attributes: Any) -> QTensor:
        """A Conv or Gemm that does not saturate."""
        if x.encoding and x.encoding.bits == 8 and saturates(node, weights):
            weights = exactly(self, weights, self.dequantize, onnx.DataType.FLOAT)
        return self.apply(kind, x, weights, bias, to=node.type.encoding, **attributes)


def _missing_channels(x: QTensor, weights: QTensor, codes: Array) -> int:
    """The input channels that a convolution lacks for onnxruntime's direct kernel, as a picture's first does.

    That kernel reads four at a time, and has up to twice the speed. With a wide window, the padding costs more.
    """
    if not (x.encoding and x.encoding.bits == 8 and weights.encoding and weights.encoding.axis == 0):
        return 0
    outputs, inputs, height, width = codes.shape
    direct = not weights.encoding.zero_points.any() and outputs >= _FEWEST_DIRECT_OUTPUTS and outputs % 8 == 0
    return int(-inputs % _DOT_CHANNELS) if direct and height * width <= _MOST_PADDED_TAPS else 0


def saturates(node: Node, weights: QTensor) -> bool:
    """Whether a layer's weights, as they are written, can saturate those kernels."""
    codes, signed = node.inputs[1].data, weights.encoding is not None and weights.encoding.codes.signed
    return signed and bool(codes.min() < -_LARGEST_SAFE_WEIGHT or codes.max() > _LARGEST_SAFE_WEIGHT)


def exactly(w: Writer, weights: QTensor, read: Callable[[QTensor], QTensor], dtype: onnx.DataType) -> QTensor:
    """`read(weights)`, a tensor of `dtype`, that is exact on every processor with no session option.

    Without VNNI, x86's uint8 x int8 kernels add two products in 16 bits and saturate. Its uint8 x uint8 kernels are
    exact, but where there is VNNI they take twice as long. So the file tests the processor with one constant product,
    and an If reads the same weights as signed or as unsigned. onnxruntime folds both as it loads the file.
    """
    return w.choose(_signed_kernels_are_exact(w), lambda: read(weights), lambda: read(flipped(w, weights)), dtype)


def _signed_kernels_are_exact(w: Writer) -> QTensor:
    shape = _PROBE_SIZE, _PROBE_SIZE
    sums = w.emit("MatMulInteger", w.constant(np.full(shape, 255, np.uint8)), w.constant(np.full(shape, 127, np.int8)))
    return w.emit("Equal", w.emit("ReduceMin", sums, keepdims=0), w.constant(np.int32(_PROBE_SIZE * 255 * 127)))


def flipped(w: Writer, weights: QTensor) -> QTensor:
    """The same real numbers: flipping the top bit of a signed byte adds 128."""
    assert weights.encoding is not None
    codes = w.emit("BitwiseXor", w.emit("Cast", weights, to=int(onnx.DataType.UINT8)), w.constant(np.uint8(128)))
    return QTensor(codes.value, as_unsigned(weights.encoding))
