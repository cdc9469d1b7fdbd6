"""A model in NHWC, with permutes around each convolution and pool, becomes the graph that NCHW gives."""

import numpy as np
import pytest
import sympy

from requant import ops
from requant.numerics.encoding import Codes, Encoding
from requant.simplify import simplify
from requant.simplify.layout import cancel_permutes
from tests.simplify.test_random_graphs import random_graph
from tests.support.rewrites import Sketch, checked, kinds

FIRST, LAST = ops.Permute((0, 3, 1, 2)), ops.Permute((0, 2, 3, 1))
PIN = ops.Pin(Encoding.per_tensor(Codes.full(8), 0.25, 3))


def network(nhwc, batch=1):
    b = Sketch()
    order = LAST.order if nhwc else range(4)
    channels, rows, columns = (list(order).index(axis) for axis in (1, 2, 3))

    def spatial(layer, x):
        return b(LAST, layer(b(FIRST, x))) if nhwc else layer(x)

    def conv(x, *sizes):
        return spatial(lambda x: b.conv(x, *sizes), x)

    x = b.x(batch, 6, 6, 3)
    x = b(ops.Clamp(0), b.affine(conv(x if nhwc else b(FIRST, x), 4, 3, 1), channels))
    padded = b(ops.Pad(tuple((0, int(axis > 1)) for axis in order)), x)
    x = b(PIN, b(ops.Add(), x, conv(padded, 4, 2)))
    pooled = b(ops.Reshape((batch, 4)), b(ops.Mean((rows, columns)), x))
    gate = b(ops.Reshape(tuple((batch, 4, 1, 1)[axis] for axis in order)), b.linear(pooled, 4))
    x = b(ops.Mul(), x, b(ops.Pointwise("sigmoid"), gate))
    x = b(ops.Mul(), x, conv(b(ops.Clamp(0), conv(b(ops.Mean((rows, columns)), x), 2)), 4))
    larger = spatial(lambda x: b(ops.Resize((6, 6), "nearest"), b(ops.MaxPool(ops.Window((2, 2), (2, 2))), x)), x)
    x = b(ops.Concat(channels), b(ops.Slice(channels, 1, 3), x), b(ops.Softmax(channels), larger))
    x = b(ops.Gather(rows), x, b.constant([4, 0, 1]))
    x = b(PIN, b(ops.Clamp(0, 6), conv(x, 5)))
    return b.graph(x if nhwc else b(LAST, x))


@pytest.mark.parametrize("batch", [1, 2, sympy.Symbol("batch", integer=True, positive=True)])
def test_nhwc_gives_the_graph_of_nchw(batch):
    found, expected = (checked(simplify, network(nhwc, batch)) for nhwc in (True, False))
    assert [(x.op, x.shape) for x in found.operations] == [(x.op, x.shape) for x in expected.operations]
    assert kinds(found).count("Permute") == 2


def test_permutes_cancel_across_reshapes():
    b = Sketch()
    x = b.x(1, 9, 4)
    for _ in range(3):
        y = b(LAST, b.conv(b(FIRST, b(ops.Reshape((1, 1, 9, 4)), x)), 4))
        x = b(ops.Clamp(0), b.affine(b(ops.Reshape((1, 9, 4)), y), 2))
    assert kinds(checked(simplify, b.graph(x))).count("Permute") == 2


def test_a_quantized_constant_keeps_its_codes():
    b = Sketch()
    codes = np.arange(24).reshape(1, 2, 3, 4)
    constant = b.constant(codes, Encoding.per_axis(Codes.symmetric(8), np.float32([1, 2, 3, 4]), 3))
    x = b(ops.Add(), b(LAST, b.conv(b.x(1, 2, 2, 3), 4)), constant)
    graph = checked(cancel_permutes, b.graph(b.conv(b(FIRST, x), 2)))
    assert kinds(graph) == ["Conv", "Add", "Conv"]
    assert graph.operations[1].inputs[1].encoding.axis == 1


def test_a_stream_of_tokens_keeps_its_order():
    b = Sketch()
    x = b(ops.Permute((0, 2, 1)), b(ops.Reshape((1, 4, 9)), b.conv(b.x(1, 2, 3, 3), 4)))
    for _ in range(2):
        x = b(ops.Add(), x, b.linear(x, 4))
    graph = b.graph(x)
    assert cancel_permutes(graph) is graph


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_in_nhwc(seed):
    graph, b = random_graph(seed), Sketch()

    def in_nhwc(node, inputs):
        if not node.inputs or isinstance(node.op, ops.Spatial) or (op := node.op.transposed(LAST.order)) is None:
            return b.copy(node, inputs)
        return b(FIRST, b(op, *(b(LAST, x) if x.rank == 4 else x for x in inputs)))

    checked(simplify, b.transform(graph, in_nhwc))
