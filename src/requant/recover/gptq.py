"""Choose weights' codes for the least error in a layer's result, rather than in each weight.

This is GPTQ (Frantar et al., 2022): inputs are rounded in turn, the loudest first, and those that are left make up for
the error so far. It is written in the LDL form (Chee et al., 2023), which takes one Cholesky factor and no inverse.
The mean of the error is left to the bias, so the Hessian is the inputs' covariance.

Weights are [groups, outputs, inputs], on any torch device. Nothing here knows of graphs.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from requant.numerics.encoding import Codes
from requant.recover.moments import Moments, panels

_BLOCK = 64
_LEAST_DAMPING, _MOST_DAMPING, _DAMPING = 0.005, 0.3, 0.1
_EVEN = 0.2  # The share of the damping that ignores an input's own variance: a silent input may yet speak.
_CLIPS = tuple(0.93**power for power in range(14))
_CHUNK = 1 << 17  # Weights that stay in the cache through a clip search.


def damping(moments: Moments) -> Tensor:
    """What is added to each input's variance. The fewer the rows for each input, the less they are trusted."""
    variance = moments.variance
    share = min(max(_DAMPING * variance.shape[1] / max(moments.count, 1), _LEAST_DAMPING), _MOST_DAMPING)
    floor = moments.mean.square().mean(1, keepdim=True) * 1e-6 + 1e-30
    return share * ((1 - _EVEN) * variance + _EVEN * variance.mean(1, keepdim=True)) + floor


def clipped(weights: Tensor, steps: Tensor, codes: Codes, moments: Moments, block: int | None = None) -> Tensor:
    """`weights`, with each row or block cut to the fraction of its range under which it rounds best."""
    groups, _, width = weights.shape
    block = block or width
    importance = (moments.variance + damping(moments)).reshape(groups, 1, -1, block)
    results = []
    rows = max(_CHUNK // (groups * width), 1)
    for part, step in zip(torch.split(weights, rows, 1), torch.split(steps, rows, 1), strict=True):
        cells, exact = (x.reshape(groups, -1, width // block, block) for x in (part, part / step))
        errors = []
        for clip in _CLIPS:
            error = (exact / clip).round_().clamp_(codes.low, codes.high).mul_(clip).sub_(exact)
            errors.append(error.square_().mul_(importance).sum(3, keepdim=True))
            if len(errors) > 1 and (errors[-1] > 2 * errors[0]).all():
                break
        best = weights.new_tensor(_CLIPS)[torch.stack(errors).argmin(0)]
        low, high = cells.amin(3, keepdim=True).clamp(max=0), cells.amax(3, keepdim=True).clamp(min=0)
        reach = torch.maximum(high / codes.high, low / codes.low) * best
        results.append(cells.clamp(reach * codes.low, reach * codes.high).reshape(part.shape))
    return torch.cat(results, 1)


class Rounder:
    """The factored Hessian of one input. It serves every layer that reads that input."""

    def __init__(self, moments: Moments) -> None:
        added = damping(moments)
        self._panels = [
            (panel, *_factor(moments.covariance(index), added[:, panel], moments.count))
            for index, panel in enumerate(panels(added.shape[1]))
        ]

    def __call__(self, weights: Tensor, steps: Tensor, codes: Codes) -> tuple[Tensor, Tensor]:
        """The codes, and the error that each output is expected to have. `steps` broadcasts against `weights`.

        A weight that is zero stays zero, since chips and their compilers gain from sparsity.
        """
        chosen, loss = torch.empty_like(weights), weights.new_zeros(weights.shape[:2])
        groups = torch.arange(len(weights), device=weights.device)[:, None]
        for panel, order, feedback, pivots in self._panels:
            exact, step = (x.expand_as(weights)[..., panel].mT.contiguous()[groups, order] for x in (weights, steps))
            rounded, residuals = _sweep(exact, step, feedback, codes)
            chosen[..., panel] = rounded[groups, order.argsort(1)].mT
            loss += (pivots[:, None] @ residuals.square_())[:, 0]
        return chosen, loss

    def best_of(self, weights: Tensor, options: Sequence[Tensor], codes: Codes) -> tuple[Tensor, Tensor]:
        """Each output's codes and steps, under whichever of several steps leaves it the least error."""
        steps = torch.cat(list(options), 1)
        chosen, loss = self(weights.repeat(1, len(options), 1), steps, codes)
        if len(options) == 1:
            return chosen, steps
        shape = len(weights), len(options), weights.shape[1]
        best = loss.reshape(shape).argmin(1, keepdim=True)[..., None]
        chosen, steps = (x.reshape(*shape, -1).take_along_dim(best, 1)[:, 0] for x in (chosen, steps))
        return chosen, steps


def _shrinkage(covariance: Tensor, count: int) -> Tensor:
    """The multiple of each variance that discounts as much of the correlations as chance alone would give."""
    variance = covariance.diagonal(0, 1, 2)
    live = variance > variance.amax(1, keepdim=True) * 1e-12
    inverse, inputs = variance.rsqrt().where(live, 0.0), live.sum(1)
    found = (covariance * inverse[:, None]).mul_(inverse[..., None]).square_().sum((1, 2)) - inputs
    by_chance = inputs * (inputs - 1) / max(count - 1, 1)
    return (by_chance / (found - by_chance).maximum(by_chance / 100 + 1e-6))[:, None]


def _factor(hessian: Tensor, added: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs from the quietest up, and L and D such that the Hessian in that order is L D L'."""
    diagonal = hessian.diagonal(0, 1, 2)
    diagonal += added.maximum(diagonal * _shrinkage(hessian, count))
    order = diagonal.argsort(dim=1, stable=True)
    groups = torch.arange(len(hessian), device=hessian.device)[:, None]
    hessian = hessian[groups, order].gather(2, order[:, None].expand_as(hessian))
    lower, failed = torch.linalg.cholesky_ex(hessian.mT)
    if failed.any():  # With no feedback, the group is rounded to nearest.
        lower[failed != 0] = torch.eye(hessian.shape[1], device=hessian.device)
    roots = lower.diagonal(0, 1, 2).clone()
    return order, lower.div_(roots[:, None]).mT, roots.square()


def _sweep(exact: Tensor, steps: Tensor, feedback: Tensor, codes: Codes) -> tuple[Tensor, Tensor]:
    """Round [groups, inputs, outputs] from the last input to the first. Returns the codes, and what each missed by."""
    inverses = (exact != 0) / steps
    wanted, rounded, errors = exact.clone(), torch.empty_like(exact), torch.zeros_like(exact)
    for stop in range(exact.shape[1], 0, -_BLOCK):
        block = slice(max(stop - _BLOCK, 0), stop)
        wanted[:, block] += feedback[:, block, stop:] @ errors[:, stop:]
        recent = errors[:, block]
        rows = (
            torch.split(x[:, block], 1, 1)
            for x in (feedback[..., block], wanted, inverses, rounded, exact, steps, errors)
        )
        for weights, target, inverse, code, value, step, error in reversed(list(zip(*rows, strict=True))):
            target += torch.bmm(weights, recent)
            torch.mul(target, inverse, out=code).round_().clamp_(codes.low, codes.high)
            torch.addcmul(value, code, step, value=-1, out=error)
    return rounded, wanted.addcmul_(rounded, steps, value=-1)
