"""What a compile costs: CPU time beside ExecuTorch's in the same run, and peak memory in a fresh process."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import psutil
import torch
from torch.utils._pytree import tree_map

import requant
from benchmarks.chips import Chip
from benchmarks.harness import Figure
from benchmarks.oracles import Estimate
from benchmarks.peers.shared import cpu_seconds, small_model
from benchmarks.subjects import Subject


@dataclass(frozen=True)
class Peer:
    seconds: float
    cycles: int | None  # None where the program is in several parts.
    finished: bool

    @property
    def name(self) -> str:
        return "ExecuTorch" if self.finished else "ExecuTorch, stopped unfinished"


def timed(work: Callable[[], object]) -> float:
    start = cpu_seconds()
    work()
    return cpu_seconds() - start


@contextmanager
def handed_over(subject: Subject) -> Iterator[tuple[Path, float]]:
    """A folder from which another process reads the model and its samples, and the seconds that the export took."""
    model, sample = subject.model, subject.calibration[0]
    start = time.process_time()
    if isinstance(model, torch.nn.Module):
        model = torch.export.export(model, *(((), sample) if isinstance(sample, dict) else (sample,)))
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as scratch:
        torch.export.save(model, Path(scratch) / "model.pt2")
        torch.save(subject.calibration, Path(scratch) / "samples.pt")
        yield Path(scratch), seconds


def warm_up(chip: Chip) -> None:
    requant.compile(*small_model(), **chip.options, precision="a8w8", effort="fast")


def executorch(subject: Subject, chip: Chip, patience: float = 0) -> Peer | None:
    """Run the peer, if its environment was given, for at most `patience` CPU seconds if that is not 0.

    Its time includes the first export, which is made here.
    """
    if subject.executorch and chip not in subject.cache:
        warm_up(chip)
        with handed_over(subject) as (folder, export_seconds):
            settings = [str(patience), chip.target, chip.system_config, chip.memory_mode, *chip.arena_flags]
            command = [subject.executorch / "bin" / "python", "-m", "benchmarks.peers.executorch_arm", folder]
            environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
            done = subprocess.run([*command, *settings], capture_output=True, text=True, env=environment)
            if done.returncode:
                print(f"ExecuTorch failed on {subject.name}:\n{done.stderr[-2000:]}", file=sys.stderr)
                return subject.cache.setdefault(chip, None)
            result = json.loads((folder / "result.json").read_text())
            cycles = Estimate.read(folder / "vela").cycles if result["whole"] else None
            subject.cache[chip] = Peer(export_seconds + result["seconds"], cycles, result["finished"])
    return subject.cache.get(chip)


def compile_time(subject: Subject, chip: Chip, ratio: float | None) -> Figure:
    """From the model to the vendor's program, after imports and one small compile, child processes included."""
    warm_up(chip)
    seconds = timed(lambda: subject.compile(**chip.options, precision="a8w8"))
    # On a transformer the peer takes up to a quarter of an hour. Once the bound is clearly met, the rest says little.
    peer = executorch(subject, chip, max(1.15 * seconds / ratio, 90) if ratio else 0)
    return Figure.against(f"compile, {chip.name}, CPU s", seconds, peer and peer.seconds, peer and peer.name, ratio)


def peak_mib(subject: Subject, count: int, **settings: str) -> float:
    """The most memory that a fresh process holds while it compiles from a generator of `count` samples."""
    fresh = multiprocessing.get_context("spawn")
    with handed_over(subject) as (folder, _), ProcessPoolExecutor(1, fresh) as pool:
        return pool.submit(_compile_streamed, folder, count, settings).result()


def _compile_streamed(folder: Path, count: int, settings: dict[str, str]) -> float:
    samples = torch.load(folder / "samples.pt")
    stream = (tree_map(torch.clone, sample) for sample in islice(cycle(samples), count))
    requant.compile(folder / "model.pt2", stream, effort="fast", **settings)
    return own_peak_mib()


def own_peak_mib() -> float:
    """Linux only. `ru_maxrss` would start from the parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextmanager
def memory_with_children() -> Iterator[list[float]]:
    """The MiB that this process and its children hold together, four times a second."""
    me, held, done = psutil.Process(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            with suppress(psutil.NoSuchProcess):
                held.append(sum(x.memory_info().rss for x in (me, *me.children(recursive=True))) / 2**20)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield held
    finally:
        done.set()
