"""Apply a plan in one pass: round each weight and bias, and convert a tensor wherever its reader wants it otherwise."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from requant.ir import Builder, Graph, Input, Node, Role, Stage
from requant.numerics.encoding import Array, Encoding
from requant.ops import Join, Linear, Pin, Table
from requant.quantize.lookups import ByteTable, in_bytes, narrow_lookups
from requant.quantize.plan import Plan

# Rounded weights by float constant and encoding. Sharing one between plans rounds each weight once.
WeightCache = dict[tuple[Node, Encoding], Array]

# A product this far below an output step cannot be seen, and a smaller one would outgrow a rescale's shift.
_SMALLEST_PRODUCT_IN_STEPS = 2.0**-30


def materialize(plan: Plan, cache: WeightCache | None = None) -> Graph:
    builder = Builder(Stage.QUANTIZED)
    weights = {} if cache is None else cache
    tables = _byte_tables(plan, weights)

    def visit(node: Node, given: list[Node]) -> Node:
        if isinstance(node.op, Input):
            return builder.input(node.op.name, node.type.encoded(plan.results.get(node)))
        if node.is_constant:
            return builder.copy(node)
        if node in tables:
            return tables[node].look_up(builder, plan, node, given[1])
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


def _byte_tables(plan: Plan, cache: WeightCache) -> dict[Node, ByteTable]:
    """By lookup. Rounding has given a tied layer a constant of its own, so it is found by its shape and values."""
    layers = [x for x in plan.graph.operations if isinstance(x.op, Linear) and plan.precisions[x].weights == 8]
    found: dict[Node, ByteTable] = {}
    for table, lookups in narrow_lookups(plan).items():
        alike = (x for x in layers if plan.scheme.shares_tied_tables and x.inputs[1].shape == table.shape)
        weights = (quantize_weights(Builder(Stage.QUANTIZED), plan, layer, cache)[0] for layer in alike)
        if narrow := in_bytes(table.data, weights):
            found |= dict.fromkeys(lookups, narrow)
    return found


def quantize_weights(builder: Builder, plan: Plan, node: Node, cache: WeightCache) -> tuple[Node, Node]:
    _, weight, bias = node.inputs
    precision, given = plan.precisions[node], weight.type.encoding
    x = plan.operands[node, 0]
    if precision.weights is None:
        return builder.constant(weight.values), builder.constant(bias.values)

    smallest = smallest_scales(plan, node)
    if given is not None and plan.scheme.holds_weights(node, precision) and _bias_fits(plan, node, given):
        encoding, codes = given, weight.data
    else:
        encoding = plan.scheme.weight_encoding(node, precision, smallest)
        if (weight, encoding) not in cache:
            cache[weight, encoding] = encoding.quantize(weight.values)
        codes = cache[weight, encoding]
        # A channel's only weight loses nothing: its own scale holds it.
        if given is not None and not np.allclose(encoding.dequantize(codes), weight.values, rtol=1e-6, atol=0):
            plan.notes.append(f"The target cannot hold weights <{given}> in {node.source}. They became <{encoding}>.")
    quantized = builder.constant(codes, encoding)
    if x is None or encoding.block is not None:
        return quantized, builder.constant(bias.values)

    # float64, which holds every 48-bit code.
    scales = np.broadcast_to(x.scale * encoding.scales.astype(np.float64), bias.shape).copy()
    accumulator = Encoding.per_axis(plan.scheme.bias_codes(x.bits), scales, 0)
    return quantized, builder.constant(accumulator.quantize(bias.values), accumulator)


def smallest_scales(plan: Plan, node: Node) -> Array:
    """For each output channel, the weight scale below which its bias overflows or its products vanish."""
    x, result, bias = plan.operands[node, 0], plan.results[node], np.abs(node.inputs[2].values, dtype=np.float64)
    if x is None:
        return np.zeros_like(bias)
    smallest_product = result.scale * _SMALLEST_PRODUCT_IN_STEPS if result else 0.0
    # The margin covers rounding the scale to float32.
    scales: Array = np.maximum(bias / plan.scheme.bias_codes(x.bits).high, smallest_product) / x.scale * (1 + 2**-20)
    return scales


def _bias_fits(plan: Plan, node: Node, weights: Encoding) -> bool:
    x = plan.operands[node, 0]
    if x is None or weights.block is not None:
        return True
    return bool((np.abs(node.inputs[2].values) / x.scale / weights.scales <= plan.scheme.bias_codes(x.bits).high).all())
