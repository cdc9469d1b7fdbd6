"""Distances, run-time kernels, channel shuffles and two-class softmaxes, each written in several ways.

They compile at effort="fast" with no precision given. Shuffles and softmaxes have channels_last.
"""

import warnings
from functools import partial

import click
import torch
from torch import nn
from torch.nn import functional

from benchmarks import harness, measures
from benchmarks.chips import U55, U85
from benchmarks.harness import Figure
from benchmarks.subjects import Subject


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def subject_of(name, model, draw):
    return Subject(name, model.eval(), [draw() for _ in range(32)], [draw() for _ in range(8)])


def normal(*shapes):
    return lambda: tuple(map(torch.randn, shapes))


def figures(program, chip, cycles=None, sram=None):
    yield Figure(f"cycles, {chip.name}", program.estimate(chip).cycles, at_most=cycles)
    yield Figure(f"SRAM, {chip.name}, KiB", program.estimate(chip).sram_kib, at_most=sram)
    yield Figure("SQNR, dB", measures.worst_sqnr(program), at_least=23)
    yield measures.identity(program, chip.name, samples=1)


def expanded(x, bank):
    return (x.square().sum(-1, keepdim=True) - 2 * x @ bank.T + bank.square().sum(1)).clamp(min=0).sqrt()


NEAREST = {
    "cdist": lambda x, bank: torch.cdist(x, bank[None]).amin(-1),
    "bank first": lambda x, bank: torch.cdist(bank, x[0]).min(0).values,
    "differences": lambda x, bank: (x[:, :, None] - bank).pow(2).sum(-1).sqrt().amin(-1),
    "expanded": lambda x, bank: expanded(x, bank).amin(-1),
}


def nearest(name, function):
    """36 patches of 32 features, each close to one of 256 stored ones."""
    bank = torch.randn(256, 32).relu() + 0.5

    def draw():
        return (bank[torch.randint(256, (1, 36))] + torch.empty(1, 36, 1).uniform_(0.02, 0.1) * torch.randn(1, 36, 32),)

    subject = subject_of(name, Function(lambda x: function(x, bank)), draw)
    yield from figures(subject.program(**U85.options), U85, cycles=200_000)


def demodulated(kernels, style):
    kernel = kernels[0] * (1 + style.view(1, 32, 1, 1))
    return kernel * torch.rsqrt(kernel.square().sum((1, 2, 3), keepdim=True) + 1e-8)


KERNELS = {
    "demodulated": demodulated,
    "normalized": lambda kernels, style: functional.normalize(
        (kernels[0] * (1 + style.view(32, 1, 1))).flatten(1)
    ).view(32, 32, 3, 3),
    "two experts": lambda kernels, style: (style[0, :2].sigmoid().view(2, 1, 1, 1, 1) * kernels).sum(0),
}


def kernel(name, function):
    """A 3x3 layer of 32 channels on 16 x 16, whose kernel depends on a vector."""
    kernels = torch.randn(2, 32, 32, 3, 3)

    def forward(affine, x, style):
        return functional.leaky_relu(functional.conv2d(x, function(kernels, affine(style)), padding=1), 0.2)

    subject = subject_of(name, Function(forward, nn.Linear(8, 32)), normal((1, 32, 16, 16), (1, 8)))
    yield from figures(subject.program(**U55.options), U55, cycles=100_000)


SHUFFLES = {
    "views": lambda x: x.view(1, 2, 24, 24, 24).transpose(1, 2).reshape(x.shape),
    "module": nn.ChannelShuffle(2),
    "indices": lambda x: x[:, torch.arange(48).view(2, 24).T.flatten()],
    "stack": lambda x: torch.stack(x.chunk(2, 1), 2).flatten(1, 2),
    "strides": lambda x: torch.cat([x[:, 0::2], x[:, 1::2]], 1),
    "rows": lambda x: torch.cat(x.reshape(24, 2, 576).permute(1, 0, 2).reshape(2, 1, 24, 24, 24).unbind(), 1),
}


def shuffle(name, function):
    """ShuffleNet's unit on 48 x 24 x 24 with the shuffle at either end, and the shuffle alone between two layers."""

    def program(forward, *layers):
        subject = subject_of(name, Function(forward, *layers), normal((1, 48, 24, 24)))
        return subject.program(**U55.options, channels_last=True)

    def unit(layer, x):
        kept, changed = x.chunk(2, 1)
        return torch.cat([kept, layer(changed).relu()], 1)

    half, layers = nn.Conv2d(24, 24, 1), (nn.Conv2d(48, 48, 1), nn.Conv2d(48, 48, 1))
    yield from figures(program(lambda layer, x: function(unit(layer, x)), half), U55, cycles=50_000)
    first = program(lambda layer, x: unit(layer, function(x)), half)
    yield Figure("cycles with the shuffle first, U55", first.estimate(U55).cycles, at_most=50_000)
    shuffled, plain = (
        program(lambda a, b, x, between=between: b(between(a(x).relu())), *layers).estimate(U55).cycles
        for between in (function, nn.Identity())
    )
    yield Figure.against("cycles between two layers, U55", shuffled, plain, "no shuffle", 1.05)


def after_heads(*arguments):
    """UltraFace's four maps, with three or two anchors in each cell."""
    pairs = zip(arguments[:4], arguments[4:], strict=True)
    return torch.cat([head(x).permute(0, 2, 3, 1).reshape(1, -1, 2) for head, x in pairs], 1).softmax(-1)


def after_layers():
    heads = (nn.Conv2d(8, 2 * anchors, 1) for anchors in (3, 2, 2, 3))
    return Function(after_heads, *heads), normal((1, 8, 30, 40), (1, 8, 15, 20), (1, 8, 8, 10), (1, 8, 4, 5))


TWO_CLASSES = {
    "logits": lambda: (nn.Softmax(-1), normal((1, 4420, 2))),
    "classes first": lambda: (nn.Softmax(1), normal((1, 2, 4420))),
    "one class": lambda: (Function(lambda x: x.softmax(-1)[..., 1]), normal((1, 4420, 2))),
    "heads": after_layers,
}


def two_classes(name, make):
    """A softmax of two classes over 4,420 anchors."""
    yield from figures(subject_of(name, *make()).program(**U55.options, channels_last=True), U55, sram=64)


FORMS = {nearest: NEAREST, kernel: KERNELS, shuffle: SHUFFLES, two_classes: TWO_CLASSES}


def rows(kinds):
    for measure, forms in FORMS.items():
        for form, function in forms.items() if measure.__name__ in kinds else ():
            torch.manual_seed(0)
            name = f"{measure.__name__}, {form}"
            yield from ((name, figure) for figure in harness.attempt(name, partial(measure, name, function)))


@click.command(help=__doc__)
@harness.choices("model", [measure.__name__ for measure in FORMS])
@harness.outputs
def main(models, json_file, markdown_file):
    warnings.simplefilter("ignore")
    harness.publish(rows(models), json_file, markdown_file)


if __name__ == "__main__":
    main()
