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
