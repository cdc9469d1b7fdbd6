"""Decide from one sample, or from none, how a model file is called."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from requant.data.arguments import converted, misfit
from requant.data.example import Example, check_keys
from requant.errors import DataError
from requant.frontends.file import ModelFile, Port
from requant.ir.limits import check_shape


def file_example(file: ModelFile, sample: Any, state: Collection[str] = ()) -> Example:
    """The sample fixes the free axes. It may leave out the inputs in `state`, which then start at zero."""
    names = tuple(port.name for port in file.inputs)
    if sample is None:
        return Example(tuple(_zeros(x) if x.name in state else noise_for(x) for x in file.inputs), {}, names)
    notes = []
    if isinstance(sample, Mapping):
        given = {name: sample[name] for name in names if name in sample}
        if unused := [str(key) for key in sample if key not in given]:
            check_keys("The sample", unused, [name for name in names if name not in given])
            notes.append(f"The samples' {', '.join(unused)} went unused: the file has no such input.")
    else:
        items = tuple(sample) if isinstance(sample, tuple | list) else (sample,)
        given = dict(zip(names, items, strict=False))
        if len(items) > len(names) + 1:
            raise DataError(f"The sample has {len(items)} items, and {file.path.name} takes ({', '.join(names)}).")
        if len(items) > len(names):
            notes.append("The last item of each sample is taken for a label: the file does not take it.")
    if missing := [name for name in names if name not in given and name not in state]:
        raise DataError(
            f"The sample lacks {missing[0]}: {file.path.name} takes ({', '.join(names)}). "
            "A sample is a tuple in that order, or a dict by those names."
        )
    args = tuple(_fitted(given[x.name], x) if x.name in given else _zeros(x) for x in file.inputs)
    return Example(args, {}, names, tuple(notes))


def usual_shape(port: Port) -> tuple[int, ...] | None:
    """The shape that needs no sample, if there is one. A free batch axis has size 1."""
    if port.usual is not None or port.shape is None:
        return port.usual
    return None if None in port.shape[1:] else tuple(1 if size is None else size for size in port.shape)


def _fitted(given: Any, port: Port) -> Any:
    if isinstance(given, np.generic):
        given = given.item()
    if isinstance(given, int | float):
        return given
    try:
        tensor = converted(given, port.name, getattr(torch, port.dtype))
    except DataError as error:
        codes = port.encoding
        way_out = f" Its value is {codes.scale:.6g} * (integer - {codes.zero_point})." if codes else ""
        raise DataError(f"The example cannot be used: {error}. Pass what the file takes.{way_out}") from None
    check_shape("An input", tensor.shape)
    if port.shape is None:
        return tensor.clone()
    shapes = {port.name: [f"free_{axis}" if size is None else size for axis, size in enumerate(port.shape)]}
    # A data set's item lacks the batch axis, and a loader's batch may be larger than the file's.
    batch = (port.shape[0] or 1) if port.shape else 1
    rows = tensor[torch.arange(batch) % len(tensor)] if tensor.ndim and len(tensor) else tensor
    for candidate in tensor, tensor[None].expand(batch, *tensor.shape), rows:
        if misfit({port.name: candidate}, shapes) is None:
            return candidate.clone()
    raise DataError(f"The example does not fit the file: {misfit({port.name: tensor}, shapes)}.")


def _zeros(port: Port) -> Tensor:
    """A free axis of state is its batch, wherever it lies."""
    if port.shape is None:
        raise DataError(f"The file does not declare the shape of {port.name}. Pass a sample that holds it.")
    shape = port.usual or tuple(1 if size is None else size for size in port.shape)
    check_shape("An input", shape)
    return torch.full(shape, port.encoding.zero_point if port.encoding else 0, dtype=getattr(torch, port.dtype))


def noise_for(port: Port) -> Tensor:
    """Seeded noise, on which the program is compared with the file. Plain integers may be ids, so they are 0."""
    if usual_shape(port) is None:
        raise DataError(f"The input {port.name} has free axes. Pass calibration data or example=, which fixes them.")
    zeros = _zeros(port)
    noise = np.random.default_rng(0).standard_normal(zeros.shape)
    if port.encoding is None:
        return torch.as_tensor(noise).to(zeros.dtype) if zeros.is_floating_point() else zeros
    low, high = port.encoding.range
    return torch.from_numpy(port.encoding.quantize(np.asarray((low + high) / 2 + noise * (high - low) / 8)))
