"""The widths of a language model's tensors: its cache, and which layers keep 8 bits where the others have 4."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from requant.errors import Error
from requant.ir import Builder, Graph, Node, Role
from requant.llm.export import module_of
from requant.llm.layout import LOGITS, TOKENS
from requant.llm.settings import Settings
from requant.ops import Gather, Linear, Pin
from requant.precision import DYNAMIC, FLOAT, Precision
from requant.progress import bar
from requant.quantize.executors import ByBlock
from requant.quantize.precisions import overridden
from requant.quantize.ranges import RangePolicy
from requant.quantize.scheme import Scheme
from requant.quantize.statistics import Statistics
from requant.reset import RESET


def precisions_for(graph: Graph, settings: Settings, kept: Container[str] = ()) -> dict[Node, Precision]:
    """Only linear layers have fewer than 8 bits."""
    default, overrides, block = settings.precision, settings.overrides, settings.target.decoder.block

    def choose(node: Node) -> Precision:
        linear = isinstance(node.op, Linear)
        usual = replace(default, weights=8) if node.name in kept else default
        if (precision := overridden(node, overrides) or usual) == FLOAT:
            return FLOAT
        precision = precision if linear else replace(precision, weights=8)
        if block is None:
            return precision
        if isinstance(node.op, Gather):
            return DYNAMIC
        return replace(precision, activations=None) if linear and node.inputs[0].shape[-1] % block == 0 else FLOAT

    return {node: choose(node) for node in graph.nodes}


def layer_names(graph: Graph) -> dict[str, str]:
    """By node name, each linear layer's name in recipes: its module, numbered from the module's second layer on."""
    names, counts = {}, Counter[str]()
    for node in graph.operations:
        if isinstance(node.op, Linear):
            counts[module := module_of(node)] += 1
            names[node.name] = module if counts[module] == 1 else f"{module}#{counts[module]}"
    return names


def named_layers(graph: Graph, names: Sequence[str]) -> set[str]:
    nodes = {name: node for node, name in layer_names(graph).items()}
    if unknown := [name for name in names if name not in nodes]:
        raise Error(
            f"The recipe keeps {unknown[0]!r} at 8 bits, and this model has no such linear layer. "
            'Correct it, or delete "layers_at_8_bits" to have them chosen again.'
        )
    return {nodes[name] for name in names}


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


def kept_at_8_bits(graph: Graph, sensitivities: Mapping[str, float], settings: Settings) -> set[str]:
    """The layers that gain most from 8 bits for each weight, of those that no override decides."""
    support, overrides = settings.target.decoder, settings.overrides
    *layers, head = (node for node in graph.operations if isinstance(node.op, Linear))
    sizes = {node.name: node.inputs[1].data.size for node in layers if overridden(node, overrides) is None}
    kept = {head.name} if support.keeps_head else set()
    room = support.kept_share * sum(sizes.values())
    for name in sorted(sizes, key=lambda name: -sensitivities.get(name, 0.0) / sizes[name]):
        if sizes[name] <= room:
            kept.add(name)
            room -= sizes[name]
    return kept


def pin_cache(
    graph: Graph, pairs: Iterable[tuple[str, str]], statistics: Mapping[str, Statistics], scheme: Scheme, bits: int
) -> tuple[Graph, dict[str, Statistics]]:
    """Give what goes in, what comes out and the two joined one encoding. It is symmetric, as the HTP wants."""
    pinned: dict[Node, tuple[Pin, Statistics]] = {}
    for input, output in pairs:
        past, new = graph.inputs[input], graph.outputs[output]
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
    outputs = {name: made[node] for name, node in graph.outputs.items()}
    return builder.finish(outputs, graph.state), {**statistics, **named}
