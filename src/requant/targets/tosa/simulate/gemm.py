"""Exact products of int8 matrices, by the fastest means that this processor has."""

from __future__ import annotations

import timeit
import warnings
from functools import cache

import numpy as np
import torch
from torch import Tensor

from requant.numerics.encoding import Array

# float32 holds every integer up to 2^24, and so any sum of this many products of two int8.
_FLOAT_TERMS = 2**24 // 2**14


def tensor(array: Array) -> Tensor:
    """A view, also of a read-only array: nothing here writes to an operand."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def product(x: Array, weight: Tensor) -> Array:
    """[m, k] by the transpose of [n, k], as int32. k is at most 65,536."""
    # With a side of 1 a matrix has no one layout, and oneDNN can be told the wrong one.
    method = _integer_product if 1 not in (*x.shape, len(weight)) and has_integer_product() else _float_product
    return method(tensor(np.ascontiguousarray(x)), weight).numpy()


def float_product(a: Tensor, b: Tensor) -> Tensor:
    # `out` keeps a caller's autocast from narrowing the result.
    return torch.matmul(a, b, out=a.new_empty(0))


def _integer_product(x: Tensor, weight: Tensor) -> Tensor:
    return torch._int_mm(x, weight.T)


def _float_product(x: Tensor, weight: Tensor) -> Tensor:
    pairs = zip(torch.split(x, _FLOAT_TERMS, 1), torch.split(weight, _FLOAT_TERMS, 1), strict=True)
    total, *others = (float_product(a.float(), b.float().T).int() for a, b in pairs)
    for other in others:
        total += other
    return total


@cache
def has_integer_product() -> bool:
    """Whether torch's int8 product is exact and fast here.

    Without VNNI, oneDNN adds pairs of products in 16 bits and saturates; without oneDNN, torch's loop is slow.
    The timing chooses between two exact methods, so it cannot change a result.
    """
    random = np.random.default_rng(0)
    x, weight = (torch.from_numpy(random.choice(np.array([-128, 127], np.int8), (rows, 512))) for rows in (128, 128))
    if not torch.equal(_integer_product(x, weight), _float_product(x, weight)):
        return False
    integer, floating = (
        min(timeit.repeat(lambda: method(x, weight), number=1, repeat=3))  # noqa: B023
        for method in (_integer_product, _float_product)
    )
    return integer < floating
