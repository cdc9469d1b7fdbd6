"""What only a decoder learns from its calibration passages: its keys' peaks, and each layer's sensitivity."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from requant.ir import Graph, Node
from requant.llm.layout import LOGITS, TOKENS, Layout
from requant.llm.resize import resized
from requant.llm.texts import Passage
from requant.numerics.encoding import Array
from requant.ops import Linear
from requant.progress import bar
from requant.quantize.executors import ByBlock
from requant.reset import RESET


def by_block(graph: Graph, layout: Layout, passages: Sequence[Passage], device: torch.device) -> ByBlock:
    """Runs the prefill graph as it reads a whole passage at once. The nodes keep their names."""
    feeds = [{name: torch.from_numpy(x) for name, x in layout.first_feed(passage).items()} for passage in passages]
    return ByBlock(resized(graph, layout, layout.context), feeds, device)


def key_peaks(executor: ByBlock, layout: Layout) -> dict[str, Array]:
    def add(_: str, __: Node, value: Tensor, so_far: Array | None) -> Array:
        peaks: Array = np.maximum(value[0].abs().amax(2).cpu().numpy(), 0 if so_far is None else so_far)
        return peaks

    keys = {x.output: [executor.graph.outputs[x.output].name] for x in layout.cache if x.axis == 3}
    return dict(executor.collect(keys, add, np.maximum, "Measuring keys"))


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
