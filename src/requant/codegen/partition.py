"""Cut a quantized graph into parts, for the host and for shards. A tensor that crosses a cut keeps its type."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, count, pairwise
from typing import Literal

from requant import ops
from requant.errors import Error
from requant.ir import Builder, Convert, Graph, Input, Node, Role
from requant.ir.graph import tagged

Device = Literal["npu", "host"]
Partitions = list[tuple[Device, list[Node]]]
# How far a cut may stray from its even place, as a share of one shard's weights.
_SLACK = 0.15


def cut_entries(
    graphs: Mapping[str, Graph], lacking: Collection[str] | None, shards: int
) -> dict[str, list[tuple[Device, Graph]]]:
    """Each entry's parts in order. With `lacking`, the nodes that it names go to the host.

    An entry that has an earlier one's layers is cut where that is, so that no weight is in two shards.
    """
    cut = {}
    earlier: dict[frozenset[str], dict[str, int]] = {}  # By the layers of an entry, the shard of each of its nodes.
    for entry, graph in graphs.items():
        names = {node: node.name.replace(tagged("", entry), "") for node in graph.operations}
        layers = frozenset(names[node] for node in graph.operations if node.op.role is Role.WEIGHTED)
        whole: Partitions = [("npu", list(graph.operations))]
        partitions = whole if lacking is None else assign_devices(graph, lacking)
        on_chip = all(device == "npu" for device, _ in partitions)
        part_of: dict[Node, int] = {}
        for node in graph.operations if on_chip and layers in earlier else ():
            part_of[node] = max([earlier[layers].get(names[node], 0), *(part_of.get(x, 0) for x in node.inputs)])
        devices: list[Device] = ["npu"] * shards
        if len(set(part_of.values())) != shards:
            partitions = assign_shards(graph, partitions, shards)
            part_of = {node: index for index, (_, nodes) in enumerate(partitions) for node in nodes}
            devices = [device for device, _ in partitions]
        if on_chip:
            earlier.setdefault(layers, {names[node]: index for node, index in part_of.items()})
        cut[entry] = list(zip(devices, partition(graph, part_of), strict=True))
    return cut


def partition(graph: Graph, part_of: Mapping[Node, int]) -> list[Graph]:
    """`part_of` numbers each operation from 0, and never lower than its operands.

    A part has those of the graph's inputs that it reads; the first also has those that nothing reads.
    """
    last = max(part_of.values(), default=0)
    if last == 0:
        return [graph]
    free_names = (name for index in count() if (name := f"cut_{index}") not in {*graph.inputs, *graph.outputs})
    cuts = {
        node: next(free_names)
        for node in graph.operations
        if any(part_of[reader] != part_of[node] for reader in graph.readers[node])
    }
    return [_part(graph, part_of, cuts, index, last) for index in range(last + 1)]


def _part(graph: Graph, part_of: Mapping[Node, int], cuts: Mapping[Node, str], index: int, last: int) -> Graph:
    own = [node for node in graph.operations if part_of[node] == index]
    outputs = {name: node for name, node in graph.outputs.items() if part_of.get(node, last) == index}
    outputs |= {cuts[node]: node for node in own if node in cuts}
    needed = {*own, *outputs.values(), *(operand for node in own for operand in node.inputs)}
    builder = Builder(graph.stage)
    made: dict[Node, Node] = {}
    for node in graph.nodes:
        builder.at(node.name, node.source)
        if node in needed and part_of.get(node, index) != index:
            made[node] = builder.input(cuts[node], node.type)
        elif node in needed or (index == 0 and isinstance(node.op, Input) and not graph.uses(node)):
            copy = builder.copy(node, [made[operand] for operand in node.inputs])
            made[node] = builder.rename(copy, node.name, node.origin)
    return builder.finish({name: made[node] for name, node in outputs.items()})


def assign_devices(graph: Graph, lacking: Collection[str]) -> Partitions:
    """`lacking` names the nodes that the chip cannot run. Whatever touches a float goes to the host too.

    Partitions alternate between the two devices, and each operation takes the earliest that its operands and its device
    allow. Both starting devices are tried. Moves, conversions and plain integer arithmetic can run on either: they
    never open a partition, and go to the chip wherever that opens none.
    """
    needs = {node: _need(node, lacking) for node in graph.operations}
    if "host" not in needs.values():
        return [("npu", list(graph.operations))]
    return min(_alternate(graph, needs, ("npu", "host")), _alternate(graph, needs, ("host", "npu")), key=len)


def _need(node: Node, lacking: Collection[str]) -> Device | None:
    reals = [x for x in (node, *node.inputs) if x.is_real and not x.is_constant]
    if node.name in lacking or any(x.type.encoding is None for x in reals):
        return "host"
    return None if not reals or isinstance(node.op, ops.Move | ops.Cast | Convert) else "npu"


def _alternate(graph: Graph, needs: dict[Node, Device | None], devices: tuple[Device, Device]) -> Partitions:
    index_of: dict[Node, int] = {}
    for node, need in needs.items():
        earliest = max((index_of.get(operand, 0) for operand in node.inputs), default=0)
        index_of[node] = earliest + (need not in (None, devices[earliest % 2]))
    for node in reversed(graph.operations):
        first_read = min((index_of[reader] for reader in graph.readers[node]), default=0)
        if needs[node] is None and devices[index_of[node] % 2] == "host" and first_read > index_of[node]:
            index_of[node] += 1
    partitions: Partitions = [(devices[index % 2], []) for index in range(max(index_of.values()) + 1)]
    for node, index in index_of.items():
        partitions[index][1].append(node)
    return [(device, nodes) for device, nodes in partitions if nodes]


def assign_shards(graph: Graph, partitions: Partitions, shards: int) -> Partitions:
    """Cut the chip's partitions until there are `shards` of them. The host's are not counted.

    They get near equal shares of the weights, and are cut at the narrowest places.
    """
    if shards == 1:
        return partitions
    layers = {index: len(_starts(nodes)) + 1 for index, (device, nodes) in enumerate(partitions) if device == "npu"}
    if shards > sum(layers.values()):
        raise Error(f"shards={shards} is more than the {sum(layers.values())} layers on the chip. Ask for fewer.")
    if shards < len(layers):
        raise Error(
            f"shards={shards} is fewer than the {len(layers)} graphs that the host parts leave on the chip. "
            "Ask for that many or more, or leave shards out."
        )
    weights = {index: sum(map(_weight_bytes, partitions[index][1])) for index in layers}
    counts = dict.fromkeys(layers, 1)
    for _ in range(shards - len(layers)):
        counts[max((i for i in layers if counts[i] < layers[i]), key=lambda i: weights[i] / counts[i])] += 1
    return [
        (device, piece)
        for index, (device, nodes) in enumerate(partitions)
        for piece in _pieces(graph, nodes, counts.get(index, 1))
    ]


def _starts(operations: Sequence[Node]) -> list[int]:
    """Each shard starts with an operator that computes, so none is empty and no activation leaves its layer."""
    computing = (node.op.role is not Role.SELECTS and not isinstance(node.op, Convert) for node in operations)
    return [index for index, computes in enumerate(computing) if computes][1:]


def _pieces(graph: Graph, operations: list[Node], shards: int) -> list[list[Node]]:
    starts, crossing = _starts(operations), _crossing_bytes(graph, operations)
    weights = list(accumulate(map(_weight_bytes, operations), initial=0))
    cuts = [0]
    for left in range(shards, 1, -1):
        # Of what is left, so that one large layer does not starve the shards after it.
        share = (weights[-1] - weights[cuts[-1]]) / left
        room = starts[: len(starts) - (left - 2)]
        distance = {start: abs(weights[start] - weights[cuts[-1]] - share) for start in room}
        near = min(distance.values()) + _SLACK * share
        cuts.append(min((crossing[start], away, start) for start, away in distance.items() if away <= near)[2])
        starts = [start for start in starts if start > cuts[-1]]
    return [operations[start:stop] for start, stop in pairwise([*cuts, len(operations)])]


def _weight_bytes(node: Node) -> int:
    """At least 1, so that a model without weights is shared out by its operators."""
    return 1 + sum(operand.type.bytes for operand in node.inputs if operand.is_constant)


def _crossing_bytes(graph: Graph, operations: Sequence[Node]) -> list[int]:
    """For each position among the operations: the bytes made before it and read from it on."""
    position = {node: index for index, node in enumerate(operations)}
    changes = [0] * (len(position) + 1)
    for node, index in position.items():
        last_read = max((position.get(reader, index) for reader in graph.readers[node]), default=index)
        changes[index + 1] += node.type.bytes
        changes[last_read + 1] -= node.type.bytes
    return list(accumulate(changes))
