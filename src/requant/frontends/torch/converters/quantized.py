"""Models that are already quantized. An activation's Q/DQ pair is a Pin, and a weight keeps its integers."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from requant import ops
from requant.frontends.formulas.quantized import (
    block_encoding,
    dequantized,
    fitting_codes,
    pinned,
    quantized,
    warn_of_run_time_scales,
    weight_codes,
)
from requant.frontends.torch.call import Call, converts
from requant.frontends.torch.weights import is_packed
from requant.frontends.value import NoCounterpartError, Value, dtype_of, lift
from requant.ir import Builder, Type
from requant.numerics.encoding import Encoding

_FORMS = ("per_tensor", "per_channel", "per_channel_group", "per_token")


def _stated(call: Call, x: Value) -> Encoding | None:
    """The encoding that a quantize or dequantize operator names, or None if that is chosen at run time."""
    named = call.arguments
    scales, zeros = (named.get(name, named.get(f"{name}s")) for name in ("scale", "zero_point"))
    if any(isinstance(value, Value) and not value.is_constant for value in (scales, zeros)):
        return None
    low, high = named["quant_min"], named["quant_max"]
    if low is None or high is None:
        storage = named.get("input_dtype") or named["output_dtype"]
        low, high = dtype_of(storage).bounds
    codes = fitting_codes(int(call.lift(low).tensor), int(call.lift(high).tensor), 4 if x.is_constant else 8)
    shape = [size if isinstance(size, int) else 1 for size in x.shape]
    if "block_size" in named:
        block = [extent if isinstance(extent, int) else 1 for extent in named["block_size"]]
    elif "axis" in named:
        block = [1 if axis == x.axis(named["axis"]) else size for axis, size in enumerate(shape)]
    elif "per_tensor" in call.name:
        block = shape
    else:
        block = [*(1,) * (x.rank - 1), min(named.get("group_size", shape[-1]), shape[-1])]
    return block_encoding(
        codes, call.lift(scales).tensor, None if zeros is None else call.lift(zeros).tensor, shape, block
    )


@converts(" ".join(f"quantized_decomposed::quantize_{form}" for form in _FORMS) + " torchao::quantize_affine")
def quantize(call: Call, x: Value) -> Value:
    encoding = _stated(call, x)
    if encoding is None:
        # It stands only until its dequantize, which reads through it.
        reason = "its scale is chosen at run time, and its integers are read"
        return x.apply(ops.Opaque(call.name, Type(x.shape, call.dtype), lambda x: x, reason))
    return quantized(x, encoding)


@converts(" ".join(f"quantized_decomposed::dequantize_{form}" for form in _FORMS) + " torchao::dequantize_affine")
def dequantize(call: Call, codes: Value) -> Value:
    encoding = _stated(call, codes)
    if encoding is None:
        if not isinstance(codes.node.op, ops.Opaque) or "::quantize" not in codes.node.op.name:
            raise NoCounterpartError("its scale is chosen at run time")
        warn_of_run_time_scales()
        return Value(call.builder, codes.node.inputs[0])
    return dequantized(codes, encoding)


@converts(
    "fake_quantize_per_tensor_affine fake_quantize_per_channel_affine quantized_decomposed::fake_quant_per_channel"
)
def fake_quantize(call: Call, x: Value) -> Value:
    encoding = _stated(call, x)
    if encoding is None:
        raise NoCounterpartError("its scale is chosen at run time")
    return pinned(x, encoding)


converts("quantized_decomposed::convert_element_type")(lambda call, x: x)


def scaled_codes(product: Value, scales: Value) -> Value | None:
    """torchao's int8 kernel, once exported: a product with bare integers, then a scale for each output."""
    if not isinstance(product.node.op, ops.Linear) or not scales.is_constant or scales.shape != product.shape[-1:]:
        return None
    x, weight, bias = product.node.inputs
    if bias.data.any() or weight.type.encoding or not (scales.is_real and (scales.tensor > 0).all()):
        return None
    if not all(np.array_equal(rows, rows.clip(-128, 127).round()) for rows in (weight.data[:1], weight.data)):
        return None
    encoding = Encoding.per_axis(weight_codes(8, int(weight.data.min())), scales.node.values, 0)
    return Value(
        product.builder, product.builder.add(ops.Linear(), x, product.builder.constant(weight.data, encoding), bias)
    )


def weight_only(builder: Builder, tensor: Tensor) -> Value | None:
    """One of torchao's quantized weights, or None for a plain tensor."""
    if not is_packed(tensor):
        return None
    weight: Any = tensor
    data = getattr(weight, "qdata", None)
    plain = data is not None and data.dtype is torch.int8 and data.shape == weight.shape
    if plain and data is not None and getattr(weight, "act_pre_scale", None) is None:
        bits = 4 if str(getattr(weight, "target_dtype", ""))[-4:] in ("int1", "int2", "int3", "int4") else 8
        codes = weight_codes(bits, int(data.min()))
        encoding = block_encoding(codes, weight.scale, weight.zero_point, weight.shape, weight.block_size)
        return Value(builder, builder.constant(data.numpy(), encoding))
    warnings.warn(
        f"No target holds the integers of a {type(weight).__name__}, so its values are rounded again. "
        "torchao's IntxWeightOnlyConfig gives 4-bit weights that are kept exactly.",
        stacklevel=1,
    )
    # Its own kernel is the one reader that every packed format has.
    return lift(builder, functional.linear(torch.eye(weight.shape[-1], dtype=weight.dtype), weight).T.contiguous())
