"""The CPU's own lowerings."""

from __future__ import annotations

import numpy as np
import onnx_ir as onnx

from requant import ops
from requant.ir import Convert, DType, Node, Op
from requant.ir.types import with_size
from requant.numerics.encoding import Array
from requant.targets.cpu.writer import CpuWriter, exactly, flipped, saturates
from requant.targets.onnx.lower.elementwise import with_constant
from requant.targets.onnx.lower.pointwise import FORMULAS, domain_of, tabulated
from requant.targets.onnx.lower.products import layer_operands, on_rows
from requant.targets.onnx.sizes import reshape, sizes
from requant.targets.onnx.writer import CONTRIB, QTensor, Writer

_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy level. The others are slower than float.
_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
_MASKED = -(2.0**120)  # It absorbs any score, and the sum is still finite.


@CpuWriter.lowers(ops.Add)
def _add(w: Writer, node: Node, op: Op) -> QTensor:
    """onnxruntime fuses a float Add into the norm that reads it, and that kernel takes 8 times as long as the two."""
    in_float = node.is_real and node.type.encoding is None
    normalized = any(isinstance(reader.op, ops.Normalize) for reader in w.graph.readers[node])
    return w.apply("Sum" if in_float and normalized else "Add", *(w[x] for x in node.inputs), to=node.type.encoding)


@CpuWriter.lowers(ops.TopK)
def _top(w: Writer, node: Node, op: ops.TopK) -> QTensor:
    x = w.dequantize(w[node.inputs[0]])
    values = w.emit("TopK", x, sizes(w, [op.count]), outputs=2, axis=op.axis, largest=int(op.largest))
    producer = values.value.producer()
    assert producer is not None
    return QTensor(producer.outputs[1]) if op.indices else w.quantize(values, node.type.encoding)


@CpuWriter.lowers(ops.Scatter)
def _scatter(w: Writer, node: Node, op: ops.Scatter) -> QTensor:
    written = with_size(node.shape, op.axis, node.inputs[1].shape[op.axis])
    x = w[node.inputs[0]]
    indices, updates = (
        w[y] if y.shape == written else w.select("Expand", w[y], sizes(w, written)) for y in node.inputs[1:]
    )
    if op.reduction == "replace":
        return w.select("ScatterElements", x, indices, updates, axis=op.axis)
    if not op.include_self:  # An extreme may start from any of its own updates.
        start = {"sum": 0, "prod": 1}.get(op.reduction)
        first = updates
        if start is not None:
            first = w.emit("Expand", w.constant(np.array(start, node.dtype.numpy)), sizes(w, written))
        x = w.apply("ScatterElements", x, indices, first, axis=op.axis)
    reduction = _REDUCTIONS[op.reduction]
    return w.apply("ScatterElements", x, indices, updates, axis=op.axis, reduction=reduction, to=node.type.encoding)


@CpuWriter.lowers(ops.Inverse)
def _inverse(w: Writer, node: Node, op: Op) -> QTensor:
    return w.apply(f"{CONTRIB}.Inverse", w[node.inputs[0]], to=node.type.encoding)


@CpuWriter.lowers(ops.Determinant)
def _determinant(w: Writer, node: Node, op: Op) -> QTensor:
    return reshape(w, w.apply("Det", w[node.inputs[0]], to=node.type.encoding), node.shape)


@CpuWriter.lowers(ops.Pointwise)
def _pointwise(w: Writer, node: Node, op: ops.Pointwise) -> QTensor:
    if op.function not in FORMULAS:
        return tabulated(w, node, op)
    x = w[node.inputs[0]]
    if domain := domain_of(op):
        x = w.clip(w.dequantize(x), *domain)
    return w.convert(FORMULAS[op.function](w.apply, x, *op.arguments), node.type.encoding)


