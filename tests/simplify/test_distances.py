import pytest
import torch
from torch import nn

import requant
from requant import ops
from requant.data.dataset import Dataset
from requant.frontends.torch.converters import reduction
from requant.ir.evaluate import Interpreter
from requant.simplify import simplify
from requant.simplify.algebra.distances import Arithmetic, distances_as_products
from tests.support.rewrites import kinds, traced

RANDOM = torch.Generator().manual_seed(0)
BANK = torch.randn(32, 16, generator=RANDOM).relu() + 5


def near(spread):
    return BANK[torch.randint(32, (12,), generator=RANDOM)] + spread * torch.randn(12, 16, generator=RANDOM)


def expanded(x, bank):
    return x.square().sum(1, keepdim=True) - 2 * x @ bank.T + bank.square().sum(1)


def rewritten(function, x, *, floats=False, stays_wide=True):
    graph, feed = traced(function, x, BANK.clone())
    graph = simplify(graph)
    products = distances_as_products(
        graph, Dataset([feed].__iter__), Arithmetic(floats, not floats, lambda _: stays_wide)
    )
    actual = Interpreter(products)(feed).values()
    for value, expected in zip(actual, function(x.double(), BANK.double()), strict=True):
        torch.testing.assert_close(value.double(), expected.double(), rtol=2e-3, atol=2e-3)
    return products


def with_a_bank(x, _):
    bank = BANK.to(x.dtype)
    return [
        torch.cdist(x, bank).amin(1),
        *torch.cdist(bank, x + 0.01).min(0),
        (x.T.reshape(1, 16, 3, 4) - bank[:, :, None, None]).square().mean(1),
        expanded(x, bank).clamp(min=0).sqrt().amin(1),
    ]


def with_an_input(x, bank):
    return [
        torch.cdist(x, bank).amin(1),
        expanded(x, bank),
        torch.cdist(x.view(2, 6, 16).repeat(1, 2, 1), bank.view(2, 16, 16)),
        (x[:, None].expand(12, 32, 16) - bank.repeat(12, 1, 1)).pow(2).sum(2),
    ]


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("function", [with_a_bank, with_an_input])
def test_distances_become_wide_products_of_centred_points(function, floats):
    graph = rewritten(function, near(0.1), floats=floats)
    assert max(node.type.size for node in graph.operations) < 12 * 32 * 16
    products = [node for node in graph.operations if isinstance(node.op, ops.Linear | ops.MatMul)]
    assert products
    assert all(node.source.wide for node in products)
    assert not any(node.inputs[0].op.kind == "sqrt" for node in graph.operations if isinstance(node.op, ops.Amin))


@pytest.mark.parametrize(("spread", "stays_wide"), [(0.002, True), (0.1, False)])
def test_differences_stay_where_a_product_would_cancel(spread, stays_wide):
    graph = rewritten(lambda x, bank: [torch.cdist(x, bank)], near(spread), stays_wide=stays_wide)
    assert "MatMul" not in kinds(graph)


def test_look_alikes_stay():
    def function(x, bank):
        return [x.square().sum(1, True) - x @ y.T + y.square().sum(1) for y in (bank, BANK.to(x.dtype))]

    graph = rewritten(function, near(0.1))
    assert not any(node.source.wide for node in graph.operations)


def test_more_differences_than_a_tensor_holds_are_never_made(monkeypatch):
    monkeypatch.setattr(reduction, "MOST_ELEMENTS", 1000)
    assert "MatMul" in kinds(traced(torch.cdist, near(0.1), BANK)[0])
    graph = rewritten(lambda x, bank: [torch.cdist(x, bank), torch.cdist(x, BANK.to(x.dtype))], near(0.1))
    assert all(node.source.wide for node in graph.outputs.values())


class Nearest(nn.Module):
    def forward(self, x):
        return torch.cdist(x, BANK).amin(1)


def test_short_distances_survive_the_integer_program():
    compiled = requant.compile(
        Nearest().eval(), [(near(0.05),) for _ in range(8)], "tosa", precision="a16w8", effort="fast"
    )
    exact = Nearest()(x := near(0.05))
    assert (compiled(x) - exact).norm() < 0.02 * exact.norm()


def test_an_entry_with_few_samples_gets_its_product():
    samples = [(near(0.05),) for _ in range(20)]
    samples[1] = (torch.cat([near(0.05), near(0.05)]),)
    entries = {"short": samples[0], "long": samples[1]}
    compiled = requant.compile(Nearest().eval(), samples, "cpu", precision="a8w8", effort="fast", entries=entries)
    for (x,) in entries.values():
        torch.testing.assert_close(compiled(x), Nearest()(x), rtol=0.1, atol=0.01)
