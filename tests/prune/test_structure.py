"""Which channels and positions can go, and that the graph without them means what it should."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from requant.frontends.torch import capture
from requant.ir import rewrite
from requant.ir.evaluate import Interpreter
from requant.ir.verify import verify
from requant.prune.strides import larger_strides, strided
from requant.prune.units import Units
from requant.simplify import simplify
from tests.support.random_cnns import random_cnn
from tests.support.small_models import module, seeded


def graph_of(model, *shapes):
    graph = simplify(capture(model, tuple(seeded(lambda: [torch.randn(shape) for shape in shapes])), {}).graph)
    return graph, {name: seeded(lambda x=node: torch.randn(x.shape), 3) for name, node in graph.inputs.items()}


def assert_removal_is_like_zero_weights(graph, feed):
    """Without some units, a graph gives what it does when no layer weighs them."""
    units = Units(graph)
    removed = {int(unit) for group in units.groups for unit in group.units[::2]}
    kept = {node.name: indices for node, (_, indices) in units.kept(removed).items()}
    readers = {layer.name: layer.inputs[0].name for group in units.groups for layer in group.readers}

    def zeroed(builder, node):
        if node.name not in readers:
            return None
        weight, columns = np.zeros_like(node.inputs[1].data), kept[readers[node.name]]
        weight[:, columns] = node.inputs[1].data[:, columns]
        return builder.add(node.op, node.inputs[0], builder.constant(weight), node.inputs[2])

    verify(smaller := units.without(removed))
    torch.testing.assert_close(Interpreter(smaller)(feed), Interpreter(rewrite(graph, zeroed))(feed))
    return sorted(len(group.units) for group in units.groups)


def fused_attention(self, x):
    q, k, v = self.qkv(self.norm(x)).reshape(1, 5, 3, 4, 6).permute(2, 0, 3, 1, 4)
    x = x + self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
    gate, value = self.up(self.norm(x)).chunk(2, -1)
    return x + self.down(functional.silu(gate) * value)


def grouped_rotary_attention(self, x):
    q, k, v = (layer(x).unflatten(2, (-1, 4)).transpose(1, 2) for layer in (self.q, self.k, self.v))
    q, k = (y * self.angles.cos() + torch.cat([-y[..., 2:], y[..., :2]], -1) * self.angles.sin() for y in (q, k))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return self.out(mixed.transpose(1, 2).flatten(2))


def residual_with_gate(self, x):
    x = self.stem(x).relu()
    y = self.depthwise(self.up(x).relu()).relu()
    y = y * self.excite(self.squeeze(y.mean((2, 3), keepdim=True)).relu()).sigmoid()
    return self.head((x + self.down(y)).mean((2, 3)))


def convolutions(**sizes):
    return {name: nn.Conv2d(*size, padding=size[2] // 2) for name, size in sizes.items()}


def linears(**sizes):
    return {name: nn.Linear(*size) for name, size in sizes.items()}


def gated_net():
    layers = convolutions(stem=(3, 6, 3), up=(6, 10, 1), squeeze=(20, 4, 1), excite=(4, 20, 1), down=(20, 6, 1))
    depthwise = nn.Conv2d(10, 20, 3, padding=1, groups=10)
    return module(residual_with_gate, depthwise=depthwise, head=nn.Linear(6, 3), **layers)


CASES = {
    "heads and gated units": (
        lambda: module(
            fused_attention, norm=nn.LayerNorm(8), **linears(qkv=(8, 72), out=(24, 8), up=(8, 20), down=(10, 8))
        ),
        (1, 5, 8),
        [4, 10],
    ),
    "heads that share keys": (
        lambda: module(
            grouped_rotary_attention, angles=torch.randn(5, 4), **linears(q=(8, 24), k=(8, 12), v=(8, 12), out=(24, 8))
        ),
        (1, 5, 8),
        [3],
    ),
    "a residual stream": (gated_net, (1, 3, 8, 8), [4, 6, 10]),
    "flattened": (
        lambda: nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3)),
        (1, 3, 4, 4),
        [6],
    ),
    "normalized": (lambda: nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 3)), (1, 4), []),
    "shared": (
        lambda: module(lambda self, x: self.b(self.b(self.a(x).relu()).relu()), **linears(a=(4, 8), b=(8, 8))),
        (1, 4),
        [],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_units_are_found_and_removed(name):
    make, shape, sizes = CASES[name]
    assert assert_removal_is_like_zero_weights(*graph_of(seeded(make), shape)) == sizes


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_keep_their_meaning_and_their_outputs_shapes(seed):
    case = random_cnn(random.Random(seed))
    graph, feed = graph_of(case.model, *case.shapes)
    assert_removal_is_like_zero_weights(graph, feed)
    for name, axis, stride in larger_strides(graph):
        old = next(node.op.window.stride for node in graph.operations if node.name == name)
        if made := strided(graph, {name: (old[0], stride) if axis else (stride, old[1])}):
            assert [x.shape for x in Interpreter(made[0])(feed).values()] == [x.shape for x in graph.outputs.values()]


def test_a_stride_inside_a_residual_block_samples_the_uncut_result():
    def forward(self, x):
        return (x + self.down(self.up(x).relu())).amax((2, 3))

    graph, feed = graph_of(seeded(lambda: module(forward, **convolutions(up=(3, 4, 3), down=(4, 3, 1)))), (1, 3, 9, 8))
    first, total = graph.operations[0], next(node for node in graph.operations if node.op.kind == "Add")
    cut, grids = strided(graph, {first.name: (2, 1)})
    values = []
    for x in graph, cut:
        Interpreter(x)(feed, lambda node, value: values.append(value) if node.name == total.name else None)
    assert values[1].shape == (1, 3, 5, 8)
    torch.testing.assert_close(values[1], grids[total.name][2].sample(values[0], 2, 5))


@pytest.mark.parametrize("end", [nn.Identity(), nn.Sequential(nn.Flatten(), nn.Linear(128, 2))])
def test_no_stride_where_every_position_is_needed(end):
    graph, _ = graph_of(seeded(lambda: nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.ReLU(), end)), (1, 3, 8, 8))
    assert strided(graph, {graph.operations[0].name: (2, 2)}) is None
