"""Distillation, prepare_qat, and the default's narrow weights. Cycles are Vela's estimates."""

import importlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import requant
from benchmarks import baselines, measures
from benchmarks.chips import U55, U85_TINY
from benchmarks.harness import Figure
from benchmarks.subjects import benchmark, sqnr

MODELS = ("ds_cnn", "autoencoder")
OPTIONS = {**U55.options, "precision": "a8w4", "channels_last": True, "effort": "normal"}
SEEDS = (0, 1, 2)
STEPS, BATCH, RATE = 200, 32, 1e-4
RANK = """
import os, sys, torch, requant
folder = sys.argv[1]
samples, options = torch.load(f"{folder}/job.pt")
compiled = requant.compile(f"{folder}/model.pt2", samples, training=samples, **options)
compiled.save(f"{folder}/rank{os.environ['RANK']}")
"""


def halves(subject, seed=0):
    """The first half of all samples, in an order that decides which are held out, and the second half to score."""
    if ("halves", seed) not in subject.cache:
        whole = importlib.import_module("workloads").load(subject.name) if subject.name in MODELS else subject
        samples = [*whole.calibration, *whole.evaluation]
        first, second = samples[: len(samples) // 2], samples[len(samples) // 2 :]
        random.Random(seed).shuffle(first)
        subject.cache["halves", seed] = replace(subject, calibration=first, evaluation=second, cache={})
    return subject.cache["halves", seed]


def scores(model, subject):
    with torch.no_grad():
        return np.concatenate([model(*sample).numpy() for sample in subject.evaluation])


def distilled(subject, seed):
    """The SQNR, and the compile's CPU time."""
    if "distilled" not in (own := halves(subject, seed)).cache:
        start = time.process_time()
        program = own.program(training=own.calibration, **OPTIONS)
        seconds = time.process_time() - start
        own.cache["distilled"] = measures.worst_sqnr(program), seconds
    return own.cache["distilled"]


def distillation(subject):
    if subject.name != "autoencoder":
        found, seconds = zip(*(distilled(subject, seed) for seed in SEEDS), strict=True)
        plain = measures.worst_sqnr(halves(subject).program(**OPTIONS))
        yield Figure("SQNR, a8w4 with training, median, dB", statistics.median(found), 23, None, plain, "no training")
        yield from (Figure(f"SQNR, seed {seed}, dB", x) for seed, x in zip(SEEDS, found, strict=True))
        yield Figure("compile, median, CPU s", statistics.median(seconds))


def ranks(subject):
    if subject.name == "autoencoder":
        return
    own, alone = halves(subject), [distilled(subject, seed)[0] for seed in SEEDS]
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(torch.export.export(own.model, own.calibration[0]), f"{folder}/model.pt2")
        torch.save((own.calibration, OPTIONS), f"{folder}/job.pt")
        Path(folder, "rank.py").write_text(RANK)
        launch = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        command = [sys.executable, "-m", "torch.distributed.run", *launch, f"{folder}/rank.py", folder]
        subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
        files = {Path(folder, f"rank{rank}", "model.tosa").read_bytes() for rank in range(2)}
        found = sqnr(scores(own.model, own), scores(requant.load(f"{folder}/rank0"), own))
    yield Figure("SQNR, two ranks, dB", found, alone[0] - (max(alone) - min(alone)), None, alone[0], "one rank")
    yield Figure("different programs from two ranks", len(files), at_most=1)


def qat(subject):
    if subject.name == "autoencoder":
        return
    own = halves(subject)
    module, exact = requant.prepare_qat(own.model, own.calibration, **OPTIONS), scores(own.model, own)
    inputs = [torch.cat(column) for column in zip(*own.calibration, strict=True)]
    with torch.no_grad():
        taught = own.model(*inputs)
    optimizer, generator = torch.optim.Adam(module.parameters(), RATE), torch.Generator().manual_seed(0)
    for when, steps in ("as prepared", 0), (f"after {STEPS} steps of Adam", STEPS):
        for _ in range(steps):
            rows = torch.randint(len(taught), (BATCH,), generator=generator)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(module(*(x[rows] for x in inputs)), taught[rows]).backward()
            optimizer.step()
        program = scores(requant.compile(module, own.calibration, U55.target), own)
        to_float, to_module = sqnr(exact, program), sqnr(scores(module, own), program)
        yield Figure(f"program against module, {when}, dB", to_module, to_float + 10, None, to_float, "against float")
    yield Figure("parameters with no gradient", sum(not x.grad.any() for x in module.parameters()), at_most=0)


def defaults(subject):
    if subject.name == "ds_cnn":
        return
    for chip in U55, U85_TINY:
        program = subject.program(**chip.options, effort="normal")
        tflite = baselines.TFLITE_CYCLES[chip.name].get(subject.name)
        yield Figure.against(f"cycles, no options, {chip.name}", program.estimate(chip).cycles, tflite, "TFLite", 1.0)
        yield Figure(f"SQNR, no options, {chip.name}, dB", measures.worst_sqnr(program), at_least=tflite and 35)


main = benchmark(__doc__, MODELS, {measure.__name__: measure for measure in (distillation, ranks, qat, defaults)})

if __name__ == "__main__":
    main()
