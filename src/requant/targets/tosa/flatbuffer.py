"""Read and write FlatBuffers tables by the position of each field in its schema.

Arm's own TOSA reader prints to stdout, turns every byte of the weights into a list entry, and may end the process on a
damaged file. Here arrays are views of the file, and an offset that points outside it raises one of `DAMAGE`.
Arm's writer looks through all the tensors for each one that is added, which takes 20 s for 20,000.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flatbuffers import Builder, encode, number_types, packer, table
from numpy.typing import DTypeLike

from requant.numerics.encoding import Array

DAMAGE = (struct.error, ValueError, TypeError, LookupError, OverflowError)


class TableReader:
    def __init__(self, data: bytes | bytearray, position: int | None = None) -> None:
        """The root table, unless `position` is given."""
        self._data = data
        self._table = table.Table(data, encode.Get(packer.uoffset, data, 0) if position is None else position)

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def number(self, field: int, default: int = 0) -> int:
        return int(self._table.GetSlot(4 + 2 * field, default, number_types.Int32Flags))

    def flag(self, field: int) -> bool:
        return bool(self._table.GetSlot(4 + 2 * field, False, number_types.BoolFlags))

    def array(self, field: int, dtype: DTypeLike = np.uint8) -> Array:
        offset = self._offset(field)
        count, start = (self._table.VectorLen(offset), self._table.Vector(offset)) if offset else (0, 0)
        return np.frombuffer(self._data, dtype, count, start)

    def text(self, field: int) -> str:
        return self.array(field).tobytes().decode()

    def child(self, field: int) -> TableReader:
        if not (offset := self._offset(field)):
            raise ValueError("a table is missing")
        return TableReader(self._data, self._table.Indirect(self._table.Pos + offset))

    def entries(self, field: int) -> range:
        """Where in the file each entry of a vector of four-byte entries is."""
        count = len(self.array(field, np.uint32))
        start = self._table.Vector(self._offset(field)) if count else 0
        return range(start, start + 4 * count, 4)

    def children(self, field: int) -> list[TableReader]:
        return [TableReader(self._data, self._table.Indirect(entry)) for entry in self.entries(field)]

    def texts(self, field: int) -> list[str]:
        return [self._table.String(entry).decode() for entry in self.entries(field)]


class Offset(int):
    """Where a string, a vector or a table was written."""


class Writer(Builder):  # type: ignore[misc]
    """A table is written after all that it holds."""

    def __init__(self, expected_bytes: int) -> None:
        super().__init__(min(expected_bytes, Builder.MAX_BUFFER_SIZE))

    def text(self, text: str) -> Offset:
        return Offset(self.CreateSharedString(text))

    def integers(self, values: Sequence[int]) -> Offset:
        return Offset(self.CreateNumpyVector(np.array(values, "<i4")))

    def data(self, elements: Array) -> Offset:
        """The elements' bytes, aligned to 8."""
        self.Prep(8, elements.nbytes)
        return Offset(self.CreateByteVector(elements.tobytes()))

    def vector(self, entries: Sequence[int]) -> Offset:
        self.StartVector(4, len(entries), 4)
        for entry in reversed(entries):
            self.PrependUOffsetTRelative(entry)
        return Offset(self.EndVector())

    def table(self, fields: Mapping[Any, Offset | int | bool | np.uint8]) -> Offset:
        """Each key is a field's position. A plain int takes four bytes."""
        self.StartObject(max(fields, default=-1) + 1)
        for field, value in fields.items():
            if isinstance(value, Offset):
                self.PrependUOffsetTRelative(value)
            elif isinstance(value, bool | np.uint8):
                self.PrependUint8(int(value))
            else:
                self.PrependInt32(value)
            self.Slot(field)
        return Offset(self.EndObject())

    def finish(self, root: int, identifier: bytes) -> bytes:
        self.Finish(root, identifier)
        return bytes(memoryview(self.Bytes)[self.Head() :])
