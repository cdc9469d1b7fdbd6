"""Softmax and norms. Their inner ranges are derived from those of operand and result."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from requant.errors import UnsupportedError
from requant.ir import DType, Node
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import ChannelAffine, LogSoftmax, Normalize, Softmax
from requant.targets.onnx.lower.elementwise import with_constant
from requant.targets.onnx.lower.table import spells
from requant.targets.onnx.rms_norm import rms_norm
from requant.targets.onnx.schemes import BIAS_CODES, HTP_WIDE_CODES
from requant.targets.onnx.sizes import reshape
from requant.targets.onnx.writer import Tensor, Writer, unsigned

_MASKED = -(2.0**120)  # It absorbs any score, and the sum is still finite.

# The HTP's softmax is far off below this step, and its log_softmax above this span.
_FINEST_SCORES = 2.0**-16
_WIDEST_SCORES = 24_000

# The HTP's softmax rounds each small term of its sum, and loses 6 dB with each doubling of a row. By the result's
# bits, these are the longest rows that keep about 44 and 37 dB where one score leads.
_LONGEST_SOFTMAX = {16: 512, 8: 1024}


@spells(LogSoftmax)
def _log_softmax(w: Writer, node: Node, op: LogSoftmax) -> Tensor:
    if w.chip and np.ptp(node.inputs[0].encoding.range) > _WIDEST_SCORES:
        raise UnsupportedError(
            f"The scores of log_softmax in {node.source} span more than the {_WIDEST_SCORES:,} that the HTP gets "
            "right. Clamp them first."
        )
    return w.apply("LogSoftmax", w[node.inputs[0]], axis=op.axis, to=node.type.encoding)


@spells(Softmax)
def _softmax(w: Writer, node: Node, op: Softmax) -> Tensor:
    x, result = w[node.inputs[0]], node.type.encoding
    if len(node.inputs) == 1:
        if w.chip and x.encoding and x.encoding.scale < _FINEST_SCORES:
            x = w.convert(x, x.encoding.times(_FINEST_SCORES / x.encoding.scale))
        return _shares(w, node, op, x, result)
    mask = node.inputs[1]
    keep, no_row_is_empty = w[mask], mask.is_constant and mask.data.any(op.axis).all()

    if w.chip is None:  # In float. The mask is small and serves every layer, so the work is done on it.
        shares = w.apply("Softmax", w.apply("Add", x, w.apply("Where", keep, 0.0, _MASKED)), axis=op.axis)
        if not no_row_is_empty:
            shares = w.apply("Mul", shares, w.apply("ReduceMax", w.cast(keep, DType.FLOAT), w.integers([op.axis])))
        return w.quantize(shares, result)

    # Masked places lie so far below the lowest score that together they take less than half a step from any row.
    # That room would cost 8-bit scores too much of their resolution, so the inside always has 16 bits.
    low, high = node.inputs[0].encoding.range
    floor = low - math.log(2 * node.shape[op.axis] / min(node.encoding.scale, 1))
    scores = unsigned(16, floor, high)
    masked = w.select("Where", keep, w.convert(x, scores), w.real(floor, scores))
    wide = node.encoding if node.encoding.bits == 16 else unsigned(16, *node.encoding.range)
    shares = w.convert(_shares(w, node, op, masked, wide), result)
    return shares if no_row_is_empty else w.select("Where", keep, shares, w.real(0, result))


def _shares(w: Writer, node: Node, op: Softmax, x: Tensor, result: Encoding | None) -> Tensor:
    """On the HTP a long row is exp(log_softmax) at 16 bits, which is right at any length."""
    if not (w.chip and x.encoding and result):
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


@spells(Normalize, htp_rank=4)
def _normalize(w: Writer, node: Node, op: Normalize) -> Tensor:
    """On the last axis, with the gain and bias that follow where they fit."""
    x = w[node.inputs[0]]
    if w.chip and not op.centred and x.encoding and x.encoding.bits == 8 and sum(n > 1 for n in node.shape[:-1]) > 1:
        # The HTP's 8-bit RMS norm gives garbage unless its rows lie along one axis.
        rows = reshape(w, x, (math.prod(node.shape[:-1]), node.shape[-1]))
        return reshape(w, _normalize_rows(w, node, op, rows), node.shape)
    return _normalize_rows(w, node, op, x)


def _normalize_rows(w: Writer, node: Node, op: Normalize, x: Tensor) -> Tensor:
    affine = fused_affine(w, node)
    write = partial(w.apply, "LayerNormalization", axis=-1) if op.centred else partial(rms_norm, w)
    if affine is None:
        width = node.shape[-1] if isinstance(node.shape[-1], int) else 1
        ones = w.real(np.ones(width), x.encoding and unsigned(8, 0, 1))
        return write(x, ones, epsilon=float(op.epsilon), to=node.type.encoding)

    gain, bias = (operand.values for operand in affine.inputs[1:])
    gains = x.encoding and _gain_encoding(x.encoding, gain, bias)
    operands = [w.real(gain, gains)]
    if bias.any():
        biases = x.encoding and gains and Encoding(BIAS_CODES, np.array(x.encoding.scale * gains.scale), np.array(0))
        operands.append(w.real(bias, biases))
    return write(x, *operands, epsilon=float(op.epsilon), to=affine.type.encoding)


def fused_affine(w: Writer, norm: Node) -> Node | None:
    """The ChannelAffine that is written as part of `norm`."""
    if not isinstance(norm.op, Normalize) or w.graph.uses(norm) != 1 or norm in w.graph.results:
        return None
    (affine,) = w.graph.readers[norm]
    if affine.op != ChannelAffine(norm.op.axis):
        return None
    gain, bias = (operand.values for operand in affine.inputs[1:])
    if bias.any() and not norm.op.centred:
        return None
    x = norm.inputs[0].type.encoding
    if x is None:
        return affine
    if w.chip and x.bits == 16 and not w.chip.has_wide_products:
        return None
    return affine if _gain_encoding(x, gain, bias) else None


def _gain_encoding(x: Encoding, gain: Array, bias: Array) -> Encoding | None:
    """One scale for all gains: unsigned at 8 bits, signed at 16. None if the bias leaves them too few steps."""
    smallest = float(np.abs(bias).max()) / x.scale / BIAS_CODES.high * (1 + 2**-20)
    if x.bits == 8:
        encoding = unsigned(8, float(gain.min()), float(gain.max()))
        return encoding if encoding.scale >= smallest else None
    peak = float(np.abs(gain).max())
    scale = max(peak / HTP_WIDE_CODES.high, smallest)
    return Encoding.per_tensor(Codes.full(16), scale) if peak > 1024 * scale else None
