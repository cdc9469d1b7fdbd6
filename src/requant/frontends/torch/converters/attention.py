"""Fused attention operators, as products around one Softmax."""

from __future__ import annotations

from typing import Any

from requant import ops
from requant.frontends.formulas.attention import attention_weights, for_each_head
from requant.frontends.formulas.products import affine, linear, matmul
from requant.frontends.torch.call import Call, converts
from requant.frontends.torch.converters.normalization import with_statistics
from requant.frontends.value import Value


@converts("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu")
def attention(call: Call, q: Value, k: Value, v: Value) -> Any:
    def attend() -> Value:
        mask, causal, scale = (call.arguments[name] for name in ("attn_mask", "is_causal", "scale"))
        return matmul(attention_weights(q, for_each_head(k, q), mask, causal, scale), for_each_head(v, q))

    return with_statistics(call, attend)


def _multi_head(
    sources: list[Value], heads: int, parameters: Any, mask: Value | None, mask_kind: int | None
) -> tuple[Value, Value]:
    """The result and the attention weights. Here a mask marks what is hidden; kind 1 is [batch, keys]."""
    weight, bias, output_weight, output_bias = parameters
    width = sources[0].fixed(-1)
    q, k, v = (
        linear(x, *(part.slice(0, index * width, (index + 1) * width) for part in (weight, bias)))
        .regroup(2, 3, heads, width // heads)
        .transpose(1, 2)
        for index, x in enumerate(sources)
    )
    if mask is not None:
        mask = ~(mask.regroup(0, 1, mask.shape[0], 1, 1) if mask_kind == 1 else mask)
    weights = attention_weights(q, k, mask)
    return linear(matmul(weights, v).transpose(1, 2).regroup(2, 4), output_weight, output_bias), weights


@converts("_native_multi_head_attention")
def multi_head(call: Call, q: Value, k: Value, v: Value, _: int, heads: int, *rest: Any) -> Any:
    *parameters, mask, _, averaged, mask_kind = rest
    result, weights = _multi_head([q, k, v], heads, parameters, mask, mask_kind)
    return [result, lambda: weights.reduce(ops.Mean, [1]) if averaged else weights]


@converts("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call, x: Value, _: int, heads: int, *rest: Any) -> Value:
    attention, (uses_gelu, norm_first, epsilon) = rest[:4], rest[4:7]
    first_norm, second_norm, widen, narrow, masking = (rest[start : start + 2] for start in range(7, 17, 2))

    def feed_forward(x: Value) -> Value:
        hidden = linear(x, *widen)
        return linear(hidden.function("gelu", "none") if uses_gelu else hidden.apply(ops.Clamp(low=0.0)), *narrow)

    def residual(x: Value, block: Any, norm: Any) -> Value:
        def normalized(x: Value) -> Value:
            return affine(x.apply(ops.Normalize(2, True, epsilon)), 2, *norm)

        return x + block(normalized(x)) if norm_first else normalized(x + block(x))

    x = residual(x, lambda x: _multi_head([x] * 3, heads, attention, *masking)[0], first_norm)
    return residual(x, feed_forward, second_norm)
