"""Cycle budgets met by pruning, with default options. Cycles are Vela's estimates.

WORKLOADS is a folder whose workloads.py has `load(name)`, and ZOO one whose zoo.py has the same for files.
"""

import importlib
import random
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import torch

import requant
from benchmarks import baselines, harness, oracles
from benchmarks.chips import U55, U85, U85_TINY, Chip
from benchmarks.harness import Figure
from benchmarks.peers.shared import cpu_seconds
from benchmarks.subjects import call

KEYWORDS = "mlperf_kws_int8.tflite"


@dataclass(frozen=True)
class Case:
    model: str
    chip: Chip
    budget: float  # Cycles, or a share of the TFLite route's.
    trained: int  # So many of the first samples. The others are scored.
    agreement: float
    top1_drop: float | None = None
    seconds: float | None = None


CASES = {
    **{f"ds_cnn-{x.name}-0.71": Case("ds_cnn", x, 0.71, 500, 96, 1) for x in (U55, U85_TINY)},
    **{f"ds_cnn-{x.name}-0.52": Case("ds_cnn", x, 0.52, 500, 93, 2.5, 600) for x in (U55, U85_TINY)},
    **{f"kws_file-{x.name}": Case(KEYWORDS, x, 0.75, 500, 95) for x in (U55, U85_TINY)},
    **{f"mobilenet_v1-{x.name}": Case("mobilenet_v1", x, 0.66, 300, 90) for x in (U55, U85_TINY)},
    "resnet18": Case("resnet18", U85, 7_600_000, 100, 90),
    "distilbert": Case("distilbert", U85, 16_000_000, 500, 97),
}


def subject_of(case):
    """The model, what it is compared with, its samples, and the TFLite route's cycles."""
    load = importlib.import_module("workloads").load("ds_cnn" if case.model == KEYWORDS else case.model)
    samples = [*load.calibration, *load.evaluation]
    if case.model != KEYWORDS:
        return load, load.model, load.model, samples, baselines.TFLITE_CYCLES[case.chip.name].get(case.model)
    zoo = importlib.import_module("zoo")
    file = zoo.load(KEYWORDS)
    (port,), reference = zoo.litert(file.path).get_input_details(), file.reference()
    scale, zero_point = port["quantization"]
    codes = ((x / scale).round().add(zero_point).clamp(-128, 127).to(torch.int8) for (x,) in samples)
    samples = [(x.reshape(*port["shape"]),) for x in codes]
    own, _ = oracles.vela_on_tflite(file.path, case.chip)
    return load, file.path, lambda x: reference(x)[0], samples, own.cycles


def pruned(case, seeds):
    load, model, reference, samples, tflite = subject_of(case)
    budget, scored = int(case.budget * (tflite or 1)), samples[case.trained :]
    expected = [call(reference, sample) for sample in scored]
    answers = torch.cat(expected).argmax(1)
    rows = []
    for seed in range(seeds if tflite else 1):  # Only the tiny models have a TFLite route.
        # Their order decides what is held out.
        training = random.Random(seed).sample(samples[: case.trained], case.trained)
        options = {**case.chip.options, "channels_last": case.model not in (KEYWORDS, "distilbert")}
        start = cpu_seconds()
        compiled = requant.compile(model, training[:100], training=training, max_cycles=budget, **options)
        seconds = cpu_seconds() - start
        with tempfile.TemporaryDirectory() as folder:
            compiled.save(folder)
            cycles, loaded = oracles.vela(Path(folder), case.chip).cycles, requant.load(folder)
        actual = [call(loaded, sample) for sample in scored]
        agreement, drop = 100 * float((torch.cat(actual).argmax(1) == answers).float().mean()), 0.0
        if case.top1_drop:  # A workload scores all of its evaluation samples, so the earlier ones get equal answers.
            earlier = [expected[0]] * (len(load.evaluation) - len(scored))
            drop = (load.score(earlier + expected) - load.score(earlier + actual)) * len(load.evaluation) / len(scored)
        rows.append((cycles, agreement, drop, seconds))
        print(f"seed {seed}: {cycles:,} cycles, {agreement:.1f}% agreement, {drop:.1f} points lost", file=sys.stderr)
        print(compiled.report, file=sys.stderr)
    cycles, agreement, drop, seconds = zip(*rows, strict=True)
    constant = 100 * answers.bincount().max().item() / len(answers)
    yield Figure("cycles, the most", max(cycles), None, budget, tflite, "TFLite")
    yield Figure("agreement, median, %", statistics.median(agreement), case.agreement, None, constant, "a constant")
    if case.top1_drop:
        yield Figure("top-1 lost, median, points", round(statistics.median(drop), 2), at_most=case.top1_drop)
    yield Figure("compile, median, CPU s", statistics.median(seconds), at_most=case.seconds)


def refusal(_):
    _, model, _, samples, _ = subject_of(CASES["ds_cnn-U55-0.52"])
    try:
        requant.compile(model, None, training=samples[:500], max_cycles=100, channels_last=True, **U55.options)
    except requant.Error as error:
        yield Figure("fewest cycles, in the refusal", int(re.sub(r"\D", "", str(error).split("takes")[1].split()[0])))
    else:
        yield Figure("fewest cycles, in the refusal", "not refused")


MEASURES = {**{name: partial(pruned, case) for name, case in CASES.items()}, "refusal": refusal}


@click.command(help=__doc__)
@click.argument("workloads", type=click.Path(exists=True, file_okay=False))
@click.argument("zoo", type=click.Path(exists=True, file_okay=False))
@harness.choices("case", MEASURES)
@click.option("--seeds", type=click.IntRange(1), default=3, help="For the tiny models. Default: 3.")
@harness.outputs
def main(workloads, zoo, cases, seeds, json_file, markdown_file):
    sys.path[:0] = workloads, zoo
    rows = ((name, x) for name in cases for x in harness.attempt(name, partial(MEASURES[name], seeds)))
    harness.publish(rows, json_file, markdown_file)


if __name__ == "__main__":
    main()
