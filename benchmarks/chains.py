"""Magnitudes over 60 dB beside `hypot`, and the cycles of a long softmax. The HTP's results are the emulator's."""

import warnings
from functools import partial

import click
import numpy as np
import torch
from torch import nn

from benchmarks import harness
from benchmarks.harness import Figure
from benchmarks.subjects import Subject, sqnr

U85, U55, HTP = "ethos-u85-256", "ethos-u55-128", "htp-sm8650"
SPELLINGS = {
    "sqrt(re² + im²)": lambda re, im: (re**2 + im**2).sqrt(),
    "(re * re + im * im + 1e-12) ** 0.5": lambda re, im: (re * re + im * im + 1e-12) ** 0.5,
    "sqrt of a sum along an axis": lambda re, im: torch.stack([re, im], -1).square().sum(-1).sqrt(),
}
LENGTHS = 1024, 4096, 16384, 65536


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, re, im):
        return self.function(re, im)


def phasors():
    """Their lengths are even in decibels, from 0 to -60."""
    length, angle = 10 ** (-3 * torch.rand(1, 32, 64)), 2 * torch.pi * torch.rand(1, 32, 64)
    return length * angle.cos(), length * angle.sin()


def quiet_sqnr(function, target):
    """Of the results in the lowest 20 dB. Over all of them, the large ones would hide their loss."""
    torch.manual_seed(0)
    subject = Subject("", Function(function).eval(), [phasors() for _ in range(16)], [phasors() for _ in range(4)])
    compiled, engine = subject.program(target=target, precision="a16w8").compiled, "htp" if target == HTP else None
    found = np.stack([compiled.run(*sample, engine=engine) for sample in subject.evaluation])
    exact = np.concatenate(subject.outputs)
    return sqnr(exact[exact < 0.01], found[exact < 0.01])


def magnitudes(target):
    best = quiet_sqnr(torch.hypot, target)
    for name, function in SPELLINGS.items():
        found = quiet_sqnr(function, target)
        yield Figure(f"{name}, {target}, dB", found, at_least=best - 3, baseline=best, baseline_name="hypot")


def softmaxes(rows):
    each = []
    for length in LENGTHS:
        torch.manual_seed(0)
        subject = Subject("", nn.Softmax(-1), [(3 * torch.randn(1, rows, length),) for _ in range(2)], [])
        u85, u55 = (subject.compile(target=target, precision="a8w8").report.cycles for target in (U85, U55))
        each.append(u85 / rows / length)
        yield Figure.against(f"cycles of {rows} rows of {length:,}, {U85}", u85, u55, U55, 2)
    # Shorter rows take one table less. Quadratic cycles would give 4.
    yield Figure(f"cycles for each element in {rows} rows, 65,536 over 16,384", each[-1] / each[-2], at_most=1.5)


FIGURES = {"magnitude": (magnitudes, (U85, U55, HTP)), "softmax": (softmaxes, (2, 17))}


def measure(figures):
    for name in figures:
        function, settings = FIGURES[name]
        for setting in settings:
            yield from ((name, figure) for figure in harness.attempt(str(setting), partial(function, setting)))


@click.command(help=__doc__)
@harness.choices("figure", FIGURES)
@harness.outputs
def main(figures, json_file, markdown_file):
    warnings.simplefilter("ignore")
    harness.publish(measure(figures), json_file, markdown_file)


if __name__ == "__main__":
    main()
