"""A model's inputs and outputs: their names, and the exported program's placeholders for them."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from requant.data.example import program_parameters
from requant.errors import DataError, Error
from requant.frontends.torch.sizes import Sizes
from requant.frontends.value import Value, dtype_of
from requant.ir import Builder, Dim, Type
from requant.ir.program import Leaf


class Names:
    """Hands out unique ASCII identifiers."""

    def __init__(self) -> None:
        self.taken: list[str] = []

    def claim(self, *parts: object) -> str:
        stem = re.sub(r"\W", "_", "_".join(map(str, parts)), flags=re.ASCII)
        stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else f"value_{stem}"
        name = next(n for i in range(len(self.taken) + 1) if (n := f"{stem}_{i}" if i else stem) not in self.taken)
        self.taken.append(name)
        return name


def parameter_names(model: nn.Module | ExportedProgram, count: int) -> tuple[str, ...]:
    """The names of the first `count` positional arguments."""
    if isinstance(model, ExportedProgram):
        return tuple(program_parameters(model)[:count])
    names: list[str] = []
    for parameter in inspect.signature(model.forward).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{index}" for index in range(count)]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    return tuple(names[:count])


def as_exported(program: ExportedProgram, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The same arguments as (args, kwargs) in the form that the program was exported with."""
    names, tree = program_parameters(program), program.call_spec.in_spec
    if pytree.tree_structure((args, kwargs)) == tree:
        return args, kwargs
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if len(args) + len(kwargs) == len(names) and given.keys() == set(names):
        exported_args, exported_kwargs = tree.unflatten(range(tree.num_leaves))
        arranged = (
            tuple(given[name] for name in names[: len(exported_args)]),
            {name: given[name] for name in exported_kwargs},
        )
        by_path = dict(pytree.tree_leaves_with_path(arranged))
        paths = [path for path, _ in pytree.tree_leaves_with_path((exported_args, exported_kwargs))]
        if by_path.keys() == set(paths):
            return tree.unflatten([by_path[path] for path in paths])
    raise DataError(
        f"The program was exported with the arguments ({', '.join(names)}), holding {tree.num_leaves} values, and the "
        "sample does not have that form. Pass samples like the example that it was exported with."
    )


def input_leaves(arguments: Any, parameters: tuple[str, ...], names: Names) -> list[Leaf]:
    leaves = []
    for (kind, first, *rest), leaf in pytree.tree_leaves_with_path(arguments):
        stem = parameters[_key(first)] if _key(kind) == 0 else _key(first)
        leaves.append(_leaf(leaf, names, stem, *map(_key, rest)))
    return leaves


def output_leaves(tree: pytree.TreeSpec, examples: Iterable[Any], names: Names) -> list[Leaf]:
    examples = list(examples)
    # Paths are read from the tree itself: a container may drop or reject stand-ins for its tensors.
    paths = _paths(tree)
    stems = [path if path and isinstance(path[0], str) else ("output", *path) for path in paths]
    return [_leaf(example, names, *stem) for stem, example in zip(stems, examples, strict=True)]


def refuse_empty(arguments: Any) -> None:
    """One empty tensor among others is fine, as a cache is at first."""
    tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
    if tensors and not any(tensor.numel() for tensor in tensors):
        raise DataError(f"The example has the shape {list(tensors[0].shape)}, with no elements. Pass one row or more.")


def numbers_as_tensors(result: Any, leaves: Sequence[Leaf]) -> Any:
    """A number that the model computes, as with `.item()`, is a tensor in the program."""
    values, tree = pytree.tree_flatten(result)
    numbers = [bool(leaf.name) and isinstance(x, int | float) for leaf, x in zip(leaves, values, strict=False)]
    if len(values) != len(leaves) or not any(numbers):
        return result
    return tree.unflatten([torch.tensor(x) if number else x for number, x in zip(numbers, values, strict=True)])


