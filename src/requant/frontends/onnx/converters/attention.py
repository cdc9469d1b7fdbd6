"""onnxruntime's attention operators. The standard's own Attention and RotaryEmbedding are read from their bodies."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from requant.frontends.formulas.attention import for_each_head, masked_softmax
from requant.frontends.formulas.products import linear, matmul
from requant.frontends.onnx.call import MICROSOFT, Call, converts
from requant.frontends.onnx.converters.indexing import gather, write_cache
from requant.frontends.onnx.converters.movement import join
from requant.frontends.onnx.converters.quantized import dequantize
from requant.frontends.onnx.tensors import integer
from requant.frontends.value import NoCounterpartError, Value, arange, concat, stack
from requant.ir import DType


def _heads(x: Value, count: int) -> Value:
    """[batch, heads, tokens, size], unless it is that already."""
    return x if x.rank == 4 else x.regroup(2, 3, count, -1).transpose(1, 2)


def _attend(
    q: Value, k: Value, v: Value, keep: Value | None, bias: Value | None, scale: float, softcap: float = 0
) -> Value:
    scores = matmul(q * (scale or q.fixed(-1) ** -0.5), for_each_head(k, q).transpose())
    scores = (scores / softcap).function("tanh") * softcap if softcap else scores
    weights = masked_softmax(scores if bias is None else scores + bias, keep)
    return matmul(weights, for_each_head(v, q)).transpose(1, 2).regroup(2, 4)


def _kept(q: Value, k: Value, mask: Value | None, causal: int, filter_value: float) -> Value | None:
    """A mask has a flag for each key, or for each pair, or each sequence's end and then perhaps its start."""
    batch, rows, columns = q.fixed(0), q.fixed(2), k.fixed(2)
    keys, keep = arange(q.builder, columns), None
    if mask is not None and filter_value > -1000:
        raise NoCounterpartError(f"its mask adds only {filter_value:g}")
    if mask is not None and mask.rank in (2, 3):
        keep = mask.cast(DType.BOOL).reshape(mask.shape[0], 1, -1, mask.shape[-1])
    elif mask is not None and mask.shape in ((batch,), (2 * batch,)):
        ends = mask.reshape(-1, batch, 1, 1, 1)
        keep = keys < ends.select(0, 0)
        keep = keep & (keys >= ends.select(0, 1)) if ends.shape[0] == 2 else keep
    elif mask is not None:
        raise NoCounterpartError(f"its mask has the shape {list(mask.shape)}")
    if causal:
        earlier = keys <= arange(q.builder, rows).unsqueeze(1) + (columns - rows)
        keep = earlier if keep is None else keep & earlier
    return keep