@CpuWriter.lowers(ops.Softmax, ops.LogSoftmax)
def _softmax(w: Writer, node: Node, op: ops.Softmax | ops.LogSoftmax) -> QTensor:
    """In float. A mask is small and serves every layer, so the work is done on it."""
    x, result = w[node.inputs[0]], node.type.encoding
    if len(node.inputs) == 1:
        return w.apply(op.kind, x, axis=op.axis, to=result)
    keep = w[mask := node.inputs[1]]
    shares = w.apply("Softmax", w.apply("Add", x, w.apply("Where", keep, 0.0, _MASKED)), axis=op.axis)
    if not (mask.is_constant and mask.data.any(op.axis).all()):  # A row that is all masked gives zeros.
        shares = w.apply("Mul", shares, w.apply("ReduceMax", w.cast(keep, DType.FLOAT), w.integers([op.axis])))
    return w.quantize(shares, result)


@CpuWriter.lowers(ops.Linear)
def _linear(w: CpuWriter, node: Node, op: Op) -> QTensor:
    operand, weight, _ = node.inputs
    if weight.type.encoding and weight.encoding.block:
        return _blocks(w, node, w[operand])
    if weight.type.encoding and w[operand].encoding is None:
        return _dynamic(w, node, w[operand])

    def multiply(x: QTensor) -> QTensor:
        y = w.product("Gemm", node, *layer_operands(w, node, x, weight.data), transB=1)
        # onnxruntime gives floats from an integer Gemm only if no Q reads them, and no ReLU that it would fuse.
        absorbed = (Convert, ops.Clamp) if node.rank == 2 else (Convert,)
        if x.encoding and not y.encoding and any(isinstance(reader.op, absorbed) for reader in w.graph.readers[node]):
            return w.emit("Sum", y)  # A copy.
        return y

    return on_rows(w, node, multiply)


def _dynamic(w: Writer, node: Node, x: QTensor) -> QTensor:
    """onnxruntime fuses this sequence into one kernel."""
    _, weight, bias = node.inputs
    codes = w.emit("DynamicQuantizeLinear", x, outputs=3)
    quantizer = codes.value.producer()
    assert quantizer is not None
    scale, zero_point = map(QTensor, quantizer.outputs[1:])
    weights = w.weights(weight, weight.data.T)
    scales, _ = w.parameters(weights)

    def multiply(weights: QTensor) -> QTensor:
        return w.emit("MatMulInteger", codes, weights, zero_point, w.parameters(weights)[1])

    sums = exactly(w, weights, multiply, onnx.DataType.INT32) if saturates(node, weights) else multiply(weights)
    product = w.emit("Mul", w.cast(sums, DType.FLOAT), w.emit("Mul", scale, scales))
    return with_constant(w, "Add", product, bias.values, None) if bias.values.any() else product


def _blocks(w: CpuWriter, node: Node, x: QTensor) -> QTensor:
    """MatMulNBits holds unsigned codes, packed by block."""
    _, weight, bias = node.inputs
    encoding = weight.encoding
    assert encoding.block is not None
    bits = 4 if encoding.codes.high - encoding.codes.low < 16 else 8
    offset = 1 << (bits - 1) if encoding.codes.low < 0 else 0
    (outputs, blocks), depth = encoding.scales.shape, weight.data.shape[1]
    if weight in w.tied and bits == 8:
        packed = w.emit("Reshape", flipped(w, w[w.tied[weight]]), w.integers([outputs, blocks, -1]))
    else:
        codes = np.pad(weight.data.astype(np.int16) + offset, ((0, 0), (0, blocks * encoding.block - depth)))
        packed = w.constant(_packed(codes.reshape(outputs, blocks, -1), bits), owner=weight)
    zero_points = encoding.zero_points + offset
    return w.apply(
        f"{CONTRIB}.MatMulNBits",
        x,
        packed,
        w.real(encoding.scales, None),
        None if (zero_points == 1 << (bits - 1)).all() else w.constant(_packed(zero_points, bits)),
        None,
        w.real(bias.values, None) if bias.values.any() else None,
        to=node.type.encoding,
        K=depth,
        N=outputs,
        bits=bits,
        block_size=encoding.block,
        accuracy_level=_INT8_ACTIVATIONS,
    )


def _packed(codes: Array, bits: int) -> Array:
    """Two 4-bit codes to a byte along the last axis, the first in the low half."""
    packed = codes.astype(np.uint8)
    if bits == 4:
        packed, odd = packed[..., ::2].copy(), packed[..., 1::2]
        packed[..., : odd.shape[-1]] |= odd << np.uint8(4)
    return packed
