"""From a decoder to its quantized prefill graph, through the compiler's own passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from requant.codegen.checks import refuse_uncalibrated, unsupported
from requant.errors import UnsupportedError
from requant.ir import Graph
from requant.ir.trace import Trace
from requant.llm.export import WRAPPER, agree, check, evaluate, export
from requant.llm.heads import equalize_keys, key_peaks, rotate_values
from requant.llm.layout import LOGITS, Layout
from requant.llm.positions import tabulate_positions
from requant.llm.resize import by_block, resized
from requant.llm.rotate import UnsuitedError, rotate_stream
from requant.llm.rows import as_rows
from requant.llm.settings import Settings
from requant.llm.texts import Passage
from requant.llm.widths import kept_at_8_bits, layer_names, named_layers, pin_cache, precisions_for, sensitivities
from requant.ops import Linear
from requant.precision import FLOAT
from requant.progress import step
from requant.quantize.materialize import materialize
from requant.quantize.plan import Plan, make_plan
from requant.quantize.precisions import idle_overrides, overridden
from requant.quantize.ranges import RangePolicy
from requant.quantize.statistics import Statistics, calibrate
from requant.recover.rounding import Limits, fit, with_rounded
from requant.search.recipe import architecture
from requant.simplify import simplify

_KEY_PASSAGES = 2
_SENSITIVITY_PASSAGES = 4
_COMPARED_TOKENS = 128
_MOST_CACHE_LOSS = 2.0  # The KL with a cache of bytes, over that with a wider one.
# One pass serves every layer, since a block's Hessians are dropped before the next block's are gathered.
LIMITS = Limits(moment_bytes=math.inf, weights=1 << 22, every_row=True)


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    layout: Layout
    architecture: str
    rewrites: tuple[str, ...]
    kept: tuple[str, ...]  # The layers that keep 8 bits where the others have 4.
    cache_bits: int | None
    notes: tuple[str, ...]


def simplified(exported: Graph, layout: Layout, trace: Trace) -> Graph:
    return trace.run(simplify, trace.run(tabulate_positions, trace("export", exported), layout))


def quantize(decoder: Any, passages: Sequence[Passage], settings: Settings, trace: Trace) -> Quantized:
    target, bits = settings.target, settings.cache_bits
    with step("Exporting"):
        graph, layout = export(decoder, settings.context, settings.chunk)
        settings.check(graph)
        digest, graph = architecture(graph), simplified(graph, layout, trace)
        legal = trace.run(target.legalize, graph)
        refuse_operators(decoder, legal, settings)
        check(legal, layout, decoder, passages[0])
    graph, rewrites, left_out = rewrite_for_accuracy(graph, layout, passages, settings, trace)
    # Both names, to free the earlier weights.
    graph = legal = trace.run(target.legalize, trace.run(as_rows, graph))

    on = partial(by_block, graph, layout, device=settings.device)
    kept: set[str] = set()
    if settings.precision.weights == 4 and settings.layers_at_8_bits is not None:
        kept = named_layers(graph, settings.layers_at_8_bits)
    elif settings.precision.weights == 4:
        kept = kept_at_8_bits(graph, sensitivities(on(passages[:_SENSITIVITY_PASSAGES])), settings)
    kept -= {node.name for node in graph.operations if overridden(node, settings.overrides)}
    used = set(precisions_for(graph, settings, kept).values())
    statistics: dict[str, Statistics] = {}

    def plan(graph: Graph, cache_bits: int | None = None) -> Plan:
        scheme, seen = target.decoder_scheme(cache_bits), statistics
        if cache_bits is not None:
            graph, seen = pin_cache(graph, [(x.input, x.output) for x in layout.cache], seen, scheme, cache_bits)
        return make_plan(graph, precisions_for(graph, settings, kept), seen, scheme, RangePolicy())

    if plan(graph).uncalibrated:  # A CPU seldom needs a range.
        # 16-bit activations are never clipped, so their ends matter most. The cache is seen whole.
        thinned = {node.name for node in graph.nodes} - {graph.outputs[x.output].name for x in layout.cache}
        statistics = calibrate(on(passages), thinned=() if any(x.activations == 8 for x in used) else thinned)
    exact = plan(graph)
    # At 8 bits half of the passages will do. The last is the chat.
    rounding = passages if any(x.weights == 4 for x in used) else passages[::-2]
    rounded = trace.run(with_rounded, exact, fit(exact, on(rounding), limits=LIMITS))
    refuse_uncalibrated((final := plan(rounded, bits)).uncalibrated)
    if wider := settings.wider_cache:
        with step("Choosing the cache's width"):
            narrow, wide = divergences(
                graph, [final, other := plan(rounded, wider)], layout, passages[-2::-2] or passages
            )
        if narrow > _MOST_CACHE_LOSS * wide:
            note = f"The cache has {wider} bits: on a sample the KL is {wide:.2g}, and {narrow:.2g} with {bits}."
            final, bits, left_out = other, wider, (*left_out, f"{note} Pass cache_bits={bits} to halve it anyway.")
    trace("pin_cache", final.graph)
    names = tuple(name for node, name in layer_names(graph).items() if node in kept)
    notes = (*left_out, *final.notes, *plan_notes(final, settings))
    return Quantized(trace.run(materialize, final), layout, digest, rewrites, names, bits, notes)


def divergences(exact: Graph, plans: Sequence[Plan], layout: Layout, passages: Sequence[Passage]) -> list[float]:
    """The KL from the float graph to each plan's emulation, on the first tokens of the passages."""
    length = min(layout.context, _COMPARED_TOKENS)
    feeds = [layout.first_feed(x[:length]) for x in passages[: math.ceil(_COMPARED_TOKENS / length)]]

    def chances(graph: Graph) -> Tensor:
        whole = resized(graph, layout, length)
        return torch.cat([torch.from_numpy(evaluate(whole, x)[LOGITS][0]) for x in feeds]).double().log_softmax(1)

    expected = chances(exact)
    return [float((expected.exp() * (expected - chances(materialize(x)))).sum(1).mean()) for x in plans]


