"""Complex tensors as pairs of real ones, and Fourier transforms as real linear layers, for every front end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from requant import ops
from requant.frontends.formulas.products import along
from requant.frontends.formulas.windows import Sweep, convolve
from requant.frontends.value import (
    NoCounterpartError,
    Value,
    concat,
    stack,
)

# A transform of n points is n x n weights: 16 MB at 8 bits, for each part, at this length.
_LONGEST_TRANSFORM = 4096


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def stacked(self) -> Value:
        return stack([self.real, self.imag], -1)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def magnitude(self) -> Value:
        return self.stacked().reduce(ops.L2Norm, [-1]).select(-1, 0)


def _identity(size: int, dtype: torch.dtype = torch.float64) -> Tensor:
    if size > _LONGEST_TRANSFORM:
        raise NoCounterpartError(
            f"a transform of {size} points is too large as a matrix; use {_LONGEST_TRANSFORM} or fewer"
        )
    return torch.eye(size, dtype=dtype)


def _exact(basis: Tensor) -> Tensor:
    """Without the rounding noise that stands where a sine or cosine is zero."""
    return basis.where(basis.abs() > 1e-12 * basis.abs().max(), 0).contiguous()


def transform(x: Complex, axes: Sequence[int], norm: int, forward: bool) -> Complex:
    """`norm` is ATen's: 0 divides by nothing, 1 by the root of the length, and 2 by the length."""
    for axis in axes:
        basis = torch.ops.aten._fft_c2c(_identity(x.real.fixed(axis), torch.complex128), [0], norm, forward)
        real, imag, both = _exact(basis.real), _exact(basis.imag), concat([x.real, x.imag], axis)
        x = Complex(along(both, axis, torch.cat([real, -imag], 1)), along(both, axis, torch.cat([imag, real], 1)))
    return x


def real_transform(x: Value, axes: Sequence[int], norm: int, onesided: bool) -> Complex:
    *others, last = axes
    basis = torch.ops.aten._fft_r2c(_identity(x.fixed(last)), [0], norm, onesided)
    spectrum = Complex(along(x, last, _exact(basis.real)), along(x, last, _exact(basis.imag)))
    return transform(spectrum, others, norm, True)


def inverse_basis(bins: int, size: int, norm: int) -> Tensor:
    """[size, 2 * bins]: the signal for each real part, then for each imaginary part."""
    units = _identity(bins, torch.complex128)
    return _exact(torch.ops.aten._fft_c2r(torch.cat([units, units * 1j], 1), [0], norm, size))


def inverse_real_transform(x: Complex, axes: Sequence[int], norm: int, size: int) -> Value:
    *others, last = axes
    x = transform(x, others, norm, False)
    return along(concat([x.real, x.imag], last), last, inverse_basis(x.real.fixed(last), size, norm))


def short_time_transform(x: Value, window: Tensor, hop: int, norm: int, onesided: bool) -> Complex:
    """[batch, samples] to [batch, bins, frames].

    It is a convolution over blocks of one hop, whose samples are the channels: its stride is 1 and its kernel short.
    """
    size = len(window)
    basis = torch.ops.aten._fft_r2c(_identity(size) * window, [0], norm, onesided)
    taps = -(-size // hop)
    count = (x.shape[1] - size) // hop + taps
    blocks = x.pad({1: (0, taps * hop - size)}).slice(1, 0, count * hop).regroup(1, 2, count, hop).transpose()

    def part(rows: Tensor) -> Value:
        weight = functional.pad(_exact(rows), (0, taps * hop - size)).reshape(-1, taps, hop).transpose(1, 2)
        return convolve(blocks, x.lift(weight.contiguous()), None, [Sweep(taps)])

    return Complex(part(basis.real), part(basis.imag))
