"""Between the model's tensors and a file's. Every array here has an extra leading axis of samples."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from requant.errors import DataError
from requant.ir.evaluate import Feed
from requant.manifest import Leaf, Manifest, Port, Tensor
from requant.numerics.encoding import Array, Codes, Encoding


def array_of(tensor: torch.Tensor) -> Array:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def model_encoding(leaf: Leaf) -> Encoding | None:
    """Where the model's own tensor holds codes."""
    return None if leaf.model_scale is None else _encoding(leaf.model_dtype, leaf.model_scale, leaf.model_zero_point)


def from_model(leaf: Leaf, values: Array) -> Array:
    """The real numbers that the model's own codes stand for. Its other tensors stay as they are."""
    return encoding.dequantize(values) if (encoding := model_encoding(leaf)) else values


def to_model(leaf: Leaf, values: Array) -> Array:
    return encoding.quantize(values) if (encoding := model_encoding(leaf)) else values


def to_file(port: Port, values: Array) -> Array:
    """Quantize and permute the model's values."""
    if isinstance(port, Tensor) and port.mean is not None:
        along = (-1,) + (1,) * (len(port.shape) - 1 - (port.channel_axis or 0))
        values = values * np.reshape(port.std or 1.0, along) + np.reshape(port.mean, along)
    if port.scale is not None:
        values = _encoding(port.dtype, port.scale, port.zero_point).quantize(values)
    if port.permutation is not None:
        values = _permuted(values, port.permutation)
    return np.ascontiguousarray(exactly(port, values))


def file_inputs(manifest: Manifest, feeds: Sequence[Feed]) -> dict[str, Array]:
    return {
        entry.name: to_file(entry, np.stack([array_of(feed[entry.label]) for feed in feeds]))
        for entry in manifest.tensors
        if entry.name is not None
    }


def from_file(port: Port, values: Array) -> Array:
    if port.permutation is not None:
        values = _permuted(values, np.argsort(port.permutation).tolist())
    return values if port.scale is None else _encoding(port.dtype, port.scale, port.zero_point).dequantize(values)


def between(source: Port, destination: Port, values: Array) -> Array:
    """One file's tensor as another file takes it."""
    forms = {(port.dtype, port.scale, port.zero_point, port.permutation) for port in (source, destination)}
    return values if len(forms) == 1 else to_file(destination, from_file(source, values))


def exactly(port: Port, values: Array) -> Array:
    """`values` in the file's dtype. An integer never wraps or rounds on the way."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(port.dtype, copy=False)
    if cast is not values and cast.dtype.kind != "f" and (lost := cast != values).any():
        raise DataError(
            f"The input {port.name} holds {values[lost][0]}, which does not fit the program's {port.dtype}. "
            "Pass only values that fit."
        )
    return cast


def _encoding(dtype: str, scale: float, zero_point: int | None) -> Encoding:
    limits = np.iinfo(dtype)
    return Encoding.per_tensor(Codes.full(limits.bits, limits.min < 0), scale, zero_point or 0)


def _permuted(values: Array, order: Sequence[int]) -> Array:
    return values.transpose(0, *(axis + 1 for axis in order))
