"""How a compile's time and memory grow with layers and samples, and how soon the command line answers."""

import importlib
import multiprocessing
import re
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import torch
from torch import nn

import requant
from benchmarks import harness, resources
from benchmarks.chips import U55
from benchmarks.harness import Figure

# Ten times the work may cost this much more: timings on a shared machine are noisy.
GROWTH = 10 * 1.2
BLOCK_OPERATORS = 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return x + self.second(self.first(x).tanh())


def status_mib(key: str) -> float:
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def compile_cost(operators: int, samples: int, target: str) -> tuple[float, float, float]:
    """CPU seconds with and without Vela's, and the MiB that the peak adds to what one small compile left."""
    warnings.simplefilter("ignore", requant.AccuracyWarning)  # The weights are random.
    resources.warm_up(U55)
    importlib.import_module("requant.targets.tosa.simulate.fuse")  # Only a large graph would load it, and numba.

    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(operators // BLOCK_OPERATORS))).eval()
    stream = ((torch.randn(1, 8, 8, 8),) for _ in range(samples))
    Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak so far.
    before, start = status_mib("VmRSS"), time.process_time()
    seconds = resources.timed(lambda: requant.compile(model, stream, target=target, precision="a8w8", effort="fast"))
    return seconds, time.process_time() - start, status_mib("VmHWM") - before


def growth(name: str, small: tuple, large: tuple):
    def fresh(arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(compile_cost, *arguments).result()

    # The short compile runs before and after the long one, since a machine's speed drifts.
    runs = fresh(small), fresh(large), fresh(small)
    for unit, before, many, after in zip(("CPU s", "CPU s without Vela", "added MiB"), *runs, strict=True):
        yield Figure.against(f"{name}, {unit}", many, (before + after) / 2, "a tenth", GROWTH)


def layers(target: str):
    return growth("5,000 operators", (500, 8, target), (5000, 8, target))


def samples(target: str):
    return growth("1,000 samples", (100, 100, target), (100, 1000, target))


def start_up(target: str):
    def seconds():
        start = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("requant"), "--help"], check=True, capture_output=True)
        return time.perf_counter() - start

    yield Figure("requant --help, best of 5, s", min(seconds() for _ in range(5)), at_most=0.3)


FIGURES = {measure.__name__: measure for measure in (layers, samples, start_up)}


@click.command(help=__doc__)
@click.option("--target", default=U55.target, show_default=True)
@harness.choices("figure", FIGURES)
@harness.outputs
def main(target, figures, json_file, markdown_file):
    rows = ((target, figure) for name in figures for figure in harness.attempt(name, lambda n=name: FIGURES[n](target)))
    harness.publish(rows, json_file, markdown_file)


if __name__ == "__main__":
    main()
