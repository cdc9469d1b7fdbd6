"""Figures that several benchmarks take."""

import numpy as np

from benchmarks import baselines, oracles, resources
from benchmarks.chips import Chip
from benchmarks.harness import Figure
from benchmarks.subjects import Program, Subject, sqnr


def off_npu(program: Program, chip: Chip) -> Figure:
    program.estimate(chip)  # Vela fails on any operator that the NPU lacks.
    graphs = oracles.read_manifest(program.folder)["graphs"]
    return Figure(f"parts off the NPU, {chip.name}", sum(graph["device"] != "npu" for graph in graphs), at_most=0)


def identity(program: Program, where: str, samples: int) -> Figure:
    return Figure(f"integers unlike the reference model's, {where}", program.differences(samples), at_most=0)


def worst_sqnr(program: Program) -> float:
    """Pooled over the evaluation samples, for the worst real output or part of one."""
    return min((sqnr(*pair) for pair in program.pooled() if pair[0].dtype.kind == "f"), default=np.inf)


def agreement(program: Program) -> float:
    """The percentage of decisions, along the first output's last axis, that are the float model's."""
    exact, actual = program.pooled()[0]
    return 100 * float(np.mean(exact.argmax(-1) == actual.argmax(-1)))


def executorch_cycles(subject: Subject, chip: Chip) -> int | None:
    """The recorded figure, or for another model the peer's own in this run."""
    if recorded := baselines.EXECUTORCH_CYCLES[chip.name].get(subject.name):
        return recorded
    peer = resources.executorch(subject, chip)
    return peer and peer.cycles
