import pytest
import torch
from torch.nn import functional

from requant.ir.evaluate import Interpreter
from tests.support.rewrites import traced

WAYS = [(padding, aligned) for padding in ("zeros", "border", "reflection") for aligned in (False, True)]


@pytest.mark.parametrize(
    ("mode", "sizes"),
    [("bilinear", (5, 7)), ("nearest", (5, 7)), ("bicubic", (5, 7)), ("bicubic", (1, 2)), ("bilinear", (3, 1, 4))],
)
def test_grid_sample_is_pytorchs(mode, sizes):
    def sample(x, grid):
        return [functional.grid_sample(x, grid, mode, padding, aligned) for padding, aligned in WAYS]

    torch.manual_seed(0)
    x, grid = torch.randn(2, 3, *sizes), 1.5 * torch.randn(2, *(4,) * len(sizes), len(sizes))
    graph, feed = traced(sample, x, grid)
    torch.testing.assert_close(list(Interpreter(graph)(feed).values()), sample(x, grid), atol=1e-4, rtol=0)
