"""Layers that are called twice keep one weight through pruning, equalization and smoothing."""

import numpy as np
import pytest
import torch
from torch import nn

import requant
from requant import ops
from requant.frontends.torch import capture
from requant.quantize.executors import BySample
from requant.quantize.statistics import calibrate
from requant.recover.equalize import channel_axes, equalize
from requant.recover.smooth import smooth
from requant.simplify import prune_channels, simplify
from tests.support.rewrites import Sketch, assert_same, checked, kinds, random_feed


class TwoLayers(nn.Module):
    """The inner channels differ in size by a factor of 300, and a quarter of them may be `dead`."""

    def __init__(self, dead=True):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(8, 32, 3), nn.Conv2d(32, 16, 3)
        gains = torch.logspace(-1.5, 1, 32)
        self.first.weight.data *= gains.reshape(-1, 1, 1, 1)
        self.first.weight.data[::4] *= not dead
        self.first.bias.data *= gains
        self.second.weight.data /= gains.reshape(1, -1, 1, 1)

    def forward(self, *pictures):
        return tuple(self.second(self.first(x).relu()) for x in pictures)


def pictures(sizes, seed=0):
    return tuple(torch.randn(1, 8, size, size, generator=torch.manual_seed(100 * seed + size)) for size in sizes)


def simplified(*sizes):
    return simplify(capture(TwoLayers().eval(), pictures(sizes), {}).graph)


def weights(graph):
    return sum(weight.data.size for weight in graph.layers_by_weight)


def measured(graph):
    return calibrate(BySample(graph, [random_feed(graph, seed) for seed in range(8)]), channel_axes(graph))


def test_pruning_leaves_as_many_weights_as_at_one_size():
    once, twice = (checked(prune_channels, simplified(*sizes)) for sizes in [(8,), (8, 12)])
    assert weights(twice) == weights(once) == 24 * (8 + 16) * 9


def test_shared_layers_are_equalized_and_stay_shared():
    graph = prune_channels(simplified(8, 12))
    even = equalize(graph, measured(graph))
    assert even is not graph and weights(even) == weights(graph)
    assert_same(graph, even)


def test_a_second_size_costs_no_accuracy():
    def sqnr(*sizes):
        model, unseen = TwoLayers(dead=False).eval(), pictures(sizes, 99)
        compiled = requant.compile(model, [pictures(sizes, seed) for seed in range(16)], target="tosa", effort="fast")
        exact, actual = model(*unseen)[0].detach(), compiled(*unseen)[0]
        return float(10 * (exact.square().sum() / (actual - exact).square().sum()).log10())

    assert sqnr(12, 8) > max(sqnr(12) - 1, 30)


def test_shared_readers_of_norms_are_smoothed_alike():
    b = Sketch()
    weight, bias, shift = b.normal(200, 6), b.normal(200), b.constant([40.0, 0, 0, -30, 0, 0])
    outputs = []
    for rows in (8, 5):
        norm = b(ops.Normalize(1, True, 1e-5), b.x(rows, 6, name=f"x{rows}"))
        y = b(ops.ChannelAffine(1), norm, b.constant(np.ones(6)), shift)
        outputs += [y, b(ops.Linear(), y, weight, bias)]
    graph = b.graph(*outputs)
    smoothed = smooth(graph, measured(graph))
    assert kinds(smoothed).count("ChannelAffine") == 4 and weights(smoothed) == weights(graph)
    assert_same(graph, smoothed)


@pytest.mark.parametrize("seed", range(60))
def test_random_reuse_of_layers_keeps_the_meaning_and_copies_no_weight(seed):
    b = Sketch()
    random = b.random = np.random.default_rng(seed)

    def layer(groups):
        rows = random.choice([0, 0.05, 1, 1], (4, 1, 1, 1))
        return ops.Conv(ops.Window((1, 1)), groups), b.constant(random.normal(size=(4, 4 // groups, 1, 1)) * rows)

    layers, outputs = [layer(groups) for groups in (1, 1, 1, 2, 4)], []
    for size in (3, 5):
        x = b.x(1, 4, size, size, name=f"x{size}")
        for index in range(4):
            op, weight = layers[random.integers(5) if random.random() < 0.3 else (index + seed) % 5]
            x = b(op, b(ops.Clamp(0), x), weight, b.normal(4))
        outputs.append(x)
    graph = b.graph(*outputs)
    for result in (checked(prune_channels, graph), equalize(graph, measured(graph), threshold=-100, strength=1)):
        assert_same(graph, result)
        assert len(result.layers_by_weight) <= len(graph.layers_by_weight)
