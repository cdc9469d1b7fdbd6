"""A user's data as batches of the model's own shapes and types, read again on each pass."""

from __future__ import annotations

import math
import random
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from requant.data.files.fitting import Inputs, Slot, as_rows, bind, convert
from requant.data.files.reading import Record, Span
from requant.data.files.source import Source
from requant.errors import DataError
from requant.numerics.encoding import Array


@dataclass(frozen=True)
class Batch:
    arrays: dict[str, Array]
    rows: int  # Those of the first input that are the user's. A last batch is filled with copies of its last row.
    labels: list[Any]  # One for each of those rows; None where the data gives none.
    restarts: bool = False  # Whether it starts a sequence other than the first.
    cut: int = 0  # How many of its rows are texts that lost their end.
    spans: tuple[Span, ...] = ()  # For sound, where each of those rows is from.
    batched: bool = True  # Whether the first axis counts the rows.

    def own(self, array: Array) -> Array:
        """Without the rows that fill the batch."""
        return array[: self.rows] if self.batched else array


@dataclass(frozen=True)
class Dataset:
    source: Source
    inputs: Inputs  # With a slot for each input that the data gives.
    independent_rows: bool = True  # Whether a last batch may be filled up.
    stateful: bool = False  # Whether the samples are steps in time.
    from_start: bool = False  # Whether a limit takes the first samples, and not some from all over the data.

    def __iter__(self) -> Iterator[Batch]:
        cut = rows = 0
        for batch in islice(self._batches(), self.source.reading.limit):
            cut, rows = cut + batch.cut, rows + batch.rows
            yield batch
        if cut:
            warnings.warn(
                f"{cut} of {rows} texts in {self.source.path} were cut to {self._lead[1].shape[-1]} tokens. "
                "Compile with a larger --max-length to keep more.",
                stacklevel=1,
            )

    @property
    def _lead(self) -> tuple[str, Slot]:
        return next(iter(self.inputs.slots.items()))

    @cached_property
    def _lengths(self) -> list[tuple[Path, int]]:
        """Each record's file and its number of rows. A picture, a text or a frame of sound is one row."""
        arrays, first = self.source.kind == "arrays", self._lead[0]
        parts = self.source.parts(self.inputs)
        return [(file, len(self._stacks(read())[0][first]) if arrays else 1) for file, read in parts]

    @cached_property
    def _chosen(self) -> set[int] | None:
        """The rows within the limit, if those are not the first. Data is often sorted by class."""
        limit, rows = self.source.reading.limit, self._lead[1].rows
        if limit is None or self.stateful or self.from_start:
            return None
        group = rows if self.source.kind == "arrays" else 1  # An array's first axis need not count samples.
        groups = math.ceil(sum(length for _, length in self._lengths) / group)
        return {pick * group + row for pick in spread(groups, limit * rows // group) for row in range(group)}

    @cached_property
    def _restarts(self) -> set[int]:
        """The rows that start a later sequence: a file or, where each file is one step, a folder."""
        if not self.stateful or len(self.source.files) == 1:
            return set()
        files: Counter[Path] = Counter()
        for file, length in self._lengths:
            files[file] += length
        recordings = self.source.kind == "sounds" or max(files.values()) > self._lead[1].rows
        sequences = groupby(files, key=lambda file: file if recordings else file.parent)
        return set(accumulate(sum(map(files.__getitem__, sequence)) for _, sequence in sequences))

    def _stacks(self, record: Record) -> tuple[dict[str, Array], Array | None]:
        slots, reading, (first, lead) = self.inputs.slots.items(), self.source.array_reading, self._lead
        bound, labels = bind(record, self.inputs, reading)
        if missing := [name for name, _ in slots if name not in bound]:
            raise DataError(f"{record.where} lacks {missing[0]}, which the first sample has.")
        stacks = {name: as_rows(bound[name], name, slot, reading, record.where) for name, slot in slots}
        if any(len(stacks[name]) * lead.rows != len(stacks[first]) * slot.rows for name, slot in slots):
            counts = ", ".join(f"{len(stack)} for {name}" for name, stack in stacks.items())
            raise DataError(f"{record.where} holds unequal numbers of samples: {counts}.")
        return stacks, labels

    def _rows(self) -> Iterator[tuple[int, dict[str, Array], Any, Record]]:
        """Each chosen row of the first input: its number, what it has of each input, its label and its record."""
        slots, reading, (first, lead) = self.inputs.slots.items(), self.source.array_reading, self._lead
        listed = self.source.listed_labels if isinstance(self.source.listed_labels, list) else None
        if listed is not None and len(listed) != (total := sum(length for _, length in self._lengths)):
            raise DataError(
                f"{self.source.labels_file} has {len(listed)} labels for {total} samples. "
                "Give one for each. If a table's first row was misread, give --header or --no-header."
            )
        chosen, count = self._chosen, 0
        for _, read in self.source.parts(self.inputs):
            if chosen is not None and self.source.kind != "arrays" and count not in chosen:
                count += 1
                continue
            stacks, own_labels = self._stacks(record := read())
            length = len(stacks[first])
            labels = _row_labels(own_labels, length) if listed is None else listed[count : count + length]
            for index in (index for index in range(length) if chosen is None or count + index in chosen):
                where = f"{record.where}, sample {index}" if length > 1 else record.where
                row = {}
                for name, slot in slots:
                    # Inputs whose first axes differ advance in proportion.
                    rows = stacks[name][index * slot.rows // lead.rows : (index + 1) * slot.rows // lead.rows]
                    row[name] = convert(rows, name, slot, reading, where)
                yield count + index, row, labels[index] if labels else None, record
            count += length
        if not count:
            raise DataError(f"{self.source.path} holds no samples.")

    def _batches(self) -> Iterator[Batch]:
        slots, (first, lead), rows = self.inputs.slots.items(), self._lead, self._rows()
        if self.stateful and self.source.kind == "sounds" and lead.rows > 1:
            raise DataError(
                f"The model has state and takes {first} as {list(lead.shape)}, which is {lead.rows} streams at once. "
                "Sound files give one at a time: compile it with a batch of 1."
            )
        while group := list(islice(rows, lead.rows)):
            numbers, arrays, labels, records = zip(*group, strict=True)
            short, fillable = len(group) < lead.rows, len({slot.rows for _, slot in slots}) == 1
            if self._restarts.intersection(numbers[1:]) or (short and not (self.independent_rows and fillable)):
                what = f"A sequence in {self.source.path}" if self._restarts else self.source.path
                raise DataError(f"{what} ends inside a sample: {first} takes {lead.rows} rows at a time.")
            if short:
                warnings.warn(
                    f"The model takes {lead.rows} rows at a time, "
                    f"so the last of {self.source.path} is repeated to fill a batch.",
                    stacklevel=1,
                )
            filled = {name: _filled([row for held in arrays for row in held[name]], slot) for name, slot in slots}
            restarts, cut = numbers[0] > 0 and numbers[0] in self._restarts, sum(record.cut for record in records)
            spans = tuple(record.span for record in records if record.span)
            yield Batch(filled, len(group), list(labels), restarts, cut, spans, lead.batched)


def spread(total: int, count: int) -> list[int]:
    """One index from each of `count` equal stretches. Its place there is random, since classes may take turns."""
    count, generator = min(count, total), random.Random(0)
    return [generator.randrange(total * i // count, total * (i + 1) // count) for i in range(count)]


def _filled(rows: list[Array], slot: Slot) -> Array:
    return np.stack(rows + rows[-1:] * (slot.rows - len(rows))).reshape(slot.shape)


def _row_labels(labels: Array | None, rows: int) -> list[Any]:
    """One label for each row. Labels that do not match the rows count as none: only scoring needs them."""
    if labels is None:
        return []
    if labels.ndim == 0:
        return [labels] * rows
    return list(labels) if len(labels) == rows else [labels] * (rows == 1)
