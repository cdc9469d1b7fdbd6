"""Random PyTorch models: fan-out, odd shapes, repeated outputs and mixed widths."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F  # noqa: N812

_MOST_ELEMENTS = 6000
WIDTHS = ("a8w8", "a16w8", "a8w4")

# Each is defined on every real number, and has no jump.
FUNCTIONS = {
    "relu": F.relu,
    "relu6": lambda x: F.relu6(3 * x),
    "clamp": lambda x: x.clamp(-0.4, 0.9),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "abs": torch.abs,
    "negate": torch.neg,
    "gain": lambda x: x * 0.37,
    "affine": lambda x: 1.5 - 2 * x,
    "square": torch.square,
    "root": lambda x: (x * x + 1).sqrt(),
    "softplus": F.softplus,
}
PAIRS = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "divide": lambda a, b: a / (b.abs() + 1),
    "select": lambda a, b: torch.where(a > b, a, b),
}


class Step(nn.Module):
    """`function(*modules_and_tensors, *operands)`, described by `text` when an example is printed."""

    def __init__(self, text, function, *parts):
        super().__init__()
        self.text, self.function, self.count = text, function, len(parts)
        for index, part in enumerate(parts):
            setattr(self, f"part{index}", part if isinstance(part, nn.Module) else nn.Parameter(part))

    def forward(self, *operands):
        return self.function(*(getattr(self, f"part{index}") for index in range(self.count)), *operands)


class RandomModel(nn.Module):
    def __init__(self, steps, operands, results):
        super().__init__()
        self.steps, self.operands, self.results = nn.ModuleList(steps), operands, results

    def forward(self, *inputs):
        values = list(inputs)
        for step, operands in zip(self.steps, self.operands, strict=True):
            values.append(step(*(values[index] for index in operands)))
        return tuple(values[index] for index in self.results)


@dataclass
class Case:
    model: RandomModel
    shapes: list
    spread: float
    precision: str
    overrides: dict

    def samples(self, count):
        generator = torch.Generator().manual_seed(count)
        return [tuple(self.spread * torch.randn(s, generator=generator) for s in self.shapes) for _ in range(count)]

    def __repr__(self):
        steps = [f"{step.text}{operands}" for step, operands in zip(self.model.steps, self.model.operands, strict=True)]
        return f"{self.shapes} x{self.spread} {steps} -> {self.model.results} {self.precision} {self.overrides}"


def _layer(module):
    return Step(str(module), lambda layer, x: layer(x), module)


def _call(name, *arguments, **options):
    function = getattr(torch.Tensor, name, None) or getattr(F, name)
    return Step(f"{name}{arguments}{options or ''}", lambda x: function(x, *arguments, **options))


def _convolution(pick, x):
    dimensions, channels = x.ndim - 2, x.shape[1] if x.ndim > 1 else 0
    if dimensions not in (1, 2, 3):
        return None
    groups = pick([1, 1, *(n for n in (2, 3, channels) if channels % n == 0)])
    kernel, stride = ([pick(sizes) for _ in range(dimensions)] for sizes in ([1, 2, 3, 5], [1, 1, 2, 3, 4]))
    options = {
        "padding": pick([0, 1, 2]),
        "dilation": pick([1, 1, 2, 3]),
        "groups": groups,
        "bias": pick([True, False]),
    }
    kind = getattr(nn, f"Conv{pick(['', '', '', 'Transpose'])}{dimensions}d")
    return _layer(kind(channels, groups * pick([1, 2, 3]), kernel, stride, **options))


def _pool(pick, x):
    if x.ndim not in (3, 4):
        return None
    kernel, dimensions = pick([2, 3, 4, 9]), x.ndim - 2
    window = kernel, pick([1, 2, 4, kernel]), pick([0, 1])
    return pick(
        [
            _call(f"max_pool{dimensions}d", *window, dilation=pick([1, 1, 2]), ceil_mode=pick([False, True])),
            _call(f"avg_pool{dimensions}d", *window, pick([False, True]), pick([False, True])),
            _call(f"adaptive_avg_pool{dimensions}d", pick([1, 2, 3])),
            _call("interpolate", scale_factor=pick([2, 3, 4, 1.5, 0.5])),
            _call("interpolate", scale_factor=pick([2, 3, 4, 0.5]), mode=["linear", "bilinear"][dimensions - 1]),
        ]
    )


def _batch_norm(pick, x):
    if not 2 <= x.ndim <= 4:
        return None
    norm = (nn.BatchNorm2d if x.ndim == 4 else nn.BatchNorm1d)(x.shape[1]).eval()
    for tensor, low in ((norm.running_mean, -1), (norm.running_var, 0.3), (norm.weight, -1.5), (norm.bias, -1)):
        tensor.uniform_(low, 1.5)
    return _layer(norm)


def _rows(pick, x):
    axis, width = pick(range(x.ndim)), x.shape[-1]
    steps = [_call("softmax", axis), _call("log_softmax", axis), _layer(nn.Linear(width, pick([1, 4, 7, 16])))]
    if width > 3:
        steps += [_layer(nn.LayerNorm(width)), _layer(nn.RMSNorm(width, 1e-3)), _call("normalize", dim=-1, eps=1e-2)]
    return pick(steps)


def _reduction(pick, x):
    axes = tuple({pick(range(x.ndim)), pick(range(x.ndim))})
    name = pick(["mean", "sum", "amax", "amin", "cumsum", "norm"])
    if name == "cumsum":
        return _call(name, axes[0])
    return _call(name, dim=axes, keepdim=pick([False, True]))


def _movement(pick, x):
    axis, other = pick(range(x.ndim)), pick(range(x.ndim))
    size, step = x.shape[axis], pick([1, 1, 2, 3])
    start, factor = pick(range(size)), pick([n for n in range(1, size + 1) if size % n == 0])
    cut = (slice(None),) * axis + (slice(start, None, step),)
    return pick(
        [
            _call("transpose", axis, other),
            _call("movedim", axis, other),
            _call("flatten", min(axis, other), max(axis, other)),
            _call("unflatten", axis, (factor, -1)),
            _call("unsqueeze", axis),
            _call("select", axis, start),
            _call("__getitem__", cut),
            _call("flip", axis),
            _call("roll", step, axis),
            _call("repeat_interleave", 2, axis),
            _call("repeat", *(2 if index == axis else 1 for index in range(x.ndim))),
            _call("index_select", axis, torch.randint(size, (pick([2, 12]),))),
            _call("pad", (step, 1) * min(x.ndim, pick([1, 2])), value=pick([0.0, -1.0, 2.5])),
        ]
    )


def _function(pick, x):
    name = pick(list(FUNCTIONS))
    return Step(name, FUNCTIONS[name])


def _with_constant(pick, x):
    name, shape = pick(list(PAIRS)), [pick([1, size]) for size in x.shape]
    return Step(f"{name} constant{shape}", PAIRS[name], torch.randn(shape))


def _pair(pick, a, b):
    axis, name = pick(range(a.ndim)), pick(list(PAIRS))
    return pick(
        [
            Step(name, PAIRS[name]),
            Step(name, PAIRS[name]),
            Step(f"cat {axis}", lambda a, b: torch.cat((a, b), axis)),
            Step(f"stack {axis}", lambda a, b: torch.stack((a, b), axis)),
            Step("matmul", lambda a, b: a @ b.transpose(-1, -2)),
        ]
    )


_UNARY = [_convolution, _convolution, _pool, _batch_norm, _rows, _reduction, _movement, _movement, _function]


def cases(widths=WIDTHS):
    # Uniform choices. Hypothesis's own lean towards the first, and would try the same few operators again and again.
    return st.randoms(use_true_random=True).map(lambda random: random_graph(random, widths))


def random_graph(random, widths=WIDTHS):
    pick = random.choice
    shapes = [(pick([1, 1, 2]), *random.choices([1, 2, 3, 4, 5, 8, 9, 13, 16], k=pick([1, 2, 3, 3])))]
    shapes *= pick([1, 2])
    steps, operands = [], []
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(random.getrandbits(16))
        values = [torch.randn(shape) for shape in shapes]
        for _ in range(random.randint(3, 14)):
            chosen = [len(values) - 1 - pick([0, 0, 0, *range(len(values))])]
            make = pick([*_UNARY, _function, _with_constant, _pair, _pair, _pair])
            if make is _pair:
                chosen.append(pick([i for i, x in enumerate(values) if x.ndim == values[chosen[0]].ndim]))
            tensors = [values[index] for index in chosen]
            if tensors[0].ndim == 0 or (step := make(pick, *tensors)) is None:
                continue
            try:
                result = step.eval()(*tensors)
            except (RuntimeError, ValueError, IndexError):  # PyTorch itself refuses these shapes.
                continue
            if 0 < result.numel() <= _MOST_ELEMENTS and result.ndim <= 6 and result.isfinite().all():
                steps.append(step)
                operands.append(chosen)
                values.append(result)
    read = {index for chosen in operands for index in chosen}
    results = [index for index in range(len(shapes), len(values)) if index not in read]
    results += random.choices(range(len(values)), k=random.randint(not results, 2))
    overrides = {f"steps.{index}*": pick(widths) for index in range(min(len(steps), 2)) if pick([False, False, True])}
    model = RandomModel(steps, operands, results).eval()
    return Case(model, shapes, pick([1.0, 1.0, 0.1, 3.0]), pick(widths), overrides)
