"""Numbered labels that can be united, as in a union-find."""

from __future__ import annotations

import numpy as np

from requant.numerics.encoding import Array


class Labels:
    """The lowest of united labels stands for them all."""

    def __init__(self) -> None:
        self._parents: list[int] = []

    def new(self, count: int) -> Array:
        start = len(self._parents)
        self._parents += range(start, start + count)
        return np.arange(start, start + count)

    def unite(self, first: Array, second: Array) -> None:
        """Element by element, of arrays that have one shape."""
        for left, right in set(zip(first.ravel().tolist(), second.ravel().tolist(), strict=True)):
            low, high = sorted((self._root(left), self._root(right)))
            self._parents[high] = low

    def roots(self) -> Array:
        """For each label, the one that stands for it."""
        return np.array([self._root(label) for label in range(len(self._parents))], np.intp)

    def _root(self, label: int) -> int:
        parents = self._parents
        while parents[label] != label:
            parents[label] = parents[parents[label]]
            label = parents[label]
        return label
