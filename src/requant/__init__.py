"""requant: compile a PyTorch, ONNX or TFLite model to an integer program for an edge NPU."""

import importlib
from typing import TYPE_CHECKING

from requant.call import Call
from requant.errors import AccuracyWarning, Error
from requant.reset import RESET

__all__ = [
    "RESET",
    "AccuracyWarning",
    "Call",
    "Compiled",
    "Error",
    "Input",
    "LanguageModel",
    "Output",
    "compile",
    "compile_llm",
    "load",
    "prepare_qat",
    "register_pointwise",
    "sweep",
]

if TYPE_CHECKING:
    from requant.api import compile, prepare_qat, sweep
    from requant.compiled import Compiled
    from requant.frontends.torch import register_pointwise
    from requant.llm.compile import compile_llm
    from requant.llm.load import load
    from requant.llm.model import LanguageModel
    from requant.sensor import Input, Output
else:
    # These import torch or NumPy, which is slow, so each waits for its first use.
    _HOMES = {
        "compile": "api",
        "prepare_qat": "api",
        "sweep": "api",
        "compile_llm": "llm.compile",
        "load": "llm.load",
        "LanguageModel": "llm.model",
        "Compiled": "compiled",
        "register_pointwise": "frontends.torch",
        "Input": "sensor",
        "Output": "sensor",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'requant' has no attribute {name!r}")
        return getattr(importlib.import_module(f"requant.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
