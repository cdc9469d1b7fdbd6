"""Capture a model once for each entry, and join the graphs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from requant.call import FORWARD, Call
from requant.data.arguments import is_array
from requant.data.example import Example, example_for
from requant.data.samples import Feeder, Model
from requant.errors import Error
from requant.frontends.file import CapturedFile, ModelFile, capture_file
from requant.frontends.file_example import file_example
from requant.frontends.torch import Captured, Method, capture_methods, references
from requant.frontends.torch.attributes import refuse_shared_attributes
from requant.frontends.torch.stand_in import with_forward
from requant.ir.entries import join_entries

_LONGEST_NAME = 64


class FloatEntries:
    """The float model, called as the compiled program is. Its entries share their buffers."""

    def __init__(self, start: Callable[[], Mapping[str, Callable[..., Any]]], default: str) -> None:
        self._start, self._floats, self._default = start, start(), default
        self.entries = {entry: partial(self._call, entry) for entry in self._floats}

    def reset(self) -> None:
        """Restore the buffers to their starting values."""
        self._floats = self._start()

    def _call(self, entry: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._floats[entry](*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._default, *args, **kwargs)


def check_entries(arguments: Mapping[str, Any]) -> None:
    """Of the arguments of `compile`. An entry's name becomes a file's, and a C function's."""
    entries = arguments["entries"]
    if not isinstance(entries, Mapping) or not entries:
        raise Error('entries maps each name to an example, as in {"short": x, "long": y}. Give one or more.')
    for other in "example", "dynamic_shapes", "training":
        if arguments[other] is not None:
            raise Error(f"{other} is for a program of one entry. Leave it out, or leave out entries.")
    for name in entries:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier() and len(name) <= _LONGEST_NAME):
            raise Error(
                f"The entry {name!r} needs another name: up to {_LONGEST_NAME} ASCII letters, digits and underscores, "
                "with no digit first."
            )


def model_with_entries(
    model: nn.Module | ExportedProgram | ModelFile, entries: Mapping[str, Any], state: Mapping[str, int]
) -> Model:
    methods = {entry: given.method if isinstance(given, Call) else FORWARD for entry, given in entries.items()}
    if not isinstance(model, nn.Module) and (others := set(methods.values()) - {FORWARD}):
        raise Error(f"Only an nn.Module has methods such as {min(others)}. Give a file's entries plain samples.")
    examples = {entry: _example(model, methods[entry], given, state) for entry, given in entries.items()}
    each: Mapping[str, Captured | CapturedFile]
    if isinstance(model, nn.Module | ExportedProgram):
        passed = {entry: _state_among(example, state) for entry, example in examples.items()}
        if unknown := [name for name in state if not any(name in own for own in passed.values())]:
            raise Error(f"state= names {unknown[0]!r}, which is no entry's input. Name an argument of a method.")
        calls = {entry: Method(methods[entry], x.args, x.kwargs, passed[entry]) for entry, x in examples.items()}
        if isinstance(model, nn.Module):
            refuse_shared_attributes(model, calls)
        each = capture_methods(model, calls)
    else:
        each = {entry: capture_file(model, example, state) for entry, example in examples.items()}
        if any(pair.initial is not None for x in each.values() for pair in x.graph.state):
            raise Error(f"{model.path} has variables, which its runtime keeps for one shape only. Leave out entries.")

    def floats() -> dict[str, Callable[..., Any]]:
        modules = {entry: x for entry, x in each.items() if isinstance(x, Captured)}
        return references(modules) if modules else {entry: x.reference() for entry, x in each.items()}

    reference = partial(FloatEntries, floats, min(methods, key=lambda entry: methods[entry] != FORWARD))
    graph, first = join_entries({entry: x.graph for entry, x in each.items()}, methods), each[next(iter(each))]
    feeders = {entry: Feeder(x.graph, x.signature, examples[entry]) for entry, x in each.items()}
    notes = tuple(note for x in each for note in (*examples[x].notes, *each[x].notes))
    return Model(graph, feeders, reference, notes, first.reference_name, first.channels_last)


def _example(
    model: nn.Module | ExportedProgram | ModelFile, method: str, given: Any, state: Mapping[str, int]
) -> Example:
    if isinstance(model, nn.Module):
        model = with_forward(model, method)
        positions = list(inspect.signature(model.forward).parameters)
    elif isinstance(model, ExportedProgram):
        positions = list(example_for(model, None, explicit=False).positions)
    else:
        positions = [port.name for port in model.inputs]
    if isinstance(given, Call) and not any(map(is_array, pytree.tree_leaves((given.args, given.kwargs)))):
        raise Error(
            f"The call of {method} has no tensor, and an entry needs one. To clear the buffers, call reset() on the "
            "program, and put requant.RESET among the samples. To read one, return it from another method."
        )
    sample = given.sample(positions) if isinstance(given, Call) else given
    if isinstance(model, nn.Module | ExportedProgram):
        return example_for(model, sample, explicit=True)
    return file_example(model, sample, state)


def _state_among(example: Example, state: Mapping[str, int]) -> dict[str, int]:
    """An input is named after its parameter, and then its place in that."""
    parameters = *example.positions[: len(example.args)], *example.kwargs
    return {name: index for name, index in state.items() if any(f"{name}_".startswith(f"{x}_") for x in parameters)}
