"""Whether the last item of a sample is meant for an optional parameter of `forward`, or is the sample's label."""

from __future__ import annotations

from typing import Literal

import numpy as np

from requant.numerics.encoding import Array


def role(parameter: str, item: Array, first: tuple[int, ...]) -> Literal["argument", "label", "unclear"]:
    """`first` is the shape of the sample's first tensor."""
    if item.dtype.kind not in "biuf" or not item.size:
        return "argument"
    binary = bool(np.isin(item, (0, 1)).all())
    one_a_row = item.shape != first and item.shape in ((), (1,), first[:1], (*first[:1], 1))
    if "mask" in parameter.casefold() and not (((item >= 0) & (item <= 1)).all() or (item <= 0).all()):
        return "label" if one_a_row and item.dtype.kind in "iu" else "unclear"
    # A mask, or a second signal, has an axis of the input's besides the batch.
    one_hot = binary and item.ndim == 2 and item.shape[1] not in first and bool((item.sum(1) == 1).all())
    return "unclear" if one_a_row or one_hot else "argument"
