"""Let attention read the cache where it lies. For one token, copying it costs more than the product."""

from __future__ import annotations

from requant.ir import Builder, Input, Node
from requant.ops import Add, Concat, MatMul, Slice


def read_cache_in_place(builder: Builder, node: Node) -> Node | None:
    """Only for floats, since the parts would need encodings of their own."""
    match node:
        case Node(op=MatMul(), inputs=(rows, Node(op=Concat(axis), inputs=(Node(op=Input()) as past, new)))):
            if past.type.encoding is not None:
                return None
            if axis == 3:
                return builder.add(Concat(3), builder.add(node.op, rows, past), builder.add(node.op, rows, new))
            slots = past.shape[2]
            older, newest = (builder.add(Slice(3, *ends), rows) for ends in ((0, slots), (slots, rows.shape[3])))
            return builder.add(Add(), builder.add(node.op, older, past), builder.add(node.op, newest, new))
    return None
