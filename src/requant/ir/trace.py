"""The runner of passes. It verifies each result, and writes it to the `debug` folder."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec
from weakref import WeakSet

from requant.errors import Error
from requant.ir.graph import Graph
from requant.ir.text import graph_text
from requant.ir.verify import InvalidGraphError, verify

P = ParamSpec("P")


class Trace:
    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._passes = 0
        self._verified: WeakSet[Graph] = WeakSet()  # A pass that changes nothing returns its argument.

    def run(self, function: Callable[P, Graph], /, *args: P.args, **kwargs: P.kwargs) -> Graph:
        """Run a pass: a function that returns a graph. Its name is the function's."""
        return self(function.__name__, function(*args, **kwargs))

    def __call__(self, name: str, graph: Graph) -> Graph:
        """Take `graph` as the result of the pass `name`, where that has other results too."""
        if self._folder is not None:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                (self._folder / f"{self._passes:02}-{name}.txt").write_text(graph_text(graph), "utf-8")
            except OSError as error:
                raise Error(f"Cannot write to the debug folder: {error}. Choose another folder.") from error
        self._passes += 1
        if graph not in self._verified:
            try:
                verify(graph)
            except InvalidGraphError as error:
                raise InvalidGraphError(f"after the pass {name}:\n{error}") from None
            self._verified.add(graph)
        return graph
