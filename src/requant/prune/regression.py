"""Least squares for one layer's weights: dense, with zeros, of low rank, and with inputs taken away.

Weights are [groups, outputs, inputs]. The bias takes every mean, so the Hessian is the inputs' covariance.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from requant.prune.cuts import TWO_OF_FOUR, Form

_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 0.1, 0.001, 0.3  # The first, times the inputs for each row.
_EVEN = 0.2  # The share of the damping that ignores an input's own variance.
_ITERATIONS, _GRADUAL = 16, 0.7  # Of ADMM, and the share of them over which zeros are added.
_STRIP = 384
_ROUNDS = 32  # Of removing units, at most.


class Regression:
    """The sums for a weighted fit of outputs to inputs. Rows are [count, groups, width]."""

    def __init__(self) -> None:
        self._rows, self._total = 0, 0.0
        self._origin: Tensor | None = None  # Near the inputs' mean, so that float32 is enough.
        self._sums: list[Tensor] = []

    def add(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> None:
        if weights is not None:
            x, y, weights = x[weights > 0], y[weights > 0], weights[weights > 0]
        if self._origin is None:
            self._origin = x.mean(0).nan_to_num()
            (groups, inputs), outputs = x.shape[1:], y.shape[2]
            self._sums = [
                x.new_zeros(groups, *shape) for shape in [(inputs,), (outputs,), (inputs,) * 2, (inputs, outputs)]
            ]
        x = x - self._origin
        weighed = x if weights is None else x * weights[:, None, None]
        self._rows, self._total = self._rows + len(x), self._total + float(len(x) if weights is None else weights.sum())
        self._sums[0] += weighed.sum(0)
        self._sums[1] += (y if weights is None else y * weights[:, None, None]).sum(0)
        left, (x, y) = weighed.permute(1, 2, 0).contiguous(), (z.transpose(0, 1).contiguous() for z in (x, y))
        self._sums[3].baddbmm_(left, y)
        for stop in range(_STRIP, x.shape[2] + _STRIP, _STRIP):  # Only the lower triangle is kept up.
            self._sums[2][:, stop - _STRIP : stop, :stop] += left[:, stop - _STRIP : stop] @ x[..., :stop]

    @property
    def usable(self) -> bool:
        return self._rows > 1 and all(bool(x.isfinite().all()) for x in self._sums)

    @property
    def mean(self) -> Tensor:
        """Of the inputs."""
        assert self._origin is not None
        return self._origin + self._sums[0] / self._total

    @cached_property
    def hessian(self) -> Tensor:
        """Damped. The fewer the rows for each input, the less they are trusted."""
        shift = self._sums[0] / self._total
        lower = self._sums[2].tril_().div_(self._total)
        hessian = lower.add_(lower.tril(-1).mT).baddbmm_(shift[..., None], shift[:, None], alpha=-1)
        variance = hessian.diagonal(0, 1, 2).clamp_(min=0)
        share = min(max(_DAMPING * variance.shape[1] / self._rows, _LEAST_DAMPING), _MOST_DAMPING)
        floor = self.mean.square().mean(1, keepdim=True) * 1e-6 + 1e-12
        variance += share * variance.lerp(variance.mean(1, keepdim=True), _EVEN) + floor
        return hessian

    def solve(self) -> tuple[Tensor, Tensor]:
        """The weights, and the outputs' mean."""
        shift, mean = (x / self._total for x in self._sums[:2])
        covariance = self._sums[3] / self._total - shift[..., None] * mean[:, None]
        return torch.cholesky_solve(covariance, _factor(self.hessian)).mT, mean


def _factor(hessian: Tensor) -> Tensor:
    """Where float32 finds a group's Hessian indefinite, its inputs are taken as independent."""
    lower: Tensor
    lower, failed = torch.linalg.cholesky_ex(hessian)
    if not failed.any():
        return lower
    return lower.where(failed[..., None, None] == 0, hessian.diagonal(0, -2, -1).sqrt().diag_embed())


def inverse_of(hessian: Tensor) -> Tensor:
    return torch.cholesky_inverse(_factor(hessian))


