"""Fit a file's arrays to a model's inputs: which array is which, then its shape and its type."""

from __future__ import annotations

import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from requant.data.arguments import role
from requant.data.example import check_keys
from requant.data.files.pictures import MODES, normalize
from requant.data.files.reading import LABEL_NAMES, Reading, Record
from requant.errors import DataError
from requant.numerics.encoding import Array, Encoding


@dataclass(frozen=True)
class Slot:
    """One input tensor. Its first axis is taken for the batch."""

    shape: tuple[int, ...]
    dtype: str  # As NumPy names it.
    encoding: Encoding | None = None  # Where the model takes codes: real numbers are quantized for it.
    batched: bool = True  # A frame of sound may start with its time or its channels, and is then one row.

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape and self.batched else 1

    @property
    def channel_axis(self) -> int:
        return -1 if len(self.shape) == 4 and self.shape[1] not in MODES and self.shape[3] in MODES else 1


@dataclass(frozen=True)
class Inputs:
    """The tensors that a model may be given, in order. `slots` is empty while their shapes are not known."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    slots: Mapping[str, Slot] = field(default_factory=dict)
    parameters: Mapping[str, str] = field(default_factory=dict)  # The input of each parameter of `forward`.

    def name_of(self, key: str) -> str:
        """The input that an array's name stands for, or else that name. Python reads identifiers as NFKC."""
        name = unicodedata.normalize("NFKC", key)
        return name if name in self.names else self.parameters.get(name, key)


def bind(record: Record, inputs: Inputs, reading: Reading) -> tuple[dict[str, Array], Array | None]:
    """The arrays by input name, and the labels."""
    arrays, labels = dict(record.arrays), record.labels
    holds = f"{record.where} holds {', '.join(f'{key} {list(a.shape)}' for key, a in arrays.items()) or 'nothing'}"
    wanted = [reading.labels] if reading.labels else [name for name in LABEL_NAMES if name not in inputs.names]
    keys = {str(key).casefold(): key for key in arrays if key not in reading.columns}
    keys |= {f"arr_{key}": key for key in arrays if isinstance(key, int)}
    if found := [keys[name.casefold()] for name in wanted if name.casefold() in keys and len(arrays) > 1]:
        labels = arrays.pop(found[0])

    if reading.columns:
        arrays = {f"arr_{key}" if isinstance(key, int) else key: array for key, array in arrays.items()}
        if missing := [name for name in reading.columns if name not in arrays]:
            raise DataError(f"--columns names {missing[0]!r}, but {holds}.")
        arrays = {index: arrays[name] for index, name in enumerate(reading.columns)}
    arrays = {key if isinstance(key, int) else inputs.name_of(key): array for key, array in arrays.items()}
    named = {name: arrays[name] for name in inputs.names if name in arrays}
    if named and set(inputs.required) <= set(named):
        if unused := [str(key) for key in arrays if key not in named]:
            check_keys(record.where, unused, [name for name in inputs.names if name not in named])
            warnings.warn(f"The data's {', '.join(unused)} went unused: the model has no such input.", stacklevel=1)
        return named, labels

    if len(arrays) == 1 or all(isinstance(key, int) for key in arrays):
        ordered = [arrays[key] for key in sorted(arrays)]
        if not reading.columns and _ends_with_labels(ordered, inputs, labels is not None, record.where):
            labels = ordered.pop()
        if max(len(inputs.required), 1) <= len(ordered) <= len(inputs.names):
            # State that the data leaves out may come before the other inputs.
            names = inputs.required if len(ordered) == len(inputs.required) else inputs.names
            return dict(zip(names, ordered, strict=False)), labels
    raise DataError(
        f"{holds}, and the model takes {', '.join(inputs.required or inputs.names)}. "
        "Name the arrays after its inputs, or list them in order with --columns."
    )


