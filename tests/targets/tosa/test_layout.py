import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from tests.support.compiling import assert_close_when_compiled, outcome_of
from tests.support.small_models import module, normal

IMAGE = (1, 3, 8, 6)


def cnn():
    def forward(m, x):
        y = m.stem(x).relu()
        y = torch.cat((y * m.gate(y.mean((2, 3))).sigmoid()[:, :, None, None], F.avg_pool2d(y, 3, 1, 1)), 1)
        return m.head(F.max_pool2d(m.norm(F.pad(y, (1, 1, 1, 1), value=0.5)).tanh(), 2).flatten(1))

    parts = {"stem": nn.Conv2d(3, 4, 3, padding=1), "gate": nn.Linear(4, 4), "norm": nn.BatchNorm2d(8)}
    return module(forward, **parts, head=nn.Linear(160, 5))


def channels_last_block():
    return module(
        lambda m, x: x + m.mix(m.norm(m.conv(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2),
        conv=nn.Conv2d(3, 8, 3, padding=1),
        norm=nn.Tanh(),
        mix=nn.Linear(8, 3),
    )


def tokens():
    return module(
        lambda m, x: m.mix(m.patch(x).flatten(2).transpose(1, 2)), patch=nn.Conv2d(3, 8, 2, 2), mix=nn.Linear(8, 4)
    )


def columns_as_steps():
    return module(
        lambda m, x: m.step(m.conv(x).permute(0, 3, 1, 2).flatten(2)), conv=nn.Conv2d(3, 16, 3), step=nn.Linear(96, 5)
    )


@pytest.mark.parametrize("make", [cnn, channels_last_block, tokens, columns_as_steps])
def test_no_transpose_only_changes_layout(make):
    torch.manual_seed(0)
    (built,) = outcome_of(make(), normal(IMAGE), channels_last=True).built
    assert "TRANSPOSE" not in built.operators
    assert_close_when_compiled(make(), normal(IMAGE), 28, channels_last=True)


def test_pytorchs_order_costs_one_transpose_at_the_input():
    (built,) = outcome_of(cnn(), normal(IMAGE)).built
    assert built.operators["TRANSPOSE"] == 1


def test_one_dimensional_layers_are_transposed_only_at_the_edges():
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.GELU(), nn.MaxPool1d(2), nn.Conv1d(8, 8, 3), nn.Tanh())
    (built,) = outcome_of(model, normal((1, 3, 20))).built
    assert built.operators["TRANSPOSE"] == 2


def test_a_pointwise_layer_takes_a_plane_on_its_side():
    def make():
        torch.manual_seed(0)
        return module(
            lambda m, x: m.mix(m.conv(x).transpose(2, 3)).transpose(2, 3),
            conv=nn.Conv2d(3, 8, 3),
            mix=nn.Conv2d(8, 5, 1),
        )

    (built,) = outcome_of(make(), normal(IMAGE), channels_last=True).built
    assert "TRANSPOSE" not in built.operators
    assert_close_when_compiled(make(), normal(IMAGE), 28, channels_last=True)
