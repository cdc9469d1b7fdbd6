"""Layer and RMS norms."""

from __future__ import annotations

from functools import partial

import numpy as np

from requant.ir import Node
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import ChannelAffine, Normalize
from requant.targets.onnx.schemes import BIAS_CODES, HTP_WIDE_CODES
from requant.targets.onnx.writer import QTensor, Writer, unsigned


@Writer.lowers(Normalize)
def normalize(w: Writer, node: Node, op: Normalize, rows: QTensor | None = None) -> QTensor:
    """On the last axis, with the gain and bias that follow where they fit. `rows` stands in for the operand."""
    x, affine = rows or w[node.inputs[0]], fused_affine(w, node)
    write = partial(w.apply, "LayerNormalization", axis=-1) if op.centred else w.rms_norm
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
    return affine if x.bits <= w.widest_norm_gains and _gain_encoding(x, gain, bias) else None


def _gain_encoding(x: Encoding, gain: Array, bias: Array) -> Encoding | None:
    """One scale for all gains: unsigned at 8 bits, signed at 16. None if the bias leaves them too few steps."""
    smallest = float(np.abs(bias).max()) / x.scale / BIAS_CODES.high * (1 + 2**-20)
    if x.bits == 8:
        encoding = unsigned(8, float(gain.min()), float(gain.max()))
        return encoding if encoding.scale >= smallest else None
    peak = float(np.abs(gain).max())
    scale = max(peak / HTP_WIDE_CODES.high, smallest)
    return Encoding.per_tensor(Codes.full(16), scale) if peak > 1024 * scale else None
