"""Text with its labels: a line each in .txt and .jsonl, a row each in .csv and .tsv."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from requant.data.files.reading import LABEL_NAMES, Reading
from requant.data.files.tables import Table, is_number, lines, read_table, read_text
from requant.errors import DataError

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
# The columns that are taken for the text without being asked for. Pairs come first.
TEXT_COLUMNS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("text",), ("sentence",), ("review",))


@dataclass(frozen=True)
class Passage:
    line: int
    texts: tuple[str, ...]  # One, or a pair.
    label: str | None = None


def passages(path: Path, reading: Reading) -> list[Passage]:
    text, suffix = read_text(path, reading.encoding), path.suffix.lower()
    if suffix == ".txt":
        return [Passage(number, (line,)) for number, line in lines(text)]
    asked = [name for name in (*reading.columns, reading.labels) if name and not name.isdigit()]
    known = [*asked, *(name for names in TEXT_COLUMNS for name in names), *LABEL_NAMES]
    table = json_lines(path, text) if suffix == ".jsonl" else read_table(path, text, reading, known)
    names, rows = table.names, table.rows
    if not rows:
        return []

    label = table.find(reading.labels) if reading.labels else table.find(*LABEL_NAMES)
    if reading.labels and label is None and not Path(reading.labels).is_file():
        raise DataError(f"--labels {reading.labels} is neither a file nor a column of {path}: {', '.join(names)}.")
    columns = _text_columns(path, table, label, reading.columns)
    if not reading.labels and len(names) == 2 and names[1].isdigit() and len(columns) == 1:
        label = 1 - columns[0]  # Without a header, the one other column.
    for number, cells in rows:
        if missing := [names[column] for column in columns if not isinstance(cells[column], str)]:
            raise DataError(
                f"{path}, line {number}: {missing[0]!r} is missing or is not text. Correct or remove the line."
            )
    if empty := [number for number, cells in rows if not cells[columns[0]].strip()]:
        warnings.warn(f"{path}: {len(empty)} sample(s) have no text, the first on line {empty[0]}.", stacklevel=1)
    return [
        Passage(number, tuple(cells[column].strip() for column in columns), _label(cells, label))
        for number, cells in rows
    ]


def json_lines(path: Path, text: str) -> Table:
    objects = []
    for number, line in lines(text):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            raise DataError(f"{path}, line {number} is not JSON. Each line must hold one whole object.") from None
        objects.append((number, value if isinstance(value, dict) else {"text": value}))
    names = list(dict.fromkeys(name for _, value in objects for name in value))
    return Table(names, [(number, [value.get(name) for name in names]) for number, value in objects])


def _text_columns(path: Path, table: Table, label: int | None, asked: Sequence[str]) -> list[int]:
    for wanted in [asked] if asked else TEXT_COLUMNS:
        found = [column for name in wanted if (column := table.find(name)) is not None]
        if len(found) == len(wanted) <= 2:
            return found
    words = [
        column
        for column in range(len(table.names))
        if column != label and any(cell and not is_number(cell) for cell in table.column(column))
    ]
    if asked or len(words) != 1:
        raise DataError(
            f"Name the text's column in {path}, or a pair, with --columns. It has: {', '.join(table.names)}."
        )
    return words


def _label(cells: Sequence[Any], column: int | None) -> str | None:
    return None if column is None or cells[column] is None else str(cells[column]).strip() or None
