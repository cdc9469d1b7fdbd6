"""What is learned from the calibration passages: ranges, keys' peaks, each layer's sensitivity, and weights' codes."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from requant.ir import Constant, Node
from requant.llm import ranks
from requant.llm.blocks import Blocks
from requant.llm.layout import LOGITS, Layout
from requant.llm.texts import Passage
from requant.numerics.encoding import Array
from requant.ops import Linear
from requant.progress import bar
from requant.quantize.plan import Plan
from requant.quantize.statistics import Statistics, passes_through
from requant.recover.gptq import Rounder
from requant.recover.moments import Moments
from requant.recover.rounding import Rounded, round_layer

_MOST_WEIGHTS = 1 << 22  # At a time. GPTQ holds about ten copies of them.
_THINNING = 31  # A prime, so that every channel is met.


def key_peaks(blocks: Blocks, layout: Layout, passages: Sequence[Passage]) -> dict[str, Array]:
    keys = {blocks.graph.outputs[x.output]: x.output for x in layout.cache if x.axis == 3}
    peaks: dict[str, Array] = {}

    def observe(node: Node, _: Sequence[Tensor], value: Tensor) -> None:
        if name := keys.get(node):
            peaks[name] = np.maximum(value[0].abs().amax(2).cpu().numpy(), peaks.get(name, 0))

    for _ in bar(blocks.forward(passages, observe), "Measuring keys", len(blocks)):
        pass
    return ranks.merged(peaks, np.maximum)


def calibrate(blocks: Blocks, passages: Sequence[Passage], *, wide: bool = False) -> dict[str, Statistics]:
    """`wide` activations are never clipped, so their ends and a sample of the rest will do. The cache is seen whole."""
    graph = blocks.graph
    cache = {node for name, node in graph.outputs.items() if name != LOGITS}
    found: dict[str, Statistics] = {}

    def observe(node: Node, _: Sequence[Tensor], value: Tensor) -> None:
        if node.is_real and (node in graph.results or not all(map(passes_through, graph.readers[node]))):
            seen = Statistics.of(_thinned(value) if wide and node not in cache else value)
            found[node.name] = found[node.name].merge(seen) if node.name in found else seen

    for _ in bar(blocks.forward(passages, observe), "Calibrating", len(blocks)):
        pass
    return ranks.merged(found, Statistics.merge)


def _thinned(value: Tensor) -> Tensor:
    return torch.cat([value.flatten()[::_THINNING], torch.stack(value.aminmax())])


def sensitivities(blocks: Blocks, passages: Sequence[Passage]) -> dict[str, float]:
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

    for passage in bar(ranks.share(passages), "Weighing layers"):
        chances = torch.rand(len(passage), 1, generator=torch.Generator().manual_seed(sum(passage)))

        def loss(logits: Tensor, chances: Tensor = chances) -> Tensor:
            drawn = torch.searchsorted(logits[0].detach().softmax(1).cumsum(1), chances.to(logits))
            return torch.nn.functional.cross_entropy(logits[0], drawn[:, 0].clamp(max=logits.shape[2] - 1))

        blocks.backward(passage, loss, observe)
    return ranks.merged(found, operator.add)


def round_weights(blocks: Blocks, plan: Plan, passages: Sequence[Passage]) -> dict[Node, Rounded]:
    """GPTQ. A block's Hessians are dropped before the next block's are gathered."""
    layers = {x.name: x for x in plan.graph.operations if isinstance(x.op, Linear) and plan.precisions[x].weights}
    gathered: dict[str, Moments] = {}
    gatherers: dict[str, Node] = {}  # Of the layers that read one input, the first gathers for all.

    def observe(node: Node, operands: Sequence[Tensor], _: Tensor) -> None:
        name = node.inputs[0].name
        if node.name in layers and gatherers.setdefault(name, node) is node:
            width = operands[0].shape[-1]
            if name not in gathered:
                gathered[name] = Moments(1, width, blocks.device)
            gathered[name].add(operands[0].reshape(-1, 1, width))

    def merge(first: Moments, second: Moments) -> Moments:
        first.merge(second)
        return first

    fitted = {}
    for block in bar(blocks.forward(passages, observe), "Rounding weights", len(blocks)):
        if ranks.count() > 1:  # Through the host, so that no rank touches another's device.
            found = ranks.merged({name: _moved(x, "cpu") for name, x in gathered.items()}, merge)
            gathered.update({name: _moved(x, blocks.device) for name, x in found.items()})
        for name, moments in gathered.items():
            rounder = Rounder(moments)
            for layer in (layers[x.name] for x in block if x.name in layers and x.inputs[0].name == name):
                fitted[layer] = _rounded(plan, layer, moments, rounder)
        gathered.clear()
        gatherers.clear()
    return fitted


def _moved(moments: Moments, device: torch.device | str) -> Moments:
    groups, width = moments.mean.shape
    moved = Moments(groups, width, device)
    moved.merge(moments)
    return moved


def _rounded(plan: Plan, layer: Node, moments: Moments, rounder: Rounder) -> Rounded:
    """Outputs are independent, so a layer as large as the head goes in slices."""
    x, weight, bias = layer.inputs
    count = -(-weight.data.size // _MOST_WEIGHTS)
    pieces = []
    for arrays in zip(np.array_split(weight.data, count), np.array_split(bias.data, count), strict=True):
        constants = (replace(bias, op=Constant(data), type=bias.type.shaped(data.shape)) for data in arrays)
        part = replace(layer, inputs=(x, *constants))
        own = replace(
            plan,
            precisions={part: plan.precisions[layer]},
            results={part: plan.results[layer]},
            operands={(part, 0): plan.operands[layer, 0]},
        )
        pieces.append(round_layer(own, [part], moments, rounder))
    fields = ((piece.codes, piece.encoding.scales, piece.encoding.zero_points, piece.shift) for piece in pieces)
    codes, scales, zero_points, shift = map(np.concatenate, zip(*fields, strict=True))
    return Rounded(codes, replace(pieces[0].encoding, scales=scales, zero_points=zero_points), shift)
