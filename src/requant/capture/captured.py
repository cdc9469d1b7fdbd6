"""A model and one example become a float graph, its signature, and a float reference to judge results by."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from requant.capture import boundary
from requant.capture.aliasing import has_visible_writes
from requant.capture.export import export, functionalized, inference, open_model, stand_in
from requant.capture.sizes import Sizes
from requant.capture.source import source_of
from requant.capture.training import for_inference, trains
from requant.capture.translate import Translator
from requant.capture.value import Value, dtype_of, lift
from requant.errors import DataError, UnsupportedError
from requant.ir import Builder, Dim, Graph, Node, Source, Stage, State, Type
from requant.ir.program import Leaf, Signature

_WEIGHTED = ("conv", "linear", "norm", "embedding", "matmul", "mm.")


@dataclass(frozen=True)
class Captured:
    graph: Graph
    signature: Signature
    _model: nn.Module | ExportedProgram = field(repr=False)
    _mutated: tuple[str, ...] = ()

    def reference(self) -> Callable[..., Any]:
        """The user's model in eval mode, called as it is. Each new one starts from the buffers' first values."""
        model = self._model
        if isinstance(model, ExportedProgram):
            with warnings.catch_warnings(action="ignore"):
                module = stand_in(model.module(check_guards=False), self._mutated)
        else:
            module = stand_in(model, self._mutated)

        def call(*args: Any, **kwargs: Any) -> Any:
            if isinstance(model, ExportedProgram):
                args, kwargs = boundary.as_exported(model, args, kwargs)
            with inference():
                args, kwargs = _copied((args, kwargs))
                result = module(*args, **kwargs)
                # A result may be a buffer that the next call overwrites.
                return _copied(result) if self._mutated else result

        return call


def capture(
    model: object,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    state: Mapping[str, int] = MappingProxyType({}),
    dynamic_shapes: Any = None,
) -> Captured:
    """`state` maps an input's name to the index, among the result's leaves, of its next value."""
    original = open_model(model)
    args, kwargs = tuple(args), dict(kwargs)
    program, reference = _traced(original, args, kwargs, dynamic_shapes)
    parameters = boundary.parameter_names(original, len(args))
    names = boundary.Names()
    leaves, input_tree = pytree.tree_flatten((args, kwargs))
    positions = input_tree.unflatten(range(len(leaves))) if isinstance(original, ExportedProgram) else None
    order = pytree.tree_leaves(boundary.as_exported(program, *positions)) if positions else range(len(leaves))
    inputs = boundary.input_leaves((args, kwargs), parameters, names)

    builder, sizes = Builder(Stage.FLOAT), Sizes()
    specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    passed = dict(zip(order, (node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT), strict=True))
    values: dict[fx.Node, Any] = {}
    for index, (leaf, example) in enumerate(zip(inputs, leaves, strict=True)):
        values[passed[index]] = _input(builder, sizes, leaf, example, passed[index], dynamic_shapes is not None)
    if isinstance(original, ExportedProgram) and dynamic_shapes is None:
        _check_ranges(program, sizes, {inputs[index].name: node for index, node in passed.items()})
    arguments = {value.node.name: value.node for value in values.values() if isinstance(value, Value)}

    tensors = {**program.constants, **program.state_dict}
    mutated = _mutated(program, {spec.target: node for node, spec in specs.items()})
    buffers = {target: names.claim(target) for target in mutated}
    translator = Translator(builder, sizes, names.taken)
    for node, spec in specs.items():
        if spec.kind is InputKind.TOKEN:
            values[node] = None
        elif spec.target is not None:
            values[node] = tensor = _weight(spec.target, tensors[spec.target], node, spec.kind)
            translator.label(tensor, spec.target)
            if spec.target in buffers:
                type = Type(tuple(tensor.shape), dtype_of(tensor.dtype))
                values[node] = Value(builder, builder.input(buffers[spec.target], type))

    with torch.no_grad():
        results = translator.run(program.graph_module, [values[node] for node in specs])

    def result(index: int) -> Node:
        value = translator.value(results[index], Source())
        return lift(builder, value).node

    traced: Any = program.graph.output_node().args[0]
    kinds = program.graph_signature.output_specs
    returned = [index for index, spec in enumerate(kinds) if spec.kind is OutputKind.USER_OUTPUT]
    output_tree = program.call_spec.out_spec
    output_leaves = boundary.output_leaves(output_tree, [_example(traced[i], results[i]) for i in returned], names)
    outputs = {leaf.name: result(index) for leaf, index in zip(output_leaves, returned, strict=True) if leaf.name}
    if not outputs:
        raise UnsupportedError("The model returns no tensor, so there is nothing to compile. Return its result.")
    pairs = boundary.passed_state(state, arguments, output_leaves, outputs)
    for target, index in mutated.items():
        initial = lift(builder, tensors[target]).node
        name = names.claim(buffers[target], "next")
        outputs[name] = Value(builder, result(index)).cast(initial.dtype).expand(*initial.shape).node
        pairs.append(State(buffers[target], name, initial.data.copy()))
    signature = Signature(tuple(inputs), tuple(output_leaves), input_tree, output_tree, parameters)
    return Captured(builder.finish(outputs, pairs), signature, reference, tuple(mutated))


def _traced(
    model: nn.Module | ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> tuple[ExportedProgram, nn.Module | ExportedProgram]:
    """The program to translate, and what runs as its reference."""
    reference, training = model, False
    if isinstance(model, nn.Module):
        program = export(stand_in(model), args, kwargs, dynamic_shapes)
        # The flags of a traced module say nothing: its graph does.
        training = not isinstance(model, fx.GraphModule) and any(module.training for module in model.modules())
    elif dynamic_shapes is not None:
        program = export(model.module(check_guards=False), *boundary.as_exported(model, args, kwargs), dynamic_shapes)
    else:
        program = model
    if trains(program.graph_module):
        reference = program = program._update(for_inference(program.graph_module), program.graph_signature)
        training = True
    if training:
        warnings.warn(
            "The model is in training mode. It is compiled as in eval mode: dropout is off, and batch norm uses its "
            "running statistics. Call model.eval() first, before exporting it if you do.",
            stacklevel=3,
        )
    disposable = [name for name in program.graph_signature.user_inputs if isinstance(name, str)]
    return functionalized(program) if has_visible_writes(program.graph_module, disposable) else program, reference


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


def _mutated(program: ExportedProgram, placeholders: Mapping[str | None, fx.Node]) -> dict[str, int]:
    """For each buffer that a call changes, the index of its new value among the graph's results."""
    results: Any = program.graph.output_node().args[0]
    return {
        spec.target: index
        for index, spec in enumerate(program.graph_signature.output_specs)
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
        and spec.target is not None
        and results[index] is not placeholders[spec.target]
    }


