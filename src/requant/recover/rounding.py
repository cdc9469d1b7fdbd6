"""Give a graph's convolutions and linear layers their codes, and move the mean of the error into their biases.

Every layer is fitted to its float inputs, so layers are independent, and one pass over the samples serves as many as
fit in memory. Layers that share a weight keep sharing it. Weights that arrived quantized are left as they are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from requant.ir import Builder, Constant, Graph, Node, Op, rewrite
from requant.ir.evaluate import Feed
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import Conv, Linear
from requant.progress import bar
from requant.quantize.plan import Plan
from requant.quantize.weights import smallest_scales
from requant.recover.gptq import Rounder, clipped
from requant.recover.moments import Moments
from requant.recover.rows import Family, extent, gather
from requant.reset import Reset
from requant.simplify.channels import is_free_layer

MOMENT_BYTES = 512 << 20
_FEWEST_ROWS = 8  # The mean of fewer is more noise than signal.

# A small layer tries several steps, since a slightly coarser one often fits a row better. Each moves the largest
# weight by this much of a code.
_TRY_STEP = 0.25
_MOST_TRIES, _TRY_WORK = 8, 1 << 28

# What a family reads: each input, with the operator that cuts it into rows.
Reading = tuple[tuple[Node, Op], ...]


@dataclass(frozen=True, eq=False)
class Rounded:
    codes: Array
    encoding: Encoding
    shift: Array  # What each output channel has lost on average.


def fit(
    plan: Plan,
    samples: Iterable[Feed | Reset],
    *,
    feedback: bool = True,
    budget: int = MOMENT_BYTES,
    exact_on: Sequence[Feed | Reset] | None = None,
) -> dict[Node, Rounded]:
    """By layer. With no `feedback`, weights are rounded to nearest and only the biases are fitted.

    The biases cancel the mean error on `exact_on` if that is given, and stay as they are if it is empty.
    """
    readings = _readings(plan)
    fitted: dict[Node, Rounded] = {}
    for batch in _batches(readings, budget):
        families = [readings[reading][0] for reading in batch]
        centres = (
            {} if exact_on is None else {x: seen.mean for x, seen in gather(plan.graph, families, exact_on).items()}
        )
        gathered = gather(plan.graph, families, samples)
        for family, centre in centres.items():
            gathered[family].centre_on(centre)
        for reading in bar(batch, "Rounding weights"):
            moments = gathered.pop(readings[reading][0])
            if moments.count >= _FEWEST_ROWS and moments.variance.isfinite().all():
                rounder = Rounder(moments) if feedback else None
                for family in readings[reading]:
                    fitted.update(dict.fromkeys(family, round_layer(plan, family, moments, rounder)))
    return fitted


def with_rounded(plan: Plan, fitted: dict[Node, Rounded]) -> Graph:
    layers = {layer.name: layer for layer in fitted}

    def encode(builder: Builder, node: Node) -> Node | None:
        if (layer := layers.get(node.name)) is None:
            return None
        rounded, x = fitted[layer], plan.operands[layer, 0]
        bias = layer.inputs[2].data + rounded.shift
        if x is not None and rounded.encoding.block is None:
            most = plan.scheme.bias_codes(x.bits).high * (1 - 2**-20) * x.scale * rounded.encoding.scales.astype(float)
            bias = bias.clip(-most, most)
        weight = builder.constant(rounded.codes, rounded.encoding)
        return builder.add(node.op, node.inputs[0], weight, builder.constant(bias))

    return rewrite(plan.graph, encode)


def round_layer(plan: Plan, family: Sequence[Node], moments: Moments, rounder: Rounder | None) -> Rounded:
    """The work is done on the device that holds `moments`."""
    layer, (groups, width) = family[0], moments.mean.shape
    x, weight, bias = layer.inputs
    exact = tensor_of(weight).to(moments.mean).reshape(groups, -1, width)
    smallest = np.max([_smallest_scales(plan, member) for member in family], 0)

    def encoding_for(values: Tensor, least: Array) -> Encoding:
        stand_in = replace(weight, op=Constant(values.reshape(weight.data.shape).cpu().numpy()))
        return plan.scheme.weight_encoding(replace(layer, inputs=(x, stand_in, bias)), plan.precisions[layer], least)

    def steps_of(encoding: Encoding) -> Tensor:
        return exact.new_tensor(encoding.spread(weight.data.shape)[0]).reshape(*exact.shape[:2], -1)

    encoding = encoding_for(exact, smallest)
    if rounder is None:
        codes = exact.new_tensor(encoding.quantize(weight.data)).reshape(exact.shape)
    else:
        tries = 1 if encoding.block else min(max(_TRY_WORK // (exact.numel() * max(width, 256)), 1), _MOST_TRIES)
        gains = 1 + np.arange(tries) * _TRY_STEP / max(encoding.codes.high, 12)
        floor = encoding.scales.max() * (gains[-1] + 2**-20) * plan.scheme.smallest_scale_ratio
        narrow = encoding.codes.high < Codes.symmetric(8).high
        kept = clipped(exact, steps_of(encoding), encoding.codes, moments, encoding.block) if narrow else exact
        encoding = encoding_for(kept, np.maximum(smallest, floor))
        codes, steps = rounder.best_of(exact, [steps_of(encoding.times(float(x))) for x in gains], encoding.codes)
        if tries > 1:
            encoding = replace(encoding, scales=steps.reshape(-1).cpu().numpy())
    shift = torch.addcmul(exact, codes, steps_of(encoding), value=-1) @ moments.mean[..., None]
    stored = codes.cpu().numpy().astype(encoding.codes.dtype, order="C").reshape(weight.data.shape)
    return Rounded(stored, encoding, shift.reshape(-1).cpu().numpy())


def _smallest_scales(plan: Plan, layer: Node) -> Array:
    """With room for the bias to be corrected, and to fit still if a search narrows the operand to 16 times its step."""
    x, limit = plan.operands[layer, 0], plan.scheme.bias_codes
    return smallest_scales(plan, layer) * max(1.01, limit(x.bits).high / limit(8).high / 16 if x else 0)


def _readings(plan: Plan) -> dict[Reading, list[Family]]:
    families = defaultdict(list)
    for node in plan.graph.operations:
        precision = plan.precisions[node]
        if isinstance(node.op, Conv | Linear) and is_free_layer(node) and (precision.weights or 16) <= 8:
            families[node.inputs[1], extent(node), precision].append(node)
    readings = defaultdict(list)
    for family in families.values():
        readings[tuple((layer.inputs[0], layer.op) for layer in family)].append(tuple(family))
    return readings


def _batches(readings: dict[Reading, list[Family]], budget: int) -> Iterator[list[Reading]]:
    batch: list[Reading] = []
    held = 0
    for reading, families in readings.items():
        size = Moments.bytes(*extent(families[0][0]))
        if batch and held + size > budget:
            yield batch
            batch, held = [], 0
        batch.append(reading)
        held += size
    if batch:
        yield batch
