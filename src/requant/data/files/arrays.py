"""Files of tensors: .npy, .npz, .pt and .safetensors. None of them is unpickled freely, so none can run code."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from requant.data.files.reading import Record, reading_of
from requant.errors import DataError
from requant.numerics.encoding import Array

SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")


def load(path: Path) -> Any:
    """What the file holds. All but .npz are mapped, and take memory only as they are read."""
    suffix = path.suffix.lower()
    with reading_of(path, f"a {suffix} file"):
        if suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if suffix in (".npy", ".npz"):
            return _load_numpy(path)
        return _load_torch(path)


def _load_torch(path: Path) -> Any:
    way_out = "If you trust it, load it yourself, and save only its tensors or its state dict with torch.save."
    if zipped := zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise DataError(f"{path} is a TorchScript model, which holds code. {way_out}")
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        held = f" ({found[1]})" if (found := re.search(r"GLOBAL (\S+)", str(error))) else ""
        raise DataError(
            f"{path} is not a file of tensors alone, and other pickled objects{held} could run code. {way_out}"
        ) from None


def _load_numpy(path: Path) -> Array | dict[str, Array]:
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return content
        with content:
            return dict(content)
    except ValueError as error:
        if not re.search("pickle|Python objects", str(error)):
            raise
        # NumPy's own advice, to allow pickles, is not ours.
        raise DataError(f"{path} is not a NumPy file of numbers. Save arrays of one shape with numpy.save.") from None


def records(path: Path) -> Iterator[Record]:
    """A list holds samples. A tuple holds one array for each argument, and so does a dict."""
    content = load(path)
    if isinstance(content, list) and not _is_batch(content):
        for index, item in enumerate(content):
            yield _record(item, f"{path}, item {index}")
    else:
        yield _record(content, str(path))


def _is_batch(items: list[Any]) -> bool:
    """Whether this is `[inputs, labels]` as a DataLoader yields it, and not a list of samples."""
    tensors = all(isinstance(item, torch.Tensor) for item in items)
    return tensors and len({(item.ndim, item.dtype) for item in items}) > 1


def _record(content: Any, where: str) -> Record:
    if isinstance(content, Mapping):
        fields = {_key(str(name)): value for name, value in content.items()}
    else:
        fields = dict(enumerate(content if isinstance(content, tuple | list) else [content]))
    return Record(where, {key: as_array(value, where) for key, value in fields.items()})


def _key(name: str) -> str | int:
    """numpy.savez calls its unnamed arrays arr_0, arr_1 and so on."""
    return int(name[4:]) if re.fullmatch(r"arr_\d+", name) else name


def as_array(value: Any, where: str) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        return np.asarray(value)
    except ValueError:
        raise DataError(f"{where} holds a list whose items differ in shape. Save samples of one shape.") from None
