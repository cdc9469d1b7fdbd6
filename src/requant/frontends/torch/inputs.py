"""Matching the example's leaves to the program's placeholders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from requant.errors import DataError
from requant.frontends.torch.boundary import as_exported
from requant.frontends.torch.sizes import Sizes
from requant.frontends.value import Value, dtype_of
from requant.ir import Builder, Dim, Type
from requant.ir.program import Leaf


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
