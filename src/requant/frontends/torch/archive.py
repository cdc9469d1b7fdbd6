"""Reading a .pt2 file: checked against its checksums, and with no pickled code run."""

from __future__ import annotations

import importlib
import os
import re
import zipfile
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import BinaryIO
from unittest.mock import patch

import torch
from torch.export import ExportedProgram

from requant.errors import DataError

_RESULT_MODULES = re.compile(r"\b(transformers\.(?:modeling_outputs|models\.\w+\.modeling_\w+))\.\w+Output")
# PyTorch loads these with no restriction: compiled libraries, and objects that are no tensors.
_CODE = re.compile(r"/aotinductor/|/(?:opaque|custom)_obj_", re.IGNORECASE)


def load_program(path: Path, file: BinaryIO) -> ExportedProgram:
    with zipfile.ZipFile(file) as archive:
        if damaged := archive.testzip():
            raise DataError(f"{path} is damaged: {damaged} in it fails its checksum. Copy or export it again.")
        if any(map(_CODE.search, archive.namelist())):
            raise _holds_code(path)
        _import_definitions(archive)
    file.seek(0)
    try:
        # This is the only switch that reaches the calls of torch.load inside.
        with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="0"):
            return torch.export.load(file)
    except UnpicklingError as error:
        raise _holds_code(path) from error


def _holds_code(path: Path) -> DataError:
    return DataError(
        f"{path} holds pickled objects or compiled code, and loading those can run anything. If you trust the file, "
        "open it with torch.export.load and pass the program, or a function that returns it."
    )


def _import_definitions(archive: zipfile.ZipFile) -> None:
    """A program loads only once the operators, result classes and packed tensors that it names are defined."""
    names = (name for name in archive.namelist() if "/models/" in name or name.endswith("_config.json"))
    text = b"".join(map(archive.read, names)).decode()
    modules = {"torch.ao.quantization.fx._decomposed", *_RESULT_MODULES.findall(text)}
    packed = '"use_pickle": true' in text and find_spec("torchao") is not None
    for module in sorted(modules | ({"torchao.quantization"} if packed or "torch.ops.torchao." in text else set())):
        importlib.import_module(module)
