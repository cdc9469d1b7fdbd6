"""Random CNNs of real blocks: slices, shuffles, groups, dilation, pools, gates and upsampling."""

import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from tests.support.random_models import Case, RandomModel, Step

_MOST_ELEMENTS = 40_000
_ACTIVATIONS = [nn.ReLU, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.GELU, nn.Identity, nn.Identity]


def _convolution(pick, x, inputs=None, outputs=None, *, same=False):
    """With `same`, it keeps the size of the picture."""
    inputs = inputs or x.shape[1]
    groups = pick([1, 1, 1, inputs, *(n for n in (2, 4) if inputs % n == 0)])
    if outputs is None:
        outputs = inputs * pick([1, 1, 2]) if groups == inputs > 1 else pick([4, 8, 12, 16, 24, 40])
    kernel, dilation = pick([1, 3, 3, 3, 5] if same else [1, 2, 3, 3, 5, 7]), pick([1, 1, 1, 2, 3, 4])
    padding = dilation * (kernel // 2) if same else pick([0, dilation * (kernel // 2), dilation * (kernel // 2)])
    stride, groups = 1 if same else pick([1, 1, 2, 2, 3, 4]), groups if outputs % groups == 0 else 1
    layer = getattr(nn, f"Conv{x.ndim - 2}d")(inputs, outputs, kernel, stride, padding, dilation, groups)
    return nn.Sequential(layer, pick(_ACTIVATIONS)())


def _step(name, function, *layers):
    return Step(f"{name}{[' '.join(str(layer).split()) for layer in layers]}", function, *layers)


def _plain(pick, x):
    return _step("layer", lambda layer, x: layer(x), _convolution(pick, x))


def _residual(pick, x):
    width = pick([8, 16, 2 * x.shape[1]])
    layers = _convolution(pick, x, None, width, same=True), _convolution(pick, x, width, x.shape[1], same=True)
    return _step("residual", lambda a, b, x: x + b(a(x)), *layers)


def _downsample(pick, x):
    kind, width = getattr(nn, f"Conv{x.ndim - 2}d"), pick([8, 16, 32])
    layers = kind(x.shape[1], width, 3, 2, 1), kind(x.shape[1], width, 1, 2)
    return _step("downsample", lambda a, b, x: (a(x) + b(x)).relu(), *layers)


def _shuffle(pick, x):
    half, stacked, gain = x.shape[1] // 2, pick([False, True]), pick([1, 1, 3])

    def forward(layer, x):
        kept, changed = x[:, :half], gain * layer(x[:, half : 2 * half])
        if stacked:
            return torch.stack([kept, changed], 2).flatten(1, 2)
        return torch.cat([kept, changed], 1).unflatten(1, (2, half)).transpose(1, 2).flatten(1, 2)

    return half and _step(f"shuffle {stacked} {gain}", forward, _convolution(pick, x, half, half, same=True))


def _branches(pick, x):
    pool = getattr(nn, f"{pick(['Max', 'Avg'])}Pool{x.ndim - 2}d")(3, 1, 1)
    layers = _convolution(pick, x, same=True), _convolution(pick, x, same=True), pool
    return _step("branches", lambda a, b, pool, x: torch.cat([a(x), b(x), pool(x)], 1), *layers)


def _crop(pick, x):
    axis, start, end, step = pick(range(1, x.ndim)), pick([0, 0, 1, 2]), pick([None, -1, -2]), pick([1, 1, 1, 2])
    cut = (slice(None),) * axis + (slice(start, end, step),)
    return _step(f"crop {cut}", lambda x: x[cut])


def _causal(pick, x):
    dilation = pick([1, 2, 4, 8])
    layer = getattr(nn, f"Conv{x.ndim - 2}d")(x.shape[1], x.shape[1], 3, padding=2 * dilation, dilation=dilation)
    cut = (..., *(slice(-2 * dilation),) * (x.ndim - 2))
    return _step("causal", lambda layer, x: layer(x).relu()[cut], layer)


def _pool(pick, x):
    kind, kernel = pick(["Max", "Avg"]), pick([2, 3, 3, 5])
    options = {"count_include_pad": pick([False, True])} if kind == "Avg" else {}
    window = kernel, pick([1, 2, 2, 4]), pick([0, kernel // 2])
    layer = getattr(nn, f"{kind}Pool{x.ndim - 2}d")(*window, ceil_mode=pick([False, False, True]), **options)
    return _step(f"pool {options}", lambda layer, x: layer(x), layer)


def _gate(pick, x):
    kind, channels, plane = getattr(nn, f"Conv{x.ndim - 2}d"), x.shape[1], tuple(range(2, x.ndim))
    match pick(["channels", "space", "linear"]):
        case "channels":
            layers = nn.Sequential(kind(channels, 4, 1), nn.ReLU(), kind(4, channels, 1), nn.Hardsigmoid())
            return _step("squeeze and excite", lambda layers, x: x * layers(x.mean(plane, keepdim=True)), layers)
        case "space":

            def forward(layer, x):
                return x * layer(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)).sigmoid()

            return _step("spatial gate", forward, kind(2, 1, 3, padding=1))
    return _step("gated", lambda layer, x: F.glu(layer(x), 1), _convolution(pick, x, None, 16, same=True))


def _upsample(pick, x):
    transposed = getattr(nn, f"ConvTranspose{x.ndim - 2}d")(x.shape[1], 8, *pick([(4, 2, 1), (2, 2, 0), (3, 2, 1)]))
    smooth = nn.Upsample(scale_factor=2, mode=["linear", "bilinear"][x.ndim - 3])
    layer = pick([transposed, smooth, nn.Upsample(scale_factor=pick([2, 2, 3])), nn.PixelShuffle(2)])
    return _step("upsample", lambda layer, x: layer(x), layer)


def _skip(pick, x):
    def forward(layer, x):
        return torch.cat([x, F.interpolate(layer(x[..., ::2, ::2] if x.ndim == 4 else x[..., ::2]), x.shape[2:])], 1)

    return _step("skip", forward, _convolution(pick, x, same=True))


def _head(pick, x):
    name, plane = pick(["mean", "mean", "amax", "amin"]), tuple(range(2, x.ndim))
    layers = nn.Sequential(nn.Linear(x.shape[1], 10), pick([nn.Identity(), nn.Softmax(-1), nn.Sigmoid()]))
    return _step(f"head {name}", lambda layers, x: layers(getattr(x, name)(plane)), layers)


_BLOCKS = [_plain, _plain, _residual, _downsample, _shuffle, _branches, _crop, _causal, _pool, _gate, _upsample, _skip]


def random_cnn(random, widths=("a8w8", "a8w8", "a16w8")):
    pick = random.choice
    sizes = [pick([6, 9, 12, 16, 21, 32, 48]) for _ in range(pick([1, 2, 2, 2]))]
    shape = (pick([1, 1, 1, 1, 2]), pick([1, 3, 3, 8, 16]), *sizes)
    steps, count = [], random.randint(2, 6)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(random.getrandbits(16))
        x = torch.randn(shape)
        while len(steps) < count:
            last = len(steps) == count - 1
            step = (_head if last and pick([False, False, True]) else pick(_BLOCKS))(pick, x)
            try:
                result = step.eval()(x) if step else x[:0]
            except (RuntimeError, ValueError):  # PyTorch itself refuses these shapes.
                continue
            if 0 < result.numel() <= _MOST_ELEMENTS and result.shape[0] == shape[0] and result.isfinite().all():
                steps.append(step)
                x = result
    model = RandomModel(steps, [[index] for index in range(count)], [count]).eval()
    return Case(model, [shape], 1.0, pick(widths), {})
