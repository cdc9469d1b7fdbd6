"""Each chain keeps its meaning, and its accuracy in integers where its inside would fit no scale."""

import pytest
import torch
from torch.nn import functional

import requant
from requant.ir.evaluate import Interpreter
from requant.ir.verify import verify
from requant.simplify import simplify
from requant.simplify.chains import rescale_chains
from requant.targets.htp import qnn
from tests.support.rewrites import kinds, traced
from tests.support.small_models import sqnr

SEEDED = torch.Generator().manual_seed(0)
BANDS = (1 - (torch.arange(17) - torch.linspace(1, 15, 6)[:, None]).abs() / 2.5).clamp(min=0)
WINDOW, RAMP, ORDERS = torch.hann_window(32), torch.linspace(0, 1, 64), torch.tensor([2.5, 3, 4, 5.5]).view(4, 1, 1)
GRID = torch.cartesian_prod(RAMP, RAMP)
ANGLES = torch.arange(17)[:, None, None] * torch.arange(32) * torch.pi / 16
FOURIER = torch.cat([ANGLES.cos(), ANGLES.sin()]) * WINDOW


def uniform(*shape):
    return torch.rand(shape, generator=SEEDED)


def normal(*shape):
    return torch.randn(shape, generator=SEEDED)


def phasors():
    length, angle = 10 ** (-3 * uniform(1, 8, 12)), 6.283 * uniform(1, 8, 12)
    return torch.stack([length * angle.cos(), length * angle.sin()], -1)


def tone():
    return 0.5 * (torch.arange(128) * (0.3 + 0.3 * uniform(1, 1))).sin() + 0.002 * normal(1, 128)


def features():
    return normal(1, 4, 8, 8) * torch.tensor([0.02, 0.1, 0.3, 1]).view(4, 1, 1)


def heat():
    return 11 * (-(GRID - uniform(2, 1, 2)).square().sum(-1) * 900).exp() + 0.2 * normal(2, 4096)


def tokens():
    """Queries, keys and values. The queries' sizes differ a hundredfold."""
    x = normal(3, 2, 12, 4)
    x[0] = x[0].sign() * (0.3 + uniform(2, 12, 4)) * 10 ** (-2 * uniform(2, 12, 1))
    return x


def spectrum(x):
    return torch.stft(x, 32, 16, window=WINDOW, return_complex=True)


def by_convolution(x):
    real, imag = functional.conv1d(x[:, None], FOURIER, stride=16).chunk(2, 1)
    return 10 * functional.conv1d(real * real + imag * imag, BANDS[..., None]).clamp(min=1e-10).log10()


def linear_attention(x):
    q, k, v = x[0].relu(), x[1].relu(), x[2]
    return q @ (k.mT @ v) / (q @ k.sum(1)[..., None] + 1e-6)


def padded_attention(x):
    y = functional.pad(x[2], (0, 1), value=1.0).mT @ x[1].relu() @ x[0].relu().mT
    return y[:, :-1] * y[:, -1:].clamp(min=1e-9).reciprocal()


def exponential_mean(x):
    weights = (x[1] + 8 * x[2, :, :1]).exp()
    return (weights * x[0].sign()).sum(1) / weights.sum(1)


def marginals(x):
    p = x.softmax(-1).view(2, 64, 64)
    return torch.stack([(p.sum(axis) * RAMP).sum(-1) for axis in (1, 2)])


def learned_mean(x):
    return functional.avg_pool2d(x.clamp(min=1e-6).pow(ORDERS), 8).pow(1 / ORDERS).log()


def given_mean(x):
    order = 3 + x[:, 3:, :1, :1].sigmoid()
    return (x.relu() ** order).mean((2, 3), keepdim=True) ** (1 / order)


# The inputs, the decibels to keep, and the spellings. Roots are scored by their logarithms, so that small ones count.
FAMILIES = {
    "magnitude": (
        phasors,
        50,
        lambda z: (z[..., 0] * z[..., 0] + z[..., 1].square()).sqrt().log(),
        lambda z: (z.pow(2).sum(-1) + 1e-6).pow(0.5).log(),
        lambda z: z.permute(0, 3, 1, 2).square().mean(1).clamp(min=1e-6).sqrt().log(),
        lambda z: (z[..., 0] ** 2 + 4 * z[..., 1] ** 2 + z[:, :1, :, 0] ** 2 + 1e-7).log(),
        lambda z: (z.flatten(2)[..., :6].square().mean(-1) + 1e-7).log10(),
    ),
    "spectrum": (
        tone,
        38,
        lambda x: (BANDS @ spectrum(x).abs().square() + 1e-6).log(),
        lambda x: (spectrum(x).abs().mT @ BANDS.T).clamp(min=1e-5).log(),
        lambda x: (torch.view_as_real(spectrum(x)).pow(2).sum(-1)[:, None] * BANDS[..., None]).sum(2).log2(),
        by_convolution,
        lambda x: (BANDS @ ((z := spectrum(x)) * z.conj()).real) ** 0.15,
    ),
    "power mean": (
        features,
        45,
        lambda x: x.clamp(min=1e-6).pow(3.1).mean((2, 3)).pow(1 / 3.1).log(),
        lambda x: torch.linalg.vector_norm(x.flatten(2), 5, -1).log(),
        lambda x: functional.lp_pool2d(x.abs(), 3, 4).log(),
        lambda x: ((y := x.relu()) * y * y).mean((2, 3)).pow(1 / 3).log(),
        learned_mean,
        given_mean,
        lambda x: x ** torch.arange(4.0).view(4, 1, 1),
    ),
    "quotient": (tokens, 40, linear_attention, padded_attention, exponential_mean),
    "soft argmax": (
        heat,
        45,
        marginals,
        lambda x: x.exp() @ GRID / x.exp().sum(-1, keepdim=True),
        lambda x: x.softmax(-1) @ GRID,
        lambda x: (x.T.softmax(0).view(64, 64, 2) * RAMP[:, None]).sum((0, 1)),
    ),
}


