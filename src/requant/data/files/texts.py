"""Text with its labels: a line each in .txt and .jsonl, a row each in .csv and .tsv."""

from __future__ import annotations

import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from requant.data.files.reading import LABEL_NAMES, Reading
from requant.errors import DataError

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
LARGEST_FILE = 256 * 2**20
# The columns that are taken for the text without being asked for. Pairs come first.
TEXT_COLUMNS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("text",), ("sentence",), ("review",))
DELIMITERS = ",;\t"

Row = tuple[int, list[Any]]  # A line number and cells.


@dataclass(frozen=True)
class Passage:
    line: int
    texts: tuple[str, ...]  # One, or a pair.
    label: str | None = None


def passages(path: Path, reading: Reading) -> list[Passage]:
    text, suffix = read_text(path, reading.encoding), path.suffix.lower()
    if suffix == ".txt":
        return [Passage(number, (line,)) for number, line in lines(text)]
    names, rows = _objects(path, text) if suffix == ".jsonl" else _table(path, text, reading)
    if not rows:
        return []

    label = _find(names, reading.labels) if reading.labels else _first(names, LABEL_NAMES)
    if reading.labels and label is None and not Path(reading.labels).is_file():
        raise DataError(f"--labels {reading.labels} is neither a file nor a column of {path}: {', '.join(names)}.")
    columns = _text_columns(path, names, rows, label, reading.columns)
    if not reading.labels and len(names) == 2 and names[1].isdigit() and len(columns) == 1:
        label = 1 - columns[0]  # Without a header, the one other column.
    for number, cells in rows:
        if missing := [names[column] for column in columns if not isinstance(cells[column], str)]:
            raise DataError(
                f"{path}, line {number}: {missing[0]!r} is missing or is not text. Mend or remove the line."
            )
    if empty := [number for number, cells in rows if not cells[columns[0]].strip()]:
        warnings.warn(f"{path}: {len(empty)} sample(s) have no text, the first on line {empty[0]}.", stacklevel=1)
    return [
        Passage(number, tuple(cells[column].strip() for column in columns), _label(cells, label))
        for number, cells in rows
    ]


def read_text(path: Path, encoding: str | None) -> str:
    if path.stat().st_size > LARGEST_FILE:
        raise DataError(f"{path} is larger than {LARGEST_FILE // 2**20} MiB, the limit for text. Use a part of it.")
    try:
        text = path.read_text(encoding or "utf-8-sig")
    except LookupError:
        raise DataError(f"There is no encoding {encoding!r}. Usual ones are utf-8, utf-16 and cp1252.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise DataError(
            f"{path} is not {encoding or 'UTF-8'} text, or holds NUL. "
            "Save it as UTF-8, or give --encoding, such as utf-16 or cp1252."
        )
    return text


def lines(text: str) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _objects(path: Path, text: str) -> tuple[list[str], list[Row]]:
    objects = []
    for number, line in lines(text):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            raise DataError(f"{path}, line {number} is not JSON. Each line must hold one whole object.") from None
        objects.append((number, value if isinstance(value, dict) else {"text": value}))
    names = list(dict.fromkeys(name for _, value in objects for name in value))
    return names, [(number, [value.get(name) for name in names]) for number, value in objects]


def table_rows(path: Path, text: str, delimiter: str | None = None) -> tuple[list[Row], str]:
    """The rows that are not empty, and what separates their cells."""
    if hint := re.match(r"sep=(.)\n", text):  # Excel's.
        delimiter, text = delimiter or hint[1], text[hint.end() - 1 :]
    delimiter = delimiter or _delimiter(path, text)
    return _rows(path, text, delimiter), delimiter


def _table(path: Path, text: str, reading: Reading) -> tuple[list[str], list[Row]]:
    """The names of the columns, which without a header are their numbers, and the rows."""
    rows, delimiter = table_rows(path, text, reading.delimiter)
    if not rows:
        return [], []

    header = _header(path, rows, reading)
    if header is None:
        ((width, _),) = Counter(len(cells) for _, cells in rows).most_common(1)
        used = {column for _, cells in rows for column, cell in enumerate(cells) if cell.strip()}
        names, body = [str(column + 1) if column in used else "" for column in range(width)], rows
    else:
        names = [cell.strip() for cell in rows[header][1]]
        body = [row for row in rows[header + 1 :] if row[1] != rows[header][1]]  # Joined files repeat their header.
    while len(names) > 1 and not names[-1]:
        names.pop()
    for number, cells in body:
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            raise DataError(
                f"{path}, line {number} has {len(cells)} cell(s) where {len(names)} are expected. "
                f"Put quotes around text that holds {delimiter!r}, or give the right --delimiter."
            )
    return names, body


