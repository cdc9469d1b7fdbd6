"""Join a model to its data files, as the samples that `requant.compile` takes."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from requant.cli.file_inputs import file_inputs
from requant.cli.models import load_model
from requant.cli.pcm import check_takes_floats
from requant.data.example import example_for
from requant.data.files.classes import class_indices
from requant.data.files.dataset import Dataset
from requant.data.files.fitting import Inputs, Slot, convert, reorder
from requant.data.files.hub import Preprocessors
from requant.data.files.reading import Reading
from requant.data.files.shapes import first_arrays, settle, slot_dtype
from requant.data.files.source import Source
from requant.errors import DataError
from requant.frontends.file import ModelFile, capture_file
from requant.frontends.file_example import file_example, noise_for
from requant.numerics.encoding import Array
from requant.reset import RESET, Reset

Sample = tuple[Any, ...] | dict[str, Any]
Arrange = Callable[[Mapping[str, Array]], Sample]
MOST_STARRED = 16  # How many arguments data may give to `*args`.


@dataclass(frozen=True)
class Samples:
    dataset: Dataset
    arrange: Arrange

    def __iter__(self) -> Iterator[Sample | Reset]:
        for batch in self.dataset:
            if batch.restarts:
                yield RESET
            yield self.arrange(batch.arrays)

    def labelled(self) -> Iterator[Sample | Reset]:
        """With its label after each sample's arguments. Names of classes become indices, in sorted order."""
        labels = [label for batch in self.dataset for label in batch.labels]
        if any(label is None for label in labels):
            raise DataError(
                f"--loss needs a label for each sample of {self.dataset.source.path}. "
                "Use class folders, or name an array, a column or a file with --labels."
            )
        if (values := np.asarray(labels)).dtype.kind not in "biuf":
            values, _ = class_indices(labels, None, (), self.dataset.source.class_folders)
        rows = iter(torch.as_tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else torch.int64))
        for batch in self.dataset:
            if batch.restarts:
                yield RESET
            own, sample = list(islice(rows, batch.rows)), self.arrange(batch.arrays)
            label = torch.stack(own + own[-1:] * (next(iter(self.dataset.inputs.slots.values())).rows - len(own)))
            yield {**sample, "label": label} if isinstance(sample, dict) else (*sample, label)


@dataclass(frozen=True)
class Job:
    model: nn.Module | ExportedProgram | Path
    example: Sample | None
    calibration: Samples | None
    evaluation: Samples | None
    training: Samples | None
    sources: Sequence[Source]  # Of those four.


def open_sources(
    paths: Sequence[Path | None], preprocessor: str | None, flags: Mapping[str, Any]
) -> list[Source | None]:
    """Refuses a flag that none of the data would use."""
    reading = Reading(**{name: value for name, value in flags.items() if value is not None})
    preprocessors = Preprocessors(preprocessor) if preprocessor else None
    sources = [Source(path, reading, preprocessors) if path else None for path in paths]
    opened = [source for source in sources if source]
    if opened and (unused := sorted(set.intersection(*(source.unused_flags for source in opened)))):
        flag = unused[0].replace("_", "-")
        raise DataError(f"--{flag} does not apply to the {opened[0].kind} in {opened[0].path}. Leave it out.")
    return sources


