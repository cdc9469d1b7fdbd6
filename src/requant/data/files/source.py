"""The records that one file or folder holds, whatever its kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from requant.data.files import arrays, pictures, texts
from requant.data.files.fitting import Inputs, Slot
from requant.data.files.frames import Layout, Sounds
from requant.data.files.hub import Preprocessors, Tokenizer
from requant.data.files.labels import labels_from_file
from requant.data.files.listing import Kind, check_no_annotations, data_files
from requant.data.files.reading import LABEL_NAMES, Reading, Record, Span
from requant.errors import DataError
from requant.numerics.encoding import Array

# The flags that only some kinds of data take.
FLAGS: dict[Kind, set[str]] = {
    "arrays": {"columns", "layout", "mean", "std", "pixel_range"},
    "pictures": {"resize", "mean", "std", "pixel_range"},
    "sounds": {"sample_rate", "mono", "full_scale"},
    "texts": {"columns", "max_length", "header", "delimiter"},
}
Part = tuple[Path, Callable[[], Record]]  # All but arrays are decoded only once their record is asked for.


class Source:
    """The files of one DATA argument."""

    def __init__(self, path: Path, reading: Reading, preprocessors: Preprocessors | None = None) -> None:
        self.path, self.reading, self.preprocessors = path, reading, preprocessors
        self.labels_file = Path(reading.labels) if reading.labels and Path(reading.labels).is_file() else None
        self.kind, self.files = data_files(path, self.labels_file)

    def given(self, kind: Kind) -> dict[str, Any]:
        """The flags for that kind of data that are set."""
        return {flag: value for flag in FLAGS[kind] if (value := getattr(self.reading, flag)) not in (None, ())}

    @cached_property
    def listed_labels(self) -> list[Any] | dict[Path, str] | None:
        labels = labels_from_file(self.labels_file, self.reading, self.files) if self.labels_file else None
        if self.kind == "sounds" and isinstance(labels, list) and len(labels) == len(self.files):
            return dict(zip(self.files, labels, strict=True))
        return labels

    @cached_property
    def sounds(self) -> Sounds:
        extractor = self.preprocessors.feature_extractor if self.preprocessors and self.by_feature_extractor else None
        return Sounds(self.files, self.reading, extractor)

    @property
    def by_feature_extractor(self) -> bool:
        return self.preprocessors is not None and self.reading.full_scale is None

    @property
    def by_image_processor(self) -> bool:
        return self.preprocessors is not None and not self.given("pictures")

    @property
    def unused_flags(self) -> set[str]:
        for_labels = {"header", "delimiter"} if self.labels_file else set()
        return {flag for kind in FLAGS for flag in self.given(kind)} - FLAGS[self.kind] - for_labels

    @property
    def class_folders(self) -> set[str]:
        """Empty where a file gives the labels."""
        return set() if self.labels_file else {name for file in self.files for name in self._folders(file)[:1]}

    @property
    def array_reading(self) -> Reading:
        """What is left to do once the records are read."""
        return self.reading if self.kind == "arrays" else Reading()

    def parts(self, inputs: Inputs, channels: int = 3) -> Iterator[Part]:
        """`channels` is for pictures, while the model's shape is not known."""
        slot = next(iter(inputs.slots.values()), None)
        if self._one_file_for_each_input(inputs):
            fields: dict[str | int, Array] = {f.stem: arrays.as_array(arrays.load(f), str(f)) for f in self.files}
            yield self.path, partial(Record, str(self.path), fields)
            return
        check_no_annotations(self.path, self.files)
        for file in self.files:
            if self.kind == "texts":
                tokenizer = self._tokenizer()
                for passage in texts.passages(file, self.reading):
                    yield file, partial(self._tokens, file, passage, tokenizer, inputs, slot)
            elif self.kind == "sounds":
                layout = self.sounds.layout(inputs.slots.get(self.sounds.lead(inputs)))
                for span in self.sounds.spans(file, layout):
                    yield file, partial(self._frame, span, layout, inputs)
            elif self.kind == "pictures":
                yield file, partial(self._picture, file, slot, channels)
            else:
                for record in arrays.records(file):
                    yield file, partial(Record, record.where, record.arrays, self._class_of(file))

    def _one_file_for_each_input(self, inputs: Inputs) -> bool:
        """Such as input_ids.npy and mask.npy, or images.npy and labels.npy."""
        stems = [file.stem for file in self.files if file.suffix.lower() == ".npy" and file.parent == self.path]
        data = {stem for stem in stems if stem.casefold() not in LABEL_NAMES}
        known = {*inputs.names, *map(inputs.name_of, self.reading.columns)}
        return len(stems) == len(self.files) > 1 and (len(data) == 1 or set(map(inputs.name_of, data)) <= known)

    def _class_of(self, file: Path) -> Array | None:
        if isinstance(self.listed_labels, dict):
            return np.array(self.listed_labels[file])
        return np.array(folders[0]) if (folders := self._folders(file)) else None

    def _folders(self, file: Path) -> tuple[str, ...]:
        return file.relative_to(self.path).parts[:-1]

    def _frame(self, span: Span, layout: Layout, inputs: Inputs) -> Record:
        return Record(str(span.file), self.sounds.arrays(span, layout, inputs), self._class_of(span.file), span=span)

    def _picture(self, file: Path, slot: Slot | None, channels: int) -> Record:
        pixels = self._processed(file) if self.by_image_processor else self._pixels(file, slot, channels)
        return Record(str(file), {0: pixels}, self._class_of(file))

    def _processed(self, file: Path) -> Array:
        assert self.preprocessors is not None
        picture = pictures.open_picture(file)
        if picture.white != 255:
            raise DataError(
                f"{file} has more than 8 bits, which a Hugging Face image processor would drop. "
                "Give --resize, --mean and --std in its place."
            )
        processor = self.preprocessors.image_processor
        return np.asarray(processor(images=Image.fromarray(picture.pixels), return_tensors="np")["pixel_values"])

    def _pixels(self, file: Path, slot: Slot | None, channels: int) -> Array:
        size, last = None, slot is not None and slot.channel_axis == -1
        if slot is not None:
            if len(slot.shape) != 4 or slot.shape[slot.channel_axis] not in pictures.MODES:
                raise DataError(f"{self.path} holds pictures, but the model takes {list(slot.shape)}. Use .npy.")
            channels, size = slot.shape[slot.channel_axis], slot.shape[1:3] if last else slot.shape[2:]
        picture = pictures.open_picture(file, channels)
        values = pictures.fitted(picture, size, self.reading.resize, str(file))
        integers = np.iinfo(slot.dtype) if slot is not None and np.dtype(slot.dtype).kind in "iu" else None
        coded = slot is not None and slot.encoding is not None
        if integers is None or (coded and integers.bits > 8) or self.given("pictures").keys() - {"resize"}:
            values = pictures.normalize(values, self.reading, 1, str(file), picture.white)
            values = np.rint(values) if integers and self.reading.pixel_range and not coded else values
        elif integers.bits == 8 and picture.white > 255:
            raise DataError(
                f"{file} has more than 8 bits, and the model takes {integers.dtype}. Say what white becomes: "
                f"--pixel-range 255 scales the values down, and --pixel-range {picture.white} keeps them."
            )
        elif coded:  # A file that was calibrated on pictures gives black its lowest code, and white its highest.
            values = values.astype(np.int16) + integers.min
        return values.transpose(0, 2, 3, 1) if last else values

    def _tokenizer(self) -> Tokenizer:
        if self.preprocessors is None:
            raise DataError(
                f"{self.path} is text, which needs a tokenizer: give --preprocessor with a Hugging Face id or folder. "
                "Save numbers as .npy."
            )
        return self.preprocessors.tokenizer

    def _tokens(
        self, file: Path, passage: texts.Passage, tokenizer: Tokenizer, inputs: Inputs, slot: Slot | None
    ) -> Record:
        length = self.reading.max_length or (slot.shape[-1] if slot else tokenizer.usual_length)
        if slot and length != slot.shape[-1]:
            raise DataError(f"The model takes {slot.shape[-1]} tokens, not {length}. Leave --max-length out.")
        tokens, cut = tokenizer(passage.texts, length)
        fields: dict[str | int, Array]
        if "input_ids" in inputs.names:
            fields = {name: np.array([tokens[name]]) for name in inputs.names if name in tokens}
        else:
            # An optional mask is given too: without it the model would read the padding.
            masked = any("mask" in name.casefold() for name in inputs.names[1:2])
            order = ("input_ids", "attention_mask", "token_type_ids")[: max(len(inputs.required), 1 + masked)]
            fields = dict(enumerate(np.array([tokens[name]]) for name in order if name in tokens))
        label = self._class_of(file) if passage.label is None else np.array(passage.label)
        return Record(f"{file}, line {passage.line}", fields, label, cut)
