"""What is measured: a workload or a user's own model, with its samples and its compiled programs."""

import copy
import importlib
import math
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import requant
from benchmarks import harness, oracles
from benchmarks.chips import Chip
from requant.cli import options

CALIBRATION_SAMPLES = 32
EVALUATION_SAMPLES = {"resnet18": 128, "resnet50": 100, "distilbert": 300, "vit": 64}  # The others take all.
Sample = tuple | dict


def call(function: Callable, sample: Sample) -> Any:
    with torch.no_grad():
        return function(**sample) if isinstance(sample, dict) else function(*sample)


def arrays(tree: Any) -> list[np.ndarray]:
    return [leaf.detach().numpy().copy() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def sqnr(exact: np.ndarray, actual: np.ndarray) -> float:
    signal, noise = (float(np.square(x, dtype=np.float64).sum()) for x in (exact, exact.astype(np.float64) - actual))
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal else -math.inf


class Program:
    """One compile of a subject, saved and loaded again, so that every figure is the saved folder's."""

    def __init__(self, subject: "Subject", settings: Mapping[str, Any]) -> None:
        self.subject = subject
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name) / "program"
        subject.compile(**settings).save(self.folder)
        self.compiled = requant.load(self.folder)
        self._estimates: dict[Chip, oracles.Estimate] = {}

    def estimate(self, chip: Chip) -> oracles.Estimate:
        if chip not in self._estimates:
            self._estimates[chip] = oracles.vela(self.folder, chip)
        return self._estimates[chip]

    @cached_property
    def outputs(self) -> list[list[np.ndarray]]:
        self.compiled.reset()
        return [arrays(call(self.compiled, sample)) for sample in self.subject.evaluation]

    def pooled(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The float model's values and the program's over all evaluation samples, for each output or part of one."""
        entries = oracles.read_manifest(self.folder)["outputs"]

        def stacked(results: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
            pieces = ([part for _, part in oracles.parts(entries, leaves)] for leaves in results)
            return [np.stack(column) for column in zip(*pieces, strict=True)]

        return list(zip(stacked(self.subject.outputs), stacked(self.outputs), strict=True))

    def differences(self, count: int) -> int:
        """The output elements that differ from the reference model's, on the first `count` evaluation samples."""
        reference = oracles.Reference(self.folder)
        self.compiled.reset()
        samples = self.subject.evaluation[:count]
        return sum(reference.differences(arrays(sample), arrays(call(self.compiled, sample))) for sample in samples)


@dataclass
class Subject:
    name: str
    model: torch.nn.Module | torch.export.ExportedProgram
    calibration: list[Sample]
    evaluation: list[Sample]
    executorch: Path | None = None  # The environment in which the peer is installed.
    cache: dict[Any, Any] = field(default_factory=dict)

    def compile(self, **settings: Any) -> Any:
        return requant.compile(self.model, self.calibration, **{"effort": "fast"} | settings)

    def program(self, **settings: Any) -> Program:
        key = repr(sorted(settings.items()))
        if key not in self.cache:
            self.cache[key] = Program(self, settings)
        return self.cache[key]

    @cached_property
    def outputs(self) -> list[list[np.ndarray]]:
        # A copy, since a model may change its buffers.
        model = copy.deepcopy(self.model if isinstance(self.model, torch.nn.Module) else self.model.module())
        return [arrays(call(model, sample)) for sample in self.evaluation]


def from_workloads(folder: Path, names: Iterable[str], count: int | None, peer: Path | None) -> Iterator[Subject]:
    sys.path.insert(0, str(folder))
    workloads = importlib.import_module("workloads")
    for name in names:
        load = workloads.load(name)
        evaluation = load.evaluation[: count or EVALUATION_SAMPLES.get(name)]
        yield Subject(name, load.model, load.calibration[:CALIBRATION_SAMPLES], evaluation, peer)


def from_files(source: str, flags: dict[str, Any], count: int | None, peer: Path | None) -> Subject:
    """A model and data in any form that `requant compile` takes."""
    from requant.cli.job import open_job

    if not (flags["calibration"] and flags["evaluation"]):
        raise click.UsageError("--own needs --calibration and --evaluation.")
    job = open_job(source, **flags)
    calibration, evaluation = islice(job.calibration, CALIBRATION_SAMPLES), islice(job.evaluation, count)
    return Subject(source, job.model, list(calibration), list(evaluation), peer)


def benchmark(about: str, models: Sequence[str], measures: Mapping[str, Callable]) -> click.Command:
    """The command that takes `measures` of the named workloads, or of the user's own model."""
    folder = click.Path(exists=True, file_okay=False, path_type=Path)

    @click.command(help=f"{about}\n\nWORKLOADS is a folder whose workloads.py has `load(name)`.", cls=options.Command)
    @click.argument("workloads", type=folder, required=False)
    @harness.choices("model", models)
    @harness.choices("figure", measures)
    @click.option(
        "--samples",
        type=click.IntRange(1),
        help="Evaluate on the first so many. Default: all, or 64 to 300 for a large workload.",
    )
    @click.option("--executorch", type=folder, help="A virtual environment with executorch[ethos-u], to run beside.")
    @harness.outputs
    @click.option("--own", metavar="MODEL", help="Your own model, as `requant compile` takes it.")
    @options.model_and_data
    def command(workloads, models, figures, samples, executorch, json_file, markdown_file, own, **flags) -> None:
        if bool(workloads) == bool(own):
            raise click.UsageError("Give either WORKLOADS or --own.")
        if own:
            subjects = [from_files(own, flags, samples, executorch)]
        else:
            subjects = from_workloads(workloads, models, samples, executorch)
        harness.publish(harness.measure_all(subjects, measures, figures), json_file, markdown_file)

    return command
