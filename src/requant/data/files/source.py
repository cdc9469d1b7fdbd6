"""The records that one file or folder holds, whatever its kind."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from requant.data.files import arrays, pictures, texts
from requant.data.files.fitting import Inputs, Slot
from requant.data.files.hub import Preprocessors
from requant.data.files.labels import labels_from_file
from requant.data.files.listing import Kind, data_files
from requant.data.files.reading import LABEL_NAMES, Reading, Record, show_shape
from requant.errors import DataError
from requant.numerics.encoding import Array

DEFAULT_TOKENS = 128
# The flags that only some kinds of data take.
FLAGS: dict[Kind, set[str]] = {
    "arrays": {"columns", "layout", "mean", "std", "pixel_range"},
    "pictures": {"resize", "mean", "std", "pixel_range"},
    "texts": {"columns", "max_length", "header", "delimiter"},
}


class Source:
    """The files of one DATA argument."""

    def __init__(self, path: Path, reading: Reading, preprocessors: Preprocessors | None = None) -> None:
        self.path, self.reading, self._preprocessors = path, reading, preprocessors
        self.labels_file = Path(reading.labels) if reading.labels and Path(reading.labels).is_file() else None
        self.kind, self.files = data_files(path, self.labels_file)

    def given(self, kind: Kind) -> dict[str, Any]:
        """The flags for that kind of data that are set."""
        return {flag: value for flag in FLAGS[kind] if (value := getattr(self.reading, flag)) not in (None, ())}

    @cached_property
    def listed_labels(self) -> list[Any] | dict[Path, str] | None:
        return labels_from_file(self.labels_file, self.reading, self.files) if self.labels_file else None

    @property
    def by_image_processor(self) -> bool:
        return self._preprocessors is not None and not self.given("pictures")

    @property
    def unused_flags(self) -> set[str]:
        return {flag for kind in FLAGS for flag in self.given(kind)} - FLAGS[self.kind]

    @property
    def array_reading(self) -> Reading:
        """What is left to do once the records are read."""
        return self.reading if self.kind == "arrays" else Reading()

    def records(self, inputs: Inputs, channels: int = 3) -> Iterator[Record]:
        """`channels` is for pictures, while the model's shape is not known."""
        slot = next(iter(inputs.slots.values()), None)
        if self.kind == "texts":
            yield from self._tokens(inputs, slot)
        elif self.kind == "pictures":
            for file in self.files:
                yield Record(str(file), {0: self._picture(file, slot, channels)}, self._class_of(file))
        elif self._one_file_for_each_input(inputs):
            yield Record(str(self.path), {f.stem: arrays.as_array(arrays.load(f), str(f)) for f in self.files})
        else:
            for file in self.files:
                for record in arrays.records(file):
                    yield replace(record, labels=self._class_of(file))

    def _one_file_for_each_input(self, inputs: Inputs) -> bool:
        """Such as input_ids.npy and mask.npy, or images.npy and labels.npy."""
        stems = [file.stem for file in self.files if file.suffix.lower() == ".npy" and file.parent == self.path]
        data = {stem for stem in stems if stem.casefold() not in LABEL_NAMES}
        return len(stems) == len(self.files) > 1 and (len(data) == 1 or data <= {*inputs.names, *self.reading.columns})

    def _class_of(self, file: Path) -> Array | None:
        if isinstance(self.listed_labels, dict):
            return np.array(self.listed_labels[file])
        folders = file.relative_to(self.path).parts[:-1]
        return np.array(folders[0]) if folders else None

    def _picture(self, file: Path, slot: Slot | None, channels: int) -> Array:
        if self._preprocessors and self.by_image_processor:
            processed = self._preprocessors.image_processor(images=pictures.open_picture(file), return_tensors="np")
            return np.asarray(processed["pixel_values"])
        size, last = None, slot is not None and slot.channel_axis == -1
        if slot is not None:
            if len(slot.shape) != 4 or slot.shape[slot.channel_axis] not in pictures.MODES:
                raise DataError(f"{self.path} holds pictures, but the model takes {show_shape(slot.shape)}. Use .npy.")
            channels, size = slot.shape[slot.channel_axis], slot.shape[1:3] if last else slot.shape[2:]
        values = pictures.pixels(file, channels, size, self.reading.resize)
        if slot is None or slot.dtype != "uint8" or self.given("pictures").keys() - {"resize"}:
            values = pictures.normalize(values, self.reading, 1, str(file))
        return values.transpose(0, 2, 3, 1) if last else values

    def _tokens(self, inputs: Inputs, slot: Slot | None) -> Iterator[Record]:
        if self._preprocessors is None:
            raise DataError(
                f"{self.path} is text, which needs a tokenizer: give --preprocessor with a Hugging Face id or folder. "
                "Save numbers as .npy."
            )
        tokenizer = self._preprocessors.tokenizer
        length = self.reading.max_length or (
            slot.shape[-1] if slot else min(DEFAULT_TOKENS, tokenizer.model_max_length)
        )
        if slot and length != slot.shape[-1]:
            raise DataError(f"The model takes {slot.shape[-1]} tokens, not {length}. Leave --max-length out.")
        for file in self.files:
            for passage in texts.passages(file, self.reading):
                tokens = tokenizer(*passage.texts, padding="max_length", truncation=True, max_length=length)
                fields: dict[str | int, Array]
                if "input_ids" in inputs.names:
                    fields = {name: np.array([tokens[name]]) for name in inputs.names if name in tokens}
                else:
                    order = ("input_ids", "attention_mask", "token_type_ids")[: max(len(inputs.required), 1)]
                    fields = dict(enumerate(np.array([tokens[name]]) for name in order if name in tokens))
                label = self._class_of(file) if passage.label is None else np.array(passage.label)
                yield Record(f"{file}, line {passage.line}", fields, label)
