"""Budgets and the search, scored on samples that the compile did not see. Cycles are Vela's estimates."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import baselines, measures, onnx_targets, resources
from benchmarks.chips import U55, U85
from benchmarks.harness import Figure
from benchmarks.subjects import benchmark

MODELS = ("autoencoder", "ds_cnn", "resnet8", "mobilenet_v1", "resnet18", "resnet50", "distilbert", "vit")
BUDGETS = {"autoencoder": (U55, 37), "vit": (U85, 28), "distilbert": (U85, 30)}
OWN_BUDGET = (U85, 30)
MOST_MISSED_DB = 3
LEAST_DEFAULT_DB = 22
TIMING_ROUNDS = 30


def budget_of(subject):
    return BUDGETS.get(subject.name) if subject.name in MODELS else OWN_BUDGET


def accuracy(subject, program, where, budget):
    name = f"min_sqnr={budget}, {where}"
    yield Figure(f"SQNR, {name}, dB", measures.worst_sqnr(program), at_least=budget - MOST_MISSED_DB)
    if subject.name == "distilbert":
        yield Figure(f"decisions as in float, {name}, %", measures.agreement(program), at_least=99)


def cycles(subject):
    if budget_of(subject):
        chip, budget = budget_of(subject)
        program = subject.program(**chip.options, min_sqnr=budget, effort="normal")
        if subject.name == "autoencoder":
            bound = baselines.TFLITE_CYCLES[chip.name][subject.name], "TFLite", 1.0
        elif subject.name == "vit":
            bound = baselines.EXECUTORCH_CYCLES[chip.name][subject.name], "ExecuTorch, int8", 1.0
        else:
            bound = subject.program(**chip.options, precision="a16w8").estimate(chip).cycles, "a16w8", 0.9
        yield Figure.against(f"cycles, min_sqnr={budget}, {chip.name}", program.estimate(chip).cycles, *bound)
        yield from accuracy(subject, program, chip.name, budget)


def cpu(subject):
    if subject.name != "distilbert" and subject.name in MODELS:
        return
    program = subject.program(target="cpu", min_sqnr=30, effort="normal")
    with tempfile.TemporaryDirectory() as scratch:
        names = [f"input_{index}" for index in range(len(subject.calibration[0]))]
        _, in_float = next(onnx_targets.peer_files(subject, Path(scratch), names))
        runs = [onnx_targets.open_file(path) for path in (program.folder / "model.onnx", in_float)]
    turns = [[resources.timed(partial(run, *subject.evaluation[0])) for run in runs] for _ in range(TIMING_ROUNDS)]
    ours, theirs = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    yield Figure.against("CPU ms a sample, min_sqnr=30", ours, theirs, "float ONNX", 0.5)
    yield from accuracy(subject, program, "cpu", 30)


def defaults(subject):
    for target in (U85.target, onnx_targets.HTP):
        sqnr = measures.worst_sqnr(subject.program(target=target, effort="normal"))
        yield Figure(f"SQNR, no options, {target}, dB", sqnr, at_least=LEAST_DEFAULT_DB)


def compile_time(subject):
    cases = {"resnet18": (U55, {}, 1.5), "distilbert": (U85, {"min_sqnr": 30}, 1.0)}
    if subject.name in cases:
        chip, budget, ratio = cases[subject.name]
        resources.warm_up(chip)
        seconds = resources.timed(lambda: subject.compile(**chip.options, **budget, effort="normal"))
        peer = resources.executorch(subject, chip, max(1.15 * seconds / ratio, 90))
        name = f"compile, auto, {chip.name}, CPU s"
        yield Figure.against(name, seconds, peer and peer.seconds, peer.name if peer else "", ratio)


main = benchmark(__doc__, MODELS, {measure.__name__: measure for measure in (cycles, cpu, defaults, compile_time)})

if __name__ == "__main__":
    main()
