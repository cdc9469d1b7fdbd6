"""Build small float graphs, and check that a rewrite keeps their meaning."""

import numpy as np
import torch

from requant import ops
from requant.frontends.torch import capture
from requant.ir import Builder, DType, Stage, Type
from requant.ir.evaluate import Interpreter
from requant.ir.verify import verify


class Sketch(Builder):
    """A builder with seeded random weights. Calling it applies an operator."""

    def __init__(self):
        super().__init__(Stage.FLOAT)
        self.random = np.random.default_rng(0)

    def __call__(self, op, *inputs):
        return self.add(op, *inputs)

    def x(self, *shape, name="x", dtype=DType.FLOAT):
        return self.input(name, Type(shape, dtype))

    def normal(self, *shape):
        return self.constant(self.random.normal(size=shape))

    def linear(self, x, outputs):
        return self(ops.Linear(), x, self.normal(outputs, x.shape[-1]), self.normal(outputs))

    def conv(self, x, outputs, kernel=1, padding=0, groups=1):
        op = ops.Conv(ops.Window((kernel, kernel), padding=((padding, padding),) * 2), groups)
        return self(op, x, self.normal(outputs, x.shape[1] // groups, kernel, kernel), self.normal(outputs))

    def affine(self, x, axis):
        gain = self.random.uniform(0.5, 2, x.shape[axis]) * np.resize([1, -1, 1], x.shape[axis])
        return self(ops.ChannelAffine(axis), x, self.constant(gain), self.normal(x.shape[axis]))

    def graph(self, *outputs):
        return self.finish({f"y{index}": node for index, node in enumerate(outputs)})


def traced(function, *tensors):
    """The graph of a function of tensors, and those tensors as its feed."""
    module = type("Function", (torch.nn.Module,), {"forward": lambda _, *inputs: function(*inputs)})()
    graph = capture(module.eval(), tensors, {}).graph
    return graph, dict(zip(graph.inputs, tensors, strict=True))


def kinds(graph):
    return [node.op.kind for node in graph.operations]


def random_feed(graph, seed=0):
    generator = torch.Generator().manual_seed(seed)
    feed = {}
    for name, node in graph.inputs.items():
        values = torch.randn([size if isinstance(size, int) else 5 for size in node.shape], generator=generator)
        feed[name] = values if node.is_real else (values > -0.5).to(getattr(torch, node.dtype.value))
    return feed


def assert_same(before, after, feed=None):
    verify(after)
    feed = feed or random_feed(before)
    expected, actual = Interpreter(before)(feed), Interpreter(after)(feed)
    assert list(actual) == list(expected)
    for name, value in expected.items():
        peak = float(value.double().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(actual[name], value, rtol=1e-4, atol=1e-5 * min(peak, 1e3))


def checked(rewrite, graph, feed=None):
    """The rewritten graph, once it is known to be valid, equal to `graph`, and a fixed point."""
    result = rewrite(graph)
    assert_same(graph, result, feed)
    assert rewrite(result) is result
    return result
