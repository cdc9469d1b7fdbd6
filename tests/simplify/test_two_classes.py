import pytest
import torch

import requant
from requant import ops
from requant.numerics.encoding import Codes, Encoding
from requant.simplify.algebra.two_classes import two_class_sigmoid
from tests.support.rewrites import Sketch, checked, kinds


def test_heads_make_the_differences():
    b = Sketch()
    x = b.x(1, 3, 2, 2)
    heads = (b(ops.Reshape((1, 4 * n, 2)), b(ops.Permute((0, 2, 3, 1)), b.conv(x, 2 * n))) for n in (3, 1))
    found = kinds(checked(two_class_sigmoid, b.graph(b(ops.Softmax(2), b(ops.Concat(1), *heads)))))
    assert found == ["Conv", "Permute", "Reshape"] * 2 + ["Concat", "Clamp", "sigmoid"]


@pytest.mark.parametrize("shape", [(1, 2, 6, 4), (1, 3, 2, 8), (1, 6, 4, 2)])
def test_any_axis(shape):
    b = Sketch()
    logits = b(ops.Reshape(shape), b.conv(b.x(1, 3, 2, 4), 6))
    assert kinds(checked(two_class_sigmoid, b.graph(b(ops.Softmax(shape.index(2)), logits))))[-1] == "sigmoid"


def test_pinned_logits_stay():
    b = Sketch()
    graph = b.graph(b(ops.Softmax(1), b(ops.Pin(Encoding.per_tensor(Codes.full(8), 0.1)), b.x(3, 2))))
    assert two_class_sigmoid(graph) is graph


def test_floats_keep_tiny_probabilities():
    model, x = torch.nn.Softmax(1).eval(), torch.tensor([[0.0, 30.0], [1.0, 0.0]])
    compiled = requant.compile(model, [(x,)], "cpu", precision="dynamic", effort="fast")
    torch.testing.assert_close(compiled(x).log(), model(x).log())
