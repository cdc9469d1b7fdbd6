"""Give every node a precision, from the default and the user's overrides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from requant.errors import Error
from requant.ir import Graph, Node, Role
from requant.ir.graph import lineage
from requant.ops import Table
from requant.precision import Precision
from requant.quantize.plan import Plan
from requant.quantize.statistics import passes_through
from requant.simplify.support.pins import pinned_encodings


def check_overrides(graph: Graph, overrides: Mapping[str, str]) -> None:
    """Give this the captured graph: later, a module may have been folded into its neighbour."""
    modules = sorted({path for node in graph.nodes for path in ("", *lineage(node.source.module))})
    for glob in overrides:
        if not any(fnmatchcase(path, glob) for path in modules):
            nearest = ", ".join(map(repr, get_close_matches(glob, modules, 5, 0.0)))
            raise Error(f"The override {glob!r} matches no module that runs. The nearest paths are {nearest}.")


def overridden(node: Node, overrides: Mapping[str, str]) -> Precision | None:
    """Children inherit, and the last match wins."""
    matches = (name for glob, name in reversed(list(overrides.items())) if _matches(node, glob))
    return next(map(Precision.parse, matches), None)


def idle_overrides(plan: Plan, overrides: Mapping[str, str]) -> Iterator[str]:
    """A note for each override whose modules are left with no operator that it could change."""
    widths = {node: encoding.bits for node, encoding in plan.results.items() if encoding}
    for glob, name in overrides.items():
        bits = Precision.parse(name).activations
        matched = [node for node in plan.graph.operations if _matches(node, glob)]
        reals = [node for node in matched if node.is_real]
        if not matched:
            why = "its modules were folded into their neighbours"
        elif reals and all(node.op.role is Role.SELECTS and widths.get(node, bits) != bits for node in reals):
            why = "its modules only move, look up, select or clamp values, at the width that their neighbours use"
        else:
            continue
        yield f"The override {glob!r} changes nothing: {why}. Override the neighbours instead."


def assign_precisions(graph: Graph, default: Precision, overrides: Mapping[str, str]) -> dict[Node, Precision]:
    """An operator that reads a pinned tensor works at that tensor's width, unless it is overridden."""
    precisions: dict[Node, Precision] = {}
    pinned = pinned_encodings(graph)
    pinned_bits: dict[Node, int] = {}
    for node in graph.nodes:
        widths = [pinned_bits[operand] for operand in node.inputs if operand in pinned_bits]
        if node in pinned:
            pinned_bits[node] = 8 if pinned[node].bits <= 8 else 16
        elif widths and passes_through(node):
            pinned_bits[node] = widths[0]
        usual = replace(default, activations=max(widths)) if widths and default.activations else default
        if node.source.wide and usual.activations:
            usual = Precision(16, usual.weights and max(usual.weights, 8))
        precisions[node] = (overridden(node, overrides) if node.inputs else None) or usual
    return precisions


def _matches(node: Node, glob: str) -> bool:
    """A table belongs to the module of each function in it."""
    steps = (node, *node.op.body.operations) if isinstance(node.op, Table) else (node,)
    return any(fnmatchcase(path, glob) for step in steps for path in ("", *lineage(step.source.module)))
