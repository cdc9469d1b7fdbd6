"""The HTP's own lowerings. Their inner ranges are derived from those of operand and result."""

from __future__ import annotations

import math

import numpy as np
import torch

from requant import ops
from requant.errors import UnsupportedError
from requant.ir import DType, Node, Op
from requant.numerics.encoding import Codes, Encoding
from requant.ops.signs import is_nonnegative
from requant.targets.htp.legalize import LONGEST_PROJECTED
from requant.targets.htp.scheme import two_levels
from requant.targets.htp.writer import HtpWriter
from requant.targets.onnx.lower.elementwise import same_name, with_constant
from requant.targets.onnx.lower.movement import resize
from requant.targets.onnx.lower.normalize import normalize
from requant.targets.onnx.lower.pointwise import FORMULAS, domain_of, look_up, tabulated
from requant.targets.onnx.lower.products import layer_operands, on_rows
from requant.targets.onnx.schemes import HTP_WIDE_CODES
from requant.targets.onnx.sizes import reshape
from requant.targets.onnx.writer import QTensor, Writer, unsigned

_LARGEST_TABLE = 1 << 16

# The HTP's softmax is far off below this step, and its log_softmax above this span.
_FINEST_SCORES = 2.0**-16
_WIDEST_SCORES = 24_000

# The HTP's softmax rounds each small term of its sum, and loses 6 dB with each doubling of a row. By the result's
# bits, these are the longest rows that keep about 44 and 37 dB where one score leads.
_LONGEST_SOFTMAX = {16: 512, 8: 1024}

# One operator that the HTP runs in integers. It has Log, Reciprocal and Ceil too, but they fail for some ranges.
_NATIVE = "abs atan cos elu exp gelu hardsigmoid hardswish leaky_relu sigmoid sin sqrt tanh"

# Its error does not shrink with the results, so results that span less than this are more exact from a table.
_SMALLEST_NATIVE_SPAN = 1 / 4

# At 16 bits the provider gives these results its own encodings, whatever the file says.
_IMPOSED = {
    **dict.fromkeys(("sigmoid", "hardsigmoid"), Encoding.per_tensor(Codes.full(16, signed=False), 2.0**-16)),
    "tanh": Encoding.per_tensor(Codes.full(16, signed=False), 2.0**-15, 1 << 15),
}


@HtpWriter.lowers(ops.Cast)
def _cast(w: Writer, node: Node, op: ops.Cast) -> QTensor:
    (operand,) = node.inputs
    x = w[operand]
    if operand.is_real:
        x = look_up(w, x, lambda grid: grid.clip(*DType.INT32.bounds).astype(np.int32), None)
        return x if op.dtype is DType.INT32 else w.cast(x, op.dtype)
    if node.is_real:
        return _look_up_integers(w, x if operand.dtype is DType.INT32 else w.cast(x, DType.INT32), node.encoding)
    return w.cast(x, op.dtype)


