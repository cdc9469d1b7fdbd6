"""Fourier transforms. A complex tensor has a last axis of 2, and a real one a last axis of 1."""

from __future__ import annotations

import torch

from requant.frontends.formulas import fourier
from requant.frontends.formulas.fourier import Complex
from requant.frontends.onnx.call import Call, converts
from requant.frontends.onnx.tensors import Numbers, integer
from requant.frontends.value import Value


@converts("DFT")
def transform(
    call: Call, x: Value, length: Value | None = None, axis: Numbers | None = None, inverse: int = 0, onesided: int = 0
) -> Value:
    along = x.axis((1 if call.opset < 20 else -2) if axis is None else integer(axis))
    halved = inverse and onesided
    size = integer(length) if length is not None else 2 * (x.fixed(along) - 1) if halved else x.fixed(along)
    x = x.pad({along: (0, (size // 2 + 1 if halved else size) - x.fixed(along))})
    real, norm = x.select(-1, 0), 2 if inverse else 0
    if x.shape[-1] == 1 and not halved:
        spectrum = fourier.real_transform(real, [along], norm, bool(onesided))
        return (spectrum.conjugate() if inverse else spectrum).stacked()
    pair = Complex(real, x.select(-1, 1))
    if halved:
        return fourier.inverse_real_transform(pair, [along], norm, size).unsqueeze(-1)
    spectrum = fourier.transform(pair, [along], norm, not inverse)
    return spectrum.stacked().slice(along, 0, size // 2 + 1 if onesided else size)


@converts("STFT")
def short_time_transform(
    call: Call, x: Value, hop: Value, window: Value | None = None, length: Value | None = None, onesided: int = 1
) -> Value:
    weights = window.tensor.double() if window is not None else torch.ones(integer(length or 0), dtype=torch.float64)
    x = x.reshape(*x.shape[:2], -1)
    parts = (x.select(-1, part) for part in range(x.fixed(-1)))
    y, *rest = (fourier.short_time_transform(part, weights, integer(hop), 0, bool(onesided)) for part in parts)
    if rest:
        y = Complex(y.real - rest[0].imag, y.imag + rest[0].real)
    return y.stacked().transpose(1, 2)
