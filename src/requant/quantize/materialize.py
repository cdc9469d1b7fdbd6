"""Apply a plan in one pass: wherever a tensor is not as its reader wants it, convert it."""

from __future__ import annotations

from dataclasses import replace

from requant.ir import Builder, Graph, Input, Node, Role, Stage
from requant.ops import Join, Pin, Table
from requant.quantize.plan import Plan
from requant.quantize.weights import WeightCache, quantize_weights


def materialize(plan: Plan, cache: WeightCache | None = None) -> Graph:
    builder = Builder(Stage.QUANTIZED)
    weights = {} if cache is None else cache

    def visit(node: Node, given: list[Node]) -> Node:
        if isinstance(node.op, Input):
            return builder.input(node.op.name, node.type.encoded(plan.results.get(node)))
        if node.is_constant:
            return builder.copy(node)
        if isinstance(node.op, Join):
            parts = (builder.convert(new, plan.returned.get(old)) for old, new in zip(node.inputs, given, strict=True))
            return builder.add(node.op, *parts)
        operands = [
            builder.convert(operand, plan.operands[node, index]) if (node, index) in plan.operands else operand
            for index, operand in enumerate(given)
        ]
        if isinstance(node.op, Pin):
            return operands[0]
        if node.op.role is Role.WEIGHTED:
            operands[1:] = quantize_weights(builder, plan, node, weights)
        op = replace(node.op, domain=plan.domains.get(node)) if isinstance(node.op, Table) else node.op
        return builder.add(op, *operands, encoding=plan.results.get(node))

    made = builder.replay(plan.graph, visit)
    fed_back = {state.output: made[plan.graph.inputs[state.input]].type.encoding for state in plan.graph.state}
    outputs = {}
    for name, node in plan.graph.outputs.items():
        builder.at(node.name, node.source)
        outputs[name] = builder.convert(made[node], fed_back.get(name, plan.returned.get(node)))
    return builder.finish(outputs, plan.graph.state)