def _look_up_integers(w: Writer, x: QTensor, encoding: Encoding) -> QTensor:
    """int32 numbers as real ones. The HTP's own cast goes through fp16, which holds integers only up to 2,048."""
    smallest, largest = (bound // 2 for bound in DType.INT32.bounds)
    low, high = max(math.floor(encoding.range[0]), smallest), min(math.ceil(encoding.range[1]), largest - 1)
    step = (high - low) // _LARGEST_TABLE + 1
    for kind, number in ("Max", low), ("Min", high), ("Sub", low), ("Div", step):
        x = w.emit(kind, x, w.constant(np.int32(number)))
    return w.select("Gather", w.real(np.arange(low, high + 1, step) + (step - 1) / 2, encoding), x)


@HtpWriter.lowers(ops.Pad, ops.Concat)
def _fill(w: Writer, node: Node, op: ops.Pad | ops.Concat) -> QTensor:
    """Before some readers, a fill that only follows the data becomes code 0. So a Where writes it again."""
    y, first, last = Writer.lowerings[type(op)](w, node, op), node.inputs[0], node.inputs[-1]
    if isinstance(op, ops.Pad):
        fill, axes = op.value, [axis for axis, (before, after) in enumerate(op.amounts) if after and not before]
        data = {axis: first.shape[axis] for axis in axes}
    elif last.is_constant and np.ptp(last.values.astype(np.float64)) == 0:
        fill, data = last.values.flat[0], {op.axis: node.shape[op.axis] - last.shape[op.axis]}
    else:
        return y
    if not (data and node.is_real and node.encoding.quantize(np.array(fill, np.float32))):
        return y
    keep = np.zeros([size if axis in data else 1 for axis, size in enumerate(node.shape)], bool)
    keep[tuple(slice(data.get(axis)) for axis in range(node.rank))] = True
    return w.select("Where", w.constant(keep), y, w.real(fill, node.encoding))


@HtpWriter.lowers(ops.Resize)
def _resize(w: Writer, node: Node, op: ops.Resize) -> QTensor:
    """The HTP resizes in fp16 if the encoding changes."""
    return resize(w, node, op, between=w[node.inputs[0]].encoding)


@HtpWriter.lowers(ops.Pointwise)
def _pointwise(w: Writer, node: Node, op: ops.Pointwise) -> QTensor:
    if not _is_native(node, op):
        return tabulated(w, node, op)
    y = FORMULAS[op.function](w.apply, w[node.inputs[0]], *op.arguments)
    if node.encoding.bits == 16 and op.function in _IMPOSED:
        y = w.quantize(y, _IMPOSED[op.function])
        # Not Mul: with no conversion between them, the HTP fuses x * f(x) into a kernel that can give garbage.
        if node not in w.graph.results and all(isinstance(x.op, ops.Add | ops.Sub) for x in w.graph.readers[node]):
            return y  # These take any encoding, which saves the conversion.
    return w.convert(y, node.type.encoding)


def _is_native(node: Node, op: ops.Pointwise) -> bool:
    low, high = node.encoding.range
    domain = domain_of(op)
    # After a layer with 16 positions, the 16-bit Tanh puts rows in the wrong places.
    scrambles = op.function == "tanh" and node.encoding.bits == 16 and node.type.size in (16 * x for x in node.shape)
    return (
        op.function in _NATIVE.split()
        and not scrambles
        and not (op.function == "elu" and any(scale != 1 for scale in op.arguments[1:]))
        and (domain is None or node.inputs[0].encoding.range[0] >= domain[0])
        and high - low >= _SMALLEST_NATIVE_SPAN
    )


@HtpWriter.lowers(ops.Table)
def _table(w: Writer, node: Node, op: ops.Table) -> QTensor:
    return look_up(w, w[node.inputs[0]], lambda grid: op.evaluate(torch.from_numpy(grid)).numpy(), node.encoding)


@HtpWriter.lowers(ops.Div)
def _divide(w: Writer, node: Node, op: ops.Div) -> QTensor:
    """The HTP's 0 / 0 is the highest code. So a divisor that is never negative is at least one step."""
    x, divisor = (w[operand] for operand in node.inputs)
    below = node.inputs[1]
    if not below.is_constant and (below.encoding.zero_point == 0 or is_nonnegative(below)):
        step = w.real(below.encoding.scale, below.encoding)  # Not by Max: the HTP takes that bound for 0.
        divisor = w.select("Where", w.apply("Greater", divisor, step), divisor, step)
    return w.apply("Div", x, divisor, to=node.encoding)


@HtpWriter.lowers(ops.LogSoftmax)
def _log_softmax(w: Writer, node: Node, op: ops.LogSoftmax) -> QTensor:
    if np.ptp(node.inputs[0].encoding.range) > _WIDEST_SCORES:
        raise UnsupportedError(
            f"The scores of log_softmax in {node.source} span more than the {_WIDEST_SCORES:,} that the HTP gets "
            "right. Clamp them first."
        )
    return w.apply("LogSoftmax", w[node.inputs[0]], axis=op.axis, to=node.type.encoding)


@HtpWriter.lowers(ops.Softmax)
def _softmax(w: Writer, node: Node, op: ops.Softmax) -> QTensor:
    x, result = w[node.inputs[0]], node.type.encoding
    if len(node.inputs) == 1:
        if x.encoding and x.encoding.scale < _FINEST_SCORES:
            x = w.convert(x, x.encoding.times(_FINEST_SCORES / x.encoding.scale))
        return _shares(w, node, op, x, result)
    mask = node.inputs[1]
    keep, no_row_is_empty = w[mask], mask.is_constant and mask.data.any(op.axis).all()

    # Masked places lie so far below the lowest score that together they take less than half a step from any row.
    # That room would cost 8-bit scores too much of their resolution, so the inside always has 16 bits.
    low, high = node.inputs[0].encoding.range
    floor = low - math.log(2 * node.shape[op.axis] / min(node.encoding.scale, 1))
    scores = unsigned(16, floor, high)
    masked = w.select("Where", keep, w.convert(x, scores), w.real(floor, scores))
    wide = node.encoding if node.encoding.bits == 16 else unsigned(16, *node.encoding.range)
    shares = w.convert(_shares(w, node, op, masked, wide), result)
    return shares if no_row_is_empty else w.select("Where", keep, shares, w.real(0, result))


def _shares(w: Writer, node: Node, op: ops.Softmax, x: QTensor, result: Encoding | None) -> QTensor:
    """A long row is exp(log_softmax) at 16 bits, which is right at any length."""
    if not (x.encoding and result):
        return w.apply("Softmax", x, axis=op.axis, to=result)
    if node.shape[op.axis] <= _LONGEST_SOFTMAX[node.encoding.bits] or np.ptp(x.encoding.range) > _WIDEST_SCORES:
        return w.apply("Softmax", x, axis=op.axis, to=result)
    scores = x if x.encoding.bits == 16 else w.convert(x, unsigned(16, *x.encoding.range))
    wide = result if result.bits == 16 else unsigned(16, *result.range)
    # Logarithms saturate at a quarter of the result's step, which rounds to 0. Their own step is about 2^-12.
    lowest = math.log(min(wide.scale, 1) / 4)
    logarithms = w.apply("LogSoftmax", scores, axis=op.axis, to=unsigned(16, lowest, 0))
    # Its Exp rounds down, which a long tail adds up. A square root has steps to spare, and Mul rounds to nearest.
    halves = with_constant(w, "Mul", logarithms, 0.5, unsigned(16, lowest / 2, 0))
    roots = w.apply("Exp", halves, to=unsigned(16, 0, math.sqrt(wide.range[1])))
    return w.convert(w.apply("Mul", roots, roots, to=wide), result)


@HtpWriter.lowers(ops.Normalize)
def _normalize(w: Writer, node: Node, op: ops.Normalize) -> QTensor:
    x = w[node.inputs[0]]
    if not op.centred and x.encoding and x.encoding.bits == 8 and sum(n > 1 for n in node.shape[:-1]) > 1:
        # The HTP's 8-bit RMS norm gives garbage unless its rows lie along one axis.
        rows = reshape(w, x, (math.prod(node.shape[:-1]), node.shape[-1]))
        return reshape(w, normalize(w, node, op, rows), node.shape)
    return normalize(w, node, op)


@HtpWriter.lowers(ops.L2Norm)
def _norm(w: Writer, node: Node, op: ops.Reduce) -> QTensor:
    x, axes = w[node.inputs[0]], w.integers(op.axes)
    # The HTP's own runs in fp16, whose squares overflow above 255. No element that matters exceeds the norm.
    (low, high), peak = node.inputs[0].encoding.range, node.encoding.range[1]
    x = x if node.encoding.bits == 16 else w.convert(x, unsigned(16, low, high))
    wide = node.encoding if node.encoding.bits == 16 else unsigned(16, 0, peak)
    length = int(node.inputs[0].shape[-1])
    if op.axes == (node.rank - 1,) and node.rank <= 4 and length <= LONGEST_PROJECTED:
        # x times its own direction. Squares would leave a small norm, such as a quiet bin's, half of the bits.
        gain = w.real(np.full(length, length**-0.5), unsigned(8, 0, length**-0.5))
        epsilon = ((high - low) / 2**18) ** 2  # A quarter of a step.
        direction = w.rms_norm(x, gain, epsilon=epsilon, to=unsigned(16, -1, 1))
        products = w.apply("Mul", x, direction, to=unsigned(16, 0, min(max(-low, high), peak)))
        return w.convert(w.apply("ReduceSum", products, axes, to=wide), node.encoding)
    squares = w.apply("Mul", x, x, to=unsigned(16, 0, min(max(-low, high), peak) ** 2))
    total = w.apply("ReduceSum", squares, axes, to=unsigned(16, 0, peak**2))
    return w.convert(w.apply("Sqrt", total, to=wide), node.encoding)


@HtpWriter.lowers(ops.Linear)
def _linear(w: Writer, node: Node, op: Op) -> QTensor:
    weight, result = node.inputs[1], node.encoding
    if weight.encoding.block:
        return on_rows(w, node, lambda x: _blocks(w, node, x))
    return on_rows(w, node, lambda x: w.apply("Gemm", *layer_operands(w, node, x, weight.data), to=result, transB=1))


def _blocks(w: Writer, node: Node, x: QTensor) -> QTensor:
    """The blocks' scales are themselves dequantized from small integers. Float scales would run in fp16."""
    _, weight, bias = node.inputs
    encoding, result, offsets = weight.encoding, node.encoding, bias.values
    levels = two_levels(encoding)
    assert levels is not None
    channels, multiples = levels
    scales = w.dequantize(w.constant(multiples.T, Encoding.per_axis(Codes.full(8, signed=False), channels, 1)))
    codes, zeros = (
        w.constant(array.T.astype(w.storage(Codes.full(4))), owner=weight) for array in (weight.data, multiples * 0)
    )
    weights = w.emit("DequantizeLinear", codes, scales, zeros, axis=0, block_size=encoding.block)
    if not offsets.any():
        return w.apply("MatMul", x, weights, to=result)
    low, high = result.range
    product = unsigned(result.bits, low - float(offsets.max()), high - float(offsets.min()))
    return with_constant(w, "Add", w.apply("MatMul", x, weights, to=product), offsets, result)


@HtpWriter.lowers(ops.MatMul)
def _matmul(w: Writer, node: Node, op: Op) -> QTensor:
    left, right = node.inputs
    if right.encoding.bits == 8:
        return same_name(w, node, op)
    # The provider would cut an unsigned 16-bit right operand to 8 bits.
    low, high = right.encoding.range
    signed = Encoding.per_tensor(Codes.full(16), max(-low, high) / HTP_WIDE_CODES.high)
    factor = w.real(right.values, signed) if right.is_constant else w.convert(w[right], signed)
    return w.apply("MatMul", w[left], factor, to=node.encoding)
