import pytest
import torch
from torch.nn import functional

import requant
from requant.ir.evaluate import Interpreter
from requant.simplify import simplify
from tests.support.compiling import assert_close_when_compiled
from tests.support.rewrites import checked, kinds, traced
from tests.support.small_models import module

STRIDES = torch.tensor([1.0, 300.0])
NUMBERS = torch.arange(-30, 30)

INDICES = {
    "floor": lambda p: (p[:, 1].floor() * 300 + p[:, 0].floor() + 301).long(),
    "a sum": lambda p: (p.round() * STRIDES).sum(1).int(),
    "a product": lambda p: (p.ceil() @ STRIDES[:, None]).long(),
    "clamps": lambda p: (p.clamp(-3, 4).trunc().abs().clamp(max=3) * 300).long(),
    "a choice": lambda p: torch.where(p.floor() * 300 >= 600, p.floor() * 300, -1).long(),
}


@pytest.mark.parametrize("name", INDICES)
def test_an_index_is_computed_in_integers(name):
    graph = checked(
        simplify, *traced(INDICES[name], 4 * torch.randn(50, 2, generator=torch.Generator().manual_seed(0)))
    )
    assert {node.op.kind for node in graph.operations if node.is_real} <= {"Slice", "Reshape", "Clamp"}


def test_quotients_of_whole_numbers_are_computed_in_integers():
    def divide(n):
        x = n.float()
        roundings = (f(x / by).long() for f in (torch.floor, torch.ceil, torch.round, torch.trunc) for by in (6, 7))
        return (n / 6).int(), (x // 6).long(), (x % 7).long(), x.fmod(7).long(), *roundings

    graph, feed = traced(divide, NUMBERS)
    graph = simplify(graph)
    assert not any(node.is_real for node in graph.nodes)
    torch.testing.assert_close(tuple(Interpreter(graph)(feed).values()), divide(NUMBERS))


def test_roundings_that_stay_real_are_left_to_tables():
    graph, _ = traced(lambda x: (x.floor() % 2 + x.long().float(), x.round() == 1), NUMBERS / 7)
    assert kinds(simplify(graph)) == kinds(graph)


def roundings(self, x):
    return [f(x).long() for f in (torch.floor, torch.ceil, torch.round, torch.trunc, lambda x: x)]


@pytest.mark.parametrize(
    ("target", "precision", "parts"), [("tosa", "a8w8", 2), ("tosa", "a16w8", 1), ("cpu", "a16w8", 1)]
)
def test_whole_numbers_and_ties_round_as_in_float(target, precision, parts):
    torch.manual_seed(0)
    draw = lambda: (torch.randint(-20, 21, (1, 99)) / parts,)  # noqa: E731
    assert_close_when_compiled(module(roundings), draw, 0, target, precision, calibration=8)


def lookup(self, table, points):
    corner = points.floor()
    flat = corner[..., 1] * 200 + corner[..., 0]
    return table.gather(1, flat.long()), table.gather(1, (flat + 201).long()), points - corner


@pytest.mark.parametrize("target", ["tosa", "htp-sm8650"])
def test_a_flat_index_past_16_bits_reads_its_element(target):
    torch.manual_seed(0)
    draw = lambda: (torch.randn(1, 200 * 200), torch.randint(199, (1, 9, 2)) + 0.1 + 0.8 * torch.rand(1, 9, 2))  # noqa: E731
    assert_close_when_compiled(module(lookup), draw, 40, target, "a16w8", calibration=16)


def test_a_position_that_rounds_past_the_end_reads_the_last_element():
    torch.manual_seed(0)
    model = module(lambda _, table, at: table.gather(1, at.floor().long()))
    samples = [(torch.arange(8.0)[None], torch.rand(1, 64) * 8) for _ in range(8)]
    compiled = requant.compile(model, samples, "tosa", precision="a16w8", effort="fast")
    assert compiled(samples[0][0], torch.full((1, 64), 8.01)).round().unique().tolist() == [7]


def peaks(self, x):
    heat = x.sigmoid()
    taller = torch.maximum(functional.pad(heat, (1, 0), value=-9.0)[..., :-1], heat)
    return (
        self.wide(heat),
        heat == functional.max_pool2d(heat, 3, 1, 1),
        heat >= heat.amax(3, keepdim=True),
        taller == heat,
    )


@pytest.mark.parametrize("overrides", [{}, {"wide": "a16w8"}])
def test_a_value_is_compared_with_its_selections_in_its_own_codes(overrides):
    torch.manual_seed(0)
    model = module(peaks, wide=torch.nn.Conv2d(1, 1, 3, bias=False))
    draw = lambda: (torch.linspace(-2, 2, 36)[torch.randperm(36)].view(1, 1, 6, 6),)  # noqa: E731
    assert_close_when_compiled(model, draw, 30, calibration=8, overrides=overrides)
