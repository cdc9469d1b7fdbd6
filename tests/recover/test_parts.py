from dataclasses import replace

import numpy as np
import pytest
import torch

import requant
from requant import ops
from requant.ir import State
from requant.manifest import Joined
from requant.quantize.executors import BySample
from requant.quantize.statistics import calibrate
from requant.recover.parts import split_outputs, split_uneven, watched_axes
from requant.simplify import simplify
from tests.support.rewrites import Sketch, assert_same, kinds, random_feed, traced
from tests.support.small_models import sqnr

X = torch.randn(1, 7, 4, 4, generator=torch.Generator().manual_seed(0))


def seen(graph, feed):
    return calibrate(BySample(graph, [feed]), watched_axes(graph))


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
    split = split_outputs(graph, seen(graph, feed))
    assert_same(graph, split, feed)
    (join,) = split.results
    assert (join.op, [part.shape[axis] for part in join.inputs]) == (ops.Join(axis), [4, 3])
    statistics = seen(split, feed)
    assert statistics[join.inputs[1].name].high <= 1
    assert split_outputs(split, statistics) is split


def test_like_ranges_stay_together():
    graph, feed = traced(lambda x: torch.cat((x, x.sin() * 2, x * 0), 1), X)
    assert split_outputs(graph, seen(graph, feed)) is graph


def test_state_stays_whole():
    graph, feed = traced(level, X)
    graph = replace(graph, state=(State(*graph.inputs, *graph.outputs),))
    assert split_outputs(graph, seen(graph, feed)) is graph


@pytest.mark.parametrize(("gain", "layers"), [(1, 1), (100, 3)])
def test_uneven_slices_get_their_own_layers(gain, layers):
    b = Sketch()
    weight = b.random.normal(size=(12, 6)) * np.repeat([gain, 1, 1], 4)[:, None]
    y = b(ops.Linear(), b.x(5, 6), b.constant(weight), b.normal(12))
    y = b(ops.Permute((1, 2, 0, 3)), b(ops.Reshape((5, 3, 2, 2)), y))
    graph = b.graph(*(b(ops.Slice(0, index, index + 1), y) for index in range(3)))
    split = split_uneven(graph, calibrate(BySample(graph, [random_feed(graph)]), watched_axes(graph)))
    assert_same(graph, split)
    assert kinds(split).count("Linear") == layers


POINTS = torch.randn(2, 15, 4, 4, generator=torch.Generator().manual_seed(1))
WEIGHT = torch.randn(15, 15, 1, 1, generator=torch.Generator().manual_seed(2)) / 4
GAINS = torch.tensor([300.0, 200, 1]).repeat(5).view(15, 1, 1)
CELLS = torch.arange(16.0).view(4, 4)


def written(x, x_at=slice(0, None, 3), y_at=slice(1, None, 3), seen_at=slice(2, None, 3)):
    y = x.clone()
    y[:, seen_at] = y[:, seen_at].sigmoid()
    y[:, x_at] = (y[:, x_at] + CELLS) * 32
    y[:, y_at] = (y[:, y_at] + CELLS.T) * 32
    return y


def scattered(x):
    flat, places = x.flatten().clone(), torch.arange(x.numel()).view(x.shape)
    flat[places[:, 2::3].flatten()] = x[:, 2::3].sigmoid().flatten()
    for start in range(2):
        flat[places[:, start::3].flatten()] = flat.view(x.shape)[:, start::3].flatten() * 300
    return flat.view(x.shape)


def stacked(x):
    return torch.stack((x[:, :5] * 300, x[:, 5:10] * 200, x[:, 10:].sigmoid()), 2).flatten(1, 2)


