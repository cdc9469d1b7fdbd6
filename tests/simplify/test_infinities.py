"""Infinities in constants give what PyTorch gives, and take no range from the finite elements."""

import math

import pytest
import torch
from torch import nn

import requant
from tests.support.compiling import assert_close_when_compiled
from tests.support.small_models import draws, module

ANCHORS = torch.tensor([[0.5, math.inf, -1.0], [-math.inf, 2.0, math.inf]])


def forward(m, x):
    picked = (x + m.anchors).gather(1, x.argmax(1, keepdim=True))
    return (
        (x + m.anchors).sigmoid(),
        ((m.learned - x) * torch.tensor([1.0, 2.0, 0.5])).tanh(),
        picked.mT.sigmoid(),
        (-(torch.cat([x, x + m.anchors], 1) ** 2)).exp(),
        x / m.anchors,
        (x + m.anchors).clamp(-3, 3),
        x.round() * 4 + 1 > m.anchors,
    )


@pytest.mark.parametrize("target", ["tosa", "cpu"])
def test_functions_that_level_off(target):
    torch.manual_seed(0)
    model = module(forward, anchors=ANCHORS, learned=nn.Parameter(-ANCHORS))
    assert_close_when_compiled(model, lambda: (torch.randn(2, 3).clamp(-2, 2),), 50, target, "a16w8")


def test_an_infinite_result_saturates():
    samples = draws(16, 2, 3)
    model = module(lambda m, x: x + m.anchors, anchors=ANCHORS)
    found = requant.compile(model, samples, "tosa", precision="a16w8", effort="fast")(samples[0])
    finite = ANCHORS.isfinite()
    torch.testing.assert_close(found[finite], model(samples[0])[finite], atol=1e-3, rtol=0)
    assert (found * ANCHORS.sign())[~finite].min() > max(model(x)[finite].abs().max() for x in samples)


@pytest.mark.parametrize("fill", [math.inf, 1e9])
def test_the_empty_cells_of_a_scatter_are_told_apart(fill):
    def forward(_, x, cells):
        highest, lowest = (
            x.new_full((8, 3), sign * fill).scatter_reduce(0, cells[:, None].expand(-1, 3), x, kind)
            for sign, kind in ((-1, "amax"), (1, "amin"))
        )
        return (
            highest.masked_fill(highest == -fill, 0),
            torch.where(lowest < 1e8, lowest, -1.0),
            highest.nan_to_num(neginf=0) if fill == math.inf else highest.clamp(min=-5),
        )

    torch.manual_seed(0)
    assert_close_when_compiled(
        module(forward), lambda: (torch.randn(9, 3), torch.randint(8, (9,))), 50, "tosa", "a16w8", 16
    )
