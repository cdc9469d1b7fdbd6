"""Give a 1x1 convolution with few input channels several pixels at once. No integer changes.

Up to 32 channels, Ethos-U85 takes four taps of a kernel in a step, and a 1x1 kernel leaves three of them idle. Past
that it takes 64 channels of one tap. So neighbouring pixels become channels, under a block-diagonal weight.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Encoding
from requant.ops import Window

_DEPTH = 64
_SHALLOWEST = 16  # With fewer channels, the zeros cost more steps than the idle taps.


def join_pixels(laid_out: Graph) -> Graph:
    return rewrite(laid_out, _joined)


def _joined(builder: Builder, node: Node) -> Node | None:
    if node.op != ops.Conv(Window((1, 1)), channels_last=True):
        return None
    x, weight, bias = node.inputs
    batch, height, width, channels = x.shape
    count = _DEPTH // channels
    if channels < _SHALLOWEST or count < 2 or width % count:
        return None
    zero_points = weight.encoding.spread(weight.shape)[1]
    blocks = np.kron(np.eye(count, dtype=np.int64)[:, :, None, None], weight.data - zero_points)
    encoding = _repeated(weight.encoding, count)
    result = builder.add(
        node.op,
        builder.add(ops.Reshape((batch, height, width // count, count * channels)), x),
        builder.constant(blocks + encoding.spread(blocks.shape)[1], encoding),
        builder.constant(np.tile(bias.data, count), _repeated(bias.encoding, count)),
        encoding=node.encoding,
    )
    return builder.add(ops.Reshape(node.shape), result)


def _repeated(encoding: Encoding, count: int) -> Encoding:
    if encoding.axis is None:
        return encoding
    return replace(encoding, scales=np.tile(encoding.scales, count), zero_points=np.tile(encoding.zero_points, count))
