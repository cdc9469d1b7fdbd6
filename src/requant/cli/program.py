"""A saved program on a user's data: what `run` and `eval` share."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import requant
from requant.call import FORWARD
from requant.cli.job import open_sources, slot_of
from requant.cli.picture_steps import with_saved_steps
from requant.cli.sound_steps import check_pcm, with_saved_sound
from requant.data.files.dataset import Batch, Dataset
from requant.data.files.fitting import Inputs
from requant.data.files.shapes import settle
from requant.data.nesting import fill
from requant.errors import DataError
from requant.manifest import Fixed, Manifest, Tensor, ports_of
from requant.numerics.encoding import Array
from requant.runtime.convert import array_of, from_file, model_encoding, to_model
from requant.runtime.folder import RECIPE


@dataclass
class Stepper:
    """Calls the program or the float model on batch after batch, and feeds back state that the data leaves out."""

    manifest: Manifest
    function: Callable[[dict[str, Any]], Any]  # Takes the arguments by name.
    reset: Callable[[], None]  # Restores the buffers.
    raw: bool = False

    def __post_init__(self) -> None:
        self._start()

    def _start(self) -> None:
        passed = [state for state in self.manifest.state if state.kind == "argument"]
        entries = {entry.label: entry for entry in self.manifest.tensors}
        self._state = {
            x.input: x.start() if self.raw else to_model(entries[x.input], from_file(x, x.start()[None])[0])
            for x in passed
        }

    def __call__(self, batch: Batch) -> dict[str, Array]:
        """Each output tensor by its label; raw ones by their names in the file. Filling rows are left out."""
        manifest = self.manifest
        if batch.restarts:
            self.reset()
            self._start()

        def leaf(entry: Tensor | Fixed) -> Any:
            if isinstance(entry, Fixed):
                return entry.value
            dtype = getattr(torch, entry.dtype if self.raw else entry.model_dtype)
            value = batch.arrays.get(entry.label, self._state.get(entry.name or entry.label))
            # What is still missing is an input that the program does not read.
            shape = [int(size) for size in entry.shape] if value is None else []
            return torch.zeros(shape, dtype=dtype) if value is None else torch.tensor(value, dtype=dtype)

        leaves = [leaf(entry) for entry in manifest.inputs]
        with torch.no_grad():
            result = self.function({name: fill(nest, leaves) for name, nest in manifest.nesting.arguments.items()})
        tensors = [array_of(leaf) for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        entries = [entry for entry in manifest.outputs if not isinstance(entry, Fixed)]
        names = [str(port.name) for port in manifest.results] if self.raw else [entry.label for entry in entries]
        if len(tensors) != len(names):
            raise DataError(f"The model returns {len(tensors)} tensors, and the program {len(names)}. Check --model.")
        outputs = dict(zip(names, tensors, strict=True))

        keys = {port.name: str(port.name) if self.raw else entry.label for entry in entries for port in ports_of(entry)}
        self._state = {s.input: outputs[keys[s.output]].copy() for s in manifest.state if s.input in self._state}
        return {name: batch.own(array) if manifest.batch else array for name, array in outputs.items()}


def chosen_entry(manifest: Manifest, name: str | None) -> str:
    names = list(manifest.views)
    if name not in names and (name is not None or names[1:]):
        raise DataError(f"The program's entries are {', '.join(names)}. Choose one with --entry.")
    return name or names[0]


class Program:
    def __init__(self, folder: Path, engine: str | None, entry: str | None, raw: bool = False) -> None:
        compiled = requant.load(folder)
        if not isinstance(compiled, requant.Compiled):
            raise DataError(f"{folder} is a language model, which takes a prompt. Use `requant generate`.")
        whole = compiled.runner.manifest
        entry = chosen_entry(whole, entry)
        self.folder, self.raw, self._entry = folder, raw, compiled.entries[entry]
        self.manifest, self._files = whole.views[entry], compiled.runner.files
        self.method = whole.entries[entry].method if whole.entries else FORWARD
        self.engine = engine or compiled.report.engine
        self.step = Stepper(
            self.manifest, lambda named: self._entry.run(**named, raw=raw, engine=engine), compiled.reset, raw
        )

    @property
    def cut_at(self) -> list[str]:
        """Where the model's file was cut."""
        return list(json.loads(self._files.get(RECIPE, b"{}")).get("options", {}).get("cut_at", ()))

    def saturation(self) -> tuple[dict[str, Any], list[tuple[str, str]]]:
        """How many of each input's values lay outside its calibrated range so far: as data, and as one row."""
        counts = self._entry.saturation
        facts = {"saturation": {label: {"saturated": out, "values": seen} for label, (out, seen) in counts.items()}}
        shown = [f"{label}: {out:,} of {seen:,} ({out / seen:.2%})" for label, (out, seen) in counts.items() if seen]
        return facts, [("Saturated values", "; ".join(shown))] if shown else []

    def dataset(
        self, data: Path, preprocessor: str | None, flags: Mapping[str, Any], hub_model: str | None = None
    ) -> Dataset:
        """`hub_model` has the preprocessors, if neither the flags nor the folder say how to prepare the data."""
        (source,) = open_sources([data], preprocessor or hub_model, flags)
        assert source is not None
        tensors = self.manifest.tensors
        if self.raw and source.kind == "pictures" and any(entry.scale and not entry.mean for entry in tensors):
            raise DataError(f"{self.folder} does not take a camera's raw pixels. Leave out --raw for pictures.")
        shapes = {entry.label: entry.file_shape if self.raw else entry.shape for entry in tensors}
        if source.kind == "sounds":  # A free batch axis takes one frame.
            shapes = {name: (1, *x[1:]) if x[1:] and isinstance(x[0], str) else x for name, x in shapes.items()}
        fed_back = {state.input for state in self.manifest.state}
        required = tuple(entry.label for entry in tensors if entry.name is not None and entry.name not in fed_back)
        dtypes = {entry.label: entry.dtype if self.raw else entry.model_dtype for entry in tensors}
        static = all(isinstance(size, int) for shape in shapes.values() for size in shape)
        slots = {name: slot_of(map(int, shape), dtypes[name]) for name, shape in shapes.items()} if static else {}
        for entry in tensors if static and not self.raw else ():
            slots[entry.label] = replace(slots[entry.label], encoding=model_encoding(entry))

        def try_call(arrays: Mapping[str, Array]) -> None:
            """Free axes take their sizes from the data."""
            for name, array in arrays.items():
                pairs = zip(shapes[name], array.shape, strict=True)
                if any(size != given for size, given in pairs if isinstance(size, int)):
                    raise DataError(f"the program takes {name} as {list(shapes[name])}")

        leaves = {
            key: self.manifest.inputs[n] for key, n in self.manifest.nesting.arguments.items() if isinstance(n, int)
        }
        parameters = {key: leaf.label for key, leaf in leaves.items() if isinstance(leaf, Tensor)}
        inputs = Inputs(tuple(shapes), required, slots, parameters)
        named = bool(preprocessor)
        if source.kind != "sounds":
            source = with_saved_steps(source, inputs, self.folder, self._files, raw=self.raw, named_processor=named)
        else:
            source = with_saved_sound(source, self.folder, self._files, named_processor=named)
            for entry in tensors if self.raw else ():
                if entry.label in required:
                    check_pcm(entry, source)
        return Dataset(
            source, settle(source, inputs, try_call), self.manifest.batch is not None, bool(self.manifest.state)
        )