def rewrite_for_accuracy(
    graph: Graph, layout: Layout, passages: Sequence[Passage], settings: Settings, trace: Trace
) -> tuple[Graph, tuple[str, ...], tuple[str, ...]]:
    """The graph, the rewrites that it allows, and a note on each other. One is kept only if the logits stay."""
    rewrites: dict[str, Callable[[Graph], Graph]] = {
        "residual rotation": lambda graph: trace.run(rotate_stream, graph),
        "value rotation": lambda graph: trace.run(rotate_values, graph, layout),
    }
    if settings.cache_bits is not None:
        peaks = key_peaks(by_block(graph, layout, passages[:_KEY_PASSAGES], settings.device), layout)
        rewrites["key equalization"] = lambda graph: trace.run(equalize_keys, graph, layout, peaks)
    feed = layout.first_feed(passages[0][: layout.chunk])
    expected = evaluate(graph, feed)[LOGITS]
    applied, notes = [], []
    for name, rewrite in rewrites.items():
        try:
            changed = rewrite(graph)
        except UnsuitedError as error:
            notes.append(f"The {name} is left out: {error}.")
            continue
        if agree(expected, evaluate(changed, feed)[LOGITS]):
            graph = changed
            applied.append(name)
        else:
            notes.append(f"The {name} is left out: it would change this model's logits.")
    return graph, tuple(applied), tuple(notes)


def plan_notes(plan: Plan, settings: Settings) -> Iterator[str]:
    yield from (note.replace(f"'{WRAPPER}.", "'", 1) for note in idle_overrides(plan, settings.overrides))
    layers = (node for node in plan.graph.operations if isinstance(node.op, Linear))
    if floats := [x for x in layers if plan.precisions[x] == FLOAT and overridden(x, settings.overrides) != FLOAT]:
        yield (
            f"{len(floats)} layers stay in float, since their widths are no multiple of "
            f"{settings.target.decoder.block}. The first is in {floats[0].source}."
        )


def refuse_operators(decoder: Any, graph: Graph, settings: Settings) -> None:
    target = settings.target
    found = unsupported(graph, precisions_for(graph, settings), target)
    if firsts := {node.op.kind: node for node in reversed(list(found))}:
        lines = "".join(f"  {kind} in {node.source}: {found[node]}\n" for kind, node in firsts.items())
        raise UnsupportedError(
            f"{type(decoder).__name__} has operators that {target.name} cannot run:\n{lines}"
            "Choose another target or precision, or a decoder without them. No target takes a mixture of experts."
        )
