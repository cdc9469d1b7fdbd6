"""A user's data as batches of the model's own shapes and types, read again on each pass."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from requant.data.files.fitting import Inputs, Slot, as_rows, bind, convert
from requant.data.files.source import Source
from requant.errors import DataError
from requant.numerics.encoding import Array


@dataclass(frozen=True)
class Batch:
    arrays: dict[str, Array]
    rows: int  # Those of the first input that are the user's. A last batch is filled with copies of its last row.
    labels: list[Any]  # One for each of those rows; None where the data gives none.


@dataclass(frozen=True)
class Dataset:
    source: Source
    inputs: Inputs  # With a slot for each input that the data gives.
    independent_rows: bool = True  # Whether a last batch may be filled up.

    def __iter__(self) -> Iterator[Batch]:
        return islice(self._batches(), self.source.reading.limit)

    def _batches(self) -> Iterator[Batch]:
        slots = self.inputs.slots.items()
        reading, (first, lead) = self.source.array_reading, next(iter(slots))
        waiting: dict[str, list[Array]] = {name: [] for name, _ in slots}
        labels: list[Any] = []
        listed = self.source.listed_labels if isinstance(self.source.listed_labels, list) else None
        count = 0

        def take() -> Batch:
            rows = len(waiting[first])
            batch = Batch({name: _filled(waiting[name], slot) for name, slot in slots}, rows, labels.copy())
            for queue in (*waiting.values(), labels):
                queue.clear()
            return batch

        for record in self.source.records(self.inputs):
            bound, own_labels = bind(record, self.inputs, reading)
            if missing := [name for name, _ in slots if name not in bound]:
                raise DataError(f"{record.where} lacks {missing[0]}, which the first sample has.")
            stacks = {name: as_rows(bound[name], name, slot, reading, record.where) for name, slot in slots}
            length = len(stacks[first])
            if any(len(stacks[name]) * lead.rows != length * slot.rows for name, slot in slots):
                counts = ", ".join(f"{len(stack)} for {name}" for name, stack in stacks.items())
                raise DataError(f"{record.where} holds unequal numbers of samples: {counts}.")
            row_labels = _spread(own_labels, length) if listed is None else listed[count : count + length]
            for index in range(length):
                where = f"{record.where}, sample {index}" if length > 1 else record.where
                for name, slot in slots:
                    # Inputs whose first axes differ advance in proportion.
                    rows = stacks[name][index * slot.rows // lead.rows : (index + 1) * slot.rows // lead.rows]
                    waiting[name].extend(convert(rows, name, slot, reading, where))
                labels.extend(row_labels[index : index + 1] or [None])
                if len(waiting[first]) == lead.rows:
                    yield take()
            count += length

        if not count:
            raise DataError(f"{self.source.path} holds no samples.")
        if listed is not None and len(listed) != count:
            raise DataError(f"{self.source.labels_file} has {len(listed)} labels for {count} samples.")
        if waiting[first]:
            if not self.independent_rows or len({slot.rows for _, slot in slots}) > 1:
                raise DataError(f"{self.source.path} ends inside a sample: {first} takes {lead.rows} rows at a time.")
            warnings.warn(
                f"The model takes {lead.rows} rows at a time, "
                f"so the last of {self.source.path} is repeated to fill a batch.",
                stacklevel=1,
            )
            yield take()


def _filled(rows: list[Array], slot: Slot) -> Array:
    return np.stack(rows + rows[-1:] * (slot.rows - len(rows))).reshape(slot.shape)


def _spread(labels: Array | None, rows: int) -> list[Any]:
    """One label for each row. Labels that do not match the rows count as none: only scoring needs them."""
    if labels is None:
        return []
    if labels.ndim == 0:
        return [labels] * rows
    return list(labels) if len(labels) == rows else [labels] * (rows == 1)
