"""Arm's own tools, run on a saved folder with nothing from requant but its manifest."""

import csv
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from tosa_tools import tosa_reference_model, tosa_serializer

from benchmarks.chips import Chip


@dataclass(frozen=True)
class Estimate:
    cycles: int
    sram_kib: float
    flash_kib: float

    @classmethod
    def read(cls, folder: Path) -> "Estimate":
        (summary,) = folder.rglob("*_summary_*.csv")
        (row,) = csv.DictReader(summary.read_text().splitlines())
        memory = (float(row[f"{area}_memory_used"]) for area in ("sram", "off_chip_flash"))
        return cls(round(float(row["cycles_total"])), *memory)


def vela(folder: Path, chip: Chip) -> Estimate:
    """Vela's figures with default scheduling. It fails on a TOSA file that is not wholly on the NPU."""
    return _run_vela(folder / "model.tosa", chip, "raw")[0]


@cache
def vela_on_tflite(file: Path, chip: Chip) -> tuple[Estimate, bool]:
    """With whether the file is wholly on the NPU."""
    estimate, printed = _run_vela(file, chip, "tflite")
    return estimate, "CPU operators = 0 " in printed


def _run_vela(file: Path, chip: Chip, output_format: str) -> tuple[Estimate, str]:
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "accelerator-config": chip.target,
            "config": "Arm/vela.ini",
            "system-config": chip.system_config,
            "memory-mode": chip.memory_mode,
            "output-format": output_format,
            "output-dir": scratch,
        }
        flags = [f"--{name}={value}" for name, value in settings.items()] + chip.arena_flags
        command = [sys.executable, "-m", "ethosu.vela", file, *flags]
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
        return Estimate.read(Path(scratch)), done.stdout


def read_manifest(folder: Path) -> dict:
    return json.loads((folder / "manifest.json").read_text("utf-8"))


class Reference:
    """A saved TOSA program on Arm's reference model. State carries over from call to call."""

    def __init__(self, folder: Path, file: str = "model.tosa") -> None:
        self.manifest = read_manifest(folder)
        self.file = (folder / file).read_bytes()
        reader = tosa_serializer.TosaSerializer("")
        reader.deserializeFlatbuffer(self.file)
        block = reader.regions[0].basicBlocks[0]
        self.input_names, self.output_names = list(block.inputs), list(block.outputs)
        self.operators = Counter(tosa_serializer.Op(operator.op).name for operator in block.operators)
        self.state = {entry["input"]: start(entry) for entry in self.manifest["state"]}

    def __call__(self, leaves: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The file's integer outputs, by name, for the leaves of the model's arguments."""
        entries = zip(self.manifest["inputs"], leaves, strict=True)
        inputs = self.state | {entry["name"]: integers(entry, leaf) for entry, leaf in entries if entry["name"]}
        lines = [(entry, line) for entry in self.manifest["state"] for line in entry.get("lines", ())]
        whole = {entry["input"]: in_model_order(entry, inputs[entry["input"]]) for entry, _ in lines}
        views = [(line, frames_of(line, whole[entry["input"]])) for entry, line in lines]
        inputs |= {line["input"]: view.take(line["reads"], line["axis"]) for line, view in views if line["input"]}
        outputs = self.run(inputs)
        for line, view in views:
            if line["output"]:
                joined = np.concatenate([view, outputs[line["output"]]], line["axis"])
                view[...] = np.delete(joined, range(line["writes"]), line["axis"])
        for entry, _ in lines:
            outputs[entry["output"]] = whole[entry["input"]].transpose(axes(entry))
        self.state = {entry["input"]: outputs[entry["output"]] for entry in self.manifest["state"]}
        return outputs

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From the file's own tensors to its own, by name."""
        # TOSA's integers carry no sign.
        arrays = [inputs[name].astype(f"i{inputs[name].itemsize}", order="C") for name in self.input_names]
        results, status = tosa_reference_model.run(self.file, arrays, tosa_level="EIGHTK")
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise RuntimeError(f"The reference model's status is {status.name}.")
        return dict(zip(self.output_names, results, strict=True))

    def differences(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> int:
        """How many elements of `outputs` stand for other integers than the reference model gives for `inputs`."""
        expected = self(inputs)
        return sum(
            int(np.count_nonzero(integers(entry, part).ravel() != expected[entry["name"]].ravel()))
            for entry, part in parts(self.manifest["outputs"], outputs)
        )


def axes(entry: dict) -> Sequence[int]:
    return entry["permutation"] or range(len(entry["shape"]))


def start(state: dict) -> np.ndarray:
    return np.resize(np.array(state["initial"], state["dtype"]), [state["shape"][axis] for axis in axes(state)])


def in_model_order(state: dict, held: np.ndarray) -> np.ndarray:
    return np.array(held.transpose(np.argsort(axes(state))), order="C")


def frames_of(line: dict, whole: np.ndarray) -> np.ndarray:
    """A delay line, as a view of its state."""
    strides = [stride * whole.itemsize for stride in line["strides"]]
    return np.ndarray(line["shape"], whole.dtype, whole, line["offset"] * whole.itemsize, strides)


def parts(entries: Sequence[dict], leaves: Sequence[np.ndarray]) -> list[tuple[dict, np.ndarray]]:
    """Each tensor of the file, with its share of the model's outputs."""
    pairs = []
    for entry, leaf in zip(entries, leaves, strict=True):
        if entry.get("parts"):
            ends = np.cumsum([part["shape"][entry["axis"]] for part in entry["parts"]])
            joined = leaf.take(np.argsort(entry["order"]), entry["axis"]) if "order" in entry else leaf
            pairs += zip(entry["parts"], np.split(joined, ends[:-1], entry["axis"]), strict=True)
        else:
            pairs.append((entry, leaf))
    return pairs


def integers(entry: dict, real: np.ndarray) -> np.ndarray:
    """A tensor as the file holds it."""
    if entry.get("mean"):
        along = (-1,) + (1,) * (real.ndim - 1 - (entry["channel_axis"] or 0))
        real = real * np.reshape(entry["std"], along) + np.reshape(entry["mean"], along)
    if entry["scale"] is not None:
        limits = np.iinfo(entry["dtype"])
        steps = np.rint(real.astype(np.float32) / np.float32(entry["scale"]))
        real = np.clip(steps + entry["zero_point"], limits.min, limits.max)
    return np.asarray(real, entry["dtype"]).transpose(entry["permutation"] or range(real.ndim))
