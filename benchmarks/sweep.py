"""A sweep of a tiny CNN over every Ethos-U, beside a compile for each chip: the saved files, and CPU time."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import click
import torch

import requant
from benchmarks import harness
from benchmarks.harness import Figure, Row
from benchmarks.peers.shared import cpu_seconds, small_model
from requant.sweeps import matching_targets

SETTINGS = {"default": {}, "a8w8": {"precision": "a8w8"}, "fast": {"precision": "a8w8", "effort": "fast"}}


def saved(compiled: requant.Compiled) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def figures(settings: tuple[str, ...]) -> Iterator[Row]:
    torch.manual_seed(0)
    warnings.simplefilter("ignore", requant.AccuracyWarning)
    (model, (example, *_)), chips = small_model(), matching_targets("ethos-u*")
    samples = [torch.randn_like(example[0]) for _ in range(32)]
    for name in settings:
        requant.compile(model, samples, chips[0], **SETTINGS[name])  # Neither side pays for the imports.
        start = cpu_seconds()
        swept = requant.sweep(model, samples, chips, **SETTINGS[name])
        middle = cpu_seconds()
        alone = {chip: requant.compile(model, samples, chip, **SETTINGS[name]) for chip in chips}
        yield name, Figure.against("CPU seconds", middle - start, cpu_seconds() - middle, f"{len(chips)} compiles", 0.5)
        same = sum(saved(swept[chip]) == saved(alone[chip]) for chip in chips)
        yield name, Figure("chips with the same files", same, at_least=len(chips))


@click.command(help=__doc__)
@harness.choices("setting", SETTINGS)
@harness.outputs
def main(settings, json_file, markdown_file):
    harness.publish(figures(settings), json_file, markdown_file)


if __name__ == "__main__":
    main()
