"""Where accuracy and time go, layer by layer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from requant.codegen.build import Outcome
from requant.ir import Graph, Node, Role
from requant.ir.evaluate import Feed, Interpreter, round_to
from requant.ir.graph import owner
from requant.numerics.encoding import Encoding
from requant.ops import Clamp
from requant.quantize.statistics import SATURATED, Statistics
from requant.report.data import Histogram, Layer, bounded, decibels, short

_BINS = 32
_KEPT_ELEMENTS = 8191  # Of each tensor, to compare.
_LARGE_MODEL = 1 << 22  # With more weights than this, errors are traced on one sample.


def layers_of(outcome: Outcome, feeds: Sequence[Feed], outliers: Mapping[str, float]) -> tuple[Layer, ...]:
    """One for each node that rounds or takes cycles. `feeds` are the few samples on which errors are traced."""
    graph = outcome.quantized
    own = {layer.node: bounded(layer.sqnr) for layer in outcome.layers}
    if sum(node.data.size for node in graph.nodes if node.is_constant) > _LARGE_MODEL:
        feeds = feeds[:1]
    expected, actual = _excerpts(outcome.float_graph, feeds), _excerpts(graph, feeds)
    fused = _fused_clamps(outcome.float_graph)
    cycles, macs, capacity = Counter[str](), Counter[str](), Counter[str]()
    known = {node.name for node in graph.nodes}
    for built in outcome.built:
        for cost in built.cost.layers:
            name = owner(cost.node, known)
            cycles[name] += cost.cycles
            macs[name] += cost.macs
            capacity[name] += cost.cycles * (built.cost.macs_per_cycle or 0)

    layers = []
    for node in graph.nodes:
        name = node.name
        if name not in own and name not in cycles and (node.is_constant or node.op.role is Role.SELECTS):
            continue
        result = fused.get(name, name)
        encoding, statistics = node.type.encoding, outcome.statistics.get(result)
        histogram, clipped = _spread(statistics, encoding) if statistics and encoding else (None, None)
        weight = node.inputs[1].type.encoding if node.op.role is Role.WEIGHTED else None
        layers.append(
            Layer(
                node=name,
                kind=node.op.kind,
                module=node.source.module,
                line=node.source.line,
                activation_bits=encoding.bits if encoding else None,
                weight_bits=(weight.codes.high - weight.codes.low).bit_length() if weight else None,
                own_sqnr=own.get(name),
                sqnr_so_far=_sqnr(expected.get(result), actual.get(result, actual.get(name))),
                clipped=clipped,
                cycles=cycles.get(name),
                macs=macs.get(name),
                mac_use=round(macs[name] / capacity[name], 4) if macs[name] and capacity[name] else None,
                histogram=histogram,
                outlier=short(outliers[node.source.module]) if node.source.module in outliers else None,
            )
        )
    return tuple(layers)


def _fused_clamps(graph: Graph) -> dict[str, str]:
    """The clamp that each node is judged after: all that is kept of a convolution is what its ReLU lets through."""
    return {
        node.inputs[0].name: node.name
        for node in graph.operations
        if isinstance(node.op, Clamp) and graph.uses(node.inputs[0]) == 1
    }


def _sqnr(expected: Tensor | None, actual: Tensor | None) -> float | None:
    if expected is None or actual is None or expected.shape != actual.shape:
        return None
    usable = expected.abs() < SATURATED
    expected, actual = expected[usable].double(), actual[usable].double()
    return decibels(float(expected.square().sum()), float((expected - actual).square().sum()))


def _excerpts(graph: Graph, feeds: Sequence[Feed]) -> dict[str, Tensor]:
    """Elements from all over each real value, as its readers see them."""
    kept: dict[str, list[Tensor]] = defaultdict(list)

    def observe(node: Node, value: Tensor) -> None:
        if node.is_real:
            size = value.numel()
            # A prime stride visits every channel and position alike.
            excerpt = value.take(torch.arange(min(size, _KEPT_ELEMENTS)) * 2_147_483_647 % size)
            kept[node.name].append(round_to(excerpt, node.encoding) if node.type.encoding else excerpt)

    with torch.no_grad():
        for _ in Interpreter(graph).stream(feeds, observe):
            pass
    return {name: torch.cat(excerpts) for name, excerpts in kept.items()}


def _spread(statistics: Statistics, encoding: Encoding) -> tuple[Histogram, float]:
    values, counts = statistics.histogram
    lowest, highest = encoding.range
    low, high = min(statistics.low, lowest), max(statistics.high, highest)
    binned, _ = np.histogram(values, _BINS, (low, high), weights=counts)
    outside = (values < lowest - encoding.scale / 2) | (values > highest + encoding.scale / 2)
    histogram = Histogram(
        low=short(low), high=short(high), counts=tuple(binned.tolist()), range=(short(lowest), short(highest))
    )
    return histogram, short(counts[outside].sum() / counts.sum())