def kept_weights(form: Form, taps: int, sizes: Tensor, progress: float = 1.0) -> Tensor:
    """A mask for [outputs, inputs] of these sizes, which at a `progress` of 1 has the form's zeros."""
    if form.zeros == TWO_OF_FOUR:  # Of four consecutive input channels, at each place in the kernel.
        padded = torch.nn.functional.pad(sizes, (0, -sizes.shape[1] % (4 * taps))).reshape(len(sizes), -1, 4, taps)
        a, b, c, d = padded.unbind(2)
        second = torch.maximum(torch.minimum(a.maximum(b), c.maximum(d)), torch.maximum(a.minimum(b), c.minimum(d)))
        larger, ties = padded > second[:, :, None], padded == second[:, :, None]
        best = larger | (ties & (ties.cumsum(2) + larger.sum(2, keepdim=True) <= 2))
        if progress >= 1:
            return best.flatten(1)[:, : sizes.shape[1]]
        sizes = sizes.where(~best.flatten(1)[:, : sizes.shape[1]], math.inf)
    some = sizes.flatten()[:: 2 * (sizes.numel() >> 17) + 1]
    return sizes > some.kthvalue(max(round(len(some) * (1 - form.density) * progress), 1)).values


def sparse(weights: Tensor, hessian: Tensor, mask_for: Callable[[Tensor, float], Tensor]) -> Tensor:
    """The nearest [outputs, inputs] with zeros, by ADMM with a growing mask (Boža, 2024).

    `mask_for` takes the weights' sizes and the progress up to 1, as `kept_weights` does.
    """
    scale = hessian.diagonal().sqrt()
    inverse = inverse_of(hessian / scale / scale[:, None] + torch.eye(len(scale), device=scale.device))
    start = weights * scale
    norms = start.norm(dim=1, keepdim=True).clamp(min=1e-30)  # A quiet output may matter as much as a loud one.
    free, dual, gradual = start, torch.zeros_like(start), math.ceil(_GRADUAL * _ITERATIONS)
    for step in range(1, _ITERATIONS + 1):
        wanted = free + dual
        if step <= gradual:
            mask = mask_for(wanted.abs() / norms, 1 - (1 - step / gradual) ** 3)
        dual = wanted * ~mask
        free = torch.addmm(start, wanted - 2 * dual - start, inverse)  # (W₀ H + Z - U) (H + I)⁻¹
    return (free + dual) * mask / scale


def low_rank(weights: Tensor, hessian: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """[outputs, rank] and [rank, inputs]. A fixed rotation evens out the ranges of the channels between them."""
    basis = torch.linalg.eigh(weights @ hessian @ weights.T)[1][:, -rank:]
    rotation = torch.linalg.qr(torch.randn(rank, rank, generator=torch.Generator().manual_seed(0)))[0]
    basis = basis @ rotation.to(basis)
    return basis, basis.T @ weights


class Elimination:
    """One layer's [outputs, inputs] as units go, with the others making up for them (Optimal Brain Surgeon).

    `columns` has each unit's inputs, as [units, inputs of one].
    """

    def __init__(self, weights: Tensor, hessian: Tensor, columns: Tensor, importance: Tensor) -> None:
        self.weights, self._inverse = weights.clone(), inverse_of(hessian)
        self._columns, self._importance = columns, importance

    def losses(self, units: Tensor) -> Tensor:
        """Of removing each alone."""
        columns = self._columns[units]
        blocks, own = self._inverse[columns[:, :, None], columns[:, None]], self.weights.T[columns]
        return (own * (inverse_of(blocks) @ own)).sum(1) @ self._importance

    def remove(self, units: Tensor) -> None:
        columns = self._columns[units].flatten()
        rows = self._inverse[columns]
        spread = inverse_of(rows[:, columns]) @ rows
        self.weights.addmm_(self.weights[:, columns], spread, alpha=-1)[:, columns] = 0
        self._inverse.addmm_(rows.T, spread, alpha=-1)[:, columns] = 0


def eliminate(layers: Sequence[Elimination], count: int, stops: Sequence[int]) -> Iterator[list[int]]:
    """Remove the units that all layers miss least. Gives those that are gone each time that a stop's number is left."""
    left, gone = torch.arange(count, device=layers[0].weights.device), list[int]()
    for stop in stops:
        while len(left) > stop:
            order = torch.stack([layer.losses(left) for layer in layers]).sum(0).nan_to_num().argsort(stable=True)
            taken = min(len(left) - stop, max(len(left) // _ROUNDS, 1))
            for layer in layers:
                layer.remove(left[order[:taken]])
            gone, left = gone + left[order[:taken]].tolist(), left[order[taken:]]
        yield gone
