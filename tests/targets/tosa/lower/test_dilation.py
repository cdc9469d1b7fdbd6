"""A dilation past the chip's gives the same integers by phases, in far fewer cycles."""

import random

import pytest

from requant.ops import Window
from requant.targets.ethos_u.schedule import lower_scheduled
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.lower import lower
from tests.support.layers import U55, assert_same_results, checked_cycles, convolution


def any_dilated(seed):
    draw = random.Random(seed)
    while True:
        kernel, dilation = ((draw.randint(1, most), draw.randint(1, most)) for most in (4, 7))
        stride = draw.choice([(1, 1)] * 4 + [(2, 1), (1, 2), (2, 2)])
        reaches = [(taps - 1) * gap for taps, gap in zip(kernel, dilation, strict=True)]
        padding = tuple(tuple(draw.choice([0, n // 2, n, draw.randint(0, n)]) for _ in range(2)) for n in reaches)
        shape = draw.choice([1, 1, 2]), draw.choice([1, 5, 12, 17]), draw.randint(1, 20), draw.choice([2, 3, 16])
        window = Window(kernel, stride, padding, dilation)
        positions = [window.positions(axis, shape[1 + axis]) for axis in (0, 1)]
        ends = [(positions[axis] - 1) * stride[axis] + reaches[axis] - padding[axis][0] for axis in (0, 1)]
        if max(dilation) > 2 and min(positions) > 0 and min(ends) >= 0:
            groups, bits = draw.choice([1, shape[3]]), draw.choice([8, 16])
            return convolution(shape, shape[3] * draw.choice([1, 1, 2]), window, groups, bits)


def dilations(integer):
    return [node.op.dilation for node in integer.operations if isinstance(node.op, tosa.Convolution)]


def test_any_window_gives_the_same_integers():
    for graph in map(any_dilated, range(110)):
        by_phases = lower(graph, U55.chip)
        assert_same_results(by_phases, lower(graph, Chip("TOSA")))
        if graph.outputs["y"].op.window.stride == (1, 1):
            assert max(map(max, dilations(by_phases))) <= 2


def test_a_causal_layer_is_one_operation_with_no_copy():
    graph = convolution((1, 1, 256, 8), 8, Window((1, 3), padding=((0, 0), (128, 0)), dilation=(1, 64)))
    kinds = [node.op.kind for node in lower(graph, U55.chip).operations]
    assert kinds == ["RESHAPE", "CONV2D", "RESCALE", "RESHAPE"]


def test_taps_that_read_only_padding_are_dropped():
    graph = convolution((1, 9, 9, 8), 8, Window((3, 3), padding=((12, 12), (12, 12)), dilation=(12, 12)))
    assert dilations(lower(graph, U55.chip)) == [(1, 1)]


@pytest.mark.parametrize(("gap", "groups"), [(3, 1), (5, 1), (6, 16)])
def test_cycles_do_not_grow_with_the_dilation(gap, groups):
    window = Window((3, 3), padding=((gap, gap), (gap, gap)), dilation=(gap, gap))
    assert checked_cycles(lower_scheduled(convolution((1, 30, 40, 16), 16, window, groups), U55.chip), U55) < 100_000
