"""From a decoder to its quantized prefill graph, through the compiler's own passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from requant.codegen.checks import refuse_uncalibrated, unsupported
from requant.errors import UnsupportedError
from requant.ir import Graph
from requant.ir.trace import Trace
from requant.llm.export import check, export
from requant.llm.layout import Layout
from requant.llm.positions import tabulate_positions
from requant.llm.resize import by_block
from requant.llm.rewrites import rewrite_for_accuracy
from requant.llm.rows import as_rows
from requant.llm.settings import Settings
from requant.llm.texts import Passage
from requant.llm.widths import kept_at_8_bits, pin_cache, precisions_for, sensitivities
from requant.ops import Linear
from requant.progress import step
from requant.quantize.materialize import materialize
from requant.quantize.plan import Plan, make_plan
from requant.quantize.ranges import RangePolicy
from requant.quantize.statistics import Statistics, calibrate
from requant.recover.rounding import Limits, fit, with_rounded
from requant.simplify import simplify

_SENSITIVITY_PASSAGES = 4
# One pass serves every layer, since a block's Hessians are dropped before the next block's are gathered.
_LIMITS = Limits(moment_bytes=math.inf, weights=1 << 22, every_row=True)


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    layout: Layout
    rewrites: tuple[str, ...]
    kept: tuple[str, ...]  # The modules that keep 8 bits where the others have 4.
    notes: tuple[str, ...]


def float_graph(decoder: Any, context: int, chunk: int, trace: Trace) -> tuple[Graph, Layout]:
    graph, layout = export(decoder, context, chunk)
    return trace.run(simplify, trace.run(tabulate_positions, trace("export", graph), layout)), layout


def quantize(decoder: Any, passages: Sequence[Passage], settings: Settings, trace: Trace) -> Quantized:
    target, bits = settings.target, settings.cache_bits
    with step("Exporting"):
        graph, layout = float_graph(decoder, settings.context, settings.chunk, trace)
        legal = trace.run(target.legalize, graph)
        _refuse_operators(decoder, legal, settings)
        check(legal, layout, decoder, passages[0])
    rewritten = rewrite_for_accuracy(graph, layout, passages, settings.device, trace, integer_cache=bits is not None)
    # Both names, to free the earlier weights.
    graph = legal = trace.run(target.legalize, trace.run(as_rows, rewritten.graph))

    on, scheme = partial(by_block, graph, layout, device=settings.device), target.decoder_scheme(bits)
    narrow = settings.precision.weights == 4
    kept: set[str] = set()
    if narrow:
        kept = kept_at_8_bits(graph, sensitivities(on(passages[:_SENSITIVITY_PASSAGES])), target.decoder)
    statistics: dict[str, Statistics] = {}

    def plan(graph: Graph) -> Plan:
        return make_plan(graph, precisions_for(graph, settings, kept), statistics, scheme, RangePolicy())

    if plan(graph).uncalibrated:  # A CPU seldom needs a range.
        # 16-bit activations are never clipped, so their ends matter most. The cache is seen whole.
        thinned = {node.name for node in graph.nodes} - {graph.outputs[x.output].name for x in layout.cache}
        statistics = calibrate(on(passages), thinned=thinned if settings.precision.activations == 16 else ())
    if bits is not None:
        graph, statistics = pin_cache(graph, layout, statistics, scheme, bits)
        trace("pin_cache", graph)
    exact = plan(graph)
    rounding = passages if narrow else passages[::-2]  # At 8 bits half will do. The last is the chat.
    final = plan(trace.run(with_rounded, exact, fit(exact, on(rounding), limits=_LIMITS)))
    refuse_uncalibrated(final.uncalibrated)
    modules = tuple(node.source.module.removeprefix("model.") for node in graph.operations if node.name in kept)
    notes = [*rewritten.notes, *final.notes]
    if floats := [
        node for node in graph.operations if isinstance(node.op, Linear) and not exact.precisions[node].weights
    ]:
        notes.append(
            f"{len(floats)} layers stay in float, since their widths are no multiple of {target.decoder.block}. "
            f"The first is in {floats[0].source}."
        )
    return Quantized(trace.run(materialize, final), layout, rewritten.applied, modules, tuple(notes))


def _refuse_operators(decoder: Any, graph: Graph, settings: Settings) -> None:
    target = settings.target
    found = unsupported(graph, precisions_for(graph, settings), target)
    if firsts := {node.op.kind: node for node in reversed(list(found))}:
        lines = "".join(f"  {kind} in {node.source}: {found[node]}\n" for kind, node in firsts.items())
        raise UnsupportedError(
            f"{type(decoder).__name__} has operators that {target.name} cannot run:\n{lines}"
            "Choose another target, or a decoder without them. No target takes a mixture of experts."
        )
