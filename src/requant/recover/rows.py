"""Gather the vectors that layers multiply by their weights, from a float graph as it runs.

A large layer gets an evenly spread subset of each sample's positions. Where only an average over positions reaches
the outputs, errors that differ between positions partly cancel, and so they count for less.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from requant.ir import Graph, Node, Op
from requant.ops import AvgPool, Conv, Mean, Sum
from requant.quantize.executors import Executor
from requant.recover.moments import Moments, panels
from requant.reset import RESET

_ROWS_PER_INPUT, _MOST_ROWS = 3, 16384
_WORK = 1 << 30  # Products for one layer's moments, unless it needs more rows.
_POOLED_POSITIONS = 16
_POOLED_SPREAD = 0.5

# Layers that share one weight.
Family = tuple[Node, ...]


def extent(layer: Node) -> tuple[int, int]:
    """The groups, and the inputs that each output has."""
    return layer.op.groups if isinstance(layer.op, Conv) else 1, layer.inputs[1].data[0].size


def gather(executor: Executor, families: Sequence[Family], *, every_row: bool) -> Iterator[tuple[Family, Moments]]:
    """Each family's moments, on the executor's device, as soon as they are complete."""
    total, pooled = max(sum(sample is not RESET for sample in executor.samples), 1), _pooled(executor.graph)
    generators = {family: torch.Generator().manual_seed(0) for family in families}

    def add(family: Family, node: Node, value: Tensor, so_far: Moments | None) -> Moments:
        moments = so_far or Moments(*extent(family[0]), executor.device)
        most = value.numel() if every_row else -(-_rows_wanted(family[0]) // (total * len(family)))
        for layer in family:
            if layer.inputs[0].name == node.name:
                rows = rows_of(layer.op, value, most, generators[family])
                moments.add(rows.mean(0).lerp(rows, _POOLED_SPREAD) if layer in pooled else rows)
        return moments

    watched = {family: sorted({layer.inputs[0].name for layer in family}) for family in families}
    return ((family, found.to(executor.device)) for family, found in executor.collect(watched, add, Moments.merge))


def _rows_wanted(layer: Node) -> int:
    groups, width = extent(layer)
    panel = panels(width)[0].stop
    return max(min(_WORK // (groups * width * max(panel, 128)), _MOST_ROWS), _ROWS_PER_INPUT * panel)


def rows_of(op: Op, x: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """At most `most` of the vectors that a Conv or Linear multiplies by its weights, as [rows, groups, inputs]."""
    if not isinstance(op, Conv):
        rows = x.reshape(-1, 1, x.shape[-1])
        return rows if len(rows) <= most else rows[_spread(len(rows), most, generator).to(x.device)]
    window = op.window
    x = window.pad(x.permute(0, 3, 1, 2) if op.channels_last else x).transpose(0, 1)
    places = torch.arange(x[0].numel(), device=x.device).reshape(x.shape[1:])
    for axis in range(2):
        places = places.unfold(1 + axis, window.reach(axis), window.stride[axis])[..., :: window.dilation[axis]]
    taps = places.reshape(-1, math.prod(window.kernel))
    taps = taps[_spread(len(taps), most, generator).to(x.device)].T.reshape(1, -1)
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
