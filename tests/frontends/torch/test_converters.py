"""Each expression, captured and interpreted, against eager PyTorch. A group is traced as one module."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from requant.frontends.torch import capture
from tests.support.capturing import assert_matches, check
from tests.support.small_models import module

GENERATOR = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=GENERATOR)


def integers(low, high, *shape):
    return torch.randint(low, high, shape, generator=GENERATOR)


INPUTS = {
    "x": normal(2, 4, 7, 6),
    "y": normal(2, 4, 7, 6),
    "s": normal(2, 4, 9),
    "v": normal(2, 4, 3, 5, 4),
    "m": normal(5, 6),
    "u": torch.rand(5, 6, generator=GENERATOR) * 0.8 + 0.1,
    "i": integers(-9, 9, 5, 6),
    "j": integers(1, 5, 5, 6),
    "p": torch.tensor([3, 0, 2]),
    "n": torch.tensor([-1, 2, -4]),
    "b": normal(5, 6) > 0,
    "a": normal(2, 100),
}
CONSTANTS = {}


def c(*shape):
    """The same constant each time that a shape is asked for."""
    return CONSTANTS[shape]


def written(target, index, value):
    target = target.clone()
    target[index] = value
    return target


GROUPS = {
    "functions": """
        [getattr(torch, name)(u) for name in "abs acos asin asinh atan atanh cos cosh erf erfc erfinv exp".split()]
        [getattr(torch, name)(u) for name in "exp2 expm1 log log10 log1p log2 logit reciprocal rsqrt".split()]
        [getattr(torch, name)(u) for name in "sigmoid sin sinh sqrt tan tanh arcsin arctan square neg".split()]
        [getattr(torch, name)(m * 3) for name in "ceil floor round sign trunc frac fix sgn".split()]
        [getattr(F, name)(m * 4) for name in "celu elu gelu hardsigmoid hardswish leaky_relu mish selu".split()]
        [getattr(F, name)(m * 4) for name in "silu softplus logsigmoid relu relu6 softsign tanhshrink".split()]
        [getattr(F, name)(m) for name in "hardshrink softshrink hardtanh rrelu glu".split()]
        torch.acosh(u + 1), F.gelu(m, approximate="tanh"), F.elu(m, 0.3), F.celu(m, 2.0), F.softplus(m, 2, 1)
        F.leaky_relu(m, 0.3), u.logit(0.2), torch.special.expit(m), m.round(decimals=1), F.threshold(m, 0.2, -1)
        m.clamp(-0.2, 0.5), m.clamp(min=0.1), m.clamp_max(0.3), m.clamp(1, -1), m.clamp(-u, u), i.clamp(-2, 3)
        F.prelu(x, c(4)), F.prelu(x, c(4) * 9), F.prelu(x, c(1))
        m.nan_to_num(), m.isnan(), m.isfinite(), m.log().nan_to_num(2)
        m**2, u**-0.5, 2**m, m**1, i**3, m % 0.7, m.fmod(-0.7), i.abs(), i.sign(), i.relu(), i.sin(), i.floor()
        m.signbit(), m.copysign(u - 0.5), u.lgamma(), u.digamma(), torch.special.i0(m), m.isclose(u, atol=0.5)
        torch.sinc(m), torch.hypot(m, u), torch.atan2(m, u - 0.5), torch.logaddexp(m, u), torch.xlogy(m, u)
    """,
    "arithmetic": """
        m + 2, 2 - m, m * -3, m / 4, 3 / u, m / u, m / c(6), c(6) / u, m - c(5, 1), m + c(1, 1, 1), x * c(7, 1)
        torch.add(m, u, alpha=2), torch.sub(m, 1, alpha=3), torch.rsub(m, u, alpha=2), m * m.sum(), m + i, m * b
        i + 1, i - j, i * j, i / j, i // j, i % j, i.fmod(j), i.div(j, rounding_mode="trunc"), -i, i * 0.5, 7 - i
        i // -2, i % -4, i.float() // 3, m.div(u, rounding_mode="trunc"), m % u, i << 2, i >> 1, i & 7, ~i
        torch.maximum(m, u), torch.min(m, u), torch.max(i, j), torch.max(m, torch.tensor(0.2)), b + b, b * b
        m > 0, m >= u, i < 2, i <= j, i == j, i != 0, i > 0.5, j.to(torch.uint8) < 200, m[0] < c(5, 1)
        b & (m > 0), b | (m > 0), b ^ (m > 0), ~b, torch.logical_and(i, m), torch.logical_not(i), b & True
        torch.where(b, m, u), torch.where(b, 1.0, m), torch.where(b, 2, 3), m.masked_fill(b[0], -5), i.where(b, 4)
        (m * 3).long(), m.bool(), b.float(), i.int(), i.to(m), m.double(), b.type_as(i), i.to(torch.int8) + 1
        torch.lerp(m, u, 0.3), torch.addcmul(m, u, u, value=2), torch.addcdiv(m, m, u), m * m.max().item()
    """,
    "views": """
        x.view(2, -1), x.flatten(1, 2), x.unflatten(1, (2, 2)), x[None, ..., None].squeeze(), x.reshape_as(y)
        x.permute(3, 0, -2, 1), x.transpose(1, -1), m.t(), m.T, x.mT, x.movedim(1, -1), x.movedim((0, 1), (2, 0))
        x[1], x[:, -1], x[..., 1:-1:2], x[:, -3:, :100], x[:, -100:2], x.narrow(2, -3, 2), m[1, 2], x.contiguous()
        x.split(3, 2), x.split([1, 3], 1), x.chunk(4, -1), x.unbind(0), x.tensor_split(3, 2), x.tensor_split([1, 3], 2)
        torch.cat([x, y, x], -1), torch.cat([m, i]), torch.cat([m[:0], m, torch.empty(0)]), torch.stack([m, u], -1)
        torch.hstack([m, u]), torch.vstack([m, u]), m[:, :1].expand(2, -1, 3), m.repeat(2, 1, 3), m.tile(2)
        m.repeat_interleave(3, 0), m.repeat_interleave(2), s.repeat_interleave(torch.tensor([2, 1]), 0)
        x.flip(1, 3), m.fliplr(), m.rot90(), x.roll((2, -1), (2, 3)), m.roll(7), m.roll(5, 0), m.tril(), m.triu(2)
        b.tril(-1), m.diagonal(1)
        x.diagonal(-1, 1, 3), m.as_strided((3, 3), (2, 1), 1), torch.meshgrid(p, n, indexing="ij")
        F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[:, :, 1:], 2), F.channel_shuffle(x, 2), torch.diff(m)
        torch.zeros_like(m) + m, m.new_ones(3), torch.full_like(i, 3), F.dropout(m, 0.5, False), m.detach().clone()
        a.unfold(1, 8, 4), a.unfold(1, 7, 30), a.unfold(1, 3, 2), x.unfold(2, 2, 2), torch.broadcast_tensors(m[:1], u)
    """,
    "padding": """
        F.pad(x, (1, 2)), F.pad(x, (1, -2, -1, 3, 1, 0), value=2.5), F.pad(i, (1, 1), value=3), F.pad(b, (0, 1))
        [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")]
        [F.pad(s, (3, -1), mode) for mode in ("reflect", "replicate", "circular")]
        [F.pad(v, (1, 1, 2, 0, 1, 2), mode) for mode in ("reflect", "replicate", "circular")]
    """,
    "reading": """
        m[p], m[n], m[:, n], m[p, n], x[:, p, :, n], x[:, p[:, None], n], x[..., j], m[[0, 2, 4]], m[[4, 3, 0, 0, 0]]
        a[:, [5, 1, 70, 2, 9, 33, 34, 80, 3, 3, 60, 7, 99, 0, 41, 12, 90, 15, 2]], m[c(5) > 0], x[:, :, c(7, 6) > 0]
        F.embedding(j, c(5, 6)), F.embedding(p, m), m.index_select(1, p), m.take(n), F.one_hot(j, 6)
        m.gather(1, j), m.gather(0, j[:2, :3]), m.gather(0, p[:, None].expand(3, 6)), m.take_along_dim(j, 1)
        x[torch.arange(2), y.flatten(2).sum(2).argmax(1)], m[p[0]], c(5, 6)[n], m[p[0].item()]
    """,
    "writing": """
        written(m, 1, 0.5)
        written(m, (slice(None), slice(1, 3)), u[:, :2]), written(m, (..., slice(0, 6, 2)), u[:, 3:])
        written(m, -1, u[0]), written(m, b, 2.0), written(m, p, u[:3]), written(m, n, 1.0), written(m, (p, n), u[0, :3])
        written(m, [3, 1], u[:2]), written(m, ([0, 2], [1, 1]), 7.0), written(x, (slice(None), p, slice(None), n), 0.0)
        written(a, (slice(None), j[0].cumsum(0)), m[:2]), written(m, b[:, 0], u[0]), written(i, (1, 2), 5)
        m.index_copy(1, p, u[:, :3]), m.index_fill(0, n, -2.0), m.index_add(1, j[0], u, alpha=2)
        m.index_put((j[0],), u[:1], accumulate=True), m.scatter(1, j[:, :1], 3.0), m.scatter_add(1, j[:3], u)
        m.scatter(1, j[:4, :2].cumsum(1) % 6, u), m.scatter(0, p[None, :], u)
    """,
    "rarer operators": """
        m.put(p, u[0, :3]), m.put(n, u[0, :3], True), m.masked_scatter(b, u), m.masked_scatter(b[:, :1], u)
        m.diagonal_scatter(u[0, :5], 1), (m + 1).fill_diagonal_(2), m.T.as_strided_scatter(u[:2, :2], (2, 2), (7, 2), 1)
        F.embedding_bag(j, m), F.embedding_bag(j[0], m, torch.tensor([0, 2, 2]), mode="max")
        F.embedding_bag(j, m, mode="sum", per_sample_weights=u, padding_idx=2), F.embedding(p, m + 0, max_norm=1.0)
        torch.isin(i, p), torch.searchsorted(c(4).sort()[0], m), torch.bucketize(i, torch.tensor([-2, 3]), right=True)
        m.histc(4, -1, 1), j.mode(1)[0], F.pdist(m), torch.addbmm(m[:4, :4], s, s.mT, alpha=2), m.angle()
        u.polygamma(1), torch.special.ndtri(u), torch.special.bessel_j0(m), torch.special.erfcx(u)
        F.conv_transpose2d(x, y[..., :3, :2].transpose(0, 1), stride=2, padding=1, groups=2)
        b.nonzero_static(size=20), p.nonzero_static(size=3, fill_value=7), torch.special.legendre_polynomial_p(u, 3)
        [torch.segment_reduce(m, how, lengths=p, initial=0.5, unsafe=True) for how in "sum mean prod max min".split()]
        torch.segment_reduce(m, "max", offsets=j[:, :2].cumsum(1) // 2, axis=1, initial=-9, unsafe=True)
        u // (m / 3), u.fmod(m), m.remainder(-u), i // u, i.float() % j.float(), i.float().fmod(-j.float())
    """,
    "in place": """
        (m + 1).relu_().mul_(2).add_(u).clamp_(max=3).sigmoid_(), (m * 2).masked_fill_(b, 0), (m + 1).copy_(u[0])
        (m + 1).t().tanh_(), (m + 1).zero_(), (m + 1).fill_(2), F.hardswish(m * 2, inplace=True), (m + 1).unsqueeze_(0)
        torch.zeros(5, 6).add_(m), (m > 0).__iand__(b), (i + 1).floor_divide_(2), (m + 1).hypot_(u), (m + 1).tril_()
    """,
    "reductions": """
        x.sum(), x.sum((1, -1)), x.sum(2, keepdim=True), b.sum(1)
        i.sum(0), x.mean(), x.mean((0, 2), True), m[0, 0].sum()
        x.amax((1, 2)), x.amin(-1), x.max(), i.min(), tuple(x.max(1)), tuple(x.min(-1, True)), tuple(m.aminmax(dim=1))
        x.argmax(), x.argmax(2), x.argmin(1, True), i.argmin(1)
        b.int().argmax(1), tuple(m.topk(1)), b.any(), b.all(1), i.any(0)
        m.cumsum(1), b.cumsum(0), i.cumsum(-1), u.prod(1), u[:2].prod(), i.count_nonzero(1), m.logsumexp(1), m.trace()
        x.var(), x.var(1, unbiased=False)
        x.std((2, 3), keepdim=True), torch.var_mean(x, -1), torch.std_mean(m, 0, correction=0)
        x.norm(), x.norm(dim=1), m.norm(1, 1), m.norm(math.inf, 0), m.norm(3, 1), torch.linalg.norm(m), m.norm(0, 1)
        F.normalize(x), F.cosine_similarity(x, y)
        F.cosine_similarity(m[:1], u), F.pairwise_distance(m, u), F.mse_loss(m, u)
    """,
    "products": """
        F.linear(x, c(5, 6), c(5)), F.linear(m[0], c(5, 6)), F.linear(x, m, u[:, 0]), F.linear(m, c(5, 6), u[:, 0])
        x @ c(6, 3), c(3, 7) @ x, x @ y.mT, x @ m.T, m @ c(6), m[0] @ u[0], m[0] @ x.mT, x @ c(4, 6, 3), i @ j.T
        torch.addmm(c(3), m, c(6, 3)), torch.addmm(u[:, :3], m, c(6, 3), beta=2, alpha=3), torch.outer(m[0], u[1])
        torch.baddbmm(s[..., :4], s, s.mT, beta=0.5)
        torch.bmm(s, c(9, 2).expand(2, 9, 2)), F.bilinear(m, u, c(3, 6, 6), c(3))
        torch.einsum("bhid,bhjd->bhij", x, y), torch.einsum("bchw,oc->bohw", x, c(3, 4)), torch.einsum("ij->j", m)
        torch.einsum("...i,ji", x, m), torch.einsum("ij,kj,kl->il", m, u, m), torch.einsum("i,j->ij", m[0], u[0])
        torch.einsum("ij,ij->i", m, u[:, :1]), torch.einsum("ii->i", m[:, :5]), torch.einsum("ij,ij->", m, u)
        torch.tensordot(x, c(7, 6, 2)), torch.inner(m, u), torch.cdist(m, u + 1)
    """,
    "convolutions": """
        F.conv2d(x, c(6, 4, 3, 2), c(6), (2, 1), (1, 2), (1, 2)), F.conv2d(x, c(6, 2, 2, 4), padding="same", groups=2)
        F.conv2d(x[0], c(6, 4, 3, 2), padding="valid")
        F.conv1d(s, c(6, 2, 3), c(6), 2, 2, 2, 2), F.conv1d(s[0], c(4, 4, 2))
        F.conv3d(v, c(6, 2, 2, 3, 2), c(6), (2, 1, 2), 1, (2, 1, 1), 2), F.conv3d(v, c(3, 4, 1, 2, 2))
        F.conv2d(x, y[:, :2, :3, :2], m[0, :2], 2, 1, groups=2)
        F.conv1d(s, s[..., :3]), F.conv2d(x, c(6, 4, 3, 2), m[0])
        F.conv_transpose2d(x, c(4, 3, 4, 4), c(3), 2, 1)
        F.conv_transpose2d(x, c(4, 3, 3, 2), c(6), (3, 2), (2, 0), 1, 2, (2, 1))
        F.conv_transpose2d(x, c(4, 3, 3, 2), None, 1, (3, 0), 0, 1, 2)
        F.conv_transpose2d(x, c(4, 3, 1, 1), c(3), 3, 0, 2)
        F.conv_transpose1d(s, c(4, 3, 5), c(3), 2, 4), F.conv_transpose1d(s, c(4, 3, 5), None, 4, groups=4)
        F.conv_transpose3d(v, c(4, 3, 2, 3, 2), c(3), (2, 2, 1), (0, 1, 0), (1, 0, 0))
        F.unfold(x, (3, 2), (1, 2), 1, (2, 1)), F.unfold(x, 2, stride=2), F.unfold(x[0], 3, padding=1, stride=3)
        F.fold(s, (4, 4), 2), F.fold(s, (7, 6), 2, stride=2), F.fold(s, (3, 5), (2, 1), (2, 1), (1, 0), (1, 2))
    """,
    "pools": """
        F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x[0], (2, 3), 1, 1, (2, 1))
        F.max_pool1d(s, 2, ceil_mode=True), F.max_pool3d(v, 2, (1, 2, 2), 1), F.avg_pool1d(s, 4, 2, 1, True)
        [F.avg_pool2d(x, 3, 2, 1, up, counts) for up in (False, True) for counts in (False, True)]
        F.avg_pool2d(x, 2, ceil_mode=True)
        F.avg_pool2d(x, 3, 2, 1, True, False, 5), F.avg_pool3d(v, 2, 2, 1, True, False)
        [F.adaptive_avg_pool2d(x, size) for size in (1, (7, 3), (3, 4), (1, 2), (None, 1), (9, 12))]
        F.adaptive_avg_pool1d(s, 4), F.adaptive_avg_pool3d(v, (1, 2, 2))
        F.adaptive_avg_pool2d(x[0], 2), F.lp_pool2d(x, 2, 2)
        F.adaptive_max_pool2d(x, 1), F.adaptive_max_pool2d(x, (3, 4)), F.adaptive_max_pool1d(s, 3)
    """,
    "resizes": """
        [F.interpolate(x, scale_factor=f, mode=k) for f in (2, 1.7, 0.5) for k in ("nearest", "bilinear")]
        [F.interpolate(x, scale_factor=f, mode="nearest-exact") for f in (2, 1.7, 0.5)]
        [F.interpolate(x, (9, 4), mode=k) for k in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")]
        [F.interpolate(x, scale_factor=1.5, mode=k, align_corners=True) for k in ("bilinear", "bicubic")]
        F.interpolate(x, (3, 4), mode="bilinear", antialias=True), F.interpolate(x, (7, 6), mode="bicubic")
        F.interpolate(s, scale_factor=3), F.interpolate(s, 5, mode="linear"), F.interpolate(v, scale_factor=2)
        F.interpolate(v, (4, 7, 3), mode="trilinear"), F.interpolate(x, scale_factor=1.1, mode="bilinear")
    """,
    "norms": """
        F.batch_norm(x, c(4), c(4).abs(), c(4), c(4))
        F.batch_norm(s, c(4), c(4).abs()), F.batch_norm(x, None, None, training=True)
        F.layer_norm(x, (6,), c(6), c(6)), F.layer_norm(x, (7, 6), c(7, 6)), F.layer_norm(m, (6,), u[0], u[1], 0.1)
        F.rms_norm(x, (6,), c(6)), F.rms_norm(x, (7, 6), eps=0.1), F.group_norm(x, 2, c(4), c(4)), F.group_norm(m, 3)
        F.instance_norm(x, weight=c(4), bias=c(4)), F.instance_norm(s), F.local_response_norm(x, 3)
        F.instance_norm(x, c(4), c(4).abs(), use_input_stats=False), torch.native_layer_norm(m, (6,), None, None, 0.1)
        x.softmax(1), x.log_softmax(-1), F.softmin(m, 0), i.softmax(1, torch.float32)
    """,
    "attention": """
        sdpa(x, y, y), sdpa(x, y, x, is_causal=True), sdpa(x, y[:, :2], x[:, :2], enable_gqa=True, scale=0.3)
        sdpa(x, y, y, c(7, 7) > -1), sdpa(x, y, y, c(7, 7))
        sdpa(m, u, u, b[:, :5]), sdpa(x[:, :, :3], y, y, is_causal=True)
    """,
    "spectra": """
        real(torch.fft.rfft(a)), real(torch.fft.fft(m, dim=0, norm="ortho"))
        real(torch.fft.rfft2(x)), torch.fft.rfft(m, 8).abs()
        torch.fft.irfft(torch.complex(m, u))
        torch.fft.irfft2(torch.fft.rfft2(x) * y[..., :4], (7, 6)), torch.fft.fftn(m).real
        torch.fft.ifft(torch.complex(m, u)).imag, torch.fft.fftshift(torch.fft.fft(m)).real, torch.complex(m, u).angle()
        real(torch.polar(u, m) * torch.complex(m, u).conj()), real(torch.complex(m, u) / torch.complex(u, m) + 2j - m)
        real(torch.view_as_complex(x.unflatten(-1, (3, 2))) * torch.polar(c(7, 3).abs(), c(7, 3)))
        real(torch.exp(1j * m))
        real(stft(a, 16, 4, window=hann(16))), stft(a[0], 16, 5, 12, hann(12), center=False, normalized=True).abs() ** 2
        real(stft(a, 10, window=hann(10), onesided=False, pad_mode="constant")[:, 1:].transpose(1, 2))
        torch.istft(stft(a, 16, 4, window=hann(16)) * 0.5, 16, 4, window=hann(16))
        torch.istft(stft(a, 16, 6, window=hann(16)), 16, 6, window=hann(16), length=99, normalized=True)
    """,
    "conditions": """
        torch.cond(m.sum() > 0, lambda t: t.sin(), lambda t: t * 2, (m,))
        torch.cond(m.sum() < 0, torch.sin, torch.cos, (m,))
    """,
}
NAMES = {
    "torch": torch,
    "F": F,
    "math": math,
    "written": written,
    "sdpa": F.scaled_dot_product_attention,
    "real": torch.view_as_real,
    "hann": torch.hann_window,
    "stft": lambda *args, **kwargs: torch.stft(*args, **kwargs, return_complex=True),
}


def model_of(lines):
    def constant(*shape):
        return CONSTANTS.setdefault(shape, normal(*shape))

    def forward(self, inputs, c=c):
        return {f"line{index}": eval(line, {**NAMES, **inputs, "c": c}) for index, line in enumerate(lines)}

    forward(None, INPUTS, constant)
    return module(forward)


def lines_of(group):
    return [line.strip() for line in GROUPS[group].strip().splitlines()]


@pytest.mark.parametrize("group", GROUPS)
def test_expressions_match_pytorch(group):
    check(model_of(lines_of(group)), INPUTS, tolerance=1e-4)


@pytest.mark.parametrize("group", ["padding", "products", "pools", "norms", "attention", "convolutions"])
def test_core_aten_programs_match_pytorch(group):
    model = model_of(lines_of(group))
    program = torch.export.export(model, (INPUTS,)).run_decompositions()
    assert_matches(capture(program, (INPUTS,), {}), model(INPUTS), (INPUTS,), tolerance=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(9, 5, 2, bidirectional=True, dropout=0.5),
        lambda: nn.LSTM(9, 5, batch_first=True, proj_size=3, bias=False),
        lambda: nn.GRU(9, 5, 2, batch_first=True, bidirectional=True),
        lambda: nn.RNN(9, 5, nonlinearity="relu"),
        lambda: nn.RNN(9, 5, bias=False),
    ],
)
def test_recurrent_layers(make):
    def forward(self, x):
        y, state = self.layer(x)
        return y, state, self.layer(x, state), self.layer(x[0])

    check(module(forward, layer=make()), INPUTS["s"])


def test_recurrent_cells():
    def forward(self, x):
        return [cell(x, cell(x)) for cell in self.cells]

    cells = nn.ModuleList([nn.LSTMCell(6, 4), nn.GRUCell(6, 4), nn.RNNCell(6, 4), nn.RNNCell(6, 4, False, "relu")])
    check(module(forward, cells=cells), INPUTS["m"])


def test_transformer_modules():
    def forward(self, x, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return (
            self.attention(x, x, x, key_padding_mask=padding),
            self.attention(x, x * 2, x, need_weights=False, attn_mask=causal),
            self.encoder(x, src_key_padding_mask=padding),
            self.encoder(x, mask=causal),
        )

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    model = module(forward, attention=nn.MultiheadAttention(8, 2, batch_first=True), encoder=encoder)
    check(model, normal(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]]))


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_transformer_operators(norm_first):
    def forward(self, x, padding):
        layer, attention = self.layer, self.layer.self_attn
        shared = 8, 2, attention.in_proj_weight, attention.in_proj_bias, *attention.out_proj.parameters()
        rest = [p for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for p in part.parameters()]
        return (
            torch._native_multi_head_attention(x, x, x, *shared, padding, True, True, 1),
            torch._transformer_encoder_layer_fwd(x, *shared, norm_first, norm_first, 1e-5, *rest, padding, 1),
        )

    with torch.no_grad():
        model = module(forward, layer=nn.TransformerEncoderLayer(8, 2, 16))
        check(model, normal(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]]))
