"""ATen's operators on complex tensors, and its Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from requant.frontends.formulas.arithmetic import arctangent
from requant.frontends.formulas.fourier import (
    Complex,
    inverse_basis,
    inverse_real_transform,
    real_transform,
    short_time_transform,
    transform,
)
from requant.frontends.formulas.movement import padded
from requant.frontends.formulas.products import matmul
from requant.frontends.formulas.windows import Sweep, convolve_transposed
from requant.frontends.torch.call import COMPLEX_CONVERTERS, CONVERTERS, Call, converts
from requant.frontends.torch.decompose import operator_names
from requant.frontends.value import NoCounterpartError, Value, concat

complex_converts = partial(converts, table=COMPLEX_CONVERTERS)


def _pair(call: Call, x: Any) -> Complex:
    if isinstance(x, Complex):
        return x
    if isinstance(x, complex):
        return Complex(call.lift(x.real), call.lift(x.imag))
    real = call.lift(x).real()
    return Complex(real, call.lift(0.0).expand(*real.shape))


def _is_complex(x: Any) -> bool:
    return isinstance(x, Complex | complex)


def _product(call: Call, x: Any, y: Any, times: Callable[[Any, Any], Value] = Value.__mul__) -> Complex:
    if not _is_complex(y):
        return _pair(call, x).map(lambda part: times(part, y))
    if not _is_complex(x):
        return _pair(call, y).map(lambda part: times(call.lift(x), part))
    x, y = _pair(call, x), _pair(call, y)
    return Complex(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))


@complex_converts(
    "alias clone contiguous detach resolve_conj resolve_neg lift_fresh_copy view view_as _unsafe_view reshape "
    "flatten unflatten squeeze unsqueeze expand expand_as permute transpose t mT movedim.int slice narrow select "
    "flip roll repeat index index_select gather sum mean cumsum neg pad constant_pad_nd cat concat stack copy "
    "slice_scatter select_scatter where masked_fill zeros zeros_like new_zeros split split_with_sizes chunk unbind"
)
def each_part(call: Call) -> Any:
    """Operators that treat the real and the imaginary part alike."""
    assert isinstance(call.node.target, torch._ops.OpOverload)
    converter = next(CONVERTERS[name] for name in operator_names(call.node.target) if name in CONVERTERS)

    def part(name: str, key: str, argument: Any) -> Any:
        if isinstance(argument, list):
            return [part(name, key, item) for item in argument]
        is_data = key in ("self", "tensors", "src", "other", "value") and argument is not None
        if is_data and not isinstance(argument, Value | Complex):
            return getattr(argument, name)
        return getattr(_pair(call, argument), name) if is_data else argument

    keys, arguments = call.arguments.keys(), call.arguments.values()
    real, imag = (call.run(converter, *map(partial(part, name), keys, arguments)) for name in ("real", "imag"))
    if isinstance(real, list):
        return [lambda a=a, b=b: Complex(a(), b()) for a, b in zip(real, imag, strict=True)]
    return Complex(real, imag)


@complex_converts("add sub")
def add(call: Call, x: Any, y: Any, alpha: Any) -> Complex:
    first, second = _pair(call, x), _pair(call, y if alpha == 1 else _product(call, y, alpha))
    combine = Value.__add__ if call.name == "add" else Value.__sub__
    imag = combine(first.imag, second.imag) if _is_complex(y) or _is_complex(alpha) else first.imag
    return Complex(combine(first.real, second.real), imag.expand(*call.shape))


@complex_converts("div")
def divide(call: Call, x: Any, y: Any) -> Complex:
    if not _is_complex(y):
        return _pair(call, x).map(lambda part: part / y)
    y = _pair(call, y)
    return _product(call, x, y.conjugate()).map(lambda part: part / y.magnitude().function("pow", 2))


@complex_converts("pow.Tensor_Scalar")
def power(call: Call, x: Complex, exponent: Any) -> Any:
    return _product(call, x, x) if exponent == 2 else NotImplemented


@complex_converts("polar")
def polar(call: Call, length: Value, angle: Value) -> Complex:
    return Complex(length * angle.function("cos"), length * angle.function("sin"))


@complex_converts("to _to_copy type_as")
def convert(call: Call, x: Any) -> Any:
    return _pair(call, x) if call.example.is_complex() else _pair(call, x).real


complex_converts("mul")(lambda call, x, y: _product(call, x, y))
complex_converts("matmul mm bmm")(lambda call, x, y: _product(call, x, y, matmul))
complex_converts("exp")(lambda call, x: polar(call, x.real.function("exp"), x.imag))
complex_converts("complex")(lambda call, real, imag: Complex(real.expand(*call.shape), imag.expand(*call.shape)))
complex_converts("view_as_complex")(lambda call, x: Complex(x.select(-1, 0), x.select(-1, 1)))
complex_converts("view_as_real")(lambda call, x: x.stacked())
complex_converts("real")(lambda call, x: x.real)
complex_converts("imag")(lambda call, x: x.imag)
complex_converts("abs absolute")(lambda call, x: x.magnitude())
complex_converts("conj _conj conj_physical _conj_physical")(lambda call, x: x.conjugate())


@complex_converts("angle")
def angle(call: Call, x: Complex) -> Value:
    return arctangent(x.imag, x.real)


converts("atan2 arctan2")(lambda call, y, x: arctangent(y, x))
complex_converts("_fft_c2c")(lambda call, x, axes, norm, forward: transform(x, axes, norm, forward))
complex_converts("_fft_r2c")(lambda call, x, axes, norm, onesided: real_transform(x, axes, norm, onesided))
complex_converts("_fft_c2r")(lambda call, x, axes, norm, size: inverse_real_transform(x, axes, norm, size))


def _framing(call: Call) -> tuple[int, int, Tensor]:
    """A short-time transform's frame size, its hop, and its window at the frame's size."""
    named = call.arguments
    size = named["n_fft"]
    if isinstance(named["window"], Complex) or named.get("align_to_window"):
        raise NoCounterpartError("it takes a real window, centred in its frame")
    window = torch.ones(named["win_length"] or size) if named["window"] is None else named["window"].tensor
    missing = size - len(window)
    window = functional.pad(window.double(), (missing // 2, missing - missing // 2))
    return size, named["hop_length"] or size // 4, window


@converts("stft")
@complex_converts("stft")
def stft(call: Call) -> Any:
    named, (size, hop, window) = call.arguments, _framing(call)
    if isinstance(named["self"], Complex):
        raise NoCounterpartError("it takes a real signal")
    x = named["self"].with_rank(2)
    if named.get("center"):
        x = padded(x, 1, size // 2, size // 2, named["pad_mode"])
    spectrum = short_time_transform(x, window, hop, int(named["normalized"]), named["onesided"] is not False)
    return spectrum if call.example.is_complex() else spectrum.stacked()


@complex_converts("istft")
def istft(call: Call) -> Value:
    """A transposed convolution overlaps and adds the frames; the overlap of the squared windows is divided out."""
    named, (size, hop, window) = call.arguments, _framing(call)
    if named["return_complex"]:
        raise NoCounterpartError("it gives a real signal")
    bins = size // 2 + 1
    x = named["self"].map(lambda part: part.with_rank(3).slice(1, 0, bins))
    frames = x.real.fixed(2)
    weight = (inverse_basis(bins, size, 1 if named["normalized"] else 2).T * window).unsqueeze(1)
    envelope = functional.conv_transpose1d(window.new_ones(1, frames), window.square().view(1, 1, -1), stride=hop)[0]
    start = size // 2 if named["center"] else 0
    envelope = envelope[start : start + call.shape[-1]]
    sweep = Sweep(size, hop, start)
    y = convolve_transposed(concat([x.real, x.imag], 1), call.lift(weight), None, [sweep], 1, envelope.shape)
    return (y / call.lift(envelope)).pad({2: (0, call.shape[-1] - len(envelope))})
