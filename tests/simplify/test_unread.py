import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import requant
from requant import ops
from requant.simplify import drop_unread_rows
from tests.support.onnx_programs import samples
from tests.support.rewrites import Sketch, checked, kinds
from tests.support.small_models import linear, module, seeded, sqnr


def classifier(token=0):
    """One block of attention, of which a head reads one token."""

    def forward(self, x, keep):
        q, k, v = (part(x).unflatten(2, (2, 16)).transpose(1, 2) for part in (self.q, self.k, self.v))
        x = self.norm(x + functional.scaled_dot_product_attention(q, k, v, keep).transpose(1, 2).flatten(2))
        return self.head((x + self.down(functional.gelu(self.up(x))))[:, token])

    sizes = {"q": (32, 32), "k": (32, 32), "v": (32, 32), "up": (32, 64), "down": (64, 32), "head": (32, 8)}
    layers = {name: linear(*size, seed) for seed, (name, size) in enumerate(sizes.items())}
    return module(forward, norm=nn.LayerNorm(32), **layers)


def sentence(length=16):
    return torch.randn(1, length, 32), (torch.rand(1, 1, length, length) > 0.3) | torch.eye(length).bool()


def rows(graph):
    return [node.shape[1] for node in graph.operations if isinstance(node.op, ops.Linear)]


def test_the_slice_stops_before_the_first_product():
    b = Sketch()
    x = b(ops.Clamp(0), b.x(1, 8, 4))
    y = b(ops.Add(), x, b.linear(b(ops.Pointwise("gelu"), b.linear(x, 6)), 4))
    narrowed = checked(drop_unread_rows, b.graph(b(ops.Slice(1, 2, 3), y)))
    assert (
        rows(narrowed) == [1, 1] and kinds(narrowed)[:2] == ["Clamp", "Slice"] and kinds(narrowed).count("Slice") == 1
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda b, y: [b(ops.Slice(1, 0, 7), y)],
        lambda b, y: [b(ops.Slice(2, 0, 1), y)],
        lambda b, y: [b(ops.Slice(1, 0, 1), y), y],
        lambda b, y: [b(ops.Slice(1, 0, 1), y), b(ops.Slice(1, 1, 2), y)],
        lambda b, y: [b(ops.Slice(1, 0, 1), b(ops.Softmax(1), y))],
    ],
    ids=["most rows", "channels", "an output too", "two slices", "mixed rows"],
)
def test_a_layer_stays_whole(read):
    b = Sketch()
    graph = b.graph(*read(b, b.linear(b.x(1, 8, 4), 6)))
    assert drop_unread_rows(graph) is graph


@pytest.mark.parametrize(
    ("target", "precision"), [("ethos-u55-128", "a8w8"), ("ethos-u55-128", "a16w8"), ("cpu", "a8w8")]
)
def test_the_program_gives_what_the_whole_one_does(target, precision, monkeypatch):
    def compiled():
        return requant.compile(classifier(), samples(sentence), target, precision=precision, effort="fast")

    short = compiled()
    monkeypatch.setattr("requant.codegen.build.drop_unread_rows", lambda graph: graph)
    whole, sample = compiled(), seeded(sentence, 5)
    assert torch.equal(short(*sample), whole(*sample))
    if target != "cpu":
        assert short.report.cycles < 0.7 * whole.report.cycles
        assert sum(layer.cycles or 0 for layer in short.report.layers) == pytest.approx(short.report.cycles, 0.01)


@pytest.mark.parametrize("token", [0, -1])
def test_the_rows_may_be_a_free_axis(token):
    model, free = classifier(token), ({1: Dim.AUTO}, {2: Dim.AUTO, 3: Dim.AUTO})
    compiled = requant.compile(model, samples(sentence), "cpu", precision="a8w8", effort="fast", dynamic_shapes=free)
    sample = seeded(lambda: sentence(5), 5)
    assert sqnr(model(*sample).detach(), compiled(*sample)) > 25


def test_the_slice_passes_any_operator_that_keeps_its_axis():
    b = Sketch()
    y = b.linear(b.x(1, 8, 4), 6)
    y = b(ops.CumSum(2), b(ops.Pad(((0, 0), (0, 0), (1, 1))), b(ops.Concat(2), y, b(ops.Flip(2), y))))
    assert rows(checked(drop_unread_rows, b.graph(b(ops.Slice(1, 2, 3), y)))) == [1]