def _paths(tree: pytree.TreeSpec) -> list[tuple[Any, ...]]:
    if tree.is_leaf():
        return [()]
    keys = getattr(tree.context, "_fields", tree.context)
    if not isinstance(keys, list | tuple) or len(keys) != tree.num_children or any(isinstance(k, list) for k in keys):
        keys = range(tree.num_children)
    return [(key, *path) for key, child in zip(keys, tree.children(), strict=True) for path in _paths(child)]


def _key(entry: Any) -> Any:
    return next(getattr(entry, field) for field in ("idx", "key", "name") if hasattr(entry, field))


def _leaf(example: Any, names: Names, *stem: object) -> Leaf:
    if not isinstance(example, Tensor):
        return Leaf(None, value=example)
    name = names.claim(*stem)
    if example.is_complex():
        raise Error(f"{name} is complex, and a program's inputs and outputs are real. Use torch.view_as_real on it.")
    return Leaf(name, str(example.dtype).removeprefix("torch."))


def bind_inputs(
    builder: Builder, sizes: Sizes, program: ExportedProgram, example: Any, leaves: Sequence[Leaf], free: bool
) -> dict[fx.Node, Any]:
    """Make the graph's inputs. The program's symbolic sizes stay `free`, or else become the example's."""
    examples, tree = pytree.tree_flatten(example)
    # A program that the user exported may take the same arguments in another order.
    order = pytree.tree_leaves(as_exported(program, *tree.unflatten(range(len(leaves)))))
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    nodes = dict(zip(order, (node for node, spec in specs if spec.kind is InputKind.USER_INPUT), strict=True))
    values = {nodes[i]: _input(builder, sizes, leaf, examples[i], nodes[i], free) for i, leaf in enumerate(leaves)}
    if not free:
        _check_ranges(program, sizes, {leaves[index].name: node for index, node in nodes.items()})
    return values


def _input(builder: Builder, sizes: Sizes, leaf: Leaf, example: Any, node: fx.Node, dynamic: bool) -> Any:
    traced = node.meta.get("val")
    if leaf.name is None and not isinstance(traced, Tensor):
        sizes.bind(traced, example)
        if not isinstance(traced, torch.SymInt) and traced != example:
            raise DataError(f"The program was exported with {node.name}={traced!r}, not {example!r}. Export it again.")
        return example
    if leaf.name is None or not isinstance(traced, Tensor):
        raise DataError(f"{node.name} must be a tensor in both the sample and the exported program, or in neither.")
    shape: list[Dim] = []
    for axis, (size, given) in enumerate(zip(traced.shape, example.shape, strict=False)):
        free = dynamic and isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)
        symbol = sympy.Symbol(f"{leaf.name}_{axis}", integer=True, positive=True)
        sizes.bind(size, symbol if free else given)
        meaning = sizes.dim(size)
        shape.append(meaning if isinstance(meaning, int | sympy.Symbol) else symbol)
    fits = traced.ndim == example.ndim and (dynamic or tuple(shape) == example.shape)
    if not fits or dtype_of(traced.dtype) != dtype_of(example.dtype):
        raise DataError(
            f"The program was exported for {leaf.name} as {traced.dtype} of shape {list(traced.shape)}, and the sample "
            f"is {example.dtype} of shape {list(example.shape)}. Pass samples like that, or export the model again."
        )
    return Value(builder, builder.input(leaf.name, Type(tuple(shape), dtype_of(traced.dtype))))


def _check_ranges(program: ExportedProgram, sizes: Sizes, inputs: Mapping[str | None, fx.Node]) -> None:
    """A program with free axes is right only for the sizes that it was exported for."""
    for name, node in inputs.items():
        for axis, size in enumerate(node.meta["val"].shape if name else ()):
            bounds = program.range_constraints.get(size.node.expr) if isinstance(size, torch.SymInt) else None
            # Export assumes sizes of 2 or more, and its programs take 1 as well.
            if bounds is not None and not (bounds.lower if bounds.lower > 2 else 1) <= sizes.dim(size) <= bounds.upper:
                raise DataError(
                    f"Axis {axis} of {name} has size {sizes.dim(size)}, and the program was exported for "
                    f"{bounds.lower} to {bounds.upper}. Pass a sample within that range, or export the model again."
                )
