"""Integers that a runtime would take without a word are refused."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import requant
from tests.support.onnx_programs import HTP, Program, needs_qnn, normal_samples, samples
from tests.support.small_models import linear, module, seeded, sqnr

ON_THE_HTP = [(HTP, None), pytest.param(HTP, "htp", marks=needs_qnn)]
targets = pytest.mark.parametrize(("target", "engine"), [("cpu", None), *ON_THE_HTP])


@targets
def test_an_id_outside_the_table_is_refused_and_plain_indexing_counts_from_the_end(target, engine):
    model = module(
        lambda self, ids, at: (self.table(ids), self.table.weight[at]), table=seeded(lambda: nn.Embedding(9, 4))
    )
    compiled = Program(model, samples(lambda: tuple(torch.randint(9, (2, 3)))), target, "a8w8").compiled
    good = torch.tensor([0, 8, 2])
    for bad in (-1, 9, 2**32):
        with pytest.raises(requant.Error, match=f"is {bad}, which is out of range"):
            compiled.run(torch.tensor([0, bad, 2]), good, engine=engine)
    with pytest.raises(requant.Error, match="between 0 and 8"):
        compiled.run(good, torch.tensor([0, -10, 2]), engine=engine)
    at = torch.tensor([-1, -9, 2])
    assert sqnr(model(good, at)[1].detach(), compiled.run(good, at, engine=engine)[1]) > 30


def test_a_computed_index_into_a_free_axis_is_checked():
    model = module(lambda self, x, at: x.gather(1, at - 1))
    data = samples(lambda: (torch.randn(2, 5), torch.randint(1, 6, (2, 3))))
    compiled = Program(model, data, "cpu", "a8w8", dynamic_shapes=({1: Dim.AUTO}, None)).compiled
    assert compiled(torch.ones(2, 7), torch.full((2, 3), 7)).shape == (2, 3)
    for bad in (0, 8):
        with pytest.raises(requant.Error, match=r"(?i)out of range"):
            compiled(torch.ones(2, 7), torch.full((2, 3), bad))


@targets
def test_a_product_past_32_bits_is_exact_or_refused(target, engine):
    model = module(lambda self, a, b: a * b // 4096)
    compiled = Program(model, samples(lambda: tuple(torch.randint(999, (2, 3)))), target, "a8w8").compiled
    large, small = torch.full((3,), 100_000), torch.full((3,), -20_000)
    assert torch.equal(compiled.run(large, small, engine=engine), model(large, small))
    if target == "cpu":
        assert torch.equal(compiled(large, large), model(large, large))
    else:
        with pytest.raises(requant.Error, match=r"Mul .* is 10000000000, .* 32 bits"):
            compiled.run(large, large, engine=engine)


def test_an_index_that_cannot_be_out_of_range_costs_no_check():
    def forward(self, x):
        return self.table(self.layer(x).argmax(1) * 2 + 1)

    model = module(forward, layer=linear(6, 4), table=nn.Embedding(8, 4))
    program = Program(model, normal_samples((3, 6)), "cpu", "a8w8")
    assert program.nodes("Gather") and b"integer_checks" not in program.files["model.onnx"]
