"""Make a stream of samples repeatable, in constant memory."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterator
from itertools import count

import safetensors.torch

from requant.errors import DataError
from requant.ir.evaluate import Feed
from requant.reset import RESET, Reset


class Spool:
    """Reads its source once, and only as far as it is asked to. Each sample goes to a nameless temporary file."""

    def __init__(self, source: Iterator[Feed | Reset]) -> None:
        self._source = source
        self._ends = [0]  # Where each sample ends in the file. A RESET takes no bytes.
        self._file = tempfile.TemporaryFile(prefix="requant-")  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def __iter__(self) -> Iterator[Feed | Reset]:
        for index in count():
            if index + 1 < len(self._ends):
                start, end = self._ends[index : index + 2]
                self._file.seek(start)
                yield safetensors.torch.load(self._file.read(end - start)) if end > start else RESET
            elif (sample := next(self._source, None)) is not None:
                self._keep(sample)
                yield sample
            else:
                return

    def _keep(self, sample: Feed | Reset) -> None:
        # safetensors refuses tensors that share memory.
        data = b"" if sample is RESET else safetensors.torch.save({name: x.clone() for name, x in sample.items()})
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
