"""8-bit weights that are exact on every processor, with no session option.

Without VNNI, x86's uint8 x int8 kernels add two products in 16 bits and saturate. Its uint8 x uint8 kernels are exact,
but where there is VNNI they take twice as long. So the file tests the processor with one constant product, and an If
reads the same weights as signed or as unsigned. onnxruntime folds both as it loads the file, and a call pays nothing.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as onnx

from requant.ir import Node
from requant.targets.onnx.lower.products import as_unsigned
from requant.targets.onnx.writer import QTensor, Writer

_LARGEST_SAFE_WEIGHT = 64  # 2 x 255 x 64 < 2^15
_PROBE_SIZE = 4  # Several rows, so that it runs on the kernel for matrices.


def saturates(node: Node, weights: QTensor) -> bool:
    """Whether a layer's weights, as they are written, can saturate those kernels."""
    codes, signed = node.inputs[1].data, weights.encoding is not None and weights.encoding.codes.signed
    return signed and bool(codes.min() < -_LARGEST_SAFE_WEIGHT or codes.max() > _LARGEST_SAFE_WEIGHT)


def exactly(w: Writer, weights: QTensor, read: Callable[[QTensor], QTensor], dtype: onnx.DataType) -> QTensor:
    """`read(weights)`, a tensor of `dtype`, with int8 weights made unsigned where signed ones would saturate."""
    return w.choose(_signed_kernels_are_exact(w), lambda: read(weights), lambda: read(_unsigned(w, weights)), dtype)


def _signed_kernels_are_exact(w: Writer) -> QTensor:
    shape = _PROBE_SIZE, _PROBE_SIZE
    sums = w.emit("MatMulInteger", w.constant(np.full(shape, 255, np.uint8)), w.constant(np.full(shape, 127, np.int8)))
    return w.emit("Equal", w.emit("ReduceMin", sums, keepdims=0), w.constant(np.int32(_PROBE_SIZE * 255 * 127)))


def _unsigned(w: Writer, weights: QTensor) -> QTensor:
    """The same real numbers: flipping the top bit of a signed byte adds 128."""
    assert weights.encoding is not None
    flipped = w.emit("BitwiseXor", w.emit("Cast", weights, to=int(onnx.DataType.UINT8)), w.constant(np.uint8(128)))
    return QTensor(flipped.value, as_unsigned(weights.encoding))
