"""Make the copies that joining channels needs with a MAXIMUM, which takes half as long as Vela's own."""

from __future__ import annotations

from requant.ir import Graph, Input, Node
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.dialect import I8, I16
from requant.targets.tosa.lower.emitter import Emitter, rewritten

_FEWEST_CODES = 2048  # Fewer do not pay for the constant.


def copy_into_concats(graph: Graph, chip: Chip) -> Graph:
    """An operator writes straight into a CONCAT only if nothing else reads its result."""

    def needs_copy(x: Node) -> bool:
        if x.is_constant or isinstance(x.op, tosa.Movement) or x.type.size < _FEWEST_CODES:
            return False
        return isinstance(x.op, Input) or graph.uses(x) > 1

    copies = {
        node.name: wanted
        for node in graph.operations
        if node.op == tosa.Concat(3) and node.rank == 4 and node.dtype in (I8, I16)
        if any(wanted := [needs_copy(x) for x in node.inputs])
    }

    def rule(emit: Emitter, node: Node) -> Node | None:
        if node.name not in copies:
            return None
        pairs = zip(node.inputs, copies[node.name], strict=True)
        return emit.add(node.op, *(emit.copied(x) if wanted else x for x, wanted in pairs))

    return rewritten(graph, chip, rule)
