"""Moving the elements of a constant that arrived quantized, without losing its integers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from requant.ir import Builder, Node
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Array, Encoding


def rearrange(builder: Builder, constant: Node, move: Callable[[Tensor], Tensor]) -> Node:
    """`move` may copy elements and add zeros. The result is float only where no encoding describes it."""
    moved = move(tensor_of(constant)).numpy()
    encoding = constant.type.encoding
    if encoding is not None and encoding.axis is not None:
        # Follow which scale each element has, counting from 1 so that an added zero fits any.
        numbers = np.arange(1, encoding.scales.size + 1, dtype=np.int32).reshape(encoding.scales.shape)
        spread, _ = Encoding(encoding.codes, numbers, numbers, encoding.axis, encoding.block).spread(
            constant.data.shape
        )
        owners = move(torch.from_numpy(spread).expand(constant.data.shape)).numpy()
        encoding = next(_encodings(encoding, owners), None)
    return builder.constant(encoding.quantize(moved), encoding) if encoding else builder.constant(moved)


def _encodings(old: Encoding, owners: Array) -> Iterator[Encoding]:
    """The layouts of `old`'s scales under which every element keeps its own."""
    axes = range(owners.ndim)
    layouts: list[tuple[Array, int, int | None]] = [
        (owners.max(tuple(set(axes) - {axis})), axis, None) for axis in axes
    ]
    if old.block:
        blocks = (np.maximum.reduceat(owners, range(0, owners.shape[axis], old.block), axis) for axis in axes)
        layouts += [(chosen, axis, old.block) for axis, chosen in enumerate(blocks)]
    for chosen, axis, block in layouts:
        spread, _ = Encoding(old.codes, chosen, chosen, axis, block).spread(owners.shape)
        if ((owners == spread) | (owners == 0)).all():
            yield Encoding(old.codes, old.scales.take(chosen - 1), old.zero_points.take(chosen - 1), axis, block)
