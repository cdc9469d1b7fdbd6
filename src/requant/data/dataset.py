"""Samples as a graph takes them, which can be read again and again, whole or in part, in constant memory."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, count, zip_longest

import safetensors.torch

from requant.errors import DataError
from requant.ir.evaluate import Feed
from requant.reset import RESET, Reset

Sample = Feed | Reset

_HELD_EVERY, _MOST_HELD = 4, 64


class Dataset:
    """Sequences of feeds, with RESET between them. Every call of `read` gives the same ones.

    If it is `stateful`, a feed depends on those before it, so no view skips one within a sequence. The feeds of
    several `entries` differ in their names, and a view reads on until it has met them all.
    """

    def __init__(self, read: Callable[[], Iterator[Sample]], stateful: bool = False, entries: int = 1) -> None:
        self._read, self.stateful, self._entries = read, stateful, entries

    def __iter__(self) -> Iterator[Sample]:
        return self._read()

    def __len__(self) -> int:
        """The number of feeds. The first call reads them all."""
        return self._length

    def __bool__(self) -> bool:
        return any(True for _ in self.feeds())

    def feeds(self) -> Iterator[Feed]:
        return (sample for sample in self if sample is not RESET)

    def head(self, most: int) -> Dataset:
        return Dataset(partial(self._evenly, most, most), self.stateful, self._entries)

    def spread(self, most: int) -> Dataset:
        """Data is often sorted by class, so they come from all of it. It is counted only once they are read."""
        return self.head(most) if self.stateful else Dataset(lambda: self._evenly(most, max(len(self), most)))

    def split(self) -> tuple[Dataset, Dataset] | None:
        """Three quarters, and every fourth feed or sequence, which is held out. None if there are too few."""
        kept, held = (Dataset(partial(self._dealt, side), self.stateful, self._entries) for side in (False, True))
        complete = self._entries == 1 or all(len(set(map(tuple, x.feeds()))) == self._entries for x in (kept, held))
        return (kept, held) if held and complete else None

    def check_finite(self, masks: Collection[str] = ()) -> None:
        """The inputs that may be additive `masks` can hold minus infinity."""
        if not self:
            raise DataError("The calibration data is empty. Give a few dozen samples like those the model will see.")
        for index, feed in enumerate(self.feeds()):
            for name, tensor in feed.items():
                checked = tensor.clamp(min=0) if name in masks else tensor.float()
                if not checked.isfinite().all():
                    found = "NaN" if checked.isnan().any() else "infinity"
                    raise DataError(f"Calibration sample {index} holds {found} in {name}. Remove or correct it.")

    @cached_property
    def _length(self) -> int:
        return sum(1 for _ in self.feeds())

    def _evenly(self, most: int, among: int) -> Iterator[Sample]:
        index, met = 0, set[tuple[str, ...]]()
        for sample in self:
            if sample is RESET or index * most % among < most:
                yield sample
            if sample is not RESET:
                index, met = index + 1, met | {tuple(sample) if self._entries > 1 else ()}
            if index >= among and len(met) >= self._entries:
                return

    def _dealt(self, held: bool) -> Iterator[Sample]:
        unit, within = 0, False
        for sample in self:
            if (unit % _HELD_EVERY == _HELD_EVERY - 1 and unit < _HELD_EVERY * _MOST_HELD) == held:
                yield sample
            unit += (sample is RESET and within) if self.stateful else sample is not RESET
            within = sample is not RESET


class Interleaved(Dataset):
    """The samples of entries that have no state, taken in turn. A view has as many of each as it would of one."""

    def __init__(self, each: Sequence[Dataset]) -> None:
        super().__init__(lambda: (x for x in chain.from_iterable(zip_longest(*each)) if x is not None))
        self._each = each

    def head(self, most: int) -> Dataset:
        return Interleaved([own.head(most) for own in self._each])

    def spread(self, most: int) -> Dataset:
        return Interleaved([own.spread(most) for own in self._each])

    def split(self) -> tuple[Dataset, Dataset] | None:
        shares = [pair for own in self._each if (pair := own.split())]
        if len(shares) < len(self._each):
            return None
        return Interleaved([kept for kept, _ in shares]), Interleaved([held for _, held in shares])


class Spool:
    """Reads its source once, and only as far as it is asked to. Each sample goes to a nameless temporary file."""

    def __init__(self, source: Iterator[Sample]) -> None:
        self._source = source
        self._ends = [0]  # Where each sample ends in the file. A RESET takes no bytes.
        self._file = tempfile.TemporaryFile(prefix="requant-")  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def read(self) -> Iterator[Sample]:
        for index in count():
            if index + 1 < len(self._ends):
                yield self.load(index)
            elif (sample := next(self._source, None)) is not None:
                self.keep(sample)
                yield sample
            else:
                return

    def load(self, index: int) -> Sample:
        start, end = self._ends[index : index + 2]
        self._file.seek(start)
        return safetensors.torch.load(self._file.read(end - start)) if end > start else RESET

    def keep(self, sample: Sample) -> int:
        """Returns its index."""
        # safetensors refuses tensors that share memory.
        data = (
            b""
            if sample is RESET
            else safetensors.torch.save({name: x.contiguous().clone() for name, x in sample.items()})
        )
        try:
            self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"Cannot keep the samples in {tempfile.gettempdir()}: {error.strerror}. "
                "Use fewer samples, or set TMPDIR to a folder with more room."
            ) from error
        self._ends.append(self._ends[-1] + len(data))
        return len(self._ends) - 2
