"""Share a quantized graph's operations between the chip and the host, in the fewest parts.

Partitions alternate between the two devices, and each operation takes the earliest that its operands and its device
allow. Both starting devices are tried. Moves, conversions and plain integer arithmetic can run on either: they
never open a partition, and go to the chip wherever that opens none.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

from requant import ops
from requant.ir import Convert, Graph, Node

Device = Literal["npu", "host"]
Partitions = list[tuple[Device, list[Node]]]


def assign_devices(graph: Graph, lacking: Collection[str]) -> Partitions:
    """`lacking` names the nodes that the chip cannot run. Whatever touches a float goes to the host too."""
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
    partition: dict[Node, int] = {}
    for node, need in needs.items():
        earliest = max((partition.get(operand, 0) for operand in node.inputs), default=0)
        partition[node] = earliest + (need not in (None, devices[earliest % 2]))
    for node in reversed(graph.operations):
        first_read = min((partition[reader] for reader in graph.readers[node]), default=0)
        if needs[node] is None and devices[partition[node] % 2] == "host" and first_read > partition[node]:
            partition[node] += 1
    partitions: Partitions = [(devices[index % 2], []) for index in range(max(partition.values()) + 1)]
    for node, index in partition.items():
        partitions[index][1].append(node)
    return [(device, nodes) for device, nodes in partitions if nodes]
