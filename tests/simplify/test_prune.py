import numpy as np
import pytest

from requant import ops
from requant.simplify import prune_channels
from tests.support.rewrites import Sketch, checked

RELU = ops.Clamp(0)


def half_dead(b, x, biases=(-1.0, 0.0, 0.7), weight=0.0):
    """Six channels, of which the first three are constant."""
    rows = b.random.normal(size=(6, x.shape[1], 1, 1))
    rows[:3] *= weight
    return b(ops.Conv(ops.Window((1, 1))), x, b.constant(rows), b.constant([*biases, 0.1, 0.2, 0.3]))


def widths(graph):
    return [node.inputs[1].shape[0] for node in graph.operations if isinstance(node.op, ops.Conv | ops.Linear)]


@pytest.mark.parametrize(("weight", "left"), [(0.0, 3), (1e-20, 3), (1e-4, 6)])
def test_constant_channels_go_into_the_next_bias(weight, left):
    b = Sketch()
    y = b(ops.Pointwise("gelu"), b.affine(half_dead(b, b.x(1, 4, 5, 5), weight=weight), 1))
    assert widths(checked(prune_channels, b.graph(b.conv(y, 2, 3)))) == [left, 2]


@pytest.mark.parametrize(("multiple", "left"), [(2, 4), (3, 3), (4, 4), (16, 6)])
def test_a_convolution_keeps_a_multiple_of_channels(multiple, left):
    b = Sketch()
    graph = b.graph(b.conv(b(RELU, half_dead(b, b.x(1, 4, 5, 5))), 2, 3))
    assert widths(checked(lambda graph: prune_channels(graph, multiple), graph)) == [left, 2]


@pytest.mark.parametrize("multiple", [4, 16])
def test_spare_channels_widen_no_range(multiple):
    b = Sketch()
    x = b.x(1, 4, 5, 5)
    graph = b.graph(b.conv(b(ops.Pointwise("gelu"), half_dead(b, x, biases=(90.0, 80.0, 70.0))), 2, 3))
    pruned = checked(lambda graph: prune_channels(graph, multiple), graph)
    first, second = (node for node in pruned.operations if isinstance(node.op, ops.Conv))
    assert first.inputs[2].data.max() == pytest.approx(0.3)
    assert second.inputs[1].data.any(axis=(0, 2, 3)).sum() == 3


def test_padded_reader_keeps_a_channel_that_is_not_zero():
    b = Sketch()
    y = b(RELU, half_dead(b, b.x(1, 4, 5, 5)))
    assert widths(checked(prune_channels, b.graph(b.conv(y, 2, 3, 1)))) == [4, 2]


def test_channels_are_followed_through_depthwise_pool_and_flatten():
    b = Sketch()
    y = b.conv(b(RELU, half_dead(b, b.x(1, 4, 4, 4))), 12, 3, 1, groups=6)
    y = b(ops.Reshape((1, 48)), b(ops.MaxPool(ops.Window((2, 2), (2, 2))), y))
    assert widths(checked(prune_channels, b.graph(b.linear(y, 2)))) == [4, 8, 2]


def test_sum_is_constant_only_where_both_terms_are():
    b = Sketch()
    x = b.x(1, 4, 5, 5)
    dead = half_dead(b, x)
    for other, left in ((half_dead(b, x), 3), (b.conv(x, 6), 6)):
        assert widths(checked(prune_channels, b.graph(b.conv(b(ops.Add(), dead, other), 2)))) == [left, left, 2]


def test_joined_channels():
    b = Sketch()
    x = b.x(1, 4, 5, 5)
    assert widths(checked(prune_channels, b.graph(b.conv(b(ops.Concat(1), x, half_dead(b, x)), 2)))) == [3, 2]


def test_unread_channels_go():
    b = Sketch()
    y = b(ops.Slice(1, 2, 7), b.linear(b.x(3, 4), 8))
    weight = b.constant(np.array([[1.0, 0, 2, 0, 3]]))
    assert widths(checked(prune_channels, b.graph(b(ops.Linear(), y, weight, b.normal(1))))) == [3, 1]


def test_layer_keeps_one_channel():
    b = Sketch()
    y = b(ops.Linear(), b.x(3, 4), b.constant(np.zeros((5, 4))), b.normal(5))
    assert widths(checked(prune_channels, b.graph(b.linear(y, 2)))) == [1, 2]


@pytest.mark.parametrize("op", [ops.Softmax(1), ops.Normalize(1, True, 1e-5), ops.Mean((1,)), ops.Flip(1)])
def test_channels_that_mix_or_leave_stay(op):
    b = Sketch()
    y = half_dead(b, b.x(1, 4, 5, 5))
    for graph in (b.graph(b.conv(b(op, y), 2)), b.graph(y, b.conv(y, 2)), b.graph(b.conv(y, 2, groups=2))):
        assert prune_channels(graph) is graph
