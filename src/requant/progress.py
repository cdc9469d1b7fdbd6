"""Progress bars for long steps. They go to stderr, and only where it is a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def bar(items: Iterable[Item], description: str | None, total: int | None = None) -> Iterable[Item]:
    console = Console(stderr=True)
    if description is None or not console.is_terminal:
        return items
    return track(items, description, total, console=console, transient=True)


@contextmanager
def step(description: str) -> Iterator[None]:
    """A spinner, for a step whose length is not known."""
    with Console(stderr=True).status(description):
        yield
