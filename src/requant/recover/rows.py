"""Gather the vectors that layers multiply by their weights, from a float graph as it runs.

A large layer gets an evenly spread subset of each sample's positions. Where only an average over positions reaches
the outputs, errors that differ between positions partly cancel, and so they count for less.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from requant.ir import Graph, Node, Op
from requant.ir.evaluate import Feed, Interpreter
from requant.ops import AvgPool, Conv, Mean, Sum
from requant.recover.moments import Moments, panels
from requant.recover.work import count
from requant.reset import Reset

_ROWS_PER_INPUT, _MOST_ROWS = 3, 16384
_WORK = 1 << 30  # Products for one layer's moments, unless it needs more rows.
_POOLED_POSITIONS = 16
_POOLED_SPREAD = 0.5

# Layers that share one weight.
Family = tuple[Node, ...]


def extent(layer: Node) -> tuple[int, int]:
    """The groups, and the inputs that each output has."""
    return layer.op.groups if isinstance(layer.op, Conv) else 1, layer.inputs[1].data[0].size


def gather(graph: Graph, families: Sequence[Family], samples: Iterable[Feed | Reset]) -> dict[Family, Moments]:
    total = max(count(samples), 1)
    moments = {family: Moments(*extent(family[0])) for family in families}
    pooled = _pooled(graph)
    watchers = defaultdict(list)
    for family in families:
        groups, width = extent(family[0])
        panel = panels(width)[0].stop
        wanted = max(min(_WORK // (groups * width * max(panel, 128)), _MOST_ROWS), _ROWS_PER_INPUT * panel)
        generator = torch.Generator().manual_seed(0)
        for layer in family:
            watchers[layer.inputs[0]].append((layer, moments[family], -(-wanted // (total * len(family))), generator))

    def observe(node: Node, value: Tensor) -> None:
        for layer, gathered, most, generator in watchers.get(node, ()):
            rows = rows_of(layer.op, value, most, generator)
            gathered.add(rows.mean(0).lerp(rows, _POOLED_SPREAD) if layer in pooled else rows)

    if not graph.state:  # What follows the last of them need not run.
        last = max(index for index, node in enumerate(graph.nodes) if node in watchers)
        graph = replace(graph, nodes=graph.nodes[: last + 1], outputs={})
    with torch.no_grad():
        for _ in Interpreter(graph).stream(samples, observe):
            pass
    return moments


def rows_of(op: Op, x: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """At most `most` of the vectors that a Conv or Linear multiplies by its weights, as [rows, groups, inputs]."""
    if not isinstance(op, Conv):
        rows = x.reshape(-1, 1, x.shape[-1])
        return rows[_spread(len(rows), most, generator)]
    window = op.window
    x = window.pad(x.permute(0, 3, 1, 2) if op.channels_last else x).transpose(0, 1)
    places = torch.arange(x[0].numel(), device=x.device).reshape(x.shape[1:])
    for axis in range(2):
        places = places.unfold(1 + axis, window.reach(axis), window.stride[axis])[..., :: window.dilation[axis]]
    taps = places.reshape(-1, math.prod(window.kernel))
    taps = taps[_spread(len(taps), most, generator)].T.reshape(1, -1)
    columns = x.reshape(len(x), -1).gather(1, taps.expand(len(x), -1))
    return columns.reshape(op.groups, len(x) // op.groups * math.prod(window.kernel), -1).permute(2, 0, 1)


def _spread(total: int, most: int, generator: torch.Generator) -> Tensor:
    """One index from each of `most` equal stretches."""
    if total <= most:
        return torch.arange(total)
    return (torch.arange(most) * total + torch.randint(total, (most,), generator=generator)) // most


def _pooled(graph: Graph) -> set[Node]:
    """The convolutions whose every path to an output leads through a wide average."""

    def averages(node: Node) -> bool:
        x = node.inputs[0].type
        return isinstance(node.op, AvgPool | Mean | Sum) and x.static and x.size >= _POOLED_POSITIONS * node.type.size

    found: set[Node] = set()
    for node in reversed(graph.operations):
        if node not in graph.results and all(reader in found or averages(reader) for reader in graph.readers[node]):
            found.add(node)
    return {node for node in found if isinstance(node.op, Conv)}
