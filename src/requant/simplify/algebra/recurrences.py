"""Small recurrent layers that run side by side become one, with block-diagonal weights.

Each step of such a layer takes the time to launch its operators, whatever its width. So the two directions of a GRU,
or the groups of a grouped one, then take the time of one.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from requant.ir import Builder, Graph, Node
from requant.ir.graph import tensor_of
from requant.ops import Add, Clamp, Concat, Flip, Linear, Mul, Pointwise, Scale, Slice, Sub
from requant.simplify.support.edit import is_plain

_WIDEST = 64  # Beyond this, the zeros between the blocks cost more than the launches.
_FEWEST_STEPS = 4

Chain = Sequence[Node]  # The connected operations of all the steps of one layer, in the graph's order.


def merge_recurrences(graph: Graph) -> Graph:
    while chains := _side_by_side(graph):
        graph = _Merger(graph, chains).merged()
    return graph


def _widens(node: Node) -> bool:
    """Whether several of its like are one such operation on operands that are joined along the last axis."""
    if not node.is_real or not node.type.static or not node.rank:
        return False
    if isinstance(node.op, Linear):
        return all(map(is_plain, node.inputs[1:])) and 2 * max(node.inputs[1].shape) <= _WIDEST
    same_width = all(x.shape[-1:] == node.shape[-1:] for x in node.inputs)
    return isinstance(node.op, Add | Sub | Mul | Scale | Clamp | Pointwise) and same_width


def _chains(graph: Graph) -> list[Chain]:
    repeated = [layers[0] for layers in graph.layers_by_weight.values() if len(layers) >= _FEWEST_STEPS]
    owners: dict[Node, Node] = {}
    for seed in repeated:
        pending = [seed]
        while pending:
            if (node := pending.pop()) not in owners and _widens(node):
                owners[node] = seed
                pending += [*node.inputs, *graph.readers[node]]
    chains: dict[Node, list[Node]] = {}
    for node in filter(owners.__contains__, graph.nodes):
        chains.setdefault(owners[node], []).append(node)
    return [chain for chain in chains.values() if sum(isinstance(x.op, Linear) for x in chain) >= _FEWEST_STEPS]


def _form(chain: Chain) -> Hashable:
    """Equal for chains that do the same with other operands and weights."""
    places = {node: place for place, node in enumerate(chain)}
    return tuple((node.op, tuple(places.get(x, (x.shape, x.is_constant)) for x in node.inputs)) for node in chain)


def _side_by_side(graph: Graph) -> list[Chain]:
    """Two or more chains of one form, none of which waits for a result of any of them."""
    chains = _chains(graph)
    if len(chains) < 2:
        return []
    flags = {node: 1 << index for index, chain in enumerate(chains) for node in chain}
    after: dict[Node, int] = {}  # The chains that each node is, or follows.
    waits = dict.fromkeys(flags.values(), 0)
    for node in graph.nodes:
        after[node] = flags.get(node, 0)
        for x in node.inputs:
            after[node] |= after[x]
            if node in flags and flags.get(x) != flags[node]:
                waits[flags[node]] |= after[x]
    groups: dict[Hashable, list[Chain]] = {}
    for chain in chains:
        if not waits[flag := flags[chain[0]]] & flag:
            groups.setdefault((waits[flag], _form(chain)), []).append(chain)
    for group in groups.values():
        width = max(x.shape[-1] for node in group[0] for x in (node, node.inputs[0]))
        if len(fitting := group[: _WIDEST // width]) > 1:
            return fitting
    return []


class _Merger:
    """Each chain is a lane of the last axis. What is read of a chain from outside is a slice of the wide one."""

    def __init__(self, graph: Graph, chains: Sequence[Chain]) -> None:
        self._graph, self._chains, self._builder = graph, chains, Builder(graph.stage)
        self._places = {node: (lane, place) for lane, chain in enumerate(chains) for place, node in enumerate(chain)}
        self._operands: dict[Node, list[Node]] = {}  # In the new graph.
        self._wide: list[Node] = []  # For each place in the chains.
        self._weights: dict[tuple[Node, ...], Node] = {}
        self._backwards: dict[tuple[Node, ...], list[bool]] = {}

    def merged(self) -> Graph:
        later = set(self._places)
        for node in self._graph.nodes:
            if not later.isdisjoint(node.inputs):
                later.add(node)
        order = sorted(self._graph.nodes, key=lambda node: (node in later, node not in self._places))
        return self._builder.transform(replace(self._graph, nodes=tuple(order)), self._visit)

    def _visit(self, node: Node, inputs: list[Node]) -> Node:
        self._operands[node] = inputs
        if node in self._places:
            lane, place = self._places[node]
            if place == len(self._wide):
                self._wide.append(self._widened([chain[place] for chain in self._chains]))
            return self._lane(self._wide[place], lane)
        if isinstance(node.op, Concat) and (steps := self._all_steps(node.op, node.inputs)) is not None:
            return steps
        return self._builder.copy(node, inputs)

    def _lane(self, wide: Node, lane: int) -> Node:
        width = wide.shape[-1] // len(self._chains)
        return self._builder.add(Slice(wide.rank - 1, lane * width, (lane + 1) * width), wide)

    def _widened(self, twins: Sequence[Node]) -> Node:
        op, operands = twins[0].op, list(zip(*(node.inputs for node in twins), strict=True))
        if not isinstance(op, Linear):
            return self._builder.add(op, *map(self._joined, operands))
        x, weights, biases = operands
        if weights not in self._weights:
            self._weights[weights] = self._builder.constant(torch.block_diag(*map(tensor_of, weights)).numpy())  # type: ignore[no-untyped-call]
        return self._builder.add(op, self._joined(x), self._weights[weights], self._joined(biases))

    def _joined(self, parts: tuple[Node, ...]) -> Node:
        if parts[0] in self._places:
            return self._wide[self._places[parts[0]][1]]
        copies = (self._builder.copy(part, self._operands[part]) for part in parts)
        return self._one_step(parts) or self._builder.add(Concat(parts[0].rank - 1), *copies)

    def _one_step(self, parts: Sequence[Node]) -> Node | None:
        """Where each lane reads one step of a sequence, the sequences are joined once. One may run backwards."""
        first, slices = parts[0].op, [part.op for part in parts if isinstance(part.op, Slice)]
        if not isinstance(first, Slice) or len(slices) < len(parts) or first.axis == parts[0].rank - 1:
            return None
        sequences = tuple(self._operands[part][0] for part in parts)
        if any(op.axis != first.axis or op.stop != op.start + 1 for op in slices):
            return None
        if any(x.shape != sequences[0].shape for x in sequences):
            return None
        mirrored = sequences[0].shape[first.axis] - 1 - first.start
        backwards = self._backwards.setdefault(sequences, [op.start != first.start for op in slices])
        if [op.start for op in slices] != [mirrored if flag else first.start for flag in backwards]:
            return None
        pairs = zip(sequences, backwards, strict=True)
        turned = (self._builder.add(Flip(first.axis), x) if flag else x for x, flag in pairs)
        return self._builder.add(first, self._builder.add(Concat(parts[0].rank - 1), *turned))

    def _all_steps(self, op: Concat, steps: Sequence[Node]) -> Node | None:
        """The results of one lane are a slice of those of all lanes, which are joined once."""
        if not all(x in self._places and x.shape[op.axis] == 1 for x in steps) or op.axis == steps[0].rank - 1:
            return None
        lanes, places = zip(*map(self._places.__getitem__, steps), strict=True)
        if len(set(lanes)) > 1:
            return None
        backwards = places[0] > places[-1]
        joined = self._builder.add(op, *(self._wide[place] for place in places[:: -1 if backwards else 1]))
        own = self._lane(joined, lanes[0])
        return self._builder.add(Flip(op.axis), own) if backwards else own
