"""One call's arguments, as the tensors that a program takes. Errors here are clauses: the caller says which call."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from requant.errors import DataError
from requant.numerics.encoding import Array

Shapes = Mapping[str, Sequence[int | str]]  # A free axis is its symbol.


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu().to_dense()
    if not isinstance(value, np.ndarray | np.generic | numbers.Real):
        raise DataError(f"{name} is a {type(value).__name__}, where a tensor or a NumPy array belongs")
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name} holds {array.dtype}, where real numbers belong")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def converted(value: Any, name: str, dtype: torch.dtype) -> Tensor:
    """`value` in the model's dtype. Real numbers may round; integers must stay as they are."""
    given = as_tensor(value, name)
    if given.is_complex():
        raise DataError(f"{name} holds complex numbers, where real numbers belong")
    if given.is_floating_point() and given.isnan().any():
        raise DataError(f"{name} holds NaN")
    tensor = given.to(dtype).contiguous()
    if not dtype.is_floating_point and dtype != given.dtype and (lost := tensor.double() != given.double()).any():
        raise DataError(
            f"{name} holds {given[lost][0].item()}, but the model takes {str(dtype).removeprefix('torch.')} there"
        )
    return tensor


def check_fixed(given: Any, fixed: object) -> None:
    if is_array(given) or given != fixed:
        what = "a tensor" if is_array(given) else repr(given)
        raise DataError(f"it has {what} for an argument that is fixed to {fixed!r} in the program")


def misfit(tensors: Mapping[str, Tensor], shapes: Shapes) -> str | None:
    """What is wrong with the tensors' shapes, if anything."""
    sizes: dict[str, int] = {}
    for name, tensor in tensors.items():
        shape = shapes[name]
        if tensor.ndim != len(shape) or any(
            actual != (sizes.setdefault(size, actual) if isinstance(size, str) else size)
            for size, actual in zip(shape, tensor.shape, strict=True)
        ):
            bound = "".join(
                f", with {size} = {sizes[size]}" for size in shape if isinstance(size, str) and size in sizes
            )
            problem = f"{name} has the shape {list(tensor.shape)}, where [{', '.join(map(str, shape))}] belongs{bound}"
            swapped = tensor.ndim == len(shape) == 4 and tuple(shape[1:]) == tensor.permute(0, 3, 1, 2).shape[1:]
            return problem + (" (it looks like NHWC: permute it by (0, 3, 1, 2))" if swapped else "")
    return None


def batched(shapes: Shapes, batch: int) -> list[str]:
    """The tensors whose leading axis is the batch. Every sample of a batch shares the others."""
    return [name for name, shape in shapes.items() if shape and shape[0] == batch]


def rows_of(tensors: Mapping[str, Tensor], shapes: Shapes, batch: int) -> int | None:
    """The size of the batch, if that is all in which the tensors differ from `shapes`."""
    names = batched(shapes, batch)
    free = {name: ("batch size", *shape[1:]) if name in names else shape for name, shape in shapes.items()}
    given = [tensors[name] for name in names if name in tensors]
    return len(given[0]) if given and misfit(tensors, free) is None else None


def role(parameter: str, item: Array, first: tuple[int, ...]) -> Literal["argument", "label", "unclear"]:
    """Of a sample's last item, where `parameter` is optional. `first` is its first tensor's shape."""
    if item.dtype.kind not in "biuf" or not item.size:
        return "argument"
    binary = bool(np.isin(item, (0, 1)).all())
    one_a_row = item.shape != first and item.shape in ((), (1,), first[:1], (*first[:1], 1))
    if "mask" in parameter.casefold() and not (((item >= 0) & (item <= 1)).all() or (item <= 0).all()):
        return "label" if one_a_row and item.dtype.kind in "iu" else "unclear"
    # A mask, or a second signal, has an axis of the input's besides the batch.
    one_hot = binary and item.ndim == 2 and item.shape[1] not in first and bool((item.sum(1) == 1).all())
    return "unclear" if one_a_row or one_hot else "argument"
