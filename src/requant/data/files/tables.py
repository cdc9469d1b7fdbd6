"""Text files, and the tables in them. Samples and labels are both read through here."""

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

from requant.data.files.reading import Reading
from requant.errors import DataError

LARGEST_FILE = 256 * 2**20
DELIMITERS = ",;\t"
MOST_TITLE_ROWS = 10

Row = tuple[int, list[Any]]  # A line number and cells.


@dataclass(frozen=True)
class Table:
    names: list[str]  # Without a header, the columns' numbers.
    rows: list[Row]

    def find(self, *wanted: str) -> int | None:
        """The first of these columns that there is, by its name in any case, or by its number from 1."""
        folded = [name.strip().casefold() for name in self.names]
        for name in wanted:
            if name.casefold() in folded:
                return folded.index(name.casefold())
            if name.isdecimal() and 1 <= int(name) <= len(folded):
                return int(name) - 1
        return None

    def column(self, index: int) -> list[Any]:
        return [cells[index] for _, cells in self.rows]


def read_text(path: Path, encoding: str | None) -> str:
    if path.stat().st_size > LARGEST_FILE:
        raise DataError(f"{path} is larger than {LARGEST_FILE // 2**20} MiB, the limit for text. Use a part of it.")
    data = path.read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding or json.detect_encoding(data)).read()
    except LookupError:
        raise DataError(f"There is no encoding {encoding!r}. Usual ones are utf-8, utf-16 and cp1252.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise DataError(
            f"{path} is not {encoding or 'UTF-8'} text, or holds NUL. "
            "Save it as UTF-8, or give --encoding, such as cp1252."
        )
    return text.replace("\ufeff", "")  # Joined files have a byte order mark each.


def lines(text: str) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def as_number(cell: Any) -> float | None:
    try:
        return float(str(cell).replace(",", "."))
    except ValueError:
        return None


def is_number(cell: Any) -> bool:
    return as_number(cell) is not None


def read_table(path: Path, text: str, reading: Reading, known: Sequence[str], *, counted: bool = False) -> Table:
    """A row that holds one of the `known` names is the header.

    `counted` says that the caller notices a row too many or too few, so that a doubtful header needs no refusal.
    """
    csv.field_size_limit(LARGEST_FILE)
    delimiter = reading.delimiter
    if hint := re.match(r"sep=(.)\n", text):  # Excel's.
        delimiter, text = delimiter or hint[1], text[hint.end() - 1 :]
    delimiter = delimiter or _delimiter(path, text)
    if not (rows := _rows(path, text, delimiter)):
        return Table([], [])

    header = None if reading.header is False else _named_header(rows, known, counted)
    if header is None and (_has_header(path, rows, counted) if reading.header is None else reading.header):
        header = 0
    if header is None:
        used = {column for _, cells in rows for column, cell in enumerate(cells) if cell}
        names, body = [str(column + 1) if column in used else "" for column in range(_width(rows))], rows
    else:
        names = list(rows[header][1])
        body = [row for row in rows[header + 1 :] if row[1] != names]  # Joined files repeat their header.
    while len(names) > 1 and not names[-1]:
        names.pop()
    for number, cells in body:
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise DataError(
                f"{path}, line {number} has {len(cells)} cell(s) where {len(names)} are expected. "
                f"Put quotes around text that holds {delimiter!r}, or give the right --delimiter."
            )
    if body and _is_total(body):
        warnings.warn(f"{path}, line {body.pop()[0]} is a spreadsheet's total, and is left out.", stacklevel=1)
    return Table(names, body)


