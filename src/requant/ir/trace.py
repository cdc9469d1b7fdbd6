"""The checkpoint after every pass: verify the graph, and write it to the `debug` folder."""

from __future__ import annotations

from pathlib import Path

from requant.errors import Error
from requant.ir.graph import Graph
from requant.ir.text import graph_text
from requant.ir.verify import verify


class Trace:
    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._passes = 0

    def __call__(self, name: str, graph: Graph) -> Graph:
        if self._folder is not None:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                (self._folder / f"{self._passes:02}-{name}.txt").write_text(graph_text(graph), "utf-8")
            except OSError as error:
                raise Error(f"Cannot write to the debug folder: {error}. Choose another folder.") from error
        self._passes += 1
        verify(graph)
        return graph
