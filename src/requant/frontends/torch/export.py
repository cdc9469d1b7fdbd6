"""From what the user passes as a model to an ExportedProgram, without changing the model."""

from __future__ import annotations

import importlib
import logging
import os
import re
import traceback
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from io import StringIO
from operator import attrgetter
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, BinaryIO
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from requant.errors import DataError, Error, UnsupportedError
from requant.frontends.torch.source import recording_helpers, users_line
from requant.frontends.torch.stand_in import copies, held_tensors, inference, run, stand_in, with_own
from requant.frontends.torch.weights import is_packed
from requant.ir import Source
from requant.ir.limits import check_call

_HOW_TO_SAVE = "Pass the nn.Module, or save it with torch.export.save(torch.export.export(model, example), 'model.pt2')"
_ASSIGNED = re.compile(r"The tensor attributes? (.*) w(?:as|ere) assigned during export")
_RESULT_MODULES = re.compile(r"\b(transformers\.(?:modeling_outputs|models\.\w+\.modeling_\w+))\.\w+Output")
# PyTorch loads these with no restriction: compiled libraries, and objects that are no tensors.
_CODE = re.compile(r"/aotinductor/|/(?:opaque|custom)_obj_", re.IGNORECASE)


def open_model(model: object) -> nn.Module | ExportedProgram:
    """The model itself, or the program in a .pt2 file."""
    if isinstance(model, torch.jit.ScriptModule):
        raise Error(f"The model is TorchScript, which torch.export cannot read. {_HOW_TO_SAVE}.")
    if isinstance(model, nn.Module | ExportedProgram):
        return model
    if not isinstance(model, str | os.PathLike):
        kind = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise Error(
            f"The model is {kind}. Pass an nn.Module, an ExportedProgram or the path of a .pt2, .onnx or .tflite file."
        )
    path = Path(model).expanduser()
    if path.suffix.lower() == ".safetensors":
        raise DataError(f"{path} holds weights alone. {_HOW_TO_SAVE}.")
    try:
        with path.open("rb") as file, _quietly():
            return _load_program(path, file)
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"Cannot read the model {path}: {error.strerror}. Give the path of a .pt2 file.") from error
    except Exception as error:
        raise DataError(
            f"{path} is not a program that this PyTorch can load ({_summary(error)}). "
            f"A checkpoint from torch.save is not one. {_HOW_TO_SAVE}."
        ) from error


def _load_program(path: Path, file: BinaryIO) -> ExportedProgram:
    """A .pt2 file is checked against its checksums, and no pickled code in it is run."""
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


def export(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    """Packed weights are traced as plain ones that hold nothing, so the graph shows layers and not kernels."""
    blanks = {
        id(weight): nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape), requires_grad=False)
        for weight in model.parameters()
        if is_packed(weight)
    }
    # Export cannot ask for gradients of weights that were made in inference mode.
    frozen = {id(w): nn.Parameter(w.detach(), requires_grad=False) for w in model.parameters() if w.is_inference()}
    with _quietly(), inference():
        # Even there, `self.count += 1` writes to the real tensor.
        written = copies(x for x in held_tensors(model) if x.ndim < 2 or not isinstance(x, nn.Parameter))
        check_call(stand_in(model, frozen | written | blanks), args, kwargs)
    traced = stand_in(model, frozen | blanks)
    # Copies, because export takes one tensor that is passed twice for a single input.
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone().contiguous(), (args, kwargs))
    try:
        with _quietly() as caught, inference(), recording_helpers():
            program = torch.export.export(traced, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise _refusal(error, traced) from error
    lists = (names for warning in caught for names in _ASSIGNED.findall(str(warning.message)))
    assigned = [
        name.removeprefix("self.") for names in lists for name in names.split(", ") if "_flat_weights" not in name
    ]
    if assigned and _remembers(model, args, kwargs, [name for name in assigned if name in program.constants]):
        raise UnsupportedError(
            f"The model keeps state from call to call in a plain attribute ({', '.join(assigned)}), which export "
            "cannot follow. Register it with register_buffer, or pass it in and out and name it in state=."
        )
    return program


def _remembers(model: nn.Module, args: Any, kwargs: Any, read: list[str]) -> bool:
    """Whether a call changes what the next one sees, apart from buffers. Most assigned attributes are only caches."""
    probe = with_own(model, [name for name, _ in model.named_buffers()])

    def observe() -> list[Any]:
        for name, buffer in model.named_buffers():
            path, _, last = name.rpartition(".")
            setattr(probe.get_submodule(path), last, buffer.clone())
        with torch.random.fork_rng(devices=[]):
            seen = [attrgetter(name)(probe) for name in read], run(probe, args, kwargs)
        return [leaf.double() for leaf in pytree.tree_leaves(seen) if isinstance(leaf, Tensor)]

    pairs = zip(observe(), observe(), strict=False)
    return any(a.shape != b.shape or not torch.allclose(a, b, equal_nan=True) for a, b in pairs)


def functionalized(program: ExportedProgram) -> ExportedProgram:
    try:
        with _quietly():
            result: ExportedProgram = program.run_decompositions({torch.ops.aten.einsum.default: _einsum_as_view})
            return result
    except Exception as error:
        raise UnsupportedError(
            f"PyTorch cannot remove the model's in-place writes: {_summary(error)}. "
            "Register each tensor that lasts from call to call with register_buffer, or compute a new tensor instead."
        ) from error


def _einsum_as_view(equation: str, operands: list[Tensor], **options: Any) -> Any:
    """One that only permutes gives a view, which PyTorch would otherwise take for a copy."""
    given, _, wanted = equation.replace(" ", "").partition("->")
    permutes = given.isalpha() and sorted(given) == sorted(wanted)
    return operands[0].permute([given.index(label) for label in wanted]) if permutes else NotImplemented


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
    if unknown := re.search(r"Found <class '(.*?)'> in output", str(error)):
        return UnsupportedError(
            f"The model returns a {unknown[1]}, which torch.export cannot look into. Return tensors, tuples, lists or "
            "dicts, or register the class, as with torch.export.register_dataclass."
        )
    return Error(
        f"torch.export cannot trace the model{place}: {_summary(error)}. "
        "Check that the model runs on the example, and that torch.export.export(model, example) succeeds."
    )


def _summary(error: Exception) -> str:
    lines = [line.strip() for line in str(error).strip().split("\n\n")[0].splitlines()]
    return f"{type(error).__name__}: {' '.join(lines[:4])[:600].rstrip('.')}"
