"""The widths of a language model's tensors: its cache, its layers, and where they differ from a target's usual ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from requant.ir import Builder, Graph, Node, Role
from requant.llm.layout import Layout
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import Linear, MatMul, Pin
from requant.precision import FLOAT, Precision
from requant.quantize.ranges import RangePolicy
from requant.quantize.scheme import Scheme
from requant.quantize.statistics import Statistics
from requant.targets.base import Target
from requant.targets.cpu.scheme import CpuScheme
from requant.targets.cpu.target import CpuTarget
from requant.targets.htp.scheme import HtpScheme
from requant.targets.htp.target import HtpTarget
from requant.targets.onnx.schemes import BLOCK, block_scales, in_blocks

# Of the weights that would have 4 bits, this share keeps 8. A CPU needs less, since its cache is float, and its speed
# goes with the bytes that it reads.
_SPARED, _SPARED_ON_CPU = 0.2, 0.1
_LONG_BLOCK = 128  # 8 bits need fewer scales, and the kernel is then a quarter faster. A row's last may be short.


class _CpuBlocks(CpuScheme):
    """At 8 bits too, the kernel for blocks: it quantizes activations by the block, and so bears their outliers."""

    def weight_encoding(self, node: Node, precision: Precision, smallest_scales: Array) -> Encoding:
        codes = Codes.full(precision.weights or 8)
        scales = block_scales(node, codes)
        if precision.weights == 4 or node.inputs[0].shape[-1] < 4 * _LONG_BLOCK:
            return in_blocks(codes, scales)
        starts = np.arange(0, scales.shape[1], _LONG_BLOCK // BLOCK)
        return replace(in_blocks(codes, np.maximum.reduceat(scales, starts, 1)), block=_LONG_BLOCK)


class _HtpByteCache(HtpScheme):
    """The HTP multiplies 16 bits by 8, so attention reads the cache as it is."""

    def operand_bits(self, node: Node, index: int, bits: int) -> int | None:
        return 8 if isinstance(node.op, MatMul) and index == 1 else bits


def scheme_for(target: Target, cache_bits: int | None) -> Scheme:
    if isinstance(target, CpuTarget):
        return _CpuBlocks()
    return _HtpByteCache(target.chip) if isinstance(target, HtpTarget) and cache_bits == 8 else target.scheme


def precisions_for(graph: Graph, target: Target, asked: Precision, spared: set[str]) -> dict[Node, Precision]:
    """Only the linear layers that are not `spared` have fewer than 8 bits. On a CPU all else is float."""

    def choose(node: Node) -> Precision:
        linear = isinstance(node.op, Linear)
        precision = asked if linear and node.name not in spared else replace(asked, weights=8)
        if not isinstance(target, CpuTarget):
            return precision
        return replace(precision, activations=None) if linear and node.inputs[0].shape[-1] % BLOCK == 0 else FLOAT

    return {node: choose(node) for node in graph.nodes}


def spare(graph: Graph, sensitivities: Mapping[str, float], target: Target) -> set[str]:
    """The layers that gain most from 8 bits for each weight, and on an NPU the head."""
    *layers, head = (node for node in graph.operations if isinstance(node.op, Linear))
    sizes = {node.name: node.inputs[1].data.size for node in layers}
    spared, share = (set(), _SPARED_ON_CPU) if isinstance(target, CpuTarget) else ({head.name}, _SPARED)
    room = share * sum(sizes.values())
    for name in sorted(sizes, key=lambda name: -sensitivities.get(name, 0.0) / sizes[name]):
        if sizes[name] <= room:
            spared.add(name)
            room -= sizes[name]
    return spared


def pin_cache(
    graph: Graph, layout: Layout, statistics: Mapping[str, Statistics], scheme: Scheme, bits: int
) -> tuple[Graph, dict[str, Statistics]]:
    """Give what goes in, what comes out and the two joined one encoding. It is symmetric, as the HTP wants."""
    pinned: dict[Node, tuple[Pin, Statistics]] = {}
    for cached in layout.cache:
        past, new = graph.inputs[cached.input], graph.outputs[cached.output]
        seen = statistics[new.name]
        peak = max(map(abs, RangePolicy().choose(seen, bits)))
        joined = (reader for reader in graph.readers[past] if reader.op.role is Role.SELECTS)
        pinned |= dict.fromkeys((past, new, *joined), (Pin(scheme.activation(bits, -peak, peak)), seen))
    builder = Builder(graph.stage)

    def visit(node: Node, operands: list[Node]) -> Node:
        copy = builder.copy(node, operands)
        return builder.add(pinned[node][0], copy) if node in pinned else copy

    made = builder.replay(graph, visit)
    named = {x.name: seen for node, (_, seen) in pinned.items() for x in (made[node], *made[node].inputs)}
    return builder.finish({name: made[node] for name, node in graph.outputs.items()}), {**statistics, **named}