# Each gives pixels in two of every three places of this axis, and a probability in the third.
KEYPOINTS = {
    "strided writes": (written, 1),
    "writes at lists": (lambda x: written(x, *(list(range(start, 15, 3)) for start in range(3))), 1),
    "writes at flat indices": (scattered, 1),
    "stack": (stacked, 1),
    "point by point": (lambda x: torch.cat([y for p in x.split(3, 1) for y in (p[:, :2] * 99, p[:, 2:].tanh())], 1), 1),
    "then transposed": (lambda x: written(x).flatten(2).transpose(1, 2), 2),
    "then flattened": (lambda x: stacked(x).permute(0, 2, 3, 1).flatten(1), 1),
    "then clamped": (lambda x: stacked(x).clamp(max=500), 1),
    "then looked up": (lambda x: stacked(x).flatten(2).index_select(2, x[0, :3, 0].argmax(1)), 1),
    "after other levels": (lambda x: torch.cat((stacked(x).flatten(2), written(x).flatten(2)), 2), 1),
    "gains": (lambda x: x.sigmoid() * GAINS, 1),
    "offsets": (lambda x: x.tanh() + (GAINS - 1) * (1 + CELLS / 16), 1),
    "gains in a layer": (lambda x: (torch.conv2d(x, WEIGHT) * GAINS / 4).mean(3), 1),
    "gains in a depthwise layer": (lambda x: torch.conv2d(x, WEIGHT[:, :1].sign(), groups=15) * GAINS / 4, 1),
}


@pytest.mark.parametrize("name", KEYPOINTS)
def test_interleaved_probabilities_never_meet_the_pixels(name):
    head, axis = KEYPOINTS[name]
    graph, feed = traced(head, POINTS)
    simple = simplify(graph)
    split = split_outputs(simple, seen(simple, feed))
    assert_same(graph, split, feed)
    (join,) = split.results
    pixels, probabilities = join.inputs
    assert join.op.axis == axis
    assert [place >= pixels.shape[axis] for place in join.op.order] == [False, False, True] * probabilities.shape[axis]
    statistics, pending = seen(split, feed), [probabilities]
    while pending:
        pending += (node := pending.pop()).inputs
        assert node.name not in statistics or statistics[node.name].high < 10


@pytest.mark.parametrize(
    "head",
    [
        lambda x: (x + torch.tensor([9.0] + [-9] * 14).view(15, 1, 1)).softmax(1),  # Classes that are rare
        lambda x: x.sigmoid() * torch.logspace(0, 2, 15).view(15, 1, 1),  # No gap between the gains
        lambda x: x[:1, :1].sigmoid().repeat(1, 1, 5, 1) + torch.arange(20.0).view(20, 1),  # The first row of a grid
    ],
)
def test_channels_that_were_made_alike_stay_together(head):
    graph, feed = traced(head, POINTS)
    graph = simplify(graph)
    assert split_outputs(graph, seen(graph, feed)) is graph


@pytest.mark.parametrize("target", ["tosa", "cpu"])
def test_a_saved_program_puts_interleaved_parts_in_order(target, tmp_path):
    torch.manual_seed(0)
    model = type("Head", (torch.nn.Module,), {"forward": lambda _, x: written(x)})().eval()
    compiled = requant.compile(model, torch.randn(16, 15, 4, 4), target, precision="a8w8", effort="fast")
    compiled.save(tmp_path)
    assert min(output.sqnr for output in compiled.report.outputs) > 30
    found, expected = requant.load(tmp_path)(POINTS), written(POINTS)
    assert min(sqnr(expected[:, start::3], found[:, start::3]) for start in range(3)) > 30


@pytest.mark.parametrize("order", [[0, 1], [0, 1, 1], [0, 1, 3]])
def test_an_order_holds_each_index_once(order):
    parts = [{"name": name, "shape": [size], "dtype": "float32"} for name, size in (("a", 1), ("b", 2))]
    entry = {"label": "y", "model_dtype": "float32", "shape": [3], "axis": 0, "parts": parts}
    assert "order" not in Joined.model_validate(entry).model_dump()
    with pytest.raises(ValueError, match="each of the 3 indices"):
        Joined.model_validate({**entry, "order": order})
