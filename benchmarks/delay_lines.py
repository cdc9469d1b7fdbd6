"""Streaming models with their delay lines in rings, against the same compile with the shift left on the NPU.

ZOO is as for benchmarks.zoo. Without it, only the TCN is measured.
"""

import importlib
import re
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import click
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

import requant
from benchmarks import chips, harness
from benchmarks.harness import Figure
from requant.runtime.convert import to_file
from requant.targets.ethos_u.target import EthosU
from tests.support.firmware import CountingCopies

CHANNELS, TAPS, DILATIONS, FRAMES = 32, 3, (1, 4, 16, 64, 256), 1200
FRAME_BYTES = 2 * CHANNELS
FILES = {"mww_okay_nabu_int8.tflite": (chips.U55, chips.U85_TINY), "gtcrn_stream.onnx": (chips.U85,)}
CALIBRATION = 12
BEFORE = "shifted on the NPU"
RUN = 8  # So many random bytes in a row do not repeat by chance.


class Block(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.conv = nn.Conv1d(CHANNELS, CHANNELS, TAPS, dilation=dilation)
        self.register_buffer("history", torch.zeros(1, CHANNELS, (TAPS - 1) * dilation))

    def forward(self, x):
        window = torch.cat([self.history, x], 2)
        self.history.copy_(window[:, :, 1:])
        return x + self.conv(window).relu()


def with_and_without(compile):
    with mock.patch.object(EthosU, "keeps_delay_lines", False):
        before = compile()
    return compile(), before


def history_written(compiled):
    """How many bytes of random state turn up again in the file's outputs."""
    runner, random = compiled.runner, np.random.default_rng(0)
    (graph,), states = runner.manifest.graphs, runner.manifest.state
    feed = {x.name: random.integers(-100, 100, (1, *x.file_shape)).astype(x.dtype) for x in graph.inputs}
    outputs = runner.target.open(graph.file, runner.files, "simulator")(feed)

    def runs(array):
        data = np.frombuffer(array.tobytes().ljust(RUN), np.uint8)
        return np.ascontiguousarray(sliding_window_view(data, RUN)).view(np.uint64).ravel()

    old = {x.input for x in states} | {line.input for x in states for line in x.lines}
    history = np.concatenate([runs(array) for name, array in feed.items() if name in old])
    return sum(np.count_nonzero(np.convolve(np.isin(runs(y), history), np.ones(RUN))) for y in outputs.values())


def compared(compiled, before, chip):
    yield Figure.against(f"cycles, {chip.name}", compiled.report.cycles, before.report.cycles, BEFORE, 1)
    name = f"history that the NPU writes, {chip.name}, bytes"
    yield Figure(name, history_written(compiled), at_most=0, baseline=history_written(before), baseline_name=BEFORE)
    yield Figure.against(
        f"SRAM, {chip.name}, bytes", compiled.report.sram_bytes, before.report.sram_bytes, BEFORE, None
    )
    yield Figure(f"state that the CPU copies in a call, {chip.name}, bytes", compiled.report.state.copied_bytes)


def tcn():
    frames = list(torch.randn(FRAMES, 1, CHANNELS, 1, generator=torch.Generator().manual_seed(0)))

    def compile(dilations):
        torch.manual_seed(0)
        model = nn.Sequential(*map(Block, dilations)).eval()
        return requant.compile(model, frames[:64], **chips.U55.options, precision="a16w8", effort="fast")

    compiled, before = with_and_without(partial(compile, DILATIONS))
    yield from compared(compiled, before, chips.U55)
    dense = compile([1] * len(DILATIONS)).report.cycles
    yield Figure.against("cycles against dilation 1, U55", compiled.report.cycles, dense, "dilation 1", 1.2)

    with tempfile.TemporaryDirectory() as scratch:
        compiled.save(folder := Path(scratch, "out"), formats=["c"])
        sizes = re.findall(r"#define MODEL_(?:ARENA|FAST_ARENA|STATE)_SIZE (\d+)", (folder / "model.h").read_text())
        board = CountingCopies(folder, Path(scratch))
    history = FRAME_BYTES * (TAPS - 1) * sum(DILATIONS)
    yield Figure.against("arena and state in C, bytes", sum(map(int, sizes)), history, "the history", 1.3)
    wrong = copied = 0
    for frame in frames:
        codes = to_file(compiled.runner.manifest.tensors[0], frame.numpy()[None])[0]
        wrong += np.count_nonzero(board(None, [codes])[0] != compiled.run(codes, raw=True).numpy())
        copied = max(copied, board.copied)
    yield Figure(f"the C's values unlike the simulator's, over {FRAMES:,} frames", wrong, at_most=0)
    least = FRAME_BYTES * TAPS * len(DILATIONS)
    yield Figure.against("the C's copies in a call, bytes", copied, least, "the taps and the new frames", 1)


def from_file(model, chip):
    options = {**chip.options, "state": model.state or None}
    if samples := model.calibration and model.calibration[:CALIBRATION]:
        options |= {"precision": "a16w8", "effort": "fast"}
    yield from compared(*with_and_without(partial(requant.compile, model.path, samples, **options)), chip)


def rows(zoo, names):
    for name in (name for name in ("tcn", *(FILES if zoo else ())) if name.startswith(names or "")):
        measures = [tcn] if name == "tcn" else [partial(from_file, zoo.load(name), chip) for chip in FILES[name]]
        yield from ((name, figure) for measure in measures for figure in harness.attempt(name, measure))


@click.command(help=__doc__)
@click.argument("folder", metavar="[ZOO]", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--model", "names", multiple=True, help="Only the models whose names start so. Repeatable.")
@harness.outputs
def main(folder, names, json_file, markdown_file):
    warnings.simplefilter("ignore")
    sys.path[:0] = [str(folder), str(folder.parent / "workloads")] if folder else []
    harness.publish(rows(folder and importlib.import_module("zoo"), names), json_file, markdown_file)


if __name__ == "__main__":
    main()
