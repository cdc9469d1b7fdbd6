"""The results of chosen modules as extra outputs. They join the quantized graph, so no encoding changes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from requant import ops
from requant.errors import Error
from requant.ir import Graph, Node
from requant.ir.graph import lineage


def check_taps(graph: Graph, globs: Iterable[str]) -> None:
    for glob in globs:
        modules = sorted({path for node in graph.operations for path in lineage(node.source.module)})
        if not any(fnmatchcase(path, glob) for path in modules):
            nearest = ", ".join(map(repr, get_close_matches(glob, modules, 5, 0.0)))
            hint = f"The nearest paths are {nearest}." if modules else "The model has no submodule that computes."
            raise Error(f"The tap {glob!r} matches no module that computes anything. {hint}")


def add_taps(graph: Graph, float_graph: Graph, globs: Sequence[str]) -> tuple[Graph, dict[str, str]]:
    """The quantized `graph` with the taps as outputs; and each tap's module by its name, in the order of running."""
    if not globs:
        return graph, {}
    made = {node.name: node for node in graph.operations}
    tapped: dict[Node, str] = {}
    matched = set()
    for node in float_graph.operations:
        for path in _ending_at(float_graph, node):
            matches = [glob for glob in globs if fnmatchcase(path, glob)]
            if matches and (result := _as_quantized(float_graph, node, made)):
                tapped.setdefault(result, path)
                matched.update(matches)
    for glob in globs:
        if glob not in matched:
            raise Error(f"The tap {glob!r} has no tensor: its module became part of another layer. Tap a neighbour.")

    outputs, modules = dict(graph.outputs), {}
    for node in filter(tapped.__contains__, graph.operations):
        name = stem = "tap_" + re.sub(r"\W", "_", tapped[node], flags=re.ASCII)
        repeats = 0
        while name in outputs or name in graph.inputs:
            name = f"{stem}_{(repeats := repeats + 1)}"
        outputs[name], modules[name] = node, tapped[node]
    return replace(graph, outputs=outputs), modules


def _ending_at(graph: Graph, node: Node) -> list[str]:
    """The modules that return `node`, innermost first."""
    return [
        path
        for path in _owners(node)
        if node in graph.results or any(path not in _owners(reader) for reader in graph.readers[node])
    ]


def _owners(node: Node) -> list[str]:
    """A layer that absorbed a batch norm has the source of the one, and holds the value of the other."""
    absorbed = node.origin.rpartition(".")[0]
    return sorted(dict.fromkeys([*lineage(node.source.module), *lineage(absorbed)]), key=lambda x: -x.count("."))


def _as_quantized(graph: Graph, node: Node, made: dict[str, Node]) -> Node | None:
    """A layer is encoded for what its activation keeps, so it is tapped after that."""
    while graph.uses(node) == 1 and (readers := graph.readers[node]) and isinstance(readers[0].op, ops.Clamp | ops.Pin):
        node = readers[0]
    while node.name not in made and isinstance(node.op, ops.Clamp | ops.Pin):
        node = node.inputs[0]
    return made.get(node.name)
