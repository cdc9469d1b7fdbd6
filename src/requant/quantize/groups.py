"""Which tensors share an encoding.

An operator that selects has one encoding on all its ports. Along an edge, sharing is only a preference: it is
broken, and a conversion takes its place, where it would cost another reader resolution or move a pinned encoding.

A group's range is that of the tensors that leave it. Selection commutes with saturation, so a convolution that
only feeds a ReLU is encoded for what the ReLU keeps, and the ReLU then costs nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from requant.ir import Graph, Node, Role
from requant.numerics.encoding import Encoding
from requant.ops import Compare, Concat, Pad, Pin
from requant.quantize.statistics import Statistics, passes_through
from requant.quantize.widths import FLOAT_BITS, Widths, activations

# Sharing may widen a range by this much: about half a bit, for one pass over the tensor saved.
_TOLERATED_WIDENING = 1.5


@dataclass(eq=False)
class Group:
    bits: int
    members: list[Node]
    exits: Counter[Node] = field(default_factory=Counter)  # How often each member is read from outside.
    pinned: Encoding | None = None


def form_groups(
    graph: Graph, widths: Widths, statistics: Mapping[Node, Statistics], pinned: Mapping[Node, Encoding]
) -> dict[Node, Group]:
    """`pinned` has the values that hold only the codes of a Pin's encoding."""
    groups = {
        node: Group(bits, [node], Counter({node: max(graph.uses(node), 1)}))
        for node, bits in widths.of_result.items()
        if bits != FLOAT_BITS
    }
    for node, group in groups.items():
        if isinstance(node.op, Pin):
            group.pinned = node.op.encoding

    def merge(first: Group, second: Group) -> Group:
        if first is not second:
            first, second = sorted((first, second), key=lambda group: -len(group.members))
            first.members += second.members
            first.exits.update(second.exits)
            first.pinned = first.pinned or second.pinned
            groups.update(dict.fromkeys(second.members, first))
        return first

    def tie(operand: Node, node: Node, reads: int) -> None:
        exits = merge(groups[operand], groups[node]).exits
        exits[operand] -= reads
        if exits[operand] <= 0:
            del exits[operand]

    def span(nodes: Iterable[Node]) -> float:
        ends = [
            0.0,
            *(end for node in nodes if node in statistics for end in (statistics[node].low, statistics[node].high)),
        ]
        return max(ends) - min(ends)

    def compatible(first: Group, second: Group) -> bool:
        return first.bits == second.bits and (None in (first.pinned, second.pinned) or first.pinned == second.pinned)

    def holds(pinned: Encoding, target: Group, node: Node) -> bool:
        """Whether a pinned encoding reaches all of `target`, and is about as fine as one of its own would be."""
        (low, high), slack = pinned.range, pinned.scale / 2
        seen = [statistics.get(member) for member in target.exits]
        fits = all(x and low - slack <= x.low and x.high <= high + slack for x in seen)
        pads = isinstance(node.op, Concat | Pad) and sum(not x.is_constant for x in node.inputs) == 1
        return fits and (pads or high - low <= _TOLERATED_WIDENING * span(target.exits))

    def harmless(operand: Node, node: Node, reads: int) -> bool:
        source, target = groups[operand], groups[node]
        others = source.exits - Counter({operand: reads})
        if source is target or (source.pinned and target.pinned) or not (others or source.pinned):
            return True
        if source.pinned:
            return pinned.get(node) == source.pinned or holds(source.pinned, target, node)
        if target.pinned:
            return False
        return span([*others, *target.exits]) <= _TOLERATED_WIDENING * min(span(others), span(target.exits))

    selectors = [node for node in groups if node.op.role is Role.SELECTS or isinstance(node.op, Pin)]
    for node in sorted(selectors, key=lambda node: not passes_through(node)):
        for operand, reads in Counter(operand for _, operand in activations(node) if operand in groups).items():
            needed = passes_through(node) or operand in widths.kept.get(node, ())
            if compatible(groups[operand], groups[node]) and (needed or harmless(operand, node, reads)):
                tie(operand, node, reads)

    def read_only_by(group: Group, compare: Node) -> bool:
        readers = {reader for node in group.exits for reader in graph.readers[node] if groups.get(reader) is not group}
        return not group.pinned and graph.results.isdisjoint(group.exits) and readers == {compare}

    # Equal numbers then have equal codes, and a comparison is no finer than its coarser side anyway.
    for node in graph.operations:
        if isinstance(node.op, Compare) and all(x in groups for x in node.inputs):
            left, right = (groups[x] for x in node.inputs)
            if compatible(left, right) and read_only_by(left, node) and read_only_by(right, node):
                merge(left, right)

    for state in graph.state:
        before, after = graph.inputs[state.input], graph.outputs[state.output]
        if before in groups and after in groups and compatible(groups[before], groups[after]):
            merge(groups[before], groups[after])
        elif before in groups and after in statistics:
            groups[before].exits[after] += 1
    return groups
