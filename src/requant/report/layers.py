"""Where accuracy and time go, layer by layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from requant.ir import Role
from requant.ir.graph import owner
from requant.numerics.encoding import Encoding
from requant.quantize.noise import own_sqnrs
from requant.quantize.sqnr import bounded, fused_clamps
from requant.quantize.statistics import Statistics
from requant.report.data import Histogram, Layer
from requant.runtime.tables import short
from requant.search.result import Result

_BINS = 32


def layers_of(result: Result, so_far: Mapping[str, float], outliers: Mapping[str, float]) -> tuple[Layer, ...]:
    """One for each node that rounds or takes cycles."""
    graph, exact = result.artifact.quantized, result.decision.exact.graph
    own = {name: bounded(sqnr) for name, sqnr in own_sqnrs(result.plan, graph, exact).items()}
    fused, seen = fused_clamps(exact), {node.name: x for node, x in result.plan.statistics.items()}
    cycles, macs, capacity = Counter[str](), Counter[str](), Counter[str]()
    known = {node.name for node in graph.nodes}
    for built in result.artifact.built:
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
                histogram=histogram,
                outlier=short(outliers[node.source.module]) if node.source.module in outliers else None,
            )
        )
    return tuple(layers)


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