def _parse(text: str, delimiter: str, **dialect: Any) -> list[Row]:
    """The rows that are not empty, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    rows, start = [], 1
    try:
        for cells in reader:
            rows.append((start, [cell.strip() for cell in cells]))
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start}: {error}") from None
    return [row for row in rows if any(row[1])]


def _width(rows: Sequence[Row]) -> int:
    return Counter(len(cells) for _, cells in rows).most_common(1)[0][0]


def _delimiter(path: Path, text: str) -> str:
    """The one that cuts most of the first rows into equally many cells. csv.Sniffer would guess where two do."""
    usual, head = "\t" if path.suffix.lower() == ".tsv" else ",", text[: 2**16]
    shares = {}
    for delimiter in DELIMITERS:
        rows = _parse(head, delimiter, quoting=csv.QUOTE_NONE if delimiter == usual == "\t" else csv.QUOTE_MINIMAL)
        if rows and (width := _width(rows)) > 1:
            shares[delimiter] = sum(len(cells) == width for _, cells in rows) / len(rows)
    best = [delimiter for delimiter, share in shares.items() if 0.5 < share == max(shares.values())]
    one_column = head.lstrip().partition("\n")[0].strip().isidentifier()  # Its header is a single word.
    if not best or (usual == "\t" and (usual in shares or one_column)):
        return usual
    if len(best) > 1:
        raise DataError(f"{path} could be cut at {' or '.join(map(repr, best))}. Say which with --delimiter.")
    return best[0]


def _rows(path: Path, text: str, delimiter: str) -> list[Row]:
    """Spreadsheets quote their cells. In most tab-separated corpora a quote is just a character."""
    try:
        quoted = _parse(text, delimiter, strict=True)
    except csv.Error as error:
        if delimiter != "\t":
            raise DataError(f"{path}, {error}. Check the quotes from there on.") from None
        return _parse(text, delimiter, quoting=csv.QUOTE_NONE)

    # Two stray quotes make one cell of all the rows between them.
    spans = [range(start, start + 1 + n) for start, cells in quoted if (n := "".join(cells).count("\n"))]
    plain = dict(_parse(text, delimiter, quoting=csv.QUOTE_NONE)) if spans else {}
    for span in spans:
        inside, width = [plain[number] for number in span if number in plain], _width(quoted)
        if any(len(cells) != width for cells in inside):
            continue
        if delimiter == "\t" and width > 1:
            return list(plain.items())
        if delimiter == "\t" or any(all(map(is_number, column)) for column in zip(*inside, strict=True)):
            raise DataError(
                f"{path}: quotes make one row of lines {span[0]} to {span[-1]}, which also read as a row each. "
                'Write a quote that is part of the text as "" inside a quoted cell, or save the table as .jsonl.'
            )
    return quoted


def _named_header(rows: Sequence[Row], known: Sequence[str], counted: bool) -> int | None:
    """Titles may stand above it. Below a row that could be data, one known name could be data too."""
    needed = 1
    for index, (_, cells) in enumerate(rows[:MOST_TITLE_ROWS]):
        found = {Table(cells, []).find(name) for name in known} - {None}
        if len(found) >= needed and not any(map(is_number, cells)):
            return index
        if not counted and (sum(map(bool, cells)) > 1 or len(cells) == len(rows[-1][1]) == 1):
            if any(map(is_number, cells)):
                break
            needed = 2
    return None


def _is_total(rows: Sequence[Row]) -> bool:
    """Whether the last row is called so, and holds the sum of a column."""
    *above, last = (cells for _, cells in rows)
    return last[0].casefold() in ("total", "grand total", "sum") and any(
        total == sum(as_number(cell) or 0 for cell in column)
        for total, column in zip(map(as_number, last), zip(*above, strict=False), strict=False)
    )


def _has_header(path: Path, rows: Sequence[Row], counted: bool) -> bool:
    """Whether the first row is short names, of which one stands above numbers."""
    first, *others = (cells for _, cells in rows)
    if any(map(is_number, first)):
        return False
    short_names = all(len(cell) < 40 and re.fullmatch(r"([\w-]+(\s[\w-]+){0,2})?", cell) for cell in first)
    if short_names and any(all(map(is_number, column)) for column in zip(*others, strict=False)):
        return True
    if counted:
        return False
    raise DataError(f"Is {first} the header of {path}, or its first sample? Give --header or --no-header.")
