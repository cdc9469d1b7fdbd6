import numpy as np
import pytest
import torch

from requant import ops
from requant.quantize.executors import BySample
from requant.quantize.statistics import calibrate
from requant.recover.equalize import channel_axes, equalize
from requant.recover.smooth import smooth
from tests.support.rewrites import Sketch, assert_same, kinds, random_feed, traced

GAINS = np.logspace(-1, 1, 6)
POINT = ops.Conv(ops.Window((1, 1)))


def measured(graph):
    return calibrate(BySample(graph, [random_feed(graph, seed) for seed in range(16)]), channel_axes(graph))


def spread(graph, node):
    seen = measured(graph)[node.name]
    peaks = np.maximum(seen.channel_high, -seen.channel_low)
    return peaks.max() / peaks.min()


def loud(b, x):
    return b(POINT, x, b.constant(b.random.normal(size=(6, 4, 1, 1)) * GAINS.reshape(6, 1, 1, 1)), b.constant(GAINS))


def undoing(b, y):
    return b(POINT, y, b.constant(b.random.normal(size=(3, 6, 1, 1)) / GAINS.reshape(1, 6, 1, 1)), b.normal(3))


@pytest.mark.parametrize(
    "between",
    [ops.Clamp(0), ops.Pointwise("leaky_relu", (0.1,)), ops.MaxPool(ops.Window((2, 2))), ops.Mean((2,)), ops.Flip(3)],
)
def test_uneven_channels_fill_the_range(between):
    b = Sketch()
    x = b.x(1, 4, 6, 6)
    graph = b.graph(undoing(b, b(between, b(ops.Add(), loud(b, x), loud(b, x)))))
    even = equalize(graph, measured(graph))
    assert_same(graph, even)
    assert spread(even, even.outputs["y0"].inputs[0]) < spread(graph, graph.outputs["y0"].inputs[0]) / 10
    assert equalize(even, measured(even)) is even


@pytest.mark.parametrize("between", [ops.Clamp(0, 6), ops.Pointwise("gelu"), ops.Scale(1, 1), ops.Softmax(2)])
def test_factor_does_not_pass_what_would_change(between):
    b = Sketch()
    graph = b.graph(undoing(b, b(between, loud(b, b.x(1, 4, 6, 6)))))
    assert equalize(graph, measured(graph), threshold=0) is graph


def test_outputs_keep_their_scale():
    b = Sketch()
    y = loud(b, b.x(1, 4, 6, 6))
    graph = b.graph(y, undoing(b, y))
    assert equalize(graph, measured(graph), threshold=0) is graph


def test_quiet_channels_that_matter_little_are_left():
    b = Sketch()
    graph = b.graph(b.conv(loud(b, b.x(1, 4, 6, 6)), 3))
    assert equalize(graph, measured(graph)) is graph


def test_grouped_reader_and_a_chosen_strength():
    b = Sketch()
    graph = b.graph(b.conv(loud(b, b.x(1, 4, 6, 6)), 4, 3, 1, groups=2))
    even = equalize(graph, measured(graph), threshold=-100, strength=0.5)
    assert_same(graph, even)
    assert spread(even, even.operations[0]) < spread(graph, graph.operations[0]) / 4


def test_joined_input_gets_a_scale():
    b = Sketch()
    y = b(ops.Concat(1), b(ops.Scale(50), b.x(4, 3)), b.x(4, 3, name="small"))
    graph = b.graph(b(ops.Linear(), y, b.constant(b.random.normal(size=(5, 6)) / np.repeat([50, 1], 3)), b.normal(5)))
    even = equalize(graph, measured(graph))
    assert_same(graph, even)
    assert even.readers[even.inputs["small"]][0].op.gain > 10


def test_a_rescaled_value_keeps_its_origin():
    gains = torch.tensor(GAINS).float()
    graph, _ = traced(lambda x: (x @ gains.diag()).relu() @ (1 / gains).diag(), torch.ones(2, 6))
    even = equalize(graph, measured(graph))
    assert even is not graph
    assert [node.origin for node in even.operations] == [node.origin for node in graph.operations]


def test_norm_that_feeds_a_residual_gets_a_smoothed_copy():
    b = Sketch()
    norm = b(ops.Normalize(1, True, 1e-5), b.x(8, 6))
    y = b(ops.ChannelAffine(1), norm, b.constant(np.ones(6)), b.constant([40.0, 0, 0, -30, 0, 0]))
    graph = b.graph(b(ops.Add(), y, b.linear(y, 6)), b.linear(y, 2))
    smoothed = smooth(graph, measured(graph))
    assert_same(graph, smoothed)
    assert kinds(smoothed).count("ChannelAffine") == 2
    copy = measured(smoothed)[smoothed.outputs["y1"].inputs[0].name]
    assert copy.high - copy.low < 6
