"""Small graphs that break compilers, at a8w8 with 128 calibration samples.

FILE is a Python file whose CASES maps a name to a function that returns (model, make_inputs).
"""

import runpy
from functools import partial

import click
import numpy as np
import torch

from benchmarks import harness, measures
from benchmarks.harness import Figure
from benchmarks.subjects import Subject
from requant.errors import UnsupportedError

TARGETS = ("tosa", "ethos-u85-256", "ethos-u55-128")
LEAST_SQNR = {"layer_norm_uneven_rows": 27, "size_used_as_number": 27}
U55_MAY_REFUSE = 6


def subject_of(name, build, seed=0):
    model, make_inputs = build()
    torch.manual_seed(seed)
    return Subject(name, model, [make_inputs() for _ in range(128)], [make_inputs() for _ in range(32)])


def check(subject, target, refused):
    try:
        program = subject.program(target=target, precision="a8w8")
    except UnsupportedError as error:
        if "u55" not in target:
            raise
        click.echo(f"{subject.name} on {target}: {error}", err=True)
        refused.append(subject.name)
        return
    pairs = program.pooled()
    if any(exact.dtype.kind == "f" for exact, _ in pairs):
        yield Figure(f"SQNR, {target}, dB", measures.worst_sqnr(program), at_least=LEAST_SQNR.get(subject.name, 30))
    if wrong := [int(np.count_nonzero(exact != actual)) for exact, actual in pairs if exact.dtype.kind != "f"]:
        yield Figure(f"wrong integer outputs, {target}", sum(wrong), at_most=0)
    yield measures.identity(program, target, samples=4)


def rows(cases, targets, seed):
    for target in targets:
        passed, refused = 0, []
        for name, build in cases.items():
            figures = list(harness.attempt(target, partial(check, subject_of(name, build, seed), target, refused)))
            passed += bool(figures) and all(figure.met for figure in figures)
            yield from ((name, figure) for figure in figures)
        least = len(cases) - (U55_MAY_REFUSE if "u55" in target else 0)
        yield f"all {len(cases)}", Figure(f"passed, {target}", passed, at_least=max(least, 0))
        yield from ((name, Figure(f"refused, {target}", 1)) for name in refused)


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--model", "names", multiple=True, help="Only these cases. Repeatable.")
@harness.choices("target", TARGETS)
@click.option("--seed", default=0, show_default=True, help="Of the samples.")
@harness.outputs
def main(file, names, targets, seed, json_file, markdown_file):
    cases = runpy.run_path(file)["CASES"]
    if unknown := set(names) - set(cases):
        raise click.UsageError(f"{file} has no case {', '.join(sorted(unknown))}.")
    harness.publish(rows({name: cases[name] for name in names or cases}, targets, seed), json_file, markdown_file)


if __name__ == "__main__":
    main()
