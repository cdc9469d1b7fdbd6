import pytest
import torch

from requant.simplify import simplify
from tests.support.rewrites import checked, kinds, traced

X = torch.randn(2, 4, 3, 8, generator=torch.Generator().manual_seed(0)) + 0.5
GAIN = torch.linspace(0.5, 2, 8)


def mean(x, axes=-1):
    return x.mean(axes, keepdim=True)


def folded(x, finish, axes=-1, gain=GAIN):
    """As TensorFlow writes it."""
    factor = torch.rsqrt(mean((mean(x, axes) - x) ** 2, axes) + 1e-3) * gain
    return finish(x * factor, mean(x, axes), factor)


NORMS = {
    "folded gains": lambda x: folded(x, lambda y, m, factor: y + (GAIN.flip(0) - m * factor)),
    "folded, by a negated mean": lambda x: folded(x, lambda y, m, factor: y + (-m * factor + GAIN)),
    "folded, with no gains": lambda x: folded(x, lambda y, m, factor: y - m * factor, (1, 2), 1),
    "rms with folded gains": lambda x: x * (GAIN * torch.rsqrt(mean(x * x) + 1e-2)),
    "rms": lambda x: GAIN * (x * torch.rsqrt(mean(x.pow(2)) + 1e-2)),
    "rms by division": lambda x: x / (mean(x * x) + 1e-2).sqrt(),
    "rms by power": lambda x: ((x**2).sum(-1).unsqueeze(-1) / 8 + 1e-2) ** -0.5 * x,
    "layer": lambda x: (x - mean(x)) / torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + 1e-2),
    "layer over channels": lambda x: (x - mean(x, 1)) / torch.sqrt(mean((x - mean(x, 1)).pow(2), 1) + 1e-2),
    "layer by deviation": lambda x: GAIN * (x - mean(x)) / (x.std(-1, keepdim=True) + 1e-6) + GAIN,
    "layer by moments": lambda x: (x - mean(x)) * torch.rsqrt(mean(x * x) - mean(x) ** 2 + 1e-2),
    "instance": lambda x: (x - mean(x, (2, 3))) / (x.var((2, 3), keepdim=True) + 1e-2).sqrt(),
    "l2 with a floor": lambda x: x / x.norm(dim=1, keepdim=True).clamp_min(1e-12).expand_as(x),
    "l2 with a term": lambda x: x / (x.pow(2).sum(-1, keepdim=True).sqrt() + 1e-8),
}


@pytest.mark.parametrize("name", NORMS)
def test_hand_written_norm(name):
    found = set(kinds(checked(simplify, *traced(NORMS[name], X))))
    assert found - {"Scale", "ChannelAffine", "Reshape"} == {"Normalize"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / (x.norm(dim=-1, keepdim=True) + 1),
        lambda x: x / x.norm(dim=-1, keepdim=True).clamp_min(3),
        lambda x: folded(x, lambda y, m, factor: y + m * factor),
        lambda x: folded(x, lambda y, m, factor: y),
        lambda x: x.sin() * torch.rsqrt(mean(x * x) + 1e-5),
        lambda x: x / (mean(x * x) + 1e-5),
        lambda x: x * torch.rsqrt(mean(x * x, (1, 3)) + 1e-5),
    ],
)
def test_look_alikes_stay(function):
    assert "Normalize" not in kinds(checked(simplify, *traced(function, X)))


def softmax(x, share=torch.div):
    powers = (x - x.amax(1, keepdim=True)).exp()
    return share(powers, powers.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (softmax, "Softmax"),
        (lambda x: softmax(x, lambda powers, total: total.reciprocal() * powers), "Softmax"),
        (lambda x: softmax(x, lambda powers, total: powers / (total + 1e-9)), "Softmax"),
        (lambda x: x.log_softmax(1).exp(), "Softmax"),
        (lambda x: softmax(x).log(), "LogSoftmax"),
        (lambda x: x - x.logsumexp(-1, keepdim=True), "LogSoftmax"),
    ],
)
def test_hand_written_softmax(function, kind):
    assert kinds(checked(simplify, *traced(function, X))) == [kind]


@pytest.mark.parametrize("masked", [torch.mul, lambda powers, keep: torch.where(keep, powers, 0.0)])
def test_softmax_of_masked_powers(masked):
    def function(x, keep):
        powers = masked(((x - x.amax(-1, keepdim=True)) / 2).exp(), keep)
        return powers / powers.sum(-1, keepdim=True)

    assert kinds(checked(simplify, *traced(function, X, GAIN.expand(2, 1, 1, 8) > 1))) == ["Scale", "Softmax"]
