"""Each kind of operator from PyTorch to Vela, on the chip that lacks most and on the one that lacks least."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import requant
from tests.support.compiling import assert_close_when_compiled, outcome_of
from tests.support.small_models import module, normal

U55, U85 = "ethos-u55-128", "ethos-u85-256"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def convolutions():
    layers = nn.ModuleList(
        [
            nn.Conv2d(4, 6, 3, 2, 1, groups=2),
            nn.Conv2d(4, 8, 3, padding=3, dilation=3, groups=4),
            nn.Conv2d(4, 3, 1, 2),
            nn.Conv2d(4, 3, (5, 7), (4, 5), (2, 3)),
            nn.Conv2d(4, 3, 6, 6),
            nn.ConvTranspose2d(4, 2, 4, 2, 1),
        ]
    )
    return module(lambda m, x: [layer(x) for layer in m.layers], layers=layers), normal((1, 4, 18, 16))


def pools():
    def forward(m, x):
        return (
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(x, 9, 4, 2, count_include_pad=False),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (5, 4)),
            F.max_pool2d(x, 3, 2, 1, dilation=2),
            F.max_pool2d(x, 4),
            x.mean((2, 3)),
            x[..., :3, :3].mean((2, 3)),
        )

    return module(forward), lambda: (torch.rand(1, 3, 12, 10) + torch.rand(1),)


def long_reductions():
    return module(lambda m, x: (x.mean(), x.amax(), x.sum(0), x.flatten().amin(0))), lambda: (
        torch.rand(7, 10_007) + torch.rand(1),
    )


def odd_windows():
    parts = {"blind": nn.Conv2d(2, 2, 1, (1, 3), 1), "tall": nn.Conv2d(2, 2, (70, 1), padding=(3, 0))}
    model = module(
        lambda m, x: (m.blind(x), m.tall(x), F.max_pool2d(x, (70, 1), 1), F.avg_pool2d(x, (70, 1), 1)), **parts
    )
    return model, lambda: (torch.rand(1, 2, 75, 1) + torch.rand(1),)


def movement():
    def forward(m, x):
        picked = x[:, 1::2, ::3], x.flip(0, 2), x.roll(2, 1), x[:, [4, 0, 0, 3]]
        return (
            *picked,
            F.pad(x, (1, 2), value=-1.0),
            F.pad(x, (2, 1), "reflect"),
            x[None, :, None].repeat(2, 1, 2, 1, 1),
        )

    return module(forward), normal((2, 5, 7))


def resizing():
    def forward(m, x):
        modes = ("nearest", 2), ("nearest", 3), ("nearest", 1.5), ("bilinear", 2), ("bilinear", 4), ("bilinear", 0.5)
        corners = F.interpolate(x, (7, 9), mode="bilinear", align_corners=True)
        return *(F.interpolate(x, scale_factor=factor, mode=mode) for mode, factor in modes), corners

    return module(forward), normal((2, 3, 4, 6))


def arithmetic():
    def forward(m, x, y):
        return x - y, x * y[:1], 1 - 2 * x, torch.maximum(x, y), x.cumsum(1), x + m.bias, x.amin(0)

    return module(forward, bias=torch.randn(3, 8)), normal((3, 8), (3, 8))


def integers():
    def forward(m, ids, x):
        keep = ids != 0
        counts = keep.long().cumsum(1) * keep
        return counts, ids // 4, (ids > -2) & keep, torch.where(keep, ids, 7), x.masked_fill(keep, 0.5), ids.float() * x

    return module(forward), lambda: (torch.randint(-9, 9, (2, 7)), torch.randn(2, 7))


def positions():
    def draw():
        return (torch.rand(3, 200).scatter_(1, torch.randint(200, (3, 1)), 2.0),)

    return module(lambda m, x: (x.argmax(1), (-x).argmin(1), x.argmax(1) > 100)), draw


def returned_and_transposed():
    def forward(m, x):
        y = m.layer(x)
        return y, x @ y.T

    return module(forward, layer=nn.Linear(8, 8)), normal((5, 8))


KINDS = convolutions, pools, odd_windows, long_reductions, movement, resizing, arithmetic, integers, positions


@pytest.mark.parametrize(("target", "precision", "least"), [(U55, "a8w8", 30), (U85, "a16w8", 40)])
@pytest.mark.parametrize("make", KINDS)
def test_it_runs_on_the_chip_and_matches_pytorch(make, target, precision, least):
    assert_close_when_compiled(*make(), least, target, precision, calibration=32)


@pytest.mark.parametrize("depth", [5, 300])
def test_a_chip_without_a_16_bit_product_multiplies_by_bytes(depth):
    assert_close_when_compiled(module(lambda m, a, b: a @ b), normal((2, 3, depth), (2, depth, 4)), 65, U55, "a16w8")


def test_vela_keeps_an_output_that_a_product_also_reads():
    assert_close_when_compiled(*returned_and_transposed(), 28, U85)


def test_vela_takes_an_output_of_five_axes_that_is_also_read():
    def forward(m, a, b):
        product = a @ b.transpose(-1, -2)
        return product.unsqueeze(3), product - b

    assert_close_when_compiled(module(forward), normal((2, 2, 2, 2), (2, 2, 1, 2)), 25, U55)


def test_a_dot_product_too_long_for_the_accumulator_is_split():
    layer = nn.Linear(70_000, 2)
    nn.init.constant_(layer.weight, 0.01)
    assert_close_when_compiled(layer, lambda: (torch.rand(1).expand(1, 70_000).clone(),), 35, calibration=32)


def test_a_pad_of_code_zero_is_never_lowered_to_pad():
    """Vela would fold it into the convolution, and pad with the zero point instead."""
    model = module(lambda m, x: m.conv(F.pad(x, (1, 1, 1, 1), value=128.0)), conv=nn.Conv2d(2, 2, 3))
    outcome = outcome_of(model, lambda: (torch.arange(256.0).reshape(1, 2, 16, 8),), channels_last=True)
    assert outcome.quantized.inputs["x"].encoding.quantize(torch.tensor(128.0).numpy()) == 0
    assert "PAD" not in outcome.built[0].operators


def test_all_that_a_chip_lacks_is_refused_at_once_before_calibration():
    def forward(m, ids):
        return m.table(ids // (ids + 1))

    def samples():
        yield (torch.zeros(4, dtype=torch.long),)
        yield from [(torch.zeros(4, dtype=torch.long),)] * 3
        raise AssertionError("calibration began")

    with pytest.raises(
        requant.Error, match=r"(?s)one positive constant.*test_operators.py:\d+.*no GATHER.*module table"
    ):
        requant.compile(module(forward, table=nn.Embedding(5, 4)), samples(), target=U55, precision="a8w8")
