"""How a command ends: its result on stdout, as text or JSON, or one message on stderr and exit status 2."""

from __future__ import annotations

import functools
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import click

from requant.errors import Error


@dataclass(frozen=True)
class Result:
    data: dict[str, Any]
    text: str
    status: int = 0


class Refusal(click.ClickException):
    exit_code = 2


def prints(command: Callable[..., Result | Iterator[str]]) -> Callable[..., None]:
    """Adds `--json`. What the command or a user's model prints meanwhile goes to stderr."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
    @functools.wraps(command)
    def printing(as_json: bool, **arguments: Any) -> None:
        said: set[str] = set()

        def say_once(message: Warning | str, *_: Any, **__: Any) -> None:
            if str(message) not in said:
                said.add(str(message))
                click.echo(f"Warning: {message}", err=True)

        try:
            with redirect_stdout(sys.stderr), warnings.catch_warnings():
                warnings.showwarning = say_once
                result = command(**arguments)
            if not isinstance(result, Result):
                result = Result({"text": "".join(result)}, "") if as_json else _streamed(result)
            click.echo(json.dumps(result.data, indent=2) if as_json else result.text)
        except Error as error:
            raise Refusal(str(error)) from None
        except BrokenPipeError:
            raise  # click ends quietly.
        except OSError as error:
            raise Refusal(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.") from None
        sys.exit(result.status)

    return printing


def _streamed(pieces: Iterator[str]) -> Result:
    """Print text as it comes."""
    for piece in pieces:
        click.echo(piece, nl=False)
    return Result({}, "")


def table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns that are never wrapped or cut, so that each row is one line to grep."""
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
