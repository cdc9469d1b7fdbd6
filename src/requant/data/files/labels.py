"""Labels as users keep them, as indices into a model's scores."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from requant.data.files import arrays, texts
from requant.data.files.reading import Reading
from requant.errors import DataError
from requant.numerics.encoding import Array


def labels_from_file(path: Path, reading: Reading) -> list[Any]:
    """One array, or one label on each line."""
    if path.suffix.lower() not in arrays.SUFFIXES:
        return [line for _, line in texts.lines(texts.read_text(path, reading.encoding))]
    found = [array for record in arrays.records(path) for array in record.arrays.values()]
    if len(found) != 1:
        raise DataError(f"{path} holds {len(found)} arrays. A file of labels holds one.")
    return list(np.atleast_1d(found[0]))


def class_indices(labels: Sequence[Any], width: int | None, classes: Sequence[str]) -> tuple[Array, Sequence[str]]:
    """Each label's index among `width` scores (None if not known), and the classes' order where labels are names.

    Without `classes`, numbers are indices, and names are in sorted order, as torchvision's ImageFolder has them.
    """
    values = [np.asarray(label).squeeze() for label in labels]
    if all(value.shape == (width,) and value.dtype.kind in "biuf" for value in values) and width != 1:
        return np.array([value.argmax() for value in values]), ()  # One-hot.
    if odd := [value.shape for value in values if value.ndim]:
        raise DataError(f"A label has shape {list(odd[0])}, and only one class a sample can be scored. Use --model.")

    names = [str(value).strip() for value in values]
    numbers = [int(n) if (n := texts.as_number(name)) is not None and n.is_integer() else None for name in names]
    folded = {name.casefold(): index for index, name in enumerate(classes)}
    unknown = [name for name in names if name.casefold() not in folded]
    if not unknown:
        indices = np.array([folded[name.casefold()] for name in names])
    elif None not in numbers:
        indices, classes = np.array(numbers), ()
    elif classes:
        raise DataError(f"The label {unknown[0]!r} is not among the classes. List them all, in order, with --classes.")
    elif any(texts.as_number(name) is not None for name in names):
        raise DataError(
            f"The label {names[numbers.index(None)]!r} is not the number of a class. "
            "Mend it, or list all the labels, in the model's order, with --classes."
        )
    else:
        classes = sorted(set(names))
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
