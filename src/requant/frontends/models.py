"""Choose a model's front end."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from pathlib import Path

from requant.errors import DataError, Error
from requant.frontends.file import ModelFile

# Each is imported when it is needed, since its schema is slow to load.
FILE_FORMATS = {".onnx": "requant.frontends.onnx", ".tflite": "requant.frontends.tflite"}


def read_model_file(model: object, cut_at: Sequence[str] = ()) -> ModelFile | None:
    """None for a model that is PyTorch's."""
    path = Path(model).expanduser() if isinstance(model, str | os.PathLike) else None
    if path is None or path.suffix.lower() not in FILE_FORMATS:
        if cut_at:
            raise Error("cut_at is for ONNX and TFLite files. Have a PyTorch model return the tensors that you want.")
        return None
    try:
        file: ModelFile = importlib.import_module(FILE_FORMATS[path.suffix.lower()]).read(path, tuple(cut_at))
    except OSError as error:
        raise DataError(f"Cannot read the model {path}: {error.strerror}. Check its path.") from error
    return file
