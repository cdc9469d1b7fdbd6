"""Whether two graphs are the same, to the last name and bit. Nodes and graphs themselves compare by identity."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from requant.ir.graph import Graph, Node


def same_graph(first: Graph, second: Graph) -> bool:
    paired: dict[Node, Node] = {}  # Operands come before their readers, so the recursion stays shallow.

    def same(a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        if isinstance(a, Node):
            if a in paired:
                return paired[a] is b
            paired[a] = b
        if isinstance(a, np.ndarray):
            return a is b or (a.dtype == b.dtype and np.array_equal(a, b))
        if isinstance(a, Mapping):
            return same(tuple(a.items()), tuple(b.items()))
        if isinstance(a, tuple | list):
            return len(a) == len(b) and all(map(same, a, b))
        if is_dataclass(a):
            return all(same(getattr(a, field.name), getattr(b, field.name)) for field in fields(a))
        return a is b or bool(a == b)

    return same(first, second)
