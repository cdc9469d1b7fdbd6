"""Parts of the rewrites with which several targets replace an operator that they lack."""

from __future__ import annotations

import torch
from torch.nn import functional

from requant.ir import Builder, Node
from requant.numerics.encoding import Array
from requant.ops import Add, Pad, Slice


def sum_by_doubling(builder: Builder, x: Node, axis: int) -> Node:
    """A cumulative sum in log2(size) steps, each of which adds a copy that is shifted twice as far."""
    size = x.shape[axis]
    for shift in (1 << step for step in range((size - 1).bit_length())):
        amounts = tuple((shift * (other == axis), 0) for other in range(x.rank))
        x = builder.add(Add(), x, builder.add(Pad(amounts), builder.add(Slice(axis, 0, size - shift), x)))
    return x


def nearest_indices(size: int, new_size: int) -> Array:
    """The elements that PyTorch's nearest resize takes along one axis."""
    return functional.interpolate(torch.arange(size, dtype=torch.float32)[None, None], new_size)[0, 0].long().numpy()
