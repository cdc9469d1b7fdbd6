"""Each table beside its function. The tables are lowered and simulated as in the program, over all their inputs."""

from __future__ import annotations

import numpy as np
import torch
from pydantic import BaseModel

from requant.ir import Builder, Graph, Node, Stage, Type
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.numerics.encoding import Array
from requant.ops import Table
from requant.options import Options
from requant.quantize.statistics import SATURATED
from requant.targets.registry import find_target

_POINTS = 86  # Every third code of an 8-bit table.


class TablePlot(BaseModel, frozen=True):
    """A function at evenly spaced inputs from `low` to `high`, and what its table gives there."""

    title: str
    low: float
    high: float
    function: tuple[float | None, ...]  # None where it is not finite.
    table: tuple[float, ...]
    largest_error: float  # In output steps, over every input code whose true result is in range.


def short(number: float) -> float:
    """Four digits are enough to plot."""
    return float(f"{number:.4g}")


def tables_of(graph: Graph) -> tuple[TablePlot, ...]:
    """For a graph that was quantized for TOSA."""
    tables = [
        node
        for node in graph.operations
        if isinstance(node.op, Table) and node.type.encoding and node.inputs[0].type.encoding
    ]
    if not tables:
        return ()
    builder = Builder(Stage.QUANTIZED)
    codes, outputs = {}, {}
    for index, node in enumerate(tables):
        source = node.inputs[0].encoding
        codes[f"x{index}"] = every = np.arange(source.codes.low, source.codes.high + 1).astype(source.codes.dtype)
        builder.at(f"table{index}", node.source)
        operand = builder.input(f"x{index}", Type(every.shape, encoding=source))
        outputs[f"y{index}"] = builder.add(node.op, operand, encoding=node.encoding)
    tosa = find_target("tosa")
    (built,) = tosa.build([Part("tables", builder.finish(outputs))], Options(target=tosa.name, effort="fast"), Trace())
    engine = tosa.open(built.file, built.files, next(iter(tosa.engines)))
    results = engine({name: every[None] for name, every in codes.items() if name not in built.unread})
    return tuple(_plot(node, codes[f"x{index}"], results[f"y{index}"][0]) for index, node in enumerate(tables))


def _plot(node: Node, codes: Array, results: Array) -> TablePlot:
    source, result = node.inputs[0].encoding, node.encoding
    x = (codes.astype(np.float64) - source.zero_point) * source.scale
    function = node.op.evaluate(torch.from_numpy(x)).numpy()
    table = (results.astype(np.float64) - result.zero_point) * result.scale
    held = (function >= result.range[0]) & (function <= result.range[1])
    shown = np.linspace(0, len(x) - 1, _POINTS).round().astype(int)
    return TablePlot(
        title=f"{node.source.module or node.name} ({source.bits} to {result.bits} bits)",
        low=short(x[0]),
        high=short(x[-1]),
        function=tuple(short(y) if abs(y) < SATURATED else None for y in function[shown]),
        table=tuple(map(short, table[shown])),
        largest_error=short(np.abs(table - function).max(initial=0, where=held) / result.scale),
    )
