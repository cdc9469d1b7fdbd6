"""Progress bars for long steps. They go to stderr, and only where it is a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def bar(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, description, total, console=console, transient=True) if console.is_terminal else items


@contextmanager
def step(description: str) -> Iterator[None]:
    """A spinner, for a step whose length is not known."""
    with Console(stderr=True).status(description):
        yield
