"""The widths of a language model's tensors: its cache, and which layers keep 8 bits where the others have 4."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from requant.ir import Builder, Graph, Node, Role
from requant.llm.layout import LOGITS, TOKENS, Layout
from requant.llm.settings import Settings
from requant.ops import Linear, Pin
from requant.precision import FLOAT, Precision
from requant.progress import bar
from requant.quantize.executors import ByBlock
from requant.quantize.ranges import RangePolicy
from requant.quantize.scheme import Scheme
from requant.quantize.statistics import Statistics
from requant.reset import RESET
from requant.targets.base import DecoderSupport


def precisions_for(graph: Graph, settings: Settings, kept: Container[str] = ()) -> dict[Node, Precision]:
    """Only the linear layers that are not `kept` have fewer than 8 bits."""
    asked, block = settings.precision, settings.target.decoder.block

    def choose(node: Node) -> Precision:
        linear = isinstance(node.op, Linear)
        precision = asked if linear and node.name not in kept else replace(asked, weights=8)
        if block is None:
            return precision
        return replace(precision, activations=None) if linear and node.inputs[0].shape[-1] % block == 0 else FLOAT

    return {node: choose(node) for node in graph.nodes}


def sensitivities(executor: ByBlock) -> dict[str, float]:
    """For each linear layer, up to one factor, the KL that rounding its weights adds.

    The gradient of a sampled token's loss estimates the Fisher information of each output. An output's noise goes with
    the energy of its weights and of the input.
    """
    found: defaultdict[str, float] = defaultdict(float)

    def observe(node: Node, operands: Sequence[Tensor], value: Tensor) -> None:
        if isinstance(node.op, Linear) and value.requires_grad:
            inputs, weights = (x.detach().square().mean(-1) * x.shape[-1] ** 0.5 for x in operands[:2])

            def note(gradient: Tensor) -> None:
                found[node.name] += float((gradient.square() @ weights * inputs).sum())

            value.register_hook(note)  # type: ignore[no-untyped-call]

    ranks = executor.join("sensitivities")
    for feed in bar([x for x in executor.share(ranks) if x is not RESET], "Measuring sensitivity"):
        tokens = feed[TOKENS][0]
        chances = torch.rand(len(tokens), 1, generator=torch.Generator().manual_seed(int(tokens.sum())))

        def loss(logits: Tensor, chances: Tensor = chances) -> Tensor:
            drawn = torch.searchsorted(logits[0].detach().softmax(1).cumsum(1), chances.to(logits))
            return torch.nn.functional.cross_entropy(logits[0], drawn[:, 0].clamp(max=logits.shape[2] - 1))

        executor.backward(feed, LOGITS, loss, observe)
    shares = list(ranks.gather(found))
    return {name: sum(share[name] for share in shares) for name in set().union(*shares)}


def kept_at_8_bits(graph: Graph, sensitivities: Mapping[str, float], support: DecoderSupport) -> set[str]:
    """The layers that gain most from 8 bits for each weight."""
    *layers, head = (node for node in graph.operations if isinstance(node.op, Linear))
    sizes = {node.name: node.inputs[1].data.size for node in layers}
    kept, room = {head.name} if support.keeps_head else set(), support.kept_share * sum(sizes.values())
    for name in sorted(sizes, key=lambda name: -sensitivities.get(name, 0.0) / sizes[name]):
        if sizes[name] <= room:
            kept.add(name)
            room -= sizes[name]
    return kept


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
