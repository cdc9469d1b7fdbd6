"""Give a graph's convolutions and linear layers their codes, and move the mean of the error into their biases.

Every layer is fitted to its float inputs, so layers are independent, and one pass over the samples serves as many as
fit in memory. Layers that share a weight keep sharing it. Weights that arrived quantized are left as they are.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from requant.ir import Builder, Constant, Graph, Node, Op, rewrite
from requant.ir.evaluate import Feed
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import Conv, Linear
from requant.progress import bar
from requant.quantize.executors import Executor
from requant.quantize.materialize import smallest_scales
from requant.quantize.plan import Plan
from requant.recover.gptq import Rounder, clipped
from requant.recover.moments import Moments
from requant.recover.rows import Family, extent, gather
from requant.reset import Reset
from requant.simplify.support.channels import is_free_layer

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


@dataclass(frozen=True)
class Limits:
    moment_bytes: float = 512 << 20  # For one pass over the samples.
    weights: float = math.inf  # Of a layer, at a time. GPTQ holds about ten copies of them.
    every_row: bool = False  # Or else a large layer gets a subset of its inputs.


def fit(
    plan: Plan,
    executor: Executor,
    *,
    feedback: bool = True,
    limits: Limits = Limits(),
    exact_on: Sequence[Feed | Reset] | None = None,
) -> dict[Node, Rounded]:
    """By layer. With no `feedback`, weights are rounded to nearest and only the biases are fitted.

    The biases cancel the mean error on `exact_on` if that is given, and stay as they are if it is empty.
    """
    fitted: dict[Node, Rounded] = {}
    for batch in _batches(_readings(plan), limits.moment_bytes):
        moments_on = partial(gather, families=list(batch), every_row=limits.every_row)
        centres = {x: seen.mean for x, seen in moments_on(replace(executor, samples=exact_on))} if exact_on else {}
        for first, moments in bar(moments_on(executor), "Rounding weights", len(batch)):
            if exact_on is not None:
                moments.centre_on(centres.get(first, torch.zeros_like(moments.mean)))
            if moments.count >= _FEWEST_ROWS and moments.variance.isfinite().all():
                rounder = Rounder(moments) if feedback else None
                for family in batch[first]:
                    fitted.update(dict.fromkeys(family, _round_family(plan, family, moments, rounder, limits)))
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


def _round_family(plan: Plan, family: Family, moments: Moments, rounder: Rounder | None, limits: Limits) -> Rounded:
    """A linear layer's outputs are independent, so one as large as a decoder's head can go in slices."""
    layer = family[0]
    weight, smallest = layer.inputs[1].data, np.max([_smallest_scales(plan, member) for member in family], 0)
    if weight.size <= limits.weights or not isinstance(layer.op, Linear):
        return _round(plan, layer, weight, smallest, moments, rounder)
    count = math.ceil(weight.size / limits.weights)
    slices = zip(np.array_split(weight, count), np.array_split(smallest, count), strict=True)
    pieces = [_round(plan, layer, *own, moments, rounder) for own in slices]
    fields = ((piece.codes, piece.encoding.scales, piece.encoding.zero_points, piece.shift) for piece in pieces)
    codes, scales, zero_points, shift = map(np.concatenate, zip(*fields, strict=True))
    return Rounded(codes, replace(pieces[0].encoding, scales=scales, zero_points=zero_points), shift)


def _round(plan: Plan, layer: Node, data: Array, smallest: Array, moments: Moments, rounder: Rounder | None) -> Rounded:
    """`data` is the weights of some or all of the layer's outputs. The work is on the device that holds `moments`."""
    (x, weight, bias), (groups, width) = layer.inputs, moments.mean.shape
    weight = replace(weight, op=Constant(data), type=weight.type.shaped(data.shape))
    exact = tensor_of(weight).to(moments.mean).reshape(groups, -1, width)

    def encoding_for(values: Tensor, least: Array) -> Encoding:
        stand_in = replace(weight, op=Constant(values.reshape(data.shape).cpu().numpy()))
        return plan.scheme.weight_encoding(replace(layer, inputs=(x, stand_in, bias)), plan.precisions[layer], least)

    def steps_of(encoding: Encoding) -> Tensor:
        return exact.new_tensor(encoding.spread(data.shape)[0]).reshape(*exact.shape[:2], -1)

    encoding = encoding_for(exact, smallest)
    if rounder is None:
        codes = exact.new_tensor(encoding.quantize(data)).reshape(exact.shape)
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
    stored = codes.cpu().numpy().astype(encoding.codes.dtype, order="C").reshape(data.shape)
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


def _batches(readings: dict[Reading, list[Family]], budget: float) -> Iterator[dict[Family, list[Family]]]:
    """Of the families that read alike, the first gathers for all."""
    batch: dict[Family, list[Family]] = {}
    held = 0
    for families in readings.values():
        size = Moments.bytes(*extent(families[0][0]))
        if batch and held + size > budget:
            yield batch
            batch, held = {}, 0
        batch[families[0]] = families
        held += size
    if batch:
        yield batch
