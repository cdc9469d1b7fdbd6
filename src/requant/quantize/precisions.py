"""Give every node a precision, from the default and the user's overrides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from requant.errors import Error
from requant.ir import Graph, Node
from requant.ops import Pin
from requant.precision import Precision
from requant.quantize.statistics import passes_through


def check_overrides(graph: Graph, overrides: Mapping[str, str]) -> None:
    """Give this the captured graph: later, a module may have been folded into its neighbour."""
    modules = sorted({path for node in graph.nodes for path in _lineage(node.source.module)})
    for glob in overrides:
        if not any(fnmatchcase(path, glob) for path in modules):
            nearest = ", ".join(map(repr, get_close_matches(glob, modules, 5, 0.0)))
            raise Error(f"The override {glob!r} matches no module that runs. The nearest paths are {nearest}.")


def overridden(node: Node, overrides: Mapping[str, str]) -> Precision | None:
    """Children inherit, and the last match wins."""
    paths = list(_lineage(node.source.module))
    matches = (name for glob, name in reversed(list(overrides.items())) if any(fnmatchcase(p, glob) for p in paths))
    return next(map(Precision.parse, matches), None)


def assign_precisions(graph: Graph, default: Precision, overrides: Mapping[str, str]) -> dict[Node, Precision]:
    """An operator that reads a pinned tensor works at that tensor's width, unless it is overridden."""
    precisions: dict[Node, Precision] = {}
    pinned_bits: dict[Node, int] = {}
    for node in graph.nodes:
        widths = [pinned_bits[operand] for operand in node.inputs if operand in pinned_bits]
        if isinstance(node.op, Pin):
            pinned_bits[node] = 8 if node.op.encoding.bits <= 8 else 16
        elif widths and passes_through(node):
            pinned_bits[node] = widths[0]
        usual = replace(default, activations=max(widths)) if widths and default.activations else default
        precisions[node] = (overridden(node, overrides) if node.inputs else None) or usual
    return precisions


def _lineage(module: str) -> Iterator[str]:
    names = module.split(".")
    return (".".join(names[:depth]) for depth in range(len(names) + 1))
