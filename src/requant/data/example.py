"""Decide from one sample how the model is called: with which arguments, in which dtypes and shapes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from requant.data.arguments import as_tensor, converted, is_array, role
from requant.errors import DataError
from requant.ir.limits import LimitError, check_call, check_shape

Call = tuple[tuple[Any, ...], dict[str, Any]]

# Narrow integers are likely a sensor's values, and wide ones likely ids.
_PIXELS = torch.uint8, torch.int8, torch.int16, torch.uint16
_IDS = torch.int32, torch.int64
_COLOURS = 1, 3, 4
# A model takes these only to compute its loss, so a sample is right not to give them.
_FOR_TRAINING = "label", "labels", "target", "targets"


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    positions: tuple[str, ...] = ()  # The parameters of `forward` that can be passed by position.
    notes: tuple[str, ...] = ()


def example_for(model: nn.Module | ExportedProgram, sample: Any, *, explicit: bool) -> Example:
    """`explicit` says that the user gave `sample` as the example."""
    if isinstance(model, ExportedProgram):
        exported = _exported_inputs(model)
        # A static program has settled its shapes. Only a free axis is left for a sample to fix.
        follows = sample is not None and (explicit or bool(model.range_constraints))
        return Example(*(_like(model, exported, sample) if follows else exported))
    forward = inspect.signature(model.forward)
    (args, kwargs), dropped = _arguments(forward, sample, explicit)
    if not explicit and not dropped:
        args, dropped = _without_label(model, forward, args)
    call, cast = _in_model_dtypes(model, (args, kwargs), explicit)
    call, stacked = (call, []) if explicit else _in_model_axes(model, call)
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    positions = tuple(name for name, parameter in forward.parameters.items() if parameter.kind in positional)
    return Example(*call, positions, (*dropped, *cast, *stacked))


def check_keys(subject: str, unknown: Iterable[object], missing: Iterable[str], way_out: str = "") -> None:
    """Refuses a key that nearly names a `missing` parameter: the model would run without that input."""
    names = {name.casefold(): name for name in missing if name not in _FOR_TRAINING}
    for key in unknown:
        if close := get_close_matches(str(key).casefold(), names, 1, cutoff=0.8):
            raise DataError(
                f"{subject} has {key}, which the model does not take, and lacks {names[close[0]]}, which it does. "
                f"Rename {key} to that, or remove it if it is something else.{way_out}"
            )


def _arguments(forward: inspect.Signature, sample: Any, explicit: bool) -> tuple[Call, list[str]]:
    def takes(*args: Any, **kwargs: Any) -> bool:
        try:
            forward.bind_partial(*args, **kwargs)
        except TypeError:
            return False
        return True

    args: tuple[Any, ...] = tuple(sample) if isinstance(sample, tuple | list) else (sample,)
    kwargs, notes = {}, []
    if isinstance(sample, Mapping):
        # If no key names a parameter, the dict is itself the one argument.
        kwargs = {key: value for key, value in sample.items() if isinstance(key, str) and takes(**{key: value})}
        args = () if kwargs else (dict(sample),)
        if named := kwargs.keys() & forward.parameters.keys():
            # **kwargs takes any key, and may ignore it. Only example= says that the model reads it.
            unknown = [key for key in sample if key not in (kwargs if explicit else named)]
            way_out = " If forward reads it from **kwargs, pass a sample as example=." if kwargs.keys() - named else ""
            check_keys("The sample", unknown, [name for name in forward.parameters if name not in named], way_out)
        if kwargs and (unused := [str(key) for key in sample if key not in kwargs]):
            notes.append(f"The samples' {', '.join(unused)} went unused: forward has no such parameter.")
    elif len(args) > 1 and not takes(*args) and takes(*args[:-1]):
        args = args[:-1]
        notes.append("The last item of each sample is taken for a label: forward does not take it.")
    try:
        forward.bind(*args, **kwargs)
    except TypeError as error:
        raise DataError(
            f"The example does not fit forward({', '.join(forward.parameters)}): {error}. A sample is a tensor, "
            "a tuple of positional arguments or a dict of keyword arguments; example= picks the arguments."
        ) from None
    if not any(map(is_array, pytree.tree_leaves((args, kwargs)))):
        raise DataError(
            f"The example, a {type(sample).__name__}, holds no tensor. "
            "Pass the tensors or NumPy arrays that the model takes, after any decoding or tokenizing."
        )
    return (args, kwargs), notes


def _without_label(
    model: nn.Module, forward: inspect.Signature, args: tuple[Any, ...]
) -> tuple[tuple[Any, ...], list[str]]:
    """An optional parameter would take a data set's label without a word."""
    parameter = next(iter([*forward.parameters.values()][max(len(args) - 1, 1) : len(args)]), None)
    first = next(filter(is_array, pytree.tree_leaves(args[:-1])), None)
    if parameter is None or parameter.default is parameter.empty or first is None:
        return args, []
    # A plain number becomes a constant of the program, unless it stands where a mask belongs.
    item = args[-1]
    if not is_array(item) and not (isinstance(item, int | np.integer) and "mask" in parameter.name.casefold()):
        return args, []
    if isinstance(item, Tensor):
        item = (item.float() if item.is_floating_point() else item).to_dense().numpy(force=True)
    if isinstance(item, bool) or (found := role(parameter.name, np.asarray(item), tuple(first.shape))) == "argument":
        return args, []

    def runs(given: tuple[Any, ...]) -> bool:
        return _results(model, _in_model_dtypes(model, (given, {}), explicit=True)[0]) is not None

    if found == "label" or (not runs(args) and runs(args[:-1])):
        return args[:-1], [f"The last item of each sample is taken for a label: it cannot be {parameter.name}."]
    raise DataError(
        f"The last item of each sample, {list(np.shape(item))}, could be a label or forward's {parameter.name}. "
        "Say which with example=: a sample without that item leaves it out, and a whole sample passes it."
    )


