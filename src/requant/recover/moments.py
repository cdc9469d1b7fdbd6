"""The mean and covariance of what a layer reads: up to a factor, the Hessian of its error in its weights.

They are gathered in one pass, on any torch device, and two sets merge into what one pass over both would give.
"""

from __future__ import annotations

import math
from itertools import pairwise

import torch
from torch import Tensor

# Inputs are correlated only within panels this wide, which bounds time and memory for any layer.
WIDEST_PANEL = 1536

_WAITING_ROWS = 512  # A product over fewer rows is bound by memory.
_STRIP = 192


def panels(width: int) -> list[slice]:
    count = -(-width // WIDEST_PANEL)
    return [slice(*ends) for ends in pairwise(width * index // count for index in range(count + 1))]


class Moments:
    """Of rows of `width` inputs, in each of `groups` independent groups."""

    def __init__(self, groups: int, width: int, device: torch.device | str = "cpu") -> None:
        self._count = 0
        self._mean = torch.zeros(groups, width, device=device)
        # Sums about the mean, where float32 is enough. Only the lower triangles are kept up.
        self._scatters = [torch.zeros(groups, *[s.stop - s.start] * 2, device=device) for s in panels(width)]
        self._waiting: list[Tensor] = []

    @staticmethod
    def bytes(groups: int, width: int) -> int:
        return 4 * groups * width * (min(width, WIDEST_PANEL) + _WAITING_ROWS)

    def add(self, rows: Tensor) -> None:
        """`rows` is [count, groups, width]."""
        self._waiting.append(rows.detach().to(self._mean))
        if sum(map(len, self._waiting)) >= _WAITING_ROWS:
            self._flush()

    def merge(self, other: Moments) -> Moments:
        if other.count:
            for ours, theirs in zip(self._scatters, other._scatters, strict=True):
                ours += theirs.to(ours)
            self._accumulate(self._move_mean(other.mean.to(self._mean), other.count))
        return self

    def to(self, device: torch.device | str) -> Moments:
        self._mean, self._scatters = self.mean.to(device), [scatter.to(device) for scatter in self._scatters]
        return self

    def __getstate__(self) -> object:
        """Moments go between ranks through the host, so that no rank touches another's device."""
        return vars(self.to("cpu"))

    def centre_on(self, point: Tensor) -> None:
        """Take the moments about `point`, [groups, width], which then stands as the mean."""
        self._accumulate((self.mean - point)[None] * math.sqrt(self.count))
        self._mean = point

    @property
    def count(self) -> int:
        self._flush()
        return self._count

    @property
    def mean(self) -> Tensor:
        """[groups, width]"""
        self._flush()
        return self._mean

    @property
    def variance(self) -> Tensor:
        """[groups, width]"""
        count = max(self.count, 1)
        return torch.cat([scatter.diagonal(0, 1, 2) for scatter in self._scatters], 1) / count

    def covariance(self, panel: int) -> Tensor:
        """[groups, inputs, inputs], for one of the `panels`."""
        count = max(self.count, 1)
        lower = self._scatters[panel].tril().div_(count)
        lower.diagonal(0, 1, 2).div_(2)
        return lower + lower.mT

    def _flush(self) -> None:
        if self._waiting:
            rows, self._waiting = torch.cat(self._waiting), []
            mean = rows.mean(0)
            self._accumulate(torch.cat([rows.sub_(mean), self._move_mean(mean, len(rows))]))

    def _move_mean(self, mean: Tensor, count: int) -> Tensor:
        """Take in the mean of more rows. Returns one row whose square is the scatter between the two means."""
        shift, before = mean - self._mean, self._count
        self._count += count
        self._mean = self._mean + shift * (count / self._count)
        return shift[None] * math.sqrt(before * count / self._count)

    def _accumulate(self, rows: Tensor) -> None:
        grouped = rows.transpose(0, 1).contiguous()
        for panel, scatter in zip(panels(rows.shape[2]), self._scatters, strict=True):
            x = grouped[..., panel]
            for start in range(0, x.shape[2], _STRIP):
                stop = start + _STRIP
                scatter[:, start:stop, :stop].add_(x[..., start:stop].mT @ x[..., :stop])
