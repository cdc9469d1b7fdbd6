"""Pieces of real architectures: at a16w8 on the NPUs, and with min_sqnr=33 on cpu. The HTP's are the emulator's.

FILE is as for hard_cases, and its PARTS maps a case to a function that splits an output into what a user reads.
"""

import runpy
import sys
import warnings
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks import harness
from benchmarks.hard_cases import subject_of
from benchmarks.harness import Figure
from benchmarks.subjects import arrays, sqnr
from requant.errors import UnsupportedError

HTP = "htp-sm8650"
SETTINGS = {
    **{target: {"precision": "a16w8"} for target in ("ethos-u85-256", "ethos-u55-128", HTP)},
    "cpu": {"min_sqnr": 33},
}


def check(subject, split, target, effort):
    settings = {"target": target, "effort": effort, **SETTINGS[target]}
    try:
        program = subject.program(**settings)
    except UnsupportedError:
        program = subject.program(**settings, fallback="host")
    graphs = program.compiled.runner.manifest.graphs
    if hosted := {name for graph in graphs if graph.device == "host" for name in graph.operators}:
        kinds = ", ".join(sorted(hosted - {"QuantizeLinear", "DequantizeLinear"}))
        yield Figure(f"parts on the host, {target} ({kinds})", sum(graph.device == "host" for graph in graphs))
    engine = "htp" if target == HTP else None
    outputs = [arrays(program.compiled.run(*sample, engine=engine)) for sample in subject.evaluation]
    exact, actual = (
        [part for column in zip(*results, strict=True) for part in split(np.stack(column))]
        for results in (subject.outputs, outputs)
    )
    pairs = list(zip(exact, actual, strict=True))
    if real := [sqnr(*pair) for pair in pairs if pair[0].dtype.kind == "f"]:
        yield Figure(f"SQNR of the worst part, {target}, dB", min(real), at_least=30)
    if wrong := [int(np.count_nonzero(a != b)) for a, b in pairs if a.dtype.kind != "f"]:
        yield Figure(f"wrong integer outputs, {target}", sum(wrong), at_most=0)
    if program.compiled.report.cycles:
        yield Figure(f"cycles, {target}", program.compiled.report.cycles)


def rows(module, names, targets, effort):
    for name in names or module["CASES"]:
        subject, split = subject_of(name, module["CASES"][name]), module["PARTS"].get(name, lambda y: [y])
        for target in targets:
            yield from ((name, x) for x in harness.attempt(target, partial(check, subject, split, target, effort)))


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model", "names", multiple=True, help="Only these cases. Repeatable.")
@harness.choices("target", SETTINGS)
@click.option("--effort", default="normal", show_default=True)
@harness.outputs
def main(file, names, targets, effort, json_file, markdown_file):
    warnings.simplefilter("ignore")
    sys.path.insert(0, str(file.parent))
    module = runpy.run_path(str(file))
    if unknown := set(names) - set(module["CASES"]):
        raise click.UsageError(f"{file} has no case {', '.join(sorted(unknown))}.")
    harness.publish(rows(module, names, targets, effort), json_file, markdown_file)


if __name__ == "__main__":
    main()
