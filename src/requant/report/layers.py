"""Where accuracy and time go, layer by layer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from requant.ir import Graph, Node, Role
from requant.ir.graph import owner
from requant.numerics.encoding import Encoding
from requant.quantize.sqnr import EXACT_DB, decibels, fused_clamps
from requant.quantize.statistics import Statistics
from requant.report.data import Histogram, Layer, Step
from requant.runtime.tables import short
from requant.search.result import Result
from requant.targets.base import Cost, Limit, Pass

_BINS = 32
_HUGE_RATIO = 16.0


def layers_of(
    result: Result, noises: Mapping[Node, float], so_far: Mapping[str, float], huge: Mapping[str, float]
) -> tuple[Layer, ...]:
    """One for each node that rounds, or takes cycles or flash."""
    graph, exact = result.artifact.quantized, result.decision.exact.graph
    own = {node.name: decibels(1.0, noise) for node, noise in noises.items()}
    fused, seen = fused_clamps(exact), {node.name: x for node, x in result.plan.statistics.items()}
    cycles, macs, capacity = Counter[str](), Counter[str](), Counter[str]()
    known = {node.name for node in graph.nodes}
    flash, passes = Counter[str](), defaultdict[str, list[Pass]](list)
    for built in result.artifact.built:
        for name, size in built.cost.flash_by_node.items():
            flash[owner(name, known)] += size
        for step in built.cost.passes:
            passes[owner(step.node, known)].append(step)
        for cost in built.cost.layers:
            name = owner(cost.node, known)
            cycles[name] += cost.cycles
            macs[name] += cost.macs
            capacity[name] += cost.cycles * (built.cost.macs_per_cycle or 0)

    layers = []
    for node in graph.nodes:
        name = node.name
        listed = name in own or name in cycles or name in flash
        if not listed and (node.is_constant or node.op.role is Role.SELECTS):
            continue
        encoding, statistics = node.type.encoding, seen.get(fused.get(name, name))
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
                sqnr_so_far=so_far.get(name),
                clipped=clipped,
                cycles=cycles.get(name),
                macs=macs.get(name),
                mac_use=round(macs[name] / capacity[name], 4) if macs[name] and capacity[name] else None,
                waits_for=next(iter(waits(passes[name])), None),
                sram_bytes=max((x.sram_bytes for x in passes[name]), default=None),
                flash_bytes=flash.get(name),
                histogram=histogram,
                outlier=short(huge[node.source.module]) if node.source.module in huge else None,
            )
        )
    return tuple(layers)


def waits(steps: Iterable[Pass | Step]) -> dict[Limit, int]:
    """The cycles that each limit sets, the most first."""
    cycles = Counter[Limit]()
    for step in steps:
        cycles[step.waits_for] += step.cycles
    return dict(cycles.most_common())


def steps_of(call: Sequence[Cost], layers: Iterable[Layer]) -> Iterator[Step]:
    titles = {layer.node: layer.title for layer in layers}
    passes = (step for cost in call for step in cost.passes)
    for (node, limit), group in groupby(passes, lambda step: (owner(step.node, titles), step.waits_for)):
        cycles, sram, dram = zip(*((x.cycles, x.sram_bytes, x.dram_bytes) for x in group), strict=True)
        title = titles.get(node, node)
        yield Step(layer=title, cycles=sum(cycles), waits_for=limit, sram_bytes=max(sram), dram_bytes=max(dram))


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


def worst_of(layers: Iterable[Layer], count: int = 5) -> tuple[Layer, ...]:
    """The noisiest layer of each of the noisiest modules."""
    modules: dict[str, Layer] = {}
    for layer in sorted(layers, key=lambda x: EXACT_DB if x.own_sqnr is None else x.own_sqnr):
        if layer.own_sqnr is not None and layer.own_sqnr < EXACT_DB:
            modules.setdefault(layer.title, layer)
    return tuple(modules.values())[:count]


def outliers(captured: Graph) -> dict[str, float]:
    """By module: how many times larger one output channel's largest parameter is than any other channel's."""
    found = {}
    for node in captured.operations:
        if node.op.role is Role.WEIGHTED and node.source.module and len(node.inputs[1].data) > 1:
            _, weight, bias = node.inputs
            if weight.type.encoding is None:
                rows = weight.data.reshape(len(weight.data), -1)
                second, largest = np.sort(np.max([rows.max(1), -rows.min(1), np.abs(bias.values)], 0))[-2:]
                if largest > _HUGE_RATIO * second > 0:
                    found[node.source.module] = float(largest) / float(second)
    return found
