"""The weight and bias of one weighted operator, as integers."""

from __future__ import annotations

import numpy as np

from requant.ir import Builder, Node
from requant.numerics.encoding import Array, Encoding
from requant.quantize.plan import Plan

# Rounded weights by float constant and encoding. Sharing one between plans rounds each weight once.
WeightCache = dict[tuple[Node, Encoding], Array]

# A product this far below an output step cannot be seen, and a smaller one would outgrow a rescale's shift.
_SMALLEST_PRODUCT_IN_STEPS = 2.0**-30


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
        if given is not None:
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