def open_job(
    name: str,
    *,
    weights: Path | None,
    calibration: Path | None,
    evaluation: Path | None,
    example: Path | None,
    shape: Sequence[tuple[int, ...]],
    preprocessor: str | None,
    training: Path | None = None,
    fix: Mapping[str, float] = MappingProxyType({}),
    state: Collection[str] = (),
    cut_at: Sequence[str] = (),
    **flags: Any,
) -> Job:
    paths = calibration, evaluation, training, example
    open_sources(paths, preprocessor, flags)  # Wrong paths are told before a model is downloaded.
    model, from_hub = load_model(name, weights, cut_at)
    *sources, example_source = open_sources(paths, preprocessor or (name if from_hub else None), flags)

    if example and shape:
        raise DataError("--example and --shape both fix the inputs' shapes. Give one of them.")
    if not isinstance(model, nn.Module | ExportedProgram):
        return _file_job(model, sources, example_source, shape, fix, state)
    if fix:
        raise DataError("--fix is for ONNX and TFLite files. Give a PyTorch model's argument a default value.")

    fixed, sound = None, next((source for source in sources if source and source.kind == "sounds"), None)
    if isinstance(model, ExportedProgram):
        if shape or example:
            raise DataError(f"{name} was exported with its inputs' shapes. Leave --shape and --example out.")
        inputs, arrange = _exported_inputs(model)
    else:
        inputs, arrange = _module_inputs(model, from_hub)
        if example_source or (sound and state):
            inputs, start = _from_example(example_source, inputs) if example_source else _zeros(inputs, shape, state)
            fixed, complete = arrange(start), arrange

            def arrange(arrays: Mapping[str, Array]) -> Sample:
                return complete(start | dict(arrays))

    def check_scale(arrays: Mapping[str, Array]) -> None:
        if sound and not sound.sounds.extractor and sound.reading.full_scale is None:
            twin, (lead, frame) = _twin(model), next(iter(arrays.items()))
            if frame.dtype.kind == "f":
                check_takes_floats(lambda: call(twin, arrange(arrays)), lead, frame)

    def try_call(arrays: Mapping[str, Array]) -> None:
        call(_twin(model), arrange(arrays))
        check_scale(arrays)  # `settle` then tries int16.

    if inputs.slots:  # State starts from the example's, so the data need not hold it.
        inputs = replace(inputs, required=tuple(name for name in inputs.slots if name not in state))
    samples: list[Samples | None] = []
    stateful, needed = True if state else None, max(len(inputs.required), 1)
    for source in sources:
        settled = source and settle(source, inputs, try_call, shape)
        if settled and not inputs.slots:
            inputs = replace(settled, required=tuple(settled.slots))
            found = ", ".join(f"{name} {slot.dtype}{list(slot.shape)}" for name, slot in inputs.slots.items())
            click.echo(f"Inputs: {found}." + ("" if shape else " --shape sets others."), err=True)
        if not source or not settled:
            samples.append(None)
            continue
        dataset = Dataset(source, settled, from_start=True)
        if source is sound:
            check_scale(next(iter(dataset)).arrays)
        if stateful is None and (sound or source.reading.limit or len(source.files) > 1):
            stateful = _changes_buffers(model, arrange(next(iter(dataset)).arrays))
        if sound and stateful and not (shape or example or isinstance(model, ExportedProgram)):
            raise DataError("The model has state, so it takes sound in frames. Give one's --shape, such as 1,160.")
        if fixed is None and source is sources[0] and len(settled.slots) > needed:
            fixed = arrange(next(iter(dataset)).arrays)  # So that an optional input is not taken for a label.
        samples.append(Samples(Dataset(source, settled, stateful=bool(stateful)), arrange))
    opened = [source for source in (*sources, example_source) if source]
    return Job(model, fixed, samples[0], samples[1], samples[2], opened)


def _file_job(
    file: ModelFile,
    sources: Sequence[Source | None],
    example: Source | None,
    shapes: Sequence[tuple[int, ...]],
    fix: Mapping[str, float],
    state: Collection[str],
) -> Job:
    opened = [source for source in (*sources, example) if source]
    inputs = file_inputs(file, example or next(iter(opened), None), shapes, fix, state)

    def arrange(arrays: Mapping[str, Any]) -> Sample:
        return {**arrays, **fix}

    def dataset(source: Source, **options: bool) -> Dataset:
        return Dataset(source, settle(source, inputs, arrange), **options)

    if opened:
        first = arrange(next(iter(dataset(example or opened[0], from_start=True))).arrays)
    else:
        ports = (replace(x, usual=inputs.slots[x.name].shape) for x in file.inputs if x.name in inputs.required)
        first = arrange({port.name: noise_for(port) for port in ports})
    stateful = bool(state or (opened and capture_file(file, file_example(file, first), {}).graph.state))
    calibration, evaluation, training = (
        Samples(dataset(x, stateful=stateful), arrange) if x else None for x in sources
    )
    return Job(file.path, first, calibration, evaluation, training, opened)


def _twin(model: nn.Module | ExportedProgram) -> nn.Module:
    """Only the weights are shared: a model may change its buffers."""
    module = model.module() if isinstance(model, ExportedProgram) else model
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, as it copies a graph.
        return copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})


def _changes_buffers(model: nn.Module | ExportedProgram, sample: Sample) -> bool:
    """Whether a call writes to a buffer, even the values that it held."""
    if next(model.buffers(), None) is None:
        return False
    try:
        twin = _twin(model)
        before = {name: (buffer, buffer._version) for name, buffer in twin.named_buffers()}
        call(twin, sample)
    except Exception:  # `requant.compile` says what is wrong with the model.
        return False
    after = dict(twin.named_buffers())
    return any(after.get(name) is not old or old._version != version for name, (old, version) in before.items())


