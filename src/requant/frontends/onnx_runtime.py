"""onnxruntime, as the reference for ONNX files and as the engine of the targets that write them."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

import torch

_FATAL_ONLY = 4  # Anything worse comes back as an exception.


def onnxruntime() -> ModuleType:
    """It reports usage to Microsoft unless it is told not to before it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    module: ModuleType = onnxruntime
    return module


def session_options(level: str) -> Any:
    """`level` names a GraphOptimizationLevel."""
    options = onnxruntime().SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime().GraphOptimizationLevel, level)
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _FATAL_ONLY
    return options
