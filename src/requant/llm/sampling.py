"""Choose the next token."""

from __future__ import annotations

import math

import numpy as np

from requant.errors import Error
from requant.numerics.encoding import Array


def check_count(name: str, value: object, least: int) -> None:
    if value is not None and not (isinstance(value, int | np.integer) and value >= least):
        raise Error(f"{name}={value!r}: it must be a whole number, {least} or more.")


class Sampler:
    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int | None) -> None:
        if not (isinstance(temperature, int | float | np.number) and 0 <= temperature < math.inf):
            raise Error(f"temperature={temperature!r}: it must be a number, 0 or more.")
        check_count("top_k", top_k, 1)
        if not (isinstance(top_p, int | float | np.number) and 0 < top_p <= 1):
            raise Error(f"top_p={top_p!r}: it must be a number above 0, and at most 1.")
        check_count("seed", seed, 0)
        if not temperature and (top_k is not None or top_p < 1):
            raise Error("top_k and top_p are for sampling. Give a temperature above 0, or leave them out.")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        if not self._temperature:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self._top_k]
        sums = np.exp((logits[order].astype(np.float64) - logits.max()) / self._temperature).cumsum()
        kept = sums[: np.searchsorted(sums, self._top_p * sums[-1]) + 1]
        return int(order[np.searchsorted(kept, self._random.random() * kept[-1])])
