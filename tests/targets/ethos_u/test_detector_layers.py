"""Shallow 1x1 layers, joined channels, pools and short softmaxes take fewer cycles, with the right integers."""

from dataclasses import replace

import numpy as np
import pytest

from requant import ops
from requant.ir import Builder, Stage, Type
from requant.numerics.encoding import Codes, Encoding
from requant.targets.ethos_u.schedule import PLAIN, Schedule, lower_scheduled
from requant.targets.tosa.simulate import Simulator
from tests.support.layers import U55, U85, assert_same_results, checked_cycles, convolution

CODES = Encoding.per_tensor(Codes.full(8), 0.1, -9)


def graph_of(shape, function):
    builder = Builder(Stage.QUANTIZED)
    return builder.finish({"y": function(builder, builder.input("x", Type(shape, encoding=CODES)))})


def assert_faster(graph, schedule, device, ratio):
    plain, other = (lower_scheduled(graph, device.chip, x) for x in (PLAIN, schedule))
    assert_same_results(plain, other)
    assert checked_cycles(other, device) < ratio * checked_cycles(plain, device)


def test_a_shallow_pointwise_layer_takes_several_pixels():
    assert_faster(convolution((1, 28, 28, 32), 192, ops.Window((1, 1))), Schedule(pixels=True), U85, 0.7)


def test_joined_pixels_keep_a_weights_zero_point():
    def layer(builder, x):
        random = np.random.default_rng(0)
        weight = builder.constant(
            random.integers(0, 256, (5, 20, 1, 1)), Encoding.per_tensor(Codes.full(8, False), 0.01, 120)
        )
        bias = builder.constant(
            random.integers(-999, 999, 5), Encoding.per_axis(Codes.symmetric(32), np.full(5, 0.001), 0)
        )
        conv = ops.Conv(ops.Window((1, 1)), channels_last=True)
        return builder.add(conv, x, weight, bias, encoding=replace(CODES, scales=np.array(0.5, np.float32)))

    graph = graph_of((2, 3, 6, 20), layer)
    joined = lower_scheduled(graph, U85.chip, Schedule(pixels=True))
    assert (2, 3, 2, 15) in {node.shape for node in joined.operations}
    assert_same_results(lower_scheduled(graph, U85.chip), joined)


@pytest.mark.parametrize("device", [U55, U85], ids=["U55", "U85"])
def test_a_tensor_with_two_readers_is_copied_into_a_concat_by_a_maximum(device):
    def block(builder, x):
        y = builder.add(ops.Add(), x, x, encoding=CODES)
        return builder.add(ops.Concat(3), x, y, builder.add(ops.Add(), x, y, encoding=CODES), encoding=CODES)

    assert_faster(graph_of((1, 12, 12, 24), block), Schedule(copies=True), device, 0.85)


@pytest.mark.parametrize(("plane", "device"), [((2, 3), U55), ((6, 6), U85), ((60, 50), U85)])
def test_a_mean_that_keeps_its_step_is_one_pool(plane, device):
    graph = graph_of((1, *plane, 40), lambda builder, x: builder.add(ops.Mean((1, 2)), x, encoding=CODES))
    integer = lower_scheduled(graph, device.chip)
    assert [node.op.kind for node in integer.operations] == ["AVG_POOL2D"]
    codes = np.random.default_rng(0).integers(-128, 128, (1, 1, *plane, 40)).astype(np.int8)
    assert np.abs(Simulator(integer, plain=True)({"x": codes})["y"] - codes.mean((2, 3), keepdims=True)).max() <= 0.5
    checked_cycles(integer, device)


def test_a_softmax_over_many_small_matrices_costs_what_one_over_rows_does():
    def softmax(builder, x):
        return builder.add(ops.Softmax(x.rank - 1), x, encoding=Encoding.per_tensor(Codes.full(8), 2**-8, -128))

    boxes, rows = (lower_scheduled(graph_of(shape, softmax), U85.chip) for shape in ((1, 100, 4, 16), (400, 16)))
    assert checked_cycles(boxes, U85) <= 1.05 * checked_cycles(rows, U85)
