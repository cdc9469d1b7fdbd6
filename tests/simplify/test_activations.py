import pytest
import torch
from torch.nn import functional

from requant.simplify import simplify
from tests.support.rewrites import checked, kinds, traced

X = torch.linspace(-7, 7, 48).reshape(6, 8)
PIECES = [
    ("gelu", lambda x: x * (torch.erf(x / 1.4142135) + 1) * 0.5),
    ("gelu", lambda x: 0.5 * x * torch.erfc(-x * 0.70710678)),
    ("gelu", lambda x: 0.5 * x + 0.5 * x * torch.erf(x * 0.70710678)),
    ("gelu", lambda x: 0.5 * x * (1 + torch.tanh(0.7978846 * (x + 0.044715 * x**3)))),
    ("gelu", lambda x: x * (0.5 * (1 + torch.tanh(x * 0.7978846 * (1 + 0.044715 * x * x))))),
    ("silu", lambda x: x.sigmoid() * x),
    ("silu", lambda x: x / (1 + (-x).exp())),
    ("hardswish", lambda x: x * functional.relu6(x + 3) / 6),
    ("hardswish", lambda x: x * functional.relu6(x + 3) * 0.16666667),
    ("hardswish", lambda x: (x / 6 + 0.5).clamp(0, 1) * x),
    ("hardswish", lambda x: x * functional.hardsigmoid(x)),
    ("mish", lambda x: x * functional.softplus(x).tanh()),
    ("sigmoid", lambda x: 1 / (1 + (-x).exp())),
]


def test_pieces_become_one_function():
    graph, feed = traced(lambda *xs: [f(x) for (_, f), x in zip(PIECES, xs, strict=True)], *(X + 0 for _ in PIECES))
    whole = checked(simplify, graph, feed)
    assert kinds(whole) == [kind for kind, _ in PIECES]
    assert [x.op.arguments for x in whole.operations[:5]] == [("none",)] * 3 + [("tanh",)] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (1.702 * x).sigmoid(),
        lambda x: x.clamp(max=1000) * x.sigmoid(),
        lambda x: x * (0.2 * x + 0.5).clamp(0, 1),
        lambda x: x * x.flip(0).sigmoid(),
    ],
)
def test_look_alikes_stay(function):
    assert "Mul" in kinds(checked(simplify, *traced(function, X)))