def call(function: Callable[..., Any], sample: Sample) -> Any:
    with torch.no_grad():
        return function(**sample) if isinstance(sample, dict) else function(*sample)


def slot_of(shape: Iterable[int], dtype: str) -> Slot:
    """NumPy has no bfloat16, so every float waits in float32."""
    return Slot(tuple(shape), "float32" if "float" in dtype else dtype.removeprefix("torch."))


def _module_inputs(model: nn.Module, from_hub: bool) -> tuple[Inputs, Arrange]:
    kinds = inspect.Parameter
    parameters = list(inspect.signature(model.forward).parameters.values())
    positions = [p.name for p in parameters if p.kind in (kinds.POSITIONAL_ONLY, kinds.POSITIONAL_OR_KEYWORD)]
    positions += [f"{p.name}_{i}" for p in parameters if p.kind is kinds.VAR_POSITIONAL for i in range(MOST_STARRED)]
    names = [*positions, *(p.name for p in parameters if p.kind is kinds.KEYWORD_ONLY)]
    required = [p.name for p in parameters if p.default is kinds.empty and p.name in names]
    if from_hub:  # All of its parameters are optional, and most are switches or labels.
        required = [str(model.main_input_name)]
        tensors = [name for name in names if name.endswith(("_ids", "_mask", "_values", "_features"))]
        names = list(dict.fromkeys(required + tensors))
    if not names:
        raise DataError(f"{type(model).__name__}.forward names no input. Give it a parameter for each tensor.")
    real = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)

    def arrange(arrays: Mapping[str, Array]) -> Sample:
        tensors = {name: torch.tensor(a, dtype=real if a.dtype.kind == "f" else None) for name, a in arrays.items()}
        leading = positions[: len(tensors)]
        return tuple(tensors[name] for name in leading) if set(leading) == set(tensors) else tensors

    return Inputs(tuple(names), tuple(required)), arrange


def _exported_inputs(program: ExportedProgram) -> tuple[Inputs, Arrange]:
    example = example_for(program, None, explicit=False)
    leaves, tree = pytree.tree_flatten((example.args, example.kwargs))
    names = [str(name) for name in program.graph_signature.user_inputs]
    tensors = {name: leaf for name, leaf in zip(names, leaves, strict=True) if isinstance(leaf, Tensor)}
    signature = program.module_call_graph[0].signature
    parameters = (signature and signature.forward_arg_names) or names

    def arrange(arrays: Mapping[str, Array]) -> Sample:
        given = (
            torch.tensor(arrays[n], dtype=leaf.dtype) if n in arrays else leaf
            for n, leaf in zip(names, leaves, strict=True)
        )
        args, kwargs = pytree.tree_unflatten(given, tree)
        return dict(zip(parameters, args, strict=False)) | kwargs if kwargs else tuple(args)

    slots = {name: slot_of(tensor.shape, str(tensor.dtype)) for name, tensor in tensors.items()}
    args, kwargs = pytree.tree_unflatten(names, tree)
    own = {key: name for key, name in (*zip(parameters, args, strict=False), *kwargs.items()) if isinstance(name, str)}
    return Inputs(tuple(slots), tuple(slots), slots, own), arrange


def _zeros(
    inputs: Inputs, shapes: Sequence[tuple[int, ...]], state: Collection[str]
) -> tuple[Inputs, dict[str, Array]]:
    """Sound files hold no state, so it has the shapes that the user gives, and starts at 0."""
    if unknown := [name for name in state if name not in inputs.names]:
        raise DataError(f"--state names {unknown[0]!r}, which is not an input: {', '.join(inputs.names)}.")
    names = tuple(name for name in inputs.names if name in (*(inputs.required or inputs.names[:1]), *state))
    if len(shapes) != len(names):
        raise DataError(f"Give one --shape for each input, in this order: {', '.join(names)}. Or give an --example.")
    slots = {name: Slot(shape, "float32") for name, shape in zip(names, shapes, strict=True)}
    return Inputs(names, names, slots), {name: np.zeros(slot.shape, np.float32) for name, slot in slots.items()}


def _from_example(source: Source, inputs: Inputs) -> tuple[Inputs, dict[str, Array]]:
    """The example's first record is one sample, exactly as the model takes it."""
    bound, where = first_arrays(source, inputs)
    arrays = {name: reorder(array, source.array_reading) for name, array in bound.items()}
    slots = {name: Slot(array.shape, slot_dtype(array)) for name, array in arrays.items()}
    values = {name: convert(arrays[name], name, slot, source.array_reading, where) for name, slot in slots.items()}
    return Inputs(tuple(slots), tuple(slots), slots), values