def _in_model_dtypes(model: nn.Module, call: Call, explicit: bool) -> tuple[Call, list[str]]:
    """Copies of the tensors. Floats take the weights' dtype, and so do integers that the model cannot take."""
    floats = [tensor.dtype for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
    real = floats[0] if floats else torch.float32

    def own(value: Any) -> Tensor:
        try:
            tensor = as_tensor(value, "a leaf")
        except DataError as error:
            raise DataError(f"The example cannot be used: {error}.") from None
        check_shape("An input", tensor.shape)
        foreign = tensor.is_floating_point() and tensor.dtype not in floats
        return tensor.to(real if foreign else tensor.dtype, copy=True, memory_format=torch.contiguous_format)

    call = pytree.tree_map_only(np.generic, lambda number: number.item(), call)
    call = pytree.tree_map_only((Tensor, np.ndarray), own, call)
    for kinds in _PIXELS, _IDS:
        widened = _widened(call, kinds, real)
        if widened is None or (as_real := _results(model, widened)) is None:
            continue
        if (as_given := _results(model, call)) is None:
            return widened, ["Integer samples were converted to float as they are, with no scaling."]
        if kinds is _PIXELS and not explicit and not all(map(_close, as_given, as_real)):
            raise DataError(
                "The samples hold integers, and the model gives another result for them than for the same values as "
                "floats. Pass example= in the dtype that the model is meant to take."
            )
    return call, []


def _in_model_axes(model: nn.Module, call: Call) -> tuple[Call, list[str]]:
    """An item of a data set, or a row of a stack, lacks the batch axis. The model is run only if the shape is odd."""
    first = next(leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, Tensor))
    unbatched = any(weight.ndim > first.ndim for weight in model.parameters())
    channels_last = first.ndim in (3, 4) and first.shape[-1] in _COLOURS and first.shape[-3] not in _COLOURS
    if not (unbatched or channels_last) or _results(model, call) is not None:
        return call, []
    batch = pytree.tree_map_only(Tensor, lambda x: x[None], call)
    if _results(model, batch) is not None:
        return batch, ["The samples were given a batch axis, which the model needs."]
    turned = pytree.tree_map_only(
        Tensor, lambda x: x.movedim(-1, 1) if x.ndim == 4 else x, batch if first.ndim == 3 else call
    )
    if channels_last and _results(model, turned) is not None:
        raise DataError(
            f"The samples, {list(first.shape)}, have their channels last (NHWC), and the model takes NCHW. "
            "Pass x.movedim(-1, -3). channels_last=True makes the saved program take NHWC all the same."
        )
    return call, []


