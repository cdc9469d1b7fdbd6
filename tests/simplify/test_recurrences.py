import pytest
import torch
from torch import nn

from requant.frontends.torch import capture
from requant.simplify.algebra.recurrences import merge_recurrences
from tests.support.rewrites import checked, kinds


class Pair(nn.Module):
    """Two layers: on the halves of the input, or one after the other."""

    def __init__(self, kind, size, stacked, **options):
        super().__init__()
        self.stacked = stacked
        self.first, self.second = (kind(size, size, batch_first=True, **options) for _ in range(2))

    def forward(self, x):
        left, right = x.chunk(2, -1)
        y, last = self.first(left)
        return y, last, self.second(y if self.stacked else right)[0]


def graphs(kind, size, stacked=False, **options):
    torch.manual_seed(0)
    graph = capture(Pair(kind, size, stacked, **options).eval(), (torch.randn(2, 6, 2 * size),), {}).graph
    return graph, checked(merge_recurrences, graph)


@pytest.mark.parametrize(("kind", "bidirectional"), [(nn.GRU, True), (nn.LSTM, False), (nn.RNN, True)])
def test_small_layers_side_by_side_become_one(kind, bidirectional):
    before, after = (kinds(graph).count("tanh") for graph in graphs(kind, 4, bidirectional=bidirectional))
    assert before == after * (4 if bidirectional else 2)


@pytest.mark.parametrize(("size", "stacked"), [(4, True), (48, False)])
def test_stacked_or_wide_layers_stay_apart(size, stacked):
    before, after = graphs(nn.GRU, size, stacked)
    assert after is before