def _weight(name: str, tensor: Any, node: fx.Node, kind: InputKind) -> Any:
    if not isinstance(tensor, Tensor) or hasattr(tensor, "__tensor_flatten__"):
        return tensor
    if tensor.is_meta:
        raise DataError(f"The weight {name} is on the meta device and holds no numbers. Load the model's weights.")
    tensor = tensor.detach().cpu()
    if node.users and tensor.is_floating_point() and tensor.numel() and tensor.itemsize > 1:
        low, high = map(float, tensor.aminmax())
        # Masks and bounds are infinite on purpose, and they are neither learnt nor multiplied.
        is_weight = kind is InputKind.PARAMETER or any(w in str(user.target) for user in node.users for w in _WEIGHTED)
        if (
            math.isnan(high)
            or (is_weight and low == -math.inf)
            or (kind is not InputKind.CONSTANT_TENSOR and high == math.inf)
        ):
            raise DataError(
                f"The weight {name}, read in {source_of(next(iter(node.users)))}, holds "
                f"{'NaN' if math.isnan(high) else 'infinity'}. Load a checkpoint from before training diverged."
            )
    return tensor


def _example(traced: Any, result: Any) -> Any:
    """What an output's Leaf describes. A number that is computed at run time comes out as a tensor."""
    if isinstance(traced, fx.Node) and isinstance(traced.meta.get("val"), Tensor):
        return traced.meta["val"]
    if isinstance(result, Value | sympy.Expr):
        return torch.empty((), dtype=getattr(torch, result.dtype.value) if isinstance(result, Value) else torch.int64)
    return result


def _copied(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, torch.clone, tree)