def _widened(call: Call, kinds: tuple[torch.dtype, ...], real: torch.dtype) -> Call | None:
    """The call with floats for those kinds of integer, if it has any."""
    if not pytree.tree_any_only(Tensor, lambda x: x.dtype in kinds, call):
        return None
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to(real) if x.dtype in kinds else x, call)
    return args, kwargs


def _results(model: nn.Module, call: Call) -> list[Tensor] | None:
    """The tensors that a copy of the model returns, or None if it fails."""
    args, kwargs = copy.deepcopy(call)
    try:
        weights = {id(weight): weight for weight in model.parameters()}
        check_call(copy.deepcopy(model, dict(weights)).eval(), args, kwargs)
        twin = copy.deepcopy(model, weights).eval()
        with torch.no_grad():
            return [leaf for leaf in pytree.tree_leaves(twin(*args, **kwargs)) if isinstance(leaf, Tensor)]
    except LimitError:
        raise
    except Exception:
        return None


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), 1e-3, 1e-5, equal_nan=True)


def program_parameters(program: ExportedProgram) -> list[str]:
    """The names of the arguments that it was exported with: the positional ones, then the keywords."""
    signature = program.module_call_graph[0].signature
    assert signature is not None
    args, kwargs = signature.in_spec.unflatten([None] * signature.in_spec.num_leaves)
    positional = signature.forward_arg_names or [f"input_{index}" for index in range(len(args))]
    return [*positional[: len(args)], *kwargs]


def _like(program: ExportedProgram, exported: Call, sample: Any) -> Call:
    """The program's own inputs, with the sample's tensors in their places."""
    args, kwargs = exported
    names = program_parameters(program)
    own = dict(zip(names, (*args, *kwargs.values()), strict=True))
    items = sample if isinstance(sample, tuple | list) else (sample,)
    by_name = isinstance(sample, Mapping) and any(name in sample for name in names)
    given = sample if by_name else dict(zip(names, items, strict=False))

    def replaced(name: str) -> Any:
        def leaf(old: Any, new: Any) -> Any:
            return converted(new, name, old.dtype).clone() if isinstance(old, Tensor) else new

        try:
            return pytree.tree_map(leaf, own[name], given[name]) if name in given else own[name]
        except (DataError, ValueError) as error:
            raise DataError(f"The example does not fit the exported program: {error}. Pass one that does.") from None

    values = [replaced(name) for name in names]
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


def _exported_inputs(program: ExportedProgram) -> Call:
    """The inputs that it was exported with, or zeros like them where it was saved without."""
    if program.example_inputs is not None:
        args, kwargs = program.example_inputs
        return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), (tuple(args), dict(kwargs)))  # type: ignore[no-any-return]
    placeholders = program.graph.find_nodes(op="placeholder")
    values = [
        node.meta.get("val")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    ]

    def zeros(like: Tensor) -> Tensor:
        return torch.zeros(
            [size.node.hint if isinstance(size, torch.SymInt) else size for size in like.shape], dtype=like.dtype
        )

    args, kwargs = pytree.tree_unflatten(pytree.tree_map_only(Tensor, zeros, values), program.call_spec.in_spec)
    return args, kwargs
