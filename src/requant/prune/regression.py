"""Least squares for one layer's weights: dense, with zeros, of low rank, and with inputs taken away.

Weights are [groups, outputs, inputs]. The bias takes every mean, so the Hessian is the inputs' covariance.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from requant.prune.cuts import TWO_OF_FOUR, Form

_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 0.1, 0.001, 0.3  # The first, times the inputs for each row.
_RIDGES = 0, 0.1, 0.6, 4, 25  # Further damping that other samples may ask for.
_MOST_GAIN = 1.5
_EVEN = 0.2  # The share of the damping that ignores an input's own variance.
_GRADUAL, _MASKING, _ITERATIONS = 12, 16, 20  # ADMM adds zeros up to the first step, and moves them up to the second.
_PENALTY = 0.5
_STRIP = 384
_ROUNDS = 32  # Of removing units, at most.


class Rows(NamedTuple):
    """Of a layer, each as [count, groups, width]."""

    inputs: Tensor
    missing: Tensor  # What the fit is to add to the layer's result.
    expected: Tensor  # The uncut layer's result.
    weights: Tensor | None = None  # As [count].


class Regression:
    """The sums for a weighted fit of what a layer misses to its inputs."""

    def __init__(self, unseen: float = 0.0) -> None:
        """`unseen` is the share of the inputs' variance that the samples are expected to lack."""
        self.unseen, self._rows, self._total = unseen, 0, 0.0
        self._origin: Tensor | None = None  # Near the inputs' mean, so that float32 is enough.
        self._sums: list[Tensor] = []
        self._powers = torch.zeros(())  # The sums of the first and second powers of the missing and the expected.

    def add(self, rows: Rows) -> None:
        x, y, expected, weights = rows
        if weights is not None:
            x, y, expected, weights = (z[weights > 0] for z in (x, y, expected, weights))
        if self._origin is None:
            self._origin = x.mean(0).nan_to_num()
            (groups, inputs), outputs = x.shape[1:], y.shape[2]
            self._sums = [
                x.new_zeros(groups, *shape) for shape in [(inputs,), (outputs,), (inputs,) * 2, (inputs, outputs)]
            ]
        x = x - self._origin
        weighed = _weighed(x, weights)
        self._rows, self._total = self._rows + len(x), self._total + float(len(x) if weights is None else weights.sum())
        self._sums[0] += weighed.sum(0)
        self._sums[1] += _weighed(y, weights).sum(0)
        both = torch.stack([y, expected]).double()
        self._powers = self._powers + torch.stack([_weighed(z, weights).sum(1) for z in (both, both.square())])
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
        self._damping = share * _evened(variance) + self.unseen * variance.mean(1, keepdim=True) + floor
        variance += self._damping
        return hessian

    def solve(self, others: Sequence[Rows]) -> tuple[Tensor, Tensor]:
        """The weights, and the outputs' mean.

        Rows of one sample are much alike, so their count says little of how far a fit can be trusted. The rows of
        `others` choose the damping. Then the weights shrink by how much less they explain there, since what one
        layer learns by heart hides its error from the next.
        """
        shift, mean = (x / self._total for x in self._sums[:2])
        covariance = self._sums[3] / self._total - shift[..., None] * mean[:, None]
        damping = _evened(self.hessian.diagonal(0, 1, 2))
        best, most = torch.zeros_like(covariance), 0.0
        for ridge in _RIDGES:
            hessian = self.hessian.clone()
            hessian.diagonal(0, 1, 2).add_(damping, alpha=ridge)
            weights = torch.cholesky_solve(covariance, _factor(hessian))
            along, square, energy = torch.stack([self._products(x, weights, mean) for x in others]).sum(0)
            if (gain := float(2 * along - square)) > most:
                explained = (weights * covariance).sum() / self._variances()[0].sum().to(weights)
                best, most = (along / energy / explained).nan_to_num(1, 1, 1).clamp(0, 1) * weights, gain
            elif most:
                break
        return best.mT, mean

    def gains(self, weights: Tensor) -> Tensor:
        """For each output of these weights, the factor that gives it the uncut layer's variance.

        Least squares shrinks what it cannot predict. Noise cancels in later sums, but that shrinkage compounds.
        """
        variance: Tensor = ((weights @ self.hessian - weights * self._damping[:, None]) * weights).sum(2)
        return (self._variances()[1] / variance).sqrt().nan_to_num(1, 1, 1).clamp(1, _MOST_GAIN).to(weights)

    def _variances(self) -> Tensor:
        """Of each output: what is missing, and what is expected."""
        return self._powers[1] / self._total - (self._powers[0] / self._total).square()

    def _products(self, rows: Rows, weights: Tensor, mean: Tensor) -> Tensor:
        """Of what the weights predict and what is missing: of both, of the first twice, and of the second twice."""
        predicted, missing = torch.einsum("rgi,gio->rgo", rows.inputs - self.mean, weights), rows.missing - mean
        pairs = (predicted, missing), (predicted, predicted), (missing, missing)
        return torch.stack([_weighed(x * y, rows.weights).sum() for x, y in pairs])


def _weighed(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows if weights is None else rows * weights[:, None, None]


def _evened(variance: Tensor) -> Tensor:
    return variance.lerp(variance.mean(1, keepdim=True), _EVEN)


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
    inverse = inverse_of(hessian / scale / scale[:, None] / _PENALTY + torch.eye(len(scale), device=scale.device))
    start = weights * scale
    norms = start.norm(dim=1, keepdim=True).clamp(min=1e-30)  # A quiet output may matter as much as a loud one.
    free, dual = start, torch.zeros_like(start)
    for step in range(1, _ITERATIONS + 1):
        wanted = free + dual
        if step <= _MASKING:
            mask = mask_for(wanted.abs() / norms, 1 - max(1 - step / _GRADUAL, 0) ** 3)
        dual = wanted * ~mask
        free = torch.addmm(start, wanted - 2 * dual - start, inverse)  # (W₀ H + p (Z - U)) (H + p I)⁻¹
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
