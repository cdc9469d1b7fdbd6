"""What onnxruntime's optimizer fuses, other than attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from requant import ops
from requant.frontends.formulas.products import matmul
from requant.frontends.onnx.call import MICROSOFT, Call, converts
from requant.frontends.onnx.converters.indexing import gather
from requant.frontends.onnx.converters.normalization import normalized
from requant.frontends.onnx.converters.products import gemm
from requant.frontends.onnx.converters.quantized import dequantize
from requant.frontends.onnx.converters.recurrent import activation as named_activation
from requant.frontends.onnx.converters.windows import conv
from requant.frontends.value import Value
from requant.ir import DType


def _plus(x: Value, *others: Value | None) -> Value:
    return sum((other for other in others if other is not None), x)


converts("Gelu BiasGelu", MICROSOFT)(lambda call, x, bias=None: _plus(x, bias).function("gelu", "none"))
converts("FastGelu", MICROSOFT)(lambda call, x, bias=None: _plus(x, bias).function("gelu", "tanh"))


@converts("QuickGelu", MICROSOFT)
def quick_gelu(call: Call, x: Value, alpha: float = 1.702) -> Value:
    return named_activation(call, "Swish", alpha)(x)


@converts("SkipLayerNormalization", MICROSOFT)
def skip_layer_norm(
    call: Call,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-12,
) -> Any:
    total = _plus(x, bias, skip)
    return [normalized(total, -1, epsilon, scale, shift, centred="Simplified" not in call.name), None, None, total]


converts("SkipSimplifiedLayerNormalization", MICROSOFT)(
    lambda call, x, skip, scale, bias=None, epsilon=1e-12: skip_layer_norm(call, x, skip, scale, None, bias, epsilon)
)


@converts("EmbedLayerNormalization", MICROSOFT)
def embed(
    call: Call,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    def lengths() -> Value:
        if mask is None:
            return call.constant([0] * ids.fixed(0), DType.INT32)
        return mask.reduce(ops.Sum, [1]).reshape(-1)

    placed = places.slice(0, 0, ids.shape[1]) if positions is None else gather(call, places, positions)
    total = _plus(gather(call, words, ids), placed, segments and segment_ids and gather(call, segments, segment_ids))
    return [normalized(total, -1, epsilon, scale, shift), lengths, total]


@converts("QEmbedLayerNormalization", MICROSOFT)
def quantized_embed(call: Call, ids: Value, segment_ids: Value | None, *rest: Any, epsilon: float = 1e-12) -> Any:
    tables = [codes and dequantize(call, codes, rest[6 + at], rest[11 + at]) for at, codes in enumerate(rest[:5])]
    return call.run(embed, [ids, segment_ids, *tables, rest[5]], {"epsilon": epsilon})


@converts("FusedMatMul TransposeMatMul", MICROSOFT)
def fused_matmul(call: Call, left: Value, right: Value, alpha: float = 1, **flags: int) -> Value:
    def arranged(x: Value, side: str) -> Value:
        x = x.move(0, -2) if flags.get(f"transBatch{side}") else x
        return x.transpose() if flags.get(f"trans{side}") and x.rank > 1 else x

    return matmul(arranged(left, "A"), arranged(right, "B")) * alpha


@converts("FusedGemm", MICROSOFT)
def fused_gemm(call: Call, *operands: Value, activation: str, **attributes: Any) -> Value:
    stated = (attributes.pop(f"activation_{name}", math.nan) for name in ("alpha", "beta", "gamma"))
    function = named_activation(call, activation, *(number for number in stated if not math.isnan(number)))
    return function(call.run(gemm, operands, attributes))


@converts("FusedConv", MICROSOFT)
def fused_conv(
    call: Call, *operands: Value, activation: str = "Identity", activation_params: Sequence[float] = (), **window: Any
) -> Value:
    total = _plus(call.run(conv, operands[:3], window), *operands[3:])
    return named_activation(call, activation, *activation_params)(total)
