"""Apply the float rewrites that the graph's structure allows. Each is kept only if the logits stay as they were."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from requant.ir import Graph
from requant.ir.trace import Trace
from requant.llm.export import agree, evaluate
from requant.llm.heads import equalize_keys, key_peaks, rotate_values
from requant.llm.layout import LOGITS, Layout
from requant.llm.resize import by_block
from requant.llm.rotate import UnsuitedError, rotate_stream
from requant.llm.settings import Settings
from requant.llm.texts import Passage

_KEY_PASSAGES = 2


@dataclass(frozen=True)
class Rewritten:
    graph: Graph
    applied: tuple[str, ...]
    notes: tuple[str, ...]


def rewrite_for_accuracy(
    graph: Graph, layout: Layout, passages: Sequence[Passage], settings: Settings, trace: Trace
) -> Rewritten:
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
    return Rewritten(graph, tuple(applied), tuple(notes))