def _delimiter(path: Path, text: str) -> str:
    """The one that cuts most of the first rows into equally many cells."""
    usual, head = "\t" if path.suffix.lower() == ".tsv" else ",", text[: 2**16]
    shares = {}
    for delimiter in DELIMITERS:
        widths = [len(cells) for cells in csv.reader(io.StringIO(head), delimiter=delimiter) if "".join(cells).strip()]
        for width, count in Counter(widths).most_common(1):
            if width > 1 and 2 * count > len(widths):
                shares[delimiter] = count / len(widths)
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values())]
    one_column = head.lstrip().partition("\n")[0].strip().isidentifier()  # Its header is a single word.
    if not best or (usual == "\t" and (usual in shares or one_column)):
        return usual
    if len(best) > 1:
        raise DataError(f"{path} could be cut at {' or '.join(map(repr, best))}. Say which with --delimiter.")
    return best[0]


def _rows(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        if delimiter != "\t":
            raise DataError(f"{path}, line {reader.line_num}: {error}. Check the quotes up to there.") from None
        # In most tab-separated corpora a quote is just a character.
        rows = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1)]
    return [row for row in rows if "".join(row[1]).strip()]


def _header(path: Path, rows: Sequence[Row], reading: Reading) -> int | None:
    """Which row names the columns. Titles may stand above one that is known by its names."""
    if reading.header is False:
        return None
    asked = [name for name in (*reading.columns, reading.labels) if name and not name.isdigit()]
    known = [*asked, *(name for names in TEXT_COLUMNS for name in names), *LABEL_NAMES]
    for index, (_, cells) in enumerate(rows[:10]):
        if _first(cells, known) is not None and not any(map(_is_number, cells)):
            return index
        if sum(bool(cell.strip()) for cell in cells) > 1 or len(cells) == len(rows[-1][1]) == 1:
            break  # Data, and no title.
    first, *others = (cells for _, cells in rows)
    if reading.header:
        return 0
    if any(map(_is_number, first)):
        return None
    short_names = all(re.fullmatch(r"\s*([\w-]+\s?){0,3}", cell[:40]) and len(cell) < 40 for cell in first)
    if short_names and any(all(map(_is_number, column)) for column in zip(*others, strict=False)):
        return 0
    raise DataError(f"Is {first} the header of {path}, or its first sample? Give --header or --no-header.")


def _text_columns(
    path: Path, names: Sequence[str], rows: Sequence[Row], label: int | None, asked: Sequence[str]
) -> list[int]:
    for wanted in [asked] if asked else TEXT_COLUMNS:
        found = [column for name in wanted if (column := _find(names, name)) is not None]
        if len(found) == len(wanted) <= 2:
            return found
    words = [
        column
        for column in range(len(names))
        if column != label and any(cells[column] and not _is_number(cells[column]) for _, cells in rows)
    ]
    if asked or len(words) != 1:
        raise DataError(f"Name the text's column in {path}, or a pair, with --columns. It has: {', '.join(names)}.")
    return words


def _find(names: Sequence[str], wanted: str) -> int | None:
    """A column by its name in any case, or by its number from 1."""
    folded = [name.strip().casefold() for name in names]
    if wanted.casefold() in folded:
        return folded.index(wanted.casefold())
    return int(wanted) - 1 if wanted.isdecimal() and 1 <= int(wanted) <= len(names) else None


def _first(names: Sequence[str], wanted: Sequence[str]) -> int | None:
    return next((column for name in wanted if (column := _find(names, name)) is not None), None)


def _label(cells: Sequence[Any], column: int | None) -> str | None:
    return None if column is None or cells[column] is None else str(cells[column]).strip() or None


def _is_number(cell: Any) -> bool:
    return as_number(str(cell)) is not None


def as_number(text: str) -> float | None:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None
