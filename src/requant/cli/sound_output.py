"""A program's frames as sound files, one for each file that went in."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

from requant.cli.program import Program
from requant.cli.sound_steps import check_pcm
from requant.data.files.dataset import Dataset
from requant.data.files.frames import Layout, full_scale
from requant.data.files.sound import SUFFIXES, Sound, encoded, from_pcm
from requant.data.files.source import Source
from requant.errors import Error
from requant.manifest import Fixed, Joined, Tensor, ports_of
from requant.numerics.encoding import Array
from requant.progress import bar
from requant.runtime.convert import from_model


def destinations(output: Path, source: Source) -> dict[Path, Path]:
    """Where each file's result goes. `output` is a sound file, or else a folder."""
    if source.kind != "sounds":
        raise Error(f"{source.path} holds {source.kind}, which have no rate to write {output} at. Write to .npz.")
    if output.suffix.lower() in SUFFIXES:
        if source.files[1:]:
            raise Error(
                f"{source.path} holds {len(source.files)} files, and {output} can be the result of one. "
                f"Write to a folder, such as {output.with_suffix('')}/."
            )
        return {source.files[0]: output}
    if source.path.is_dir() and output.resolve().is_relative_to(source.path.resolve()):
        raise Error(f"{output} lies in {source.path}, and its results would mix with the data. Choose another folder.")
    root = source.path if source.path.is_dir() else source.path.parent
    return {file: output / file.relative_to(root) for file in source.files}


class SoundOutput:
    """The first output that is not state, and has as many samples as the frame that went in."""

    def __init__(self, program: Program, dataset: Dataset) -> None:
        self._program, self._dataset, self._sounds = program, dataset, dataset.source.sounds
        self._slot = next(iter(dataset.inputs.slots.values()))
        frame, manifest = self._sounds.layout(self._slot), program.manifest
        carried = {state.output for state in manifest.state}
        leaves = [x for x in manifest.outputs if not isinstance(x, Fixed) and _file_name(x) not in carried]
        if not (found := [(leaf, layout) for leaf in leaves if (layout := self._layout_of(leaf, frame))]):
            shapes = ", ".join(f"{leaf.label} {list(leaf.shape)}" for leaf in leaves)
            raise Error(
                f"The program takes {frame.length:,} samples at a time, and no output gives as many: {shapes}. "
                "Write to .npz instead."
            )
        self.leaf, self._layout = found[0]
        if others := [leaf.label for leaf in leaves if leaf is not self.leaf]:
            warnings.warn(f"Writing {self.leaf.label}, and not {', '.join(others)}. An .npz holds all.", stacklevel=1)
        for port in ports_of(self.leaf) if program.raw else ():
            check_pcm(port, dataset.source)
        takes_pcm = np.dtype(self._slot.dtype).kind != "f" and not self._slot.encoding
        if takes_pcm and self.leaf.is_real and not program.raw and not self._sounds.reading.full_scale:
            raise Error(
                f"The program takes PCM and returns {self.leaf.label} as real numbers, whose full scale is not known. "
                "Give --full-scale 1 or --full-scale 32768."
            )

    def _layout_of(self, leaf: Tensor | Joined, frame: Layout) -> Layout | None:
        if self._program.raw and isinstance(leaf, Joined):
            return None
        sizes = leaf.file_shape if self._program.raw and isinstance(leaf, Tensor) else leaf.shape
        # A free axis is the batch if it comes first, and else the time.
        free = [self._slot.rows if frame.batched else frame.length, *[frame.length] * len(sizes)]
        shape = tuple(size if isinstance(size, int) else free[axis] for axis, size in enumerate(sizes))
        if self._slot.rows > 1:
            if shape[:1] != (self._slot.rows,):
                return None
            shape = (1, *shape[1:])
        if frame.length not in shape or math.prod(shape) == 0:
            return None
        layout = Layout(shape, max(axis for axis, size in enumerate(shape) if size == frame.length), frame.batched)
        return layout if layout.holds_sound else None

    def files(self, paths: dict[Path, Path]) -> Iterator[tuple[Path, Sound, bytes]]:
        """Each result's path, its sound and its file's contents, as soon as it is complete."""
        for file, frames in groupby(self._frames(), key=lambda frame: frame[0]):
            sound = Sound(np.concatenate([samples for _, samples in frames], 1), self._sounds.rate)
            scale = self._sounds.reading.full_scale or 1
            if scale > 256 and 0 < np.abs(sound.samples).max() * scale <= 2:
                warnings.warn(
                    f"{paths[file]} is all but silent: {self.leaf.label} was divided by the --full-scale, {scale:g}. "
                    "If the model returns -1 to 1, write to .npz, or compile it for an int16 input.",
                    stacklevel=1,
                )
            yield paths[file], sound, encoded(sound, paths[file], self._sounds.headers[file].subtype)

    def _frames(self) -> Iterator[tuple[Path, Array]]:
        program, leaf, reading = self._program, self.leaf, self._sounds.reading
        for batch in bar(self._dataset, "Running"):
            outputs = program.step(batch)
            values = outputs[str(_file_name(leaf))] if program.raw else from_model(leaf, outputs[leaf.label])
            if values.dtype.kind == "f":
                values = values / np.float32(reading.full_scale or 1)
            else:
                values = from_pcm(values, full_scale(values.dtype.name, reading, leaf.label))
            size = math.prod(self._layout.shape)
            if values.size not in (size * batch.rows, size * self._slot.rows):
                raise Error(f"{leaf.label} is {list(values.shape)}, which is not a frame of sound. Write to .npz.")
            for span, frame in zip(batch.spans, values.reshape(-1, size), strict=False):
                yield span.file, self._layout.samples(frame)[:, : span.length]


def _file_name(leaf: Tensor | Joined) -> str | None:
    """State and raw sound are never joined from parts."""
    return leaf.name if isinstance(leaf, Tensor) else leaf.label