def _ends_with_labels(arrays: Sequence[Array], inputs: Inputs, labelled: bool, where: str) -> bool:
    """Whether the last of these unnamed arrays is the labels, and not an input."""
    if len(arrays) > len(inputs.names):
        return len(arrays) == len(inputs.names) + 1 and not labelled
    if len(arrays) <= max(len(inputs.required), 1):
        return False
    parameter = inputs.names[len(arrays) - 1]
    if inputs.slots:
        return parameter not in inputs.slots
    if (found := role(parameter, arrays[-1], arrays[0].shape)) == "unclear":
        names = [f"arr_{index}" for index in range(len(arrays))]
        raise DataError(
            f"The last array of {where}, {list(arrays[-1].shape)}, could be the labels or the model's "
            f"{parameter}. --columns {','.join(names[:-1])} leaves it out, and --columns {','.join(names)} passes it."
        )
    return found == "label"


def reorder(array: Array, reading: Reading) -> Array:
    """From the file's order of axes to PyTorch's."""
    return np.moveaxis(array, -1, -3) if reading.layout == "nhwc" and array.ndim >= 3 else array


def as_rows(array: Array, name: str, slot: Slot, reading: Reading, where: str) -> Array:
    """View an array as [any number, *slot.shape[1:]]. Nothing is read yet."""
    if array.dtype.kind not in "biuf":
        raise DataError(f"{where} holds {array.dtype} for {name}, not real numbers.")
    if not slot.batched:
        return array.reshape(1, *slot.shape)
    array = reorder(array, reading) if len(slot.shape) == 4 else array
    if _fits(array.shape, slot.shape):
        if reading.layout is None and len(slot.shape) == 4 and slot.shape[1] == slot.shape[2] == slot.shape[3] > 1:
            warnings.warn(
                f"The shape of {name}, {list(slot.shape)}, reads as NCHW and as NHWC. The data is taken as NCHW; "
                "--layout nchw or --layout nhwc settles it.",
                stacklevel=1,
            )
        return array.reshape(-1, *slot.shape[1:])
    problem = f"{where} has shape {list(array.shape)}, and the model takes {name} as {list(slot.shape)}."
    if reading.layout == "nhwc":
        raise DataError(f"{problem} That is after --layout nhwc moved the last axis.")
    if array.ndim >= 3 and _fits(np.moveaxis(array, -1, -3).shape, slot.shape):
        raise DataError(f"{problem} If its channels come last (NHWC, not NCHW), give --layout nhwc.")
    raise DataError(f"{problem} Save samples of that shape, one for each file or stacked along the first axis.")


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether it is one row, a stack of rows or a stack of whole batches. Axes of size 1 may come and go."""

    def core(sizes: tuple[int, ...]) -> list[int]:
        return [size for size in sizes if size != 1]

    if shape[1:] == wanted:
        return True
    return core(wanted[1:]) in (core(shape[1:]), core(shape) if len(shape) < len(wanted) or shape[:1] == (1,) else None)


def convert(rows: Array, name: str, slot: Slot, reading: Reading, where: str) -> Array:
    """Read rows into the slot's type. A value that would change its meaning is refused."""
    real = np.dtype(slot.dtype).kind == "f"
    if slot.encoding and (rows.dtype.kind == "f" or reading.mean or reading.std or reading.pixel_range):
        return slot.encoding.quantize(convert(rows, name, Slot(slot.shape, "float32"), reading, where))
    if real and (reading.mean or reading.std or reading.pixel_range):
        rows = normalize(rows, reading, slot.channel_axis, where)
    elif real and rows.dtype == np.uint8:
        raise DataError(
            f"{where} holds uint8, and the model takes {name} as {slot.dtype}. Say how to scale it: "
            "--pixel-range 1 divides by 255, --pixel-range 255 keeps the values, and --mean and --std normalize."
        )
    with np.errstate(all="ignore"):
        result = np.array(rows, slot.dtype, order="C")
    if real and not np.isfinite(result).all():
        raise DataError(
            f"{where}: {name} holds NaN, infinity or a number too large for {slot.dtype}. Remove that sample."
        )
    if not real and not np.array_equal(result, rows):
        raise DataError(
            f"{where}: the model takes {name} as {slot.dtype}, which cannot hold these {rows.dtype} values."
        )
    return result
