"""A file of labels, joined to the samples by their order or by their files' names."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from requant.data.files import arrays, pictures, sound, texts
from requant.data.files.reading import LABEL_NAMES, Reading, folded
from requant.data.files.tables import Table, is_number, lines, read_table, read_text
from requant.errors import DataError

_SUFFIX = r"\.[A-Za-z][A-Za-z0-9]{1,10}"
# Where a line of plain text may part into a file's name and a label. Either may hold spaces.
_LINE_FORMS = (rf"(.+?{_SUFFIX})[\s,;]+(.+)", r"(\S+?)[\s,;]+(.+)", r"(.*[^\s,;])[\s,;]+(\S+)")


def labels_from_file(path: Path, reading: Reading, files: Sequence[Path]) -> list[Any] | dict[Path, str]:
    """A label for each sample in order; or for each of the data's `files`, where the rows name those."""
    if path.suffix.lower() in arrays.SUFFIXES:
        found = [array for record in arrays.records(path) for array in record.arrays.values()]
        if len(found) != 1:
            raise DataError(f"{path} holds {len(found)} arrays. A file of labels holds one.")
        return list(np.atleast_1d(found[0]))

    table = _table(path, reading, files)
    label = table.find(*LABEL_NAMES)
    cells = (["" if cell is None else str(cell) for cell in table.column(i)] for i in range(len(table.names)))
    columns = {index: column for index, column in enumerate(cells) if any(column)}
    others = [index for index in columns if index != label and len(columns) > 1]
    others = [index for index in others if _are_file_names(columns[index])] or others
    keys = {index: places for index in others if (places := _places(columns[index], files))}
    complete = [places for places in keys.values() if len(places) == len(files)]
    if any(other != complete[0] for other in complete):
        raise DataError(f"{path} has several columns that could name the files. Keep one, or add the files' suffix.")
    if not complete and not _counts_samples(len(table.rows), files):
        # Taken in order, such rows would give the labels to other files.
        for index in others:
            if 2 * len(keys.get(index, ())) > len(files) or _are_names(columns[index]):
                lacking = next(file for file in files if file not in keys.get(index, ()))
                raise DataError(
                    f"{path} seems to name files, such as {columns[index][-1]!r}, and does not name {lacking} exactly "
                    "once. Give each file one row, or keep only the labels, in the files' order."
                )

    columns = {index: cells for index, cells in columns.items() if len(keys.get(index, ())) < len(files)}
    if not columns:
        raise DataError(f"{path} holds no labels. Give one for each sample.")
    if label not in columns and len(columns) > 1:
        raise DataError(f"{path} has {len(columns)} columns that could be the labels. Head the right one 'label'.")
    labels = columns[label if label in columns else min(columns)]
    return {file: labels[place] for file, place in complete[0].items()} if complete else labels


def _table(path: Path, reading: Reading, files: Sequence[Path]) -> Table:
    text, suffix = read_text(path, reading.encoding), path.suffix.lower()
    if suffix == ".jsonl":
        return texts.json_lines(path, text)
    if suffix not in (".csv", ".tsv") and reading.delimiter is None:
        text = "\n".join(line.strip() for line in text.split("\n"))
        text, reading = text if "\t" in text else _with_tabs(text, files), replace(reading, delimiter="\t")
    return read_table(path, text, reading, LABEL_NAMES, counted=True)


def _with_tabs(text: str, files: Sequence[Path]) -> str:
    """With a tab after each file's name, if the lines start with such names. Else each line is one label."""
    for form in _LINE_FORMS:
        names = [found[1] for _, line in lines(text) if (found := re.fullmatch(form, line))]
        if 2 * len(names) > len(lines(text)) and (_are_file_names(names) or _places(names, files)):
            parts = (
                re.fullmatch(form, line) or re.fullmatch(_LINE_FORMS[1], line) or line for line in text.split("\n")
            )
            return "\n".join(part if isinstance(part, str) else "\t".join(part.groups()) for part in parts)
    return text


def _counts_samples(rows: int, files: Sequence[Path]) -> bool:
    """Whether the files may hold many samples each, and the rows are for those."""
    stacks = files[0].suffix.lower() not in (*pictures.SUFFIXES, *sound.SUFFIXES)
    return len(files) == 1 or (rows > len(files) + 1 and stacks)


def _places(cells: Sequence[str], files: Sequence[Path]) -> dict[Path, int]:
    """For each file that has a cell of its own, which one. Folders and suffixes may be left out, or differ."""
    if len(files) == 1 or (_counts_samples(len(cells), files) and not _are_file_names(cells)):
        return {}
    exact: dict[str, set[int]] = defaultdict(set)
    stems: dict[str, set[int]] = defaultdict(set)
    for place, cell in enumerate(cells):
        for known, name in (exact, cell), (stems, re.sub(f"{_SUFFIX}$", "", cell)):
            for tail in _tails(name):
                known[tail].add(place)
    places = {}
    for file in files:
        # The most folders in common count first, then the suffix.
        tails = zip(_tails(str(file)), _tails(str(file.with_suffix(""))), strict=True)
        matches = (match for name, stem in tails for match in (exact.get(name), exact.get(stem), stems.get(stem)))
        if len(found := next(filter(None, matches), set())) == 1:
            (places[file],) = found
    shared = Counter(places.values())
    return {file: place for file, place in places.items() if shared[place] == 1}


def _are_file_names(cells: Sequence[str]) -> bool:
    named = {cell for cell in cells if re.search(f".{_SUFFIX}$", cell)}
    return 2 * len(named) > len(cells)


def _are_names(cells: Sequence[str]) -> bool:
    """Whether the cells tell the rows apart, other than by counting them or by a measurement."""
    if all(cell.isdecimal() for cell in cells):
        return len(set(cells)) == len(cells) and list(cells) != sorted(cells, key=int)
    return _are_file_names(cells) or (len(set(cells)) == len(cells) and not all(map(is_number, cells)))


def _tails(name: str) -> list[str]:
    parts = re.split(r"[/\\]", folded(name))
    return ["/".join(parts[start:]) for start in range(len(parts))]
