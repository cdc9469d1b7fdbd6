"""Labels as users keep them, as indices into a model's scores."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from requant.data.files import arrays, pictures, texts
from requant.data.files.reading import LABEL_NAMES, Reading
from requant.errors import DataError
from requant.numerics.encoding import Array

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def labels_from_file(path: Path, reading: Reading, files: Sequence[Path]) -> list[Any] | dict[Path, str]:
    """A label for each sample in order; or for each of the data's `files`, where the rows name those."""
    suffix = path.suffix.lower()
    if suffix in arrays.SUFFIXES:
        found = [array for record in arrays.records(path) for array in record.arrays.values()]
        if len(found) != 1:
            raise DataError(f"{path} holds {len(found)} arrays. A file of labels holds one.")
        return list(np.atleast_1d(found[0]))

    text = texts.read_text(path, reading.encoding)
    if suffix not in (".csv", ".tsv"):
        lines = [line for _, line in texts.lines(text)]
        rows = [[*line.split(maxsplit=1), ""][:2] for line in lines]
        places = _places(path, [row[0] for row in rows], files) if all(row[1] for row in rows) else {}
        return {file: rows[place][1] for file, place in places.items()} or lines

    rows = [[cell.strip() for cell in cells] for _, cells in texts.table_rows(path, text)[0]]
    label = None
    for index, row in enumerate(rows[:10]):
        if named := [column for column, cell in enumerate(row) if cell.casefold() in LABEL_NAMES]:
            label, rows = named[0], [other for other in rows[index + 1 :] if other != row]
            break
    columns = {index: cells for index, cells in enumerate(zip_longest(*rows, fillvalue="")) if any(cells)}
    others = [index for index in columns if index != label and len(columns) > 1]
    others = [index for index in others if _has_suffix(columns[index], files)] or others
    keys = {index: places for index in others if (places := _places(path, columns[index], files))}
    places = next(iter(keys.values()), {})
    if any(other != places for other in keys.values()):
        raise DataError(f"{path} has several columns that could name the files. Keep one, or add the files' suffix.")
    columns = {index: cells for index, cells in columns.items() if index not in keys}
    if not columns:
        raise DataError(f"{path} holds no labels. Give one for each sample.")
    if label not in columns and len(columns) > 1:
        raise DataError(f"{path} has {len(columns)} columns that could be the labels. Head the right one 'label'.")
    labels = columns[min(columns) if label not in columns else label]
    return {file: labels[place] for file, place in places.items()} or list(labels)


def _places(path: Path, cells: Sequence[str], files: Sequence[Path]) -> dict[Path, int]:
    """Which cell names each file, with or without its folders and suffix. Empty if these are not the files' names."""
    # Beside files that may hold many samples each, a longer column of numbers counts the samples.
    counts = len(cells) > len(files) + 1 and files[0].suffix.lower() not in pictures.SUFFIXES
    if len(files) == 1 or (counts and not _has_suffix(cells, files)):
        return {}
    known: dict[str, set[int]] = defaultdict(set)
    for place, cell in enumerate(cells):
        for tail in _tails(cell):
            known[tail].add(place)
    places = {}
    for file in files:
        spellings = (tail for name in (file, file.with_suffix("")) for tail in _tails(str(name)))
        if len(found := next((known[tail] for tail in spellings if tail in known), set())) == 1:
            (places[file],) = found
    shared = Counter(places.values())
    if not (lacking := [file for file in files if file not in places or shared[places[file]] > 1]):
        return places
    # Taken in order, such rows would give the labels to other files.
    if 2 * len(lacking) < len(files) or _has_suffix(cells, files):
        raise DataError(f"{path} names files, and does not name {lacking[0]} exactly once. Give each file one row.")
    return {}


def _has_suffix(cells: Sequence[str], files: Sequence[Path]) -> bool:
    return any(cell.lower().endswith(files[0].suffix.lower()) for cell in cells)


def _tails(name: str) -> list[str]:
    parts = re.split(r"[/\\]", _folded(name))
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _folded(name: str) -> str:
    """macOS spells a folder's accents otherwise than a keyboard does."""
    return unicodedata.normalize("NFKC", name).casefold()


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
    folded = {_folded(name): index for index, name in enumerate(classes)}
    unknown = [name for name in names if _folded(name) not in folded]
    if not unknown:
        indices = np.array([folded[_folded(name)] for name in names])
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
        if len(classes) > 1 and _SPLITS.issuperset(map(_folded, classes)):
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
