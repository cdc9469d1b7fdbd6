import numpy as np
import pytest
import torch
from torch import nn

import requant
from requant import ops
from requant.simplify.chains.anchors import widen_decoding
from tests.support.rewrites import Sketch
from tests.support.small_models import sqnr

SIZES = np.repeat([[0.03, 0.04], [0.6, 0.8]], [90, 10], axis=0)


class Decode(nn.Module):
    def forward(self, x):
        return x * 0.1 * torch.tensor(SIZES).float() + torch.linspace(0, 1, 200).reshape(100, 2)


def test_small_anchors_keep_their_offsets_at_eight_bits():
    x = torch.randn(20, 1, 100, 2, generator=torch.Generator().manual_seed(0))
    compiled = requant.compile(Decode().eval(), list(x[:16]), "tosa", precision="a8w8", effort="fast")
    exact, actual = (torch.cat([run(y) - Decode()(0 * y) for y in x[16:]])[:, :90] for run in (Decode(), compiled))
    assert sqnr(exact, actual) > 30


@pytest.mark.parametrize(("sizes", "last"), [(SIZES, False), (SIZES + 0.2, True)])
def test_even_gains_and_those_before_a_layer_are_left(sizes, last):
    s = Sketch()
    y = s(ops.Mul(), s.x(100, 2), s.constant(sizes))
    assert not any(node.source.wide for node in widen_decoding(s.graph(y if last else s.linear(y, 4))).nodes)
