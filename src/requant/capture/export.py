"""From what the user passes as a model to an ExportedProgram, without changing the model."""

from __future__ import annotations

import copy
import importlib
import logging
import os
import re
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from requant.capture.source import users_line
from requant.errors import DataError, Error, UnsupportedError
from requant.ir import Source

_HOW_TO_SAVE = "Pass the nn.Module, or save it with torch.export.save(torch.export.export(model, example), 'model.pt2')"
_OTHER_FORMATS = {".onnx": "an ONNX model", ".tflite": "a TensorFlow Lite model", ".safetensors": "weights alone"}
_ASSIGNED = re.compile(r"The tensor attributes? (.*) w(?:as|ere) assigned during export")


def open_model(model: object) -> nn.Module | ExportedProgram:
    """The model itself, or the program in a .pt2 file."""
    if isinstance(model, torch.jit.ScriptModule):
        raise Error(f"The model is TorchScript, which torch.export cannot read. {_HOW_TO_SAVE}.")
    if isinstance(model, nn.Module | ExportedProgram):
        return model
    if not isinstance(model, str | os.PathLike):
        kind = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise Error(f"The model is {kind}. Pass an nn.Module, an ExportedProgram or the path of a .pt2 file.")
    path = Path(model).expanduser()
    if path.suffix.lower() in _OTHER_FORMATS:
        raise DataError(f"{path} holds {_OTHER_FORMATS[path.suffix.lower()]}; requant reads PyTorch. {_HOW_TO_SAVE}.")
    # A quantized program names operators that exist only once this module has defined them.
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    try:
        with path.open("rb") as file, _quietly():
            return torch.export.load(file)
    except OSError as error:
        raise DataError(f"Cannot read the model {path}: {error.strerror}. Give the path of a .pt2 file.") from error
    except Exception as error:
        raise DataError(
            f"{path} is not a program that this PyTorch can load ({_summary(error)}). "
            f"A checkpoint from torch.save is not one. {_HOW_TO_SAVE}."
        ) from error


def stand_in(model: nn.Module, own: Collection[str] = ()) -> nn.Module:
    """A copy in eval mode that shares the model's tensors, except those named in `own`."""
    shared: dict[int, Any] = {}
    for module in model.modules():
        shared.update({id(leaf): leaf for leaf in _leaves(vars(module)) if isinstance(leaf, Tensor)})
    for name in own:
        path, _, attribute = name.rpartition(".")
        tensor = getattr(model.get_submodule(path), attribute)
        shared[id(tensor)] = copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
    with _quietly():
        try:
            result = copy.deepcopy(model, dict(shared))
        except Exception:  # It holds something like a lock or an open file, so share all but its structure.
            leaves = (leaf for module in model.modules() for leaf in _leaves(vars(module)))
            others = {id(leaf): leaf for leaf in leaves if not isinstance(leaf, nn.Module | MethodType | partial)}
            result = copy.deepcopy(model, others | shared)
    for module in result.modules():
        module.training = False  # Not eval(): an override of it may write to the weights, or refuse.
    return result


def export(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    # Copies, because export takes one tensor that is passed twice for a single input.
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone().contiguous(), (args, kwargs))
    try:
        with _quietly() as caught, inference():
            program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise _refusal(error, model) from error
    assigned = {name for w in caught for names in _ASSIGNED.findall(str(w.message)) for name in names.split(", ")}
    for name in program.constants:
        if f"self.{name}" in assigned:
            raise UnsupportedError(
                f"The model keeps state from call to call in the plain attribute {name}, which export cannot follow. "
                "Register it with register_buffer, or pass it in and out and name it in state=."
            )
    return program


def functionalized(program: ExportedProgram) -> ExportedProgram:
    try:
        with _quietly():
            return program.run_decompositions({})
    except Exception as error:
        raise UnsupportedError(
            f"PyTorch cannot remove the model's in-place writes: {_summary(error)}. "
            "Register each tensor that lasts from call to call with register_buffer, or compute a new tensor instead."
        ) from error


@contextmanager
def inference() -> Iterator[None]:
    """No gradients, and no fused attention: that path cannot be traced with a padding mask."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextmanager
def _quietly() -> Iterator[list[warnings.WarningMessage]]:
    """PyTorch logs and prints whole graphs on its way to an error that we report in a few lines."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(record=True) as caught, redirect_stderr(StringIO()):
            warnings.simplefilter("always")
            yield caught
    finally:
        logging.disable(level)


def _leaves(attributes: dict[str, Any]) -> list[Any]:
    return pytree.tree_leaves(attributes, is_leaf=lambda value: not isinstance(value, dict | list | tuple))


def _refusal(error: Exception, model: nn.Module) -> Error:
    paths = {id(module): path for path, module in model.named_modules()}
    frames = list(traceback.walk_tb(error.__traceback__))
    inside = [index for index, (frame, _) in enumerate(frames) if id(frame.f_locals.get("self")) in paths]
    place = ""
    if inside:
        module = paths[id(frames[inside[-1]][0].f_locals["self"])]
        line = users_line((frame.f_code.co_filename, line) for frame, line in frames[inside[0] :])
        place = f" in {Source(module, line)}"
    if isinstance(error, GuardOnDataDependentSymNode):
        return UnsupportedError(
            f"Python control flow or a shape depends on a tensor's data{place}, so no one graph describes the model. "
            "Choose with torch.where or torch.cond, and keep shapes fixed."
        )
    if "Cache" in str(error) and "pytree" in str(error):
        return UnsupportedError(
            "The model returns a key-value cache, which torch.export cannot trace. "
            "Set model.config.use_cache = False, or use requant.compile_llm for a decoder."
        )
    return Error(
        f"torch.export cannot trace the model{place}: {_summary(error)}. "
        "Check that the model runs on the example, and that torch.export.export(model, example) succeeds."
    )


def _summary(error: Exception) -> str:
    lines = [line.strip() for line in str(error).strip().split("\n\n")[0].splitlines()]
    return f"{type(error).__name__}: {' '.join(lines[:4])[:600].rstrip('.')}"
