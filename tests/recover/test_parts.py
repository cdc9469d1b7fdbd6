from dataclasses import replace

import numpy as np
import pytest
import torch

from requant import ops
from requant.ir import State
from requant.quantize.executors import BySample
from requant.quantize.statistics import calibrate
from requant.recover.parts import sliced_axes, split_outputs, split_uneven
from requant.simplify import simplify
from tests.support.rewrites import Sketch, assert_same, kinds, random_feed, traced

X = torch.randn(1, 7, 4, 4, generator=torch.Generator().manual_seed(0))


def level(x):
    return torch.cat((x[:, :2].sigmoid() * 400, x[:, 2:4].sigmoid() * 250, x[:, 4:].sigmoid()), 1)


def levels(x):
    return level(x), level(x[..., ::2, ::2])


HEADS = {
    "one level": (level, 1),
    "channels first": (lambda x: torch.cat([y.flatten(2) for y in levels(x)], 2), 1),
    "then transposed": (lambda x: torch.cat([y.flatten(2) for y in levels(x)], 2).transpose(1, 2), 2),
    "rows": (lambda x: torch.cat([y.permute(0, 2, 3, 1).reshape(1, -1, 7) for y in levels(x)], 1), 2),
}


@pytest.mark.parametrize("name", HEADS)
def test_boxes_and_scores_become_two_parts(name):
    head, axis = HEADS[name]
    graph, feed = traced(head, X)
    graph = simplify(graph)
    split = split_outputs(graph, calibrate(BySample(graph, [feed])))
    assert_same(graph, split, feed)
    (join,) = split.results
    assert (join.op, [part.shape[axis] for part in join.inputs]) == (ops.Join(axis), [4, 3])
    statistics = calibrate(BySample(split, [feed]))
    assert statistics[join.inputs[1].name].high <= 1
    assert split_outputs(split, statistics) is split


def test_like_ranges_stay_together():
    graph, feed = traced(lambda x: torch.cat((x, x.sin() * 2, x * 0), 1), X)
    assert split_outputs(graph, calibrate(BySample(graph, [feed]))) is graph


def test_state_stays_whole():
    graph, feed = traced(level, X)
    graph = replace(graph, state=(State(*graph.inputs, *graph.outputs),))
    assert split_outputs(graph, calibrate(BySample(graph, [feed]))) is graph


@pytest.mark.parametrize(("gain", "layers"), [(1, 1), (100, 3)])
def test_uneven_slices_get_their_own_layers(gain, layers):
    b = Sketch()
    weight = b.random.normal(size=(12, 6)) * np.repeat([gain, 1, 1], 4)[:, None]
    y = b(ops.Linear(), b.x(5, 6), b.constant(weight), b.normal(12))
    y = b(ops.Permute((1, 2, 0, 3)), b(ops.Reshape((5, 3, 2, 2)), y))
    graph = b.graph(*(b(ops.Slice(0, index, index + 1), y) for index in range(3)))
    split = split_uneven(graph, calibrate(BySample(graph, [random_feed(graph)]), sliced_axes(graph)))
    assert_same(graph, split)
    assert kinds(split).count("Linear") == layers
