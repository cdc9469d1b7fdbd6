"""Order the ways to make a program more exact, by noise removed for each cycle spent.

A step widens a layer, a tensor with its readers, or one layer's weights. What it gains and costs depends on its
neighbours, through the width at which a tensor is made and the conversions that this needs. So the order is greedy,
and a step is costed again when a neighbour changes. Noises are taken to add up.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from requant.ir import Graph, Node
from requant.ops import Conv, Join, Linear
from requant.precision import Precision
from requant.quantize.widths import (
    FLOAT_BITS,
    activations,
    follows,
    made_bits,
    read_bits,
    returned,
    sources_of,
    wished_bits,
)
from requant.recover.work import elements, weight_count
from requant.search.cost_model import CostModel
from requant.search.layers import Choice, Layers, widenable
from requant.search.sensitivity import RETURNED, Sensitivity

_MOST_RECOSTED = 16  # Beyond this many readers, a tensor's steps are costed again only when their turn comes.
_MOST_APART = 8  # More layers than this with one weight are taken for the steps of one layer.

State = dict[Node, Precision]
Change = Callable[[State], State]  # Gives the precisions that it would change.


@dataclass(frozen=True)
class Step:
    changes: Choice
    total: float  # Of the whole program: its cost, and what its flash is worth.


@dataclass(frozen=True)
class Limits:
    total: float = math.inf
    flash: float = math.inf  # In bytes beyond those of 8-bit weights.
    elements: float = math.inf  # Of the tensors that a wide layer reads and writes.


def footprint(node: Node) -> int:
    return elements(node) + sum(elements(operand) for operand in node.inputs if not operand.is_constant)


class GreedyOrder:
    """`widths` are those that weights may have, ascending."""

    def __init__(
        self, graph: Graph, layers: Layers, noise: Sensitivity, widths: Sequence[int], costs: CostModel
    ) -> None:
        self._layers, self._costs, self._noise = layers, costs, noise
        self._widths, self._scheme = widths, layers.target.scheme
        self._start = dict(self._scheme.adjust(graph, layers.base(graph)))
        self._open = layers.open(graph)
        self._nodes = [node for node in graph.nodes if not (node.is_constant or follows(node))]
        self._wide = widenable(graph, layers)

        sources = sources_of(graph)
        self._reads: dict[Node, list[tuple[Node, int, float]]] = defaultdict(list)
        self._feeds: dict[Node, list[Node]] = defaultdict(list)
        self._constant_noise: dict[Node, float] = defaultdict(float)
        self._returned: dict[Node, float] = defaultdict(float)
        for node in self._nodes:
            for index, operand in activations(node):
                share = noise.operands.get((node.name, index), 0.0)
                self._constant_noise[node] += 0.0 if sources[operand] else share
                for source in sources[operand]:
                    self._reads[source].append((node, index, share / len(sources[operand])))
                    self._feeds[node].append(source)
        for node in returned(graph):
            for source in sources[node]:
                self._returned[source] += noise.operands.get((node.name, RETURNED), 0.0) / len(sources[node])

    def steps_from(self, choice: Choice, limits: Limits) -> list[Step]:
        """The first step is `choice` itself."""
        state = self._state(choice)
        cost, flash, _ = self._totals(state, self._nodes)
        steps = [Step(choice, cost + self._costs.flash_cost * flash)]
        options = list(self._changes(limits))
        near: dict[Node, list[int]] = defaultdict(list)
        for index, (members, _) in enumerate(options):
            for node in self._touched(members):
                near[node].append(index)

        def appraise(index: int) -> tuple[tuple[float, float], State, float, float]:
            changes = options[index][1](state)
            touched = self._touched(changes)
            kept = {node: state[node] for node in changes}
            before = self._totals(state, touched)
            state.update(changes)
            costlier, larger, noisier = (a - b for a, b in zip(self._totals(state, touched), before, strict=True))
            state.update(kept)
            costlier += self._costs.flash_cost * larger
            return (min(noisier, 0.0) / max(costlier, 1e-9), costlier), changes, costlier, larger

        queue = [(appraise(index)[0], index) for index in range(len(options))]
        heapq.heapify(queue)
        unseen = [0] * len(options)
        while queue:
            queued, index = heapq.heappop(queue)
            rank, changes, costlier, larger = appraise(index)
            total = steps[-1].total + costlier
            if not changes or total > limits.total or (larger > 0 and flash + larger > limits.flash):
                continue
            if rank > queued:
                heapq.heappush(queue, (rank, index))
                continue
            state.update(changes)
            flash += larger
            steps.append(Step({node.name: precision for node, precision in changes.items()}, total))
            quiet = (node for node in self._touched(changes) if len(self._reads[node]) <= _MOST_RECOSTED)
            for other in {index, *(other for node in quiet for other in near[node])}:
                # A step of many layers is costed again once its neighbours have changed in proportion.
                unseen[other] += len(changes)
                if other == index or unseen[other] * _MOST_APART >= len(options[other][0]):
                    unseen[other] = 0
                    heapq.heappush(queue, (appraise(other)[0], other))
        return steps

    def cost(self, choice: Choice) -> float:
        return self._totals(self._state(choice), self._nodes)[0]

    def flash(self, choice: Choice) -> float:
        """In bytes beyond those of 8-bit weights."""
        return self._totals(self._state(choice), self._nodes)[1]

    def _state(self, choice: Choice) -> State:
        return self._start | {node: choice[node.name] for node in self._open}

    def _touched(self, nodes: Iterable[Node]) -> list[Node]:
        return list(dict.fromkeys(x for node in nodes for x in (node, *self._feeds[node])))

    def _changes(self, limits: Limits) -> Iterator[tuple[Sequence[Node], Change]]:
        groups: list[list[Node]] = [[node] for node in self._open]
        for source in self._nodes:
            readers = list(dict.fromkeys(reader for reader, _, _ in self._reads[source]))
            groups += [readers, [source, *readers], *([source, reader] for reader in readers[:_MOST_RECOSTED])]
        # Layers that share a weight move together. At two precisions, it would be stored twice.
        families = defaultdict(list)
        for node in self._open:
            families[_weight(node)].append(node)
        # One step of an unrolled layer gains little beside all the others, so like groups of its steps are one.
        joined: dict[Hashable, list[Node]] = defaultdict(list)
        for index, group in enumerate(groups):
            kinds = tuple(_weight(x) if len(families.get(_weight(x), ())) > _MOST_APART else x.op.kind for x in group)
            joined[kinds if any(isinstance(kind, Node) for kind in kinds) else index] += group
        groups = list(joined.values())
        allowed = {node for node in self._wide if footprint(node) <= limits.elements}
        for group in groups:
            group[:] = dict.fromkeys(x for key in map(_weight, group) for x in families.get(key, ()) if x in allowed)
        for members in dict.fromkeys(map(tuple, groups)):
            yield members, partial(self._widen, members)
        for family in families.values():
            if has_free_weights(family[0]):
                yield family, partial(self._lengthen, family)

    def _widen(self, members: Sequence[Node], state: State) -> State:
        return {
            node: self._layers.accepted(node, replace(wide, weights=wide.weights and state[node].weights))
            for node in members
            if state[node].activations != (wide := self._wide[node]).activations
        }

    def _lengthen(self, family: Sequence[Node], state: State) -> State:
        bits = next((bits for bits in self._widths if bits > (state[family[0]].weights or 32)), None)
        target, longer = self._layers.target, {node: replace(state[node], weights=bits) for node in family}
        able = bits and all(target.takes(x) and not target.why_unsupported(node, x) for node, x in longer.items())
        return longer if able else {}

    def _totals(self, state: State, nodes: Iterable[Node]) -> tuple[float, float, float]:
        cost = flash = noise = 0.0
        for node in nodes:
            precision = state[node]
            if node.inputs:
                cost += self._costs.layer(node, precision)
                flash += self._costs.flash(node, precision.weights) - self._costs.flash(node, self._start[node].weights)
            if precision.weights:
                noise += self._noise.weights.get(node.name, 0.0) * (127 / (2 ** (precision.weights - 1) - 1)) ** 2
            if precision.activations == 8:
                noise += self._constant_noise[node]
            if node.is_real and not isinstance(node.op, Join):
                reads = [
                    (read_bits(self._scheme, x, index, state[x].activations or FLOAT_BITS), share)
                    for x, index, share in self._reads[node]
                ]
                wanted = {bits for bits, _ in reads}
                made = self._made_at(node, precision, wanted)
                cost += self._costs.tensor(node, made)
                cost += sum(self._costs.conversion(node, made, bits) for bits in wanted - {made})
                noise += sum(share for bits, share in reads if min(bits, made) == 8)
                noise += self._returned.get(node, 0.0) if made == 8 else 0.0
        return cost, flash, noise

    def _made_at(self, node: Node, precision: Precision, wanted: set[int]) -> int:
        if (own := precision.activations) is None:
            return FLOAT_BITS
        wish = wished_bits(own, max(wanted, default=0), node in self._returned)
        return wish if all(x.is_constant for _, x in activations(node)) else made_bits(self._scheme, node, own, wish)


def _weight(node: Node) -> Node:
    """A layer that has none to share stands for itself."""
    return node.inputs[1] if isinstance(node.op, Conv | Linear) else node


def has_free_weights(node: Node) -> bool:
    return weight_count(node) > 0 and node.inputs[1].type.encoding is None