def module(*functions):
    return type("Chains", (torch.nn.Module,), {"forward": lambda _, x: [f(x) for f in functions]})().eval()


def decibels(draw, functions, target, precision, engine=None, score=sqnr):
    SEEDED.manual_seed(1)
    model, samples = module(*functions), [(draw(),) for _ in range(36)]
    compiled = requant.compile(model, samples[4:], target=target, precision=precision, effort="fast")
    exact, found = ([run(x) for (x,) in samples[:4]] for run in (model, lambda x: compiled.run(x, engine=engine)))
    return [score(*(torch.stack([ys[at] for ys in side]) for side in (exact, found))) for at in range(len(functions))]


@pytest.mark.parametrize("family", FAMILIES)
def test_meaning_is_kept(family):
    draw, _, *functions = FAMILIES[family]
    SEEDED.manual_seed(1)
    model, x = module(*functions), draw()
    graph, feed = traced(model, x)
    verify(rescaled := rescale_chains(simplify(graph), has_floats=False))
    for found, exact in zip(Interpreter(rescaled)(feed).values(), model(x), strict=True):
        torch.testing.assert_close(found, exact, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_integers(family):
    draw, least, *functions = FAMILIES[family]
    assert min(decibels(draw, functions, "tosa", "a16w8")) >= least


@pytest.mark.skipif(not qnn.installed(), reason="needs Qualcomm's emulator")
@pytest.mark.parametrize("family", ["magnitude", "quotient"])
def test_on_the_htp(family):
    """Its 0 / 0 is not 0, and it loses the fill of a pad before a norm."""
    draw, least, *functions = FAMILIES[family]
    assert min(decibels(draw, functions[:2], "htp-sm8650", "a16w8", "htp")) >= least


@pytest.mark.parametrize("target", ["tosa", "cpu"])
def test_a_spectrum_is_wide_at_any_precision(target):
    draw, least, log_mel, *_ = FAMILIES["spectrum"]
    assert decibels(draw, [log_mel], target, "a8w8")[0] >= least


def test_a_query_near_zero_keeps_its_side():
    """Its first channel is -0.002, and 0.002 if the weights are rounded to 8 bits."""
    weights = torch.tensor([[1, -0.498], [-1, -1]])

    def attention(x):
        q, k = functional.linear(x[0], weights).relu(), x[1].sigmoid()
        return q @ (k.mT @ x[2]) / (q @ k.sum(0)[:, None] + 1e-15)

    def draw():
        x = normal(3, 4, 2)
        x[0, 0] = torch.tensor([0.994, 2])
        return x

    assert decibels(draw, [attention], "tosa", "a16w8")[0] >= 40


def test_an_epsilon_that_counts_is_kept():
    def mean(weights, x, axis):
        return (weights * x[0].sigmoid()).sum(axis) / (weights.sum(axis) + 1e-6)

    def transposed(x):
        weights = (x[1] + 12 * x[2, :, :, :1]).exp()
        return (weights * x[0].sigmoid()).sum(2).T / weights.sum(2).T.clamp(min=1e-5)

    def by_layer(x):
        weights = (x[1] + 12 * x[2, :, :, :1]).exp()
        return weights @ ORDERS[..., 0] / (weights.sum(-1, keepdim=True) + 1e-6)

    spellings = lambda x: mean((x[1] + 12 * x[2, :, :1]).exp(), x, 1), lambda x: mean(1e-6 * x[1].abs(), x, 2)
    assert min(decibels(tokens, [*spellings, transposed, by_layer], "tosa", "a16w8")) >= 35


def test_a_magnitude_is_as_good_as_hypot():
    def quiet(exact, found):
        return sqnr(exact[exact < 0.01], found[exact < 0.01])

    spellings = lambda z: torch.hypot(*z.unbind(-1)), lambda z: (z.square().sum(-1) + 1e-9).sqrt()
    hypot, written = decibels(phasors, spellings, "tosa", "a16w8", score=quiet)
    assert written >= hypot - 1 >= 40


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: (x.square().sum(-1) - x[..., 0]).abs().sqrt(), (3, 4)),  # Its terms cancel.
        (lambda x: (x**3).sum(-1).abs().log(), (3, 4)),  # So do these.
        (lambda x: (x.square() @ (BANDS.T - 0.5)).abs().log(), (3, 17)),
        (lambda x: (1 - x.square().mean(-1)).abs().sqrt(), (3, 4)),
        (lambda x: (x.relu() * x).sum(0) / (x.relu().sum(1) + 1e-6), (4, 4)),  # The sums are of different rows.
        (lambda x: (x.relu() * x).sum(1) / (x.relu().sum(1) + 0.1), (4, 4)),
        (lambda x: x.softmax(-1), (2, 4096)),
        (lambda x: x.softmax(-1) @ x.T, (40, 1024)),
        (lambda x: x.logsumexp(-1), (3, 4)),
    ],
)
def test_what_is_left_alone(function, shape):
    graph = simplify(traced(function, normal(*shape))[0])
    rescaled = rescale_chains(graph, has_floats=False)
    assert kinds(rescaled) == kinds(graph)
    assert not any(node.source.wide for node in rescaled.nodes)
