"""Labels as indices into a model's scores."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from requant.data.files.reading import folded
from requant.data.files.tables import as_number, is_number
from requant.errors import DataError
from requant.numerics.encoding import Array

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def class_indices(
    labels: Sequence[Any], width: int | None, classes: Sequence[str], folders: Collection[str] = ()
) -> tuple[Array, Sequence[str]]:
    """Each label's index among `width` scores (None if not known), and the classes' order where labels are names.

    Without `classes`, numbers are indices, and names are in sorted order, as torchvision's ImageFolder has them.
    `folders` are the data's class folders, including those that gave no sample.
    """
    values = [np.asarray(label).squeeze() for label in labels]
    if all(value.shape == (width,) and value.dtype.kind in "biuf" for value in values) and width != 1:
        return np.array([value.argmax() for value in values]), ()  # One-hot.
    if odd := [value.shape for value in values if value.ndim]:
        raise DataError(f"A label has shape {list(odd[0])}, and only one class a sample can be scored. Use --model.")

    names = [str(value).strip() for value in values]
    if "" in names:
        raise DataError(f"Sample {names.index('')} has an empty label. Give it one, or leave it out.")
    numbers = list(map(_integer, names))
    folders = folders if set(names) <= set(folders) else ()
    places = {_key(name): index for index, name in enumerate(classes)}
    unknown = [name for name in names if _key(name) not in places]
    if not unknown:
        indices = np.array([places[_key(name)] for name in names])
    elif None not in numbers and not (classes and all(map(is_number, classes))):
        if not classes:
            _check_numbered_folders(folders, width)
        indices, classes = np.array(numbers), ()
    elif classes:
        raise DataError(f"The label {unknown[0]!r} is not among the classes. List them all, in order, with --classes.")
    elif any(map(is_number, names)):
        raise DataError(
            f"The label {names[numbers.index(None)]!r} is not the number of a class. "
            "Correct it, or list all the labels, in the model's order, with --classes."
        )
    else:
        classes = sorted({*names, *folders})
        if len(classes) > 1 and _SPLITS.issuperset(map(folded, classes)):
            raise DataError(f"{', '.join(classes)} are parts of a data set, not classes. Give one of those folders.")
        if width not in (None, len(classes)):
            raise DataError(
                f"The data names {len(classes)} classes ({', '.join(map(repr, classes[:5]))}), and the model scores "
                f"{width}. List all of the model's, in order, with --classes."
            )
        indices = np.searchsorted(classes, names)
    if width and (outside := [names[i] for i in np.flatnonzero((indices < 0) | (indices >= width))]):
        raise DataError(
            f"The label {outside[0]} is outside the model's classes, 0 to {width - 1}. "
            "List the labels in the model's order with --classes."
        )
    return indices, classes


def _check_numbered_folders(folders: Collection[str], width: int | None) -> None:
    """ImageFolder sorts its folders as text, so that 10 is the third class."""
    if not folders or not all(name.isdecimal() for name in folders):
        return
    whole = width is None or width <= len(folders)
    digits = min(map(len, folders))
    in_full = folders if whole else [str(number).zfill(digits) for number in range(width or 0)]
    by_number, as_text = sorted(in_full, key=int), sorted(in_full)
    if any(first != second and first in folders for first, second in zip(by_number, as_text, strict=True)):
        shown = [",".join(order[:12]) + ",..." * (len(order) > 12) for order in (as_text, by_number)]
        raise DataError(
            "The class folders are numbers, whose order as text is another. Give the model's order: "
            f"--classes {shown[0]} if it was trained with ImageFolder, or --classes {shown[1]} if they are its indices."
        )


def _integer(name: str) -> int | None:
    return int(number) if (number := as_number(name)) is not None and number.is_integer() else None


def _key(name: str) -> str | int:
    return folded(name) if (number := _integer(name)) is None else number