@converts("Attention", MICROSOFT)
def attention(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> Any:
    if do_rotary or past_present_share_buffer:
        raise NoCounterpartError("it has do_rotary or past_present_share_buffer")
    ends = pairwise(accumulate(qkv_hidden_sizes or [weight.fixed(1) // 3] * 3, initial=0))
    q, k, v = (
        _heads(linear(x, weight.transpose().slice(0, *rows), bias and bias.slice(0, *rows)), num_heads) for rows in ends
    )
    if past is not None and 0 not in past.shape:
        k, v = concat([past.select(0, 0), k], 2), concat([past.select(0, 1), v], 2)
    keep = _kept(q, k, mask, unidirectional, mask_filter_value)
    return [_attend(q, k, v, keep, score_bias, scale), lambda: stack([k, v], 0)]


@converts("QAttention", MICROSOFT)
def quantized_attention(call: Call, x: Value, weight: Value, bias: Value, *rest: Any, **attributes: Any) -> Any:
    (x_scale, weight_scale), (mask, x_zero, weight_zero, past) = rest[:2], (*rest[2:], None, None, None, None)[:4]
    x, weight = dequantize(call, x, x_scale, x_zero), dequantize(call, weight, weight_scale, weight_zero)
    return call.run(attention, [x, weight, bias, mask, past], attributes)


@converts("MultiHeadAttention", MICROSOFT)
def multi_head(
    call: Call,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
) -> Any:
    if k is None or v is None:  # The last two axes are then (q, k, v) or (k, v), and a head's size.
        packed = k or q
        parts = [packed.select(3, index).regroup(2, 4) for index in range(packed.fixed(3))]
        q, k, v = [q, *parts][-3:]
    if bias is not None:
        starts = 0, q.fixed(2), 2 * q.fixed(2)
        pairs = zip((q, k, v), starts, strict=True)
        q, k, v = (x if x.rank == 4 else x + bias.slice(0, start, start + x.fixed(2)) for x, start in pairs)
    q, k, v = (_heads(x, num_heads) for x in (q, k, v))
    if past_key is not None and past_value is not None:
        k, v = join(call, past_key, k, axis=2), join(call, past_value, v, axis=2)
    return [_attend(q, k, v, _kept(q, k, mask, unidirectional, mask_filter_value), score_bias, scale), k, v]


def _rotated(call: Call, x: Value, positions: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    """`x` is [batch, heads, tokens, size]. Elements beyond those that the tables cover stay as they are."""
    cos, sin = (gather(call, table, positions).unsqueeze(1) for table in (cosines, sines))
    half = cos.fixed(-1)
    if interleaved:
        first, second = x.slice(3, 0, 2 * half - 1, 2), x.slice(3, 1, 2 * half, 2)
    else:
        first, second = x.slice(3, 0, half), x.slice(3, half, 2 * half)
    pair = [first * cos - second * sin, second * cos + first * sin]
    y = stack(pair, 4).regroup(3, 5) if interleaved else concat(pair, 3)
    return y if 2 * half == x.shape[3] else concat([y, x.slice(3, 2 * half, x.shape[3])], 3)


@converts("RotaryEmbedding", MICROSOFT)
def rotary(
    call: Call,
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Value:
    if scale != 1 or is_packed_batching:
        raise NoCounterpartError("it has a scale or is_packed_batching")
    if rotary_embedding_dim:
        cosines, sines = (table.slice(1, 0, rotary_embedding_dim // 2) for table in (cosines, sines))
    heads = _heads(x, num_heads or x.fixed(2) // (2 * cosines.fixed(1)))
    if positions.rank < 2:  # The first token's.
        positions = positions.reshape(1, 1) + arange(x.builder, heads.shape[2])
    y = _rotated(call, heads, positions, cosines, sines, interleaved)
    return y if x.rank == 4 else y.transpose(1, 2).regroup(2, 4)


@converts("GroupQueryAttention", MICROSOFT)
def group_query(
    call: Call,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last: Value,
    total: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    position_ids: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> Any:
    """`last` is the position of each sequence's last token. The new keys and values are written up to there."""
    if smooth_softmax == 1:
        raise NoCounterpartError("it has smooth_softmax")
    if k is None or v is None:
        packed = _heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = (packed.slice(1, *ends) for ends in pairwise(accumulate((0, num_heads, kv_num_heads, kv_num_heads))))
    q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    tokens, length = q.fixed(2), integer(total)
    starts = call.constant([0]) if tokens == length else last.reshape(-1).cast(DType.INT64) + (1 - tokens)
    positions = starts.unsqueeze(1) + arange(q.builder, tokens)
    if do_rotary and cosines is not None and sines is not None:
        q, k = (_rotated(call, x, position_ids or positions, cosines, sines, rotary_interleaved) for x in (q, k))

    def written(past: Value | None, new: Value) -> Value:
        if past is None or 0 in past.shape:
            past = call.constant(0.0).expand(*new.shape[:2], length, new.shape[3])
        return write_cache(call, past.pad({2: (0, max(length - past.fixed(2), 0))}), new, starts)

    k, v = written(past_key, k), written(past_value, v)
    ages = positions.reshape(-1, 1, tokens, 1) - arange(q.builder, length)
    keep = (ages >= 0) & (ages < local_window_size) if local_window_size >= 0 else ages >= 0
    return [_attend(q, k.slice(2, 0, length), v.slice(2, 0, length), keep, score_bias, scale, softcap), k, v]
