"""Give each token its own scale: divide it by its peak before a linear layer, and multiply the result by that peak.

A transformer's few huge tokens then no longer set the step of all the others, and no unseen token is clipped. It needs
floats on both sides of the layer, as a CPU has.
"""

from __future__ import annotations

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.quantize.plan import Plan
from requant.quantize.widths import sources_of
from requant.simplify.support.axes import along
from requant.simplify.support.channels import is_free_layer

_NARROWEST = 256  # In a narrower layer, the extra passes cost much of what integers save.
_SMALLEST_PEAK = 2.0**-60  # A row of zeros stays zeros.


def scale_tokens(plan: Plan) -> Graph:
    sources = sources_of(plan.graph)
    chosen = {node.name for node in plan.graph.operations if _is_between_floats(plan, node, sources)}

    def by_token(builder: Builder, layer: Node) -> Node | None:
        if layer.name not in chosen:
            return None
        (x, weight, bias), axis = layer.inputs, layer.rank - 1
        highest, lowest = (builder.add(extreme((axis,)), x) for extreme in (ops.Amax, ops.Amin))
        peak = builder.add(ops.Maximum(), highest, builder.add(ops.Scale(-1.0), lowest))
        peak = builder.add(ops.Clamp(_SMALLEST_PEAK), peak)
        unit = builder.add(
            layer.op, builder.add(ops.Div(), x, peak), weight, builder.constant(np.zeros_like(bias.data))
        )
        product = builder.add(ops.Mul(), unit, peak)
        if not bias.data.any():
            return product
        return builder.add(ops.Add(), product, builder.constant(along(bias.data, axis, layer.rank)))

    return rewrite(plan.graph, by_token) if chosen else plan.graph


def _is_between_floats(plan: Plan, layer: Node, sources: dict[Node, tuple[Node, ...]]) -> bool:
    """Whether it is a wide 8-bit linear layer on several rows, whose operand and result can be floats."""
    if not (_can_give_floats(plan, layer) and is_free_layer(layer)):
        return False
    x, weight, _ = layer.inputs
    if min(weight.data.shape) < _NARROWEST or x.type.size == x.shape[-1]:
        return False
    rounded = plan.operands[layer, 0]
    floats = all(plan.results.get(source) is None or _can_give_floats(plan, source) for source in sources[x])
    return rounded is not None and rounded.bits == 8 and floats


def _can_give_floats(plan: Plan, node: Node) -> bool:
    return isinstance(node.op, ops.Linear) and plan.scheme.result_bits(node, 8, None) is None
