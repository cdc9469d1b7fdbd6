"""The constants of a graph that training changes: their float values, their rounding, and the way back into a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from requant.ir import Builder, Graph, Node, Role, rewrite
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Encoding
from requant.ops import Gather
from requant.quantize.materialize import materialize
from requant.quantize.plan import Plan
from requant.train.network import Use

# A float weight starts this near to its code, in steps. At 0.5, the first noise would undo what GPTQ chose.
_WITHIN = 0.25
_BIAS_ROOM = 1 - 2**-20  # Keeps a bias within its codes when float32 rounds it.


@dataclass(frozen=True, eq=False)
class Slot:
    """One tensor to train. Layers that share a weight keep sharing it."""

    constant: Node
    layers: tuple[Node, ...]
    index: int  # 0 for an embedding's table, 1 for a weight and 2 for a bias.


Values = Mapping[Slot, Tensor]


class Weights:
    """Of a float graph, or with a `plan`, of that plan's graph as its program rounds them. No scale changes.

    `exact` has the layers before their weights were rounded. With `tables`, embeddings are trained too.
    """

    def __init__(self, exact: Graph, plan: Plan | None = None, *, tables: bool = False) -> None:
        self.graph = exact if plan is None else plan.graph
        self.running = exact if plan is None else materialize(plan)  # What a Network is to run.
        self._exact = {node.name: node for node in exact.operations}
        self._encodings: dict[Use, Encoding] = {}
        self._grids: dict[tuple[Encoding, torch.device], tuple[Tensor, ...]] = {}
        self._gains: dict[str, tuple[Node, Encoding]] = {}  # Layers with a scale for each weight: that, and the bias's.
        running = {node.name: node for node in self.running.operations}
        families: defaultdict[tuple[int, Hashable], list[Node]] = defaultdict(list)
        for node in self.graph.operations:
            if (twin := running.get(node.name)) is None or twin.op != node.op:
                continue
            if node.op.role is Role.WEIGHTED:
                # Equal constants are one node, so a bias is shared only beside its weight, and so is a gain.
                families[1, node.inputs[1] if node.inputs[1].rank > 1 else node.inputs[1:]].append(node)
                families[2, node.inputs[1:]].append(node)
                rounded = (1, 2) if _keeps_scales(twin, node, plan) else ()
                if _has_a_scale_each(twin.inputs[1]) and (steps := twin.inputs[2].type.encoding):
                    self._gains[node.name] = twin.inputs[1], steps
            elif tables and isinstance(node.op, Gather) and node.is_real and node.inputs[0].is_constant:
                families[0, node.inputs[0]].append(node)
                rounded = (0,)  # type: ignore[assignment]
            else:
                continue
            self._encodings |= {(node.name, at): x for at in rounded if (x := twin.inputs[at].type.encoding)}
        self.slots = [Slot(layers[0].inputs[at], tuple(layers), at) for (at, _), layers in families.items()]

    def start(self, slot: Slot) -> Tensor:
        """Float values that round to the graph's, and lean towards those from before the rounding."""
        given, exact = tensor_of(slot.constant), self._unrounded(slot)
        if slot.index != 1 or (encoding := slot.constant.type.encoding) is None:
            return given.clone()
        reach = _WITHIN * self._grid(encoding, given)[0]
        return exact.clamp(given - reach, given + reach)

    def pruned(self, slot: Slot) -> Tensor:
        """The weights that were 0 before any rounding."""
        return (self._unrounded(slot) == 0) & (tensor_of(slot.constant) == 0)

    def rounded(self, slot: Slot, value: Tensor, layer: Node | None = None) -> Tensor:
        """As a layer reads it, by default the first. The gradient passes unchanged."""
        if (encoding := self._encodings.get(((layer or slot.layers[0]).name, slot.index))) is None:
            return value
        scales, low, high = self._grid(encoding, value)
        room = _BIAS_ROOM if slot.index == 2 else 1.0
        fixed = value.detach()
        return (fixed / scales).round_().clamp(low * room, high * room).mul_(scales) + (value - fixed)

    def bound(self, values: Values) -> dict[Use, Tensor]:
        """What a Network takes."""
        found: dict[tuple[Slot, Encoding | None], Tensor] = {}
        uses = {}
        for slot, value in values.items():
            for layer in slot.layers:
                if (key := (slot, self._encodings.get((layer.name, slot.index)))) not in found:
                    found[key] = self.rounded(slot, value, layer)
                uses[layer.name, slot.index] = found[key]
        for name, (start, encoding) in self._gains.items():  # A bias's step follows its weight's scale.
            gain, bias = uses[name, 1].detach().flatten(), uses[name, 2]
            steps = self._grid(encoding, bias)[0] * (gain / tensor_of(start).flatten().to(gain.device)).abs()
            error = (bias.detach() / steps).round() * steps - bias.detach()
            uses[name, 2] = bias + error.nan_to_num(0.0, 0.0, 0.0)
        return uses

    def written(self, values: Values) -> Graph:
        """The graph with these values. A plan of it has the same encodings."""
        uses = self.bound({slot: value.detach().cpu().float().clone() for slot, value in values.items()})
        made: dict[int, Node] = {}

        def constant(builder: Builder, use: Use) -> Node:
            if id(value := uses[use]) not in made:
                array, encoding = value.contiguous().numpy(), None if use[1] == 2 else self._encodings.get(use)
                made[id(value)] = builder.constant(encoding.quantize(array) if encoding else array, encoding)
            return made[id(value)]

        def write(builder: Builder, node: Node) -> Node | None:
            new = {at: constant(builder, (node.name, at)) for at in range(len(node.inputs)) if (node.name, at) in uses}
            return builder.add(node.op, *(new.get(at, x) for at, x in enumerate(node.inputs))) if new else None

        return rewrite(self.graph, write)

    def _unrounded(self, slot: Slot) -> Tensor:
        return tensor_of(self._exact.get(slot.layers[0].name, slot.layers[0]).inputs[slot.index])

    def _grid(self, encoding: Encoding, like: Tensor) -> tuple[Tensor, ...]:
        """The step, and the lowest and highest number of steps."""
        if (key := (encoding, like.device)) not in self._grids:
            scales, zeros = encoding.spread(tuple(like.shape))
            arrays = scales, encoding.codes.low - zeros, encoding.codes.high - zeros
            self._grids[key] = tuple(torch.tensor(x, dtype=torch.float32).to(like.device) for x in arrays)
        return self._grids[key]


def _has_a_scale_each(weight: Node) -> bool:
    return weight.type.encoding is not None and weight.encoding.scales.size == weight.data.size


def _keeps_scales(running: Node, layer: Node, plan: Plan | None) -> bool:
    """Weights of 16 bits, and those with a scale each, lose nothing to rounding. They get their scales afterwards."""
    if running.inputs[1].type.encoding is None or _has_a_scale_each(running.inputs[1]):
        return False
    return plan is None or plan.scheme.holds_weights(running, plan.precisions[layer])
