"""The results that the compiles of a sweep share."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from requant.ir import Graph
from requant.ir.equality import same_graph

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Memo:
    """For compiles of one model, on the same samples and with the same options but for the target.

    So a key holds only a step's name, its graph, and what it reads of the target. A lone compile `keeps` nothing.
    """

    keeps: bool = False
    _graphs: list[Graph] = field(default_factory=list)
    _results: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if not self.keeps:
            return compute()
        if key not in self._results:
            self._results[key] = compute()
        result: Value = self._results[key]
        return result

    def first_like(self, graph: Graph) -> Graph:
        """Each target rewrites the model for itself. Where two get the same, this makes it one object for keys."""
        known = next((earlier for earlier in self._graphs if same_graph(earlier, graph)), None)
        if known is None and self.keeps:
            self._graphs.append(graph)
        return known or graph


ALONE = Memo()
