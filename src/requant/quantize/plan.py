"""Decide every activation's encoding, before the graph is edited."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch

from requant.ir import Graph, Node, Role
from requant.numerics.encoding import Codes, Encoding
from requant.ops import (
    Add,
    Argmax,
    Cast,
    Compare,
    Gather,
    GatherElements,
    Join,
    LogSoftmax,
    Pin,
    Scale,
    Softmax,
    Table,
    ToInteger,
    TopK,
)
from requant.ops.boundary import parts_of
from requant.precision import Precision
from requant.quantize.groups import Group, form_groups
from requant.quantize.ranges import Range, RangePolicy
from requant.quantize.scheme import Scheme
from requant.quantize.statistics import SATURATED, Statistics, merge_all, passes_through
from requant.quantize.widths import FLOAT_BITS, assign_widths
from requant.simplify.support.pins import awaited_encodings, pinned_encodings

# These act on a tensor's largest values, so its range must not clip them.
_READS_PEAKS = Argmax | Cast | Compare | Join | LogSoftmax | Softmax | ToInteger | TopK


@dataclass
class Plan:
    """An encoding of None stands for float."""

    graph: Graph
    scheme: Scheme
    precisions: Mapping[Node, Precision]
    statistics: Mapping[Node, Statistics]  # Of what is needed of each real value.
    pinned: Mapping[Node, Encoding] = field(default_factory=dict)  # What the model has or will round each value to.
    results: dict[Node, Encoding | None] = field(default_factory=dict)
    operands: dict[tuple[Node, int], Encoding | None] = field(default_factory=dict)
    returned: dict[Node, Encoding | None] = field(default_factory=dict)  # As the caller gets them.
    domains: dict[Node, Range] = field(default_factory=dict)  # Of tables.
    uncalibrated: list[Node] = field(default_factory=list)  # Neither pinned nor seen in a sample.
    notes: list[str] = field(default_factory=list)


def make_plan(
    graph: Graph,
    precisions: Mapping[Node, Precision],
    statistics: Mapping[str, Statistics],
    scheme: Scheme,
    policy: RangePolicy,
) -> Plan:
    pinned, awaited = pinned_encodings(graph), awaited_encodings(graph)
    adjusted = scheme.adjust(graph, _wide_enough(precisions, awaited, scheme))
    plan = Plan(graph, scheme, adjusted, _needed(graph, statistics), awaited | pinned)
    widths = assign_widths(graph, plan.precisions, precisions, scheme)
    groups = form_groups(graph, widths, plan.statistics, pinned)
    encodings: dict[Group, Encoding] = {}
    converted: dict[tuple[Node, int], Encoding] = {}

    def for_reader(operand: Node, bits: int) -> Encoding | None:
        if bits == FLOAT_BITS:
            return None
        if operand.is_constant:
            return _for_constant(operand, bits, scheme)
        if widths.of_result[operand] == bits:
            return plan.results[operand]
        if (operand, bits) not in converted:
            converted[operand, bits] = _calibrated(plan, Group(bits, [], Counter([operand])), policy)
        return converted[operand, bits]

    for node in graph.nodes:
        if node in groups and groups[node] not in encodings:
            encodings[groups[node]] = _for_group(plan, groups[node], policy)
        if node in widths.of_result:
            plan.results[node] = encodings[groups[node]] if node in groups else None
        shares = node.op.role is Role.SELECTS or isinstance(node.op, Pin)
        for index, operand in enumerate(node.inputs):
            if (bits := widths.of_operand.get((node, index))) is not None:
                plan.operands[node, index] = plan.results[node] if shares else for_reader(operand, bits)
        if isinstance(node.op, Table) and node.inputs[0] in plan.statistics:
            plan.domains[node] = policy.choose(plan.statistics[node.inputs[0]], 16, snug=True)

    for output in graph.outputs.values():
        for node in parts_of(output):
            bits = precisions[node].activations
            if node.is_real and node.is_constant:
                plan.returned[node] = _for_returned_constant(plan, node, bits)
            elif node.is_real:
                plan.returned[node] = plan.results[node] or for_reader(node, bits or FLOAT_BITS)
    return plan


def _wide_enough(
    precisions: Mapping[Node, Precision], awaited: Mapping[Node, Encoding], scheme: Scheme
) -> Mapping[Node, Precision]:
    """An operator whose result is pinned at 16 bits works at those, where the target cannot widen as it writes."""
    narrow = (
        node
        for node, encoding in awaited.items()
        if node.inputs and node.op.role is not Role.SELECTS and not isinstance(node.op, Pin)
        if precisions[node].activations == 8 < encoding.bits and scheme.result_bits(node, 8, 16) == 8
    )
    return {**precisions, **{node: replace(precisions[node], activations=16) for node in narrow}}


def _for_returned_constant(plan: Plan, node: Node, bits: int | None) -> Encoding | None:
    given = node.type.encoding
    if bits is None or (given and plan.scheme.returns_any_constant):
        return given
    if given and given.axis is not None:
        plan.notes.append(f"The constant {node.name} has several scales. It is returned with one, at {bits} bits.")
    return _for_constant(node, bits, plan.scheme)


def _needed(graph: Graph, statistics: Mapping[str, Statistics]) -> dict[Node, Statistics]:
    needed: dict[Node, Statistics] = {}
    for node in reversed(graph.nodes):
        if node.name in statistics and node.is_real and not node.is_constant:
            needed[node] = statistics[node.name]
        elif node.is_real and not node.is_constant:
            kept = [needed[reader] for reader in graph.readers[node] if reader in needed]
            if kept:
                needed[node] = merge_all(kept)
    return needed


def _for_group(plan: Plan, group: Group, policy: RangePolicy) -> Encoding:
    if group.pinned is not None:
        adopted = plan.scheme.adopt(group.pinned)
        if not np.allclose(adopted.range, group.pinned.range, 1e-6, 0) or adopted.scale != group.pinned.scale:
            pin = next(member for member in group.members if isinstance(member.op, Pin))
            plan.notes.append(f"The target cannot hold <{group.pinned}> in {pin.source}. It became <{adopted}>.")
        return adopted
    sources = [member for member in group.members if not passes_through(member) or member.inputs[0].is_constant]
    match sources:
        case [Node(op=Scale(gain, 0), inputs=(operand,))] if gain > 0 and plan.scheme.absorbs_gains:
            given = plan.results[operand]
            if given is not None and given.bits == group.bits and 1 / SATURATED < given.scale * gain < SATURATED:
                return given.times(gain)
        case [Node(op=Cast())]:
            return _for_whole_numbers(_calibrated(plan, group, policy))
        case [Node(op=Gather() | GatherElements(), inputs=(table, _))]:
            # Calibration meets few of an embedding's rows, and all of them must fit.
            return _for_constant(table, group.bits, plan.scheme)
    return _calibrated(plan, group, policy)


def _calibrated(plan: Plan, group: Group, policy: RangePolicy) -> Encoding:
    exits = [node for node in group.exits if node in plan.statistics]
    if not exits:
        if len(given := {plan.pinned.get(node) for node in group.exits}) == 1 and (encoding := given.pop()):
            return _at_width(encoding, group.bits, plan.scheme)
        plan.uncalibrated += [node for node in group.exits if plan.graph.uses(node)]
        return plan.scheme.activation(group.bits, -1.0, 1.0)
    readers = [reader for node in exits for reader in plan.graph.readers[node]]
    low, high = policy.choose(
        seen := merge_all(plan.statistics[node] for node in exits),
        group.bits,
        keep_peaks=not plan.graph.results.isdisjoint(exits) or any(isinstance(x.op, _READS_PEAKS) for x in readers),
        stream=any(isinstance(node.op, Add) for node in group.members),
        snug=any(isinstance(node.op, Table) for node in (*readers, *group.members)),
    )
    fitted = plan.scheme.activation(group.bits, low, high)
    # At 8 bits, the policy has found their grid. A mask's 1 is a code already.
    return _for_whole_numbers(fitted) if seen.whole and group.bits > 8 and max(-seen.low, seen.high) > 1 else fitted


def _for_whole_numbers(fitted: Encoding) -> Encoding:
    """Under a power of two, they are exact."""
    exact = Encoding.per_tensor(fitted.codes, 2.0 ** math.ceil(math.log2(fitted.scale)), fitted.zero_point)
    return exact if fitted.scale < 1 else fitted


def _at_width(pinned: Encoding, bits: int, scheme: Scheme) -> Encoding:
    """Widening loses nothing: a byte less its zero point has 9 bits, and gains 7."""
    if pinned.bits <= 8 < bits:
        return scheme.adopt(Encoding.per_tensor(Codes.full(16), pinned.scale / 128))
    return scheme.activation(bits, *pinned.range)


def _for_constant(constant: Node, bits: int, scheme: Scheme) -> Encoding:
    given = constant.type.encoding
    if given is not None and given.axis is None and (adopted := scheme.adopt(given)).bits == bits:
        return adopted
    values = constant.values
    if not -SATURATED < values.min(initial=0) <= values.max(initial=0) < SATURATED:
        values = values[np.abs(values) < SATURATED]
    return scheme.activation(bits, float(values.min(initial=0)), float(values.max(initial=0)))


class Precisions(Protocol):
    """Rules by name, and no mapping of nodes, so that the nodes that a technique adds get a precision too."""

    def of(self, graph: Graph) -> Mapping[Node, Precision]: ...


@dataclass(frozen=True, eq=False)
class Calibrated:
    """A float graph with its statistics, as each technique takes and gives it. Its nodes keep their names."""

    graph: Graph
    statistics: Mapping[str, Statistics]
    device: torch.device = torch.device("cpu")  # noqa: RUF009  # Where it is calibrated again, and rounded.
    policy: RangePolicy = RangePolicy()  # noqa: RUF009
    applied: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # Of what those did that the user must know.
    warnings: tuple[str, ...] = ()  # The same, where it changes a result that the caller gets.

    def plan(self, precisions: Precisions, scheme: Scheme) -> Plan:
        plan = make_plan(self.graph, precisions.of(self.graph), self.statistics, scheme, self.policy)
        plan.notes += self.notes
        return plan
