"""The model that a command names: a file, file.py:name, package.module:name, or a Hugging Face id or folder."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import click
from torch import nn
from torch.export import ExportedProgram

from requant.data.files import arrays, hub
from requant.data.files.reading import first_line
from requant.errors import DataError
from requant.frontends.file import ModelFile
from requant.frontends.models import FILE_FORMATS, read_model_file
from requant.frontends.torch import open_model

FORMS = "A model is a .pt2, .onnx or .tflite file, file.py:name, package.module:name, or a Hugging Face id or folder."
FOREIGN = {".h5": "a Keras", ".keras": "a Keras", ".pb": "a TensorFlow"}
WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")
# What DataParallel, torch.compile and Lightning put before each name.
WRAPPERS = (r"", r"^(module\.|_orig_mod\.)+", r"^(module\.|_orig_mod\.)*model\.")


def load_model(
    source: str, weights: Path | None, cut_at: Sequence[str] = ()
) -> tuple[nn.Module | ExportedProgram | ModelFile, bool]:
    """The model in eval mode, and whether it is Hugging Face's."""
    path, suffix = Path(source), Path(source).suffix.lower()
    if code := re.fullmatch(r"(.+):([A-Za-z_][\w.]*)", source):
        model = _from_code(code[1], code[2], trained=weights is not None)
        if weights:
            if isinstance(model, ExportedProgram):
                raise DataError(f"{source} is an exported program, which holds its own weights. Leave --weights out.")
            load_weights(model, weights)
        return (model.eval() if isinstance(model, nn.Module) else model), False

    if suffix in FOREIGN:
        raise DataError(
            f"{source} is {FOREIGN[suffix]} model. Convert it with tf.lite.TFLiteConverter, with or without "
            "quantization, and give the .tflite file."
        )
    if suffix in WEIGHTS:
        raise DataError(
            f"{source} is a checkpoint, which holds weights and not what to compute. "
            f"Give the model's code as file.py:name with --weights {source}, or a .pt2 file that you trust."
        )
    if suffix == ".py":
        raise DataError(f"Say which model of {source} to take, as {source}:name.")
    if weights:
        raise DataError(f"--weights is for file.py:name and package.module:name; {source} holds its own.")
    if suffix in FILE_FORMATS and (file := read_model_file(path, cut_at)):
        return file, False
    if suffix == ".pt2" and path.is_file():
        return open_model(path), False
    is_id = suffix != ".pt2" and not path.exists() and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    if is_id and not importlib.util.find_spec("transformers"):
        raise DataError(f'{source} does not exist. {FORMS} An id needs the extra: pip install ".[transformers]".')
    if is_id or any((path / name).is_file() for name in ("config.json", "modules.json")):
        return hub.load_model(source), True
    raise DataError(f"{source} {'is not a model' if path.exists() else 'does not exist'}. {FORMS}")


def load_loss(source: str) -> Callable[..., Any]:
    """A function, or a class that makes one from no arguments."""
    location, _, name = source.rpartition(":")
    with _users_code(f"Loading the loss {source}", " Give file.py:name or package.module:name."):
        found = attrgetter(name)(_import(location))
        loss: Callable[..., Any] = found() if isinstance(found, type) else found
    return loss


def _from_code(location: str, name: str, *, trained: bool) -> nn.Module | ExportedProgram:
    """`name` is a model, or a class or function that makes one from no arguments."""
    with _users_code(f"Importing {location}"):
        found: Any = _import(location)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            raise DataError(f"{location} has no {name}. Name a model, or a class or function that makes one.")
        found = getattr(found, attribute)
    if callable(found) and not isinstance(found, nn.Module | ExportedProgram):
        way_out = " If it needs some, name a function that makes the model, or the model itself."
        with _users_code(f"Calling {name}() with no arguments", way_out):
            found = found()
    if not isinstance(found, nn.Module | ExportedProgram):
        raise DataError(f"{location}:{name} gives a {type(found).__name__}. It must give a torch.nn.Module.")
    model: nn.Module | ExportedProgram = found
    if not trained and isinstance(model, nn.Module) and next(model.parameters(), None) is not None:
        click.echo(
            f"{name} has the weights that it starts with, which are random unless its code loads some. "
            "--weights loads trained ones.",
            err=True,
        )
    return model


def _import(location: str) -> ModuleType:
    """As `python file.py` or `python -m module` would find it, so that its own imports work."""
    if not location.lower().endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(location)
    path = Path(location).resolve()
    if not path.is_file():
        raise DataError(f"{location} does not exist. {FORMS}")
    sys.path[:0] = [str(path.parent), str(Path.cwd())]
    name = path.stem if path.stem not in sys.modules else f"_model_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise DataError(f"{location} is not a Python file. {FORMS}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _users_code(action: str, way_out: str = "") -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (Exception, SystemExit) as error:  # A training script may parse arguments as it is imported.
        frames = traceback.extract_tb(error.__traceback__)
        own = [x for x in frames if x.filename != __file__ and not re.search("^<|importlib|site-packages", x.filename)]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise DataError(f"{action} failed{where}: {type(error).__name__}: {first_line(error)}.{way_out}") from error


def load_weights(model: nn.Module, path: Path) -> None:
    """Every weight must be there, so that none is left random. One of a tied set stands for all."""
    state = arrays.load(path)
    for key in CHECKPOINT_KEYS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise DataError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), ...).")

    own = model.state_dict(keep_vars=True)
    renamings = ({re.sub(prefix, "", str(name)): value for name, value in state.items()} for prefix in WRAPPERS)
    state = max(renamings, key=lambda renamed: len(renamed.keys() & own.keys()))
    given = {id(own[name]) for name in state if name in own}
    problems = [
        *(f"it lacks {n}" for n in own if id(own[n]) not in given and not n.endswith("num_batches_tracked")),
        *(f"the model has no {name}" for name in state if name not in own),
    ]
    if not problems:
        try:
            model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            problems = [line.strip().rstrip(".") for line in str(error).splitlines()[1:]] or [first_line(error)]
    if problems:
        more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        raise DataError(f"{path} is not this model's weights: {problems[0]}{more}. Check the model and --weights.")
