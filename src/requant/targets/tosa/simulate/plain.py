"""Each operator as the TOSA 1.0 specification defines it, in int64 NumPy.

Every array has a leading sample axis, of size 1 where all samples share it. Wherever the specification has a REQUIRE,
a kernel raises rather than pick a value. One difference: a convolution, product or pool checks its finished sum, not
each partial one. Those can only overflow first past 65,536 terms.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce, singledispatch
from typing import Any

import numpy as np

from requant.errors import DataError, Error
from requant.ir import Builder, DType, Graph, Node, Op, rewrite
from requant.numerics.encoding import Array
from requant.targets.tosa import dialect
from requant.targets.tosa.dialect import I8, I16, I32, Pair, Sides


class UndefinedError(Error):
    """TOSA does not define the result, so a chip may give any."""


def run(node: Node, *operands: Array) -> Array:
    try:
        return compute(node.op, node, *operands).astype(node.dtype.numpy, copy=False)
    except UndefinedError as error:
        raise UndefinedError(
            f"{node.op.kind} {node.name} has no defined result for this input: {error}. "
            "If the input is one that the model takes, this is a bug in requant."
        ) from None


def _within(values: Array, bounds: tuple[Any, Any], what: str) -> Array:
    if np.any(values < bounds[0]) or np.any(values > bounds[1]):
        raise UndefinedError(f"{what} is out of range")
    return values


def _wide(x: Array) -> Array:
    return x.astype(np.int64, copy=False)


def _wrap(x: Array, dtype: DType) -> Array:
    """The low bits, read with a sign."""
    spare = 64 - dtype.bits
    return (_wide(x) << spare) >> spare


def _scale(value: Array, multiplier: Array, shift: Array, scale32: bool = True, double_round: bool = False) -> Array:
    """apply_scale_32 and apply_scale_16: ties round up. 32 + 31 or 48 + 15 bits, so the product fits int64."""
    _within(multiplier, (0, 2**31 - 1), "a multiplier")
    half = 1 << (_within(shift, (2, 62), "a shift") - 1)
    if scale32:
        _within(value, (-half, half - 1), "the input, for its shift,")
    if double_round:
        half = half + np.where(shift > 31, np.where(value >= 0, 1 << 30, -(1 << 30)), 0)
    return _within((value * multiplier + half) >> shift, I32.bounds, "the scaled value")


def padded(x: Array, pad: Sides, value: int) -> Array:
    if not any(pad):
        return x
    samples, batch, height, width, channels = x.shape
    whole = np.full((samples, batch, height + pad[0] + pad[1], width + pad[2] + pad[3], channels), value, x.dtype)
    whole[:, :, pad[0] : pad[0] + height, pad[2] : pad[2] + width] = x
    return whole


def _taps(x: Array, node: Node, kernel: Pair, stride: Pair, dilation: Pair = (1, 1)) -> Iterator[tuple[Pair, Array]]:
    """Each place in the kernel, and what it sees of the padded `x` at every output position."""
    for row, column in np.ndindex(kernel):
        seen = x[:, :, row * dilation[0] :: stride[0], column * dilation[1] :: stride[1]]
        yield (row, column), seen[:, :, : node.shape[1], : node.shape[2]]


def _biased(node: Node, total: Array, bias: Array) -> Array:
    _within(total, node.dtype.bounds, "the sum")
    return _within(total + bias[:, None, None, None], node.dtype.bounds, "the sum with its bias")


@singledispatch
def compute(op: Op, node: Node, *operands: Array) -> Array:
    raise NotImplementedError(op.kind)


@compute.register
def _conv2d(op: dialect.Conv2d, node: Node, x: Array, weight: Array, bias: Array) -> Array:
    taps = _taps(padded(_wide(x) - op.input_zp, op.pad, 0), node, weight.shape[2:4], op.stride, op.dilation)
    weight = _wide(weight) - op.weight_zp
    products = (seen @ weight[:, None, None, :, row, column].swapaxes(-1, -2) for (row, column), seen in taps)
    return _biased(node, reduce(np.add, products), bias)


@compute.register
def _depthwise(op: dialect.DepthwiseConv2d, node: Node, x: Array, weight: Array, bias: Array) -> Array:
    taps = _taps(padded(_wide(x) - op.input_zp, op.pad, 0), node, weight.shape[1:3], op.stride, op.dilation)
    weight = _wide(weight) - op.weight_zp
    products = (seen[..., None] * weight[:, None, None, None, row, column] for (row, column), seen in taps)
    return _biased(node, reduce(np.add, products).reshape(-1, *node.shape), bias)


@compute.register
def _matmul(op: dialect.MatMul, node: Node, a: Array, b: Array) -> Array:
    return _within((_wide(a) - op.a_zp) @ (_wide(b) - op.b_zp), node.dtype.bounds, "the sum")


@compute.register
def _max_pool(op: dialect.MaxPool2d, node: Node, x: Array) -> Array:
    taps = _taps(padded(x, op.pad, node.dtype.bounds[0]), node, op.kernel, op.stride)
    return reduce(np.maximum, (seen for _, seen in taps))


@compute.register
def _avg_pool(op: dialect.AvgPool2d, node: Node, x: Array) -> Array:
    def summed(values: Array) -> Array:
        return reduce(np.add, (seen for _, seen in _taps(padded(values, op.pad, 0), node, op.kernel, op.stride)))

    total = _within(summed(_wide(x) - op.input_zp), I32.bounds, "the sum")
    count = summed(np.ones((1, 1, *x.shape[2:4], 1), np.int64))  # Padding does not count.
    bits = _bit_length(count - 1)
    mean = _scale(total, (((1 << 30) + 1) << bits) // count, 30 + bits)
    return np.clip(mean + op.output_zp, *node.dtype.bounds)


@compute.register
def _resize(op: dialect.Resize, node: Node, x: Array) -> Array:
    for index, axis in enumerate((2, 3)):
        unit, step = op.scale[2 * index : 2 * index + 2]
        place, fraction = np.divmod(np.arange(node.shape[axis - 1]) * step + op.offset[index], unit)
        before, after = np.maximum(place, 0), np.minimum(place + 1, x.shape[axis] - 1)
        if op.mode == "NEAREST":
            x = x.take(np.where(2 * fraction >= unit, after, before), axis)
        else:
            fraction = fraction.reshape(-1, *[1] * (4 - axis))
            x = x.take(before, axis) * (unit - fraction) + x.take(after, axis) * fraction
    return x


@compute.register
def _rescale(op: dialect.Rescale, node: Node, x: Array) -> Array:
    bits = node.inputs[0].dtype.bits
    value = _wide(x) & ((1 << bits) - 1) if op.input_unsigned else _wide(x)
    scaled = _scale(value - op.input_zp, np.array(op.multipliers), np.array(op.shifts), op.scale32, op.double_round)
    result = _within(scaled + op.output_zp, I32.bounds, "the result")
    return np.clip(result, *((0, (1 << op.dtype.bits) - 1) if op.output_unsigned else op.dtype.bounds))


@compute.register
def _clamp(op: dialect.Clamp, node: Node, x: Array) -> Array:
    return np.clip(x, op.low, op.high)


@compute.register
def _table(op: dialect.Table, node: Node, x: Array, entries: Array) -> Array:
    sample = np.arange(len(entries)).reshape(-1, *[1] * node.rank)
    if node.dtype is I8:
        return np.asarray(entries[sample, _wide(x) + 128])
    index, fraction = (_wide(x) + 32768) >> 7, x & 127
    base = _wide(entries[sample, index])
    slope = _within(entries[sample, index + 1] - base, I16.bounds, "the step between two entries")
    return np.asarray((base << 7) + slope * fraction)


def _bit_length(x: Array) -> Array:
    return _wide(np.frexp(x)[1])


@compute.register
def _unary(op: dialect.Unary, node: Node, x: Array) -> Array:
    match op.name:
        case "ABS":
            return _within(np.abs(_wide(x)), I32.bounds, "the result")
        case "CLZ":
            return 32 - _bit_length(_wide(x) & 0xFFFFFFFF)
        case "IDENTITY":
            return x


def _shift_rounding_up(x: Array, shift: Array | int) -> Array:
    """x / 2^shift, ties up, with no addition that could overflow."""
    return np.asarray((x >> shift) + (((x >> np.maximum(shift - 1, 0)) & 1) * (shift > 0)))


@compute.register
def _binary(op: dialect.Binary, node: Node, a: Array, b: Array) -> Array:
    a, b = _wide(a), _wide(b)
    match op.name:
        case "ADD":
            result = a + b
        case "SUB":
            result = a - b
        case "MAXIMUM":
            result = np.maximum(a, b)
        case "MINIMUM":
            result = np.minimum(a, b)
        case "INTDIV":
            if not b.all():
                raise UndefinedError("it divides by zero")
            result = np.abs(a) // np.abs(b) * np.sign(a) * np.sign(b)
        case "LOGICAL_LEFT_SHIFT":
            result = _wrap(a << _within(b, (0, 31), "a shift"), I32)
        case "ARITHMETIC_RIGHT_SHIFT":
            _within(b, (0, 31), "a shift")
            result = _shift_rounding_up(a, b) if op.round else a >> b
    return _within(result, node.dtype.bounds, "the result")


@compute.register
def _mul(op: dialect.Mul, node: Node, a: Array, b: Array) -> Array:
    product = _wide(a) * b
    if not op.shift:
        return _wrap(product, node.dtype)
    _within(np.array(op.shift), (0, 63), "the shift")
    return _within(_shift_rounding_up(product, op.shift), I32.bounds, "the product")


@dataclass(frozen=True)
class CheckedMul(dialect.Mul):
    """An int32 product that must not wrap around, although TOSA lets it."""

    name = "MUL"


def with_checked_products(graph: Graph) -> Graph:
    def checked(builder: Builder, node: Node) -> Node | None:
        wraps = node.op == dialect.Mul(0) and node.inputs[0].dtype is I32
        return builder.add(CheckedMul(), *node.inputs) if wraps else None

    return rewrite(graph, checked)


@compute.register
def _checked_mul(op: CheckedMul, node: Node, a: Array, b: Array) -> Array:
    product = _wide(a) * b
    if (outside := product[product != product.astype(np.int32)]).size:
        raise DataError(
            f"The product {node.name} reaches {outside[0]:,}, and the target holds integers in 32 bits. "
            "Keep the numbers smaller, or compute them outside the model."
        )
    return product


@compute.register
def _reduce(op: dialect.Reduce, node: Node, x: Array) -> Array:
    if op.name == "REDUCE_SUM":
        partial_sums = _within(np.cumsum(x, op.axis + 1, np.int64), I32.bounds, "the sum")
        return partial_sums.take([-1], op.axis + 1)
    return np.asarray((np.max if op.name == "REDUCE_MAX" else np.min)(x, op.axis + 1, keepdims=True))


@compute.register
def _argmax(op: dialect.ArgMax, node: Node, x: Array) -> Array:
    return np.asarray(x.argmax(op.axis + 1))


@compute.register
def _reshape(op: dialect.Reshape, node: Node, x: Array) -> Array:
    return x.reshape(len(x), *op.shape)


@compute.register
def _transpose(op: dialect.Transpose, node: Node, x: Array) -> Array:
    return np.ascontiguousarray(x.transpose(0, *(axis + 1 for axis in op.order)))


@compute.register
def _slice(op: dialect.Slice, node: Node, x: Array) -> Array:
    return x[:, *(slice(start, start + size) for start, size in zip(op.start, op.size, strict=True))]


@compute.register
def _concat(op: dialect.Concat, node: Node, *parts: Array) -> Array:
    samples = max(map(len, parts))
    return np.concatenate([np.broadcast_to(part, (samples, *part.shape[1:])) for part in parts], op.axis + 1)


@compute.register
def _pad(op: dialect.Pad, node: Node, x: Array) -> Array:
    return np.pad(x, ((0, 0), *op.amounts), constant_values=op.value)


@compute.register
def _tile(op: dialect.Tile, node: Node, x: Array) -> Array:
    return np.tile(x, (1, *op.multiples))


@compute.register
def _reverse(op: dialect.Reverse, node: Node, x: Array) -> Array:
    return np.flip(x, op.axis + 1)


@compute.register
def _gather(op: dialect.Gather, node: Node, values: Array, indices: Array) -> Array:
    samples, batch, rows, _ = values.shape
    if (outside := indices[(indices < 0) | (indices >= rows)]).size:
        raise DataError(
            f"The index {outside[0]} is out of range for {node.name}, which has {rows} rows. "
            f"Ids and indices must lie between 0 and {rows - 1}."
        )
    return np.asarray(values[np.arange(samples)[:, None, None], np.arange(batch)[:, None], indices])
