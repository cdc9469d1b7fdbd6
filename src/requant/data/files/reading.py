"""What the readers of data files share: the user's settings, and the record that each yields."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from requant.errors import DataError, Error

if TYPE_CHECKING:
    from requant.numerics.encoding import Array

LABEL_NAMES = ("label", "labels", "y", "target", "targets", "class", "classes")


@dataclass(frozen=True)
class Reading:
    """Each field is the command line's flag of that name."""

    columns: tuple[str, ...] = ()
    labels: str | None = None
    limit: int | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    pixel_range: float | None = None
    resize: tuple[int, ...] = ()
    max_length: int | None = None
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sample_rate: int | None = None
    mono: bool | None = None
    full_scale: float | None = None


@dataclass(frozen=True)
class Span:
    """The samples of a sound file that one frame holds."""

    file: Path
    start: int
    length: int  # Less than the frame's at the end of the file.


@dataclass(frozen=True)
class Record:
    """One sample or a stack of them, as a file holds it. An array without a name has its position as its key."""

    where: str
    arrays: Mapping[str | int, Array]
    labels: Array | None = None
    cut: bool = False  # Whether it is a text that had more tokens than the model takes.
    span: Span | None = None


@contextmanager
def reading_of(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library raises for a truncated or foreign file into one line."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise DataError(f"{path} cannot be read as {kind} ({first_line(error)}). Save or copy it again.") from error


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def folded(name: str) -> str:
    """For comparing names. macOS encodes a file's accents otherwise than a keyboard does."""
    return unicodedata.normalize("NFKC", name).casefold()
