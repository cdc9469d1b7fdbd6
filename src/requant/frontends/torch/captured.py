"""A model and one example become a float graph, its signature, and a float reference to compare results with."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from requant.errors import UnsupportedError
from requant.frontends.state import passed_state
from requant.frontends.torch import boundary
from requant.frontends.torch.aliasing import has_visible_writes, stored_into
from requant.frontends.torch.export import export, functionalized, open_model
from requant.frontends.torch.sizes import Sizes
from requant.frontends.torch.stand_in import copied, run, with_own
from requant.frontends.torch.training import for_inference, trains
from requant.frontends.torch.translate import Translator
from requant.frontends.torch.weights import checked_weight, is_packed
from requant.frontends.value import Value, dtype_of, lift
from requant.ir import Builder, Graph, Source, Stage, State, Type
from requant.ir.limits import check_program
from requant.ir.program import FLOAT_MODEL, Signature

_MUTATIONS = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION


@dataclass(frozen=True)
class Captured:
    graph: Graph
    signature: Signature
    _model: nn.Module | ExportedProgram = field(repr=False)
    _mutated: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    reference_name: str = FLOAT_MODEL
    channels_last: frozenset[str] = frozenset()

    def reference(self) -> Callable[..., Any]:
        """The user's model in eval mode, called as it is. Each new one starts from the buffers' first values."""
        model = self._model
        with warnings.catch_warnings(action="ignore"):
            module = with_own(
                model if isinstance(model, nn.Module) else model.module(check_guards=False), self._mutated
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            if isinstance(model, ExportedProgram):
                args, kwargs = boundary.as_exported(model, args, kwargs)
            result = boundary.numbers_as_tensors(run(module, args, kwargs), self.signature.outputs)
            # A result may be a buffer that the next call overwrites.
            return copied(result) if self._mutated else result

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
    boundary.refuse_empty((args, kwargs))
    program, reference = _traced(original, args, kwargs, dynamic_shapes, state)
    parameters = boundary.parameter_names(original, len(args))
    free = dynamic_shapes is not None
    specs = program.graph_signature.output_specs
    mutated = {str(spec.target): index for index, spec in enumerate(specs) if spec.kind in _MUTATIONS}
    graph, signature = _translated(program, (args, kwargs), parameters, free, mutated, state)
    # A buffer that is only assigned to itself, as by `to(device)`, is a constant after all.
    pairs = zip(mutated, graph.state[len(state) :], strict=True)
    changing = {
        name: mutated[name] for name, pair in pairs if graph.outputs[pair.output] is not graph.inputs[pair.input]
    }
    if changing != mutated:
        graph, signature = _translated(program, (args, kwargs), parameters, free, changing, state)
    # A norm that takes its input's statistics updates the running ones, which the program does not show.
    updated = program.graph_signature.buffers if trains(program.graph_module) else ()
    return Captured(graph, signature, reference, tuple(dict.fromkeys([*mutated, *updated])))


def _translated(
    program: ExportedProgram,
    example: tuple[tuple[Any, ...], dict[str, Any]],
    parameters: tuple[str, ...],
    free: bool,
    mutated: Mapping[str, int],
    state: Mapping[str, int],
) -> tuple[Graph, Signature]:
    """`mutated` maps each buffer that is state to the index of its new value among the program's results."""
    builder, sizes, names = Builder(Stage.FLOAT), Sizes(), boundary.Names()
    inputs = boundary.input_leaves(example, parameters, names)
    values = boundary.bind_inputs(builder, sizes, program, example, inputs, free)
    arguments = {value.node.name: value.node for value in values.values() if isinstance(value, Value)}

    placeholders = program.graph.find_nodes(op="placeholder")
    tensors = {**program.constants, **program.state_dict}
    buffers = {target: names.claim(target) for target in mutated}
    translator = Translator(builder, sizes, names.taken)
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.target is not None:
            values[node] = tensor = checked_weight(spec.target, tensors[spec.target], node)
            translator.label(tensor, spec.target)
            if spec.target in buffers:
                type = Type(tuple(tensor.shape), dtype_of(tensor.dtype))
                values[node] = Value(builder, builder.input(buffers[spec.target], type))
    with torch.no_grad():
        results = translator.run(program.graph_module, [values.get(node) for node in placeholders])

    def result(index: int) -> Value:
        return lift(builder, translator.value(results[index], Source()))

    traced: Any = program.graph.output_node().args[0]
    specs, output_tree = program.graph_signature.output_specs, program.call_spec.out_spec
    returned = [index for index, spec in enumerate(specs) if spec.kind is OutputKind.USER_OUTPUT]
    leaves = boundary.output_leaves(output_tree, [_example(traced[i], results[i]) for i in returned], names)
    outputs = {leaf.name: result(index).node for leaf, index in zip(leaves, returned, strict=True) if leaf.name}
    if not outputs:
        raise UnsupportedError("The model returns no tensor, so there is nothing to compile. Return its result.")
    pairs = passed_state(state, arguments, leaves, outputs)
    for target, index in mutated.items():
        initial, name = lift(builder, tensors[target]).node, names.claim(buffers[target], "next")
        outputs[name] = result(index).cast(initial.dtype).expand(*initial.shape).node
        pairs.append(State(buffers[target], name, initial.data.copy()))
    signature = Signature(tuple(inputs), tuple(leaves), pytree.tree_structure(example), output_tree, parameters)
    return builder.finish(outputs, pairs), signature


def _traced(
    model: nn.Module | ExportedProgram,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    state: Mapping[str, int],
) -> tuple[ExportedProgram, nn.Module | ExportedProgram]:
    """The program to translate, and what runs as its reference."""
    reference, training = model, False
    if isinstance(model, nn.Module):
        program = export(model, args, kwargs, dynamic_shapes)
        # The flags of a traced module say nothing: its graph does.
        training = not isinstance(model, fx.GraphModule) and any(module.training for module in model.modules())
    elif dynamic_shapes is not None:
        args, kwargs = boundary.as_exported(model, args, kwargs)
        program = export(model.module(check_guards=False), args, kwargs, dynamic_shapes)
    else:
        program = model
    check_program(program)
    # Modules were traced in eval mode, so a norm that still takes its input's statistics is written to.
    norms = not isinstance(model, nn.Module) or any(isinstance(module, fx.GraphModule) for module in model.modules())
    if trains(program.graph_module, norms=norms):
        switched = for_inference(program.graph_module, norms=norms)
        reference = program = program._update(switched, program.graph_signature)
        training = True
    if training:
        warnings.warn(
            "The model is in training mode. It is compiled as in eval mode: dropout is off, and batch norm uses its "
            "running statistics. Call model.eval() first, before exporting it if you do.",
            stacklevel=3,
        )
    disposable = [name for name in program.graph_signature.user_inputs if isinstance(name, str)]
    for name in (name for name in stored_into(program.graph_module, disposable) if name not in state):
        warnings.warn(
            f"The model writes into its argument {name}, and the program does not. If a later call reads it, "
            "return its new value and name it in state=, or make it a buffer.",
            stacklevel=3,
        )
    program = functionalized(program) if has_visible_writes(program.graph_module, disposable) else program
    if isinstance(model, nn.Module):
        packed = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if is_packed(weight)}
        for traced in (program, reference) if isinstance(reference, ExportedProgram) else (program,):
            traced.state_dict.update(packed)
    return program, reference


def _example(traced: Any, result: Any) -> Any:
    """What an output's Leaf describes. A number that is computed at run time comes out as a tensor."""
    if isinstance(traced, fx.Node) and isinstance(traced.meta.get("val"), Tensor):
        return traced.meta["val"]
    if isinstance(result, Value | sympy.Expr):
        return torch.empty((), dtype=getattr(torch, result.dtype.value) if isinstance(result, Value) else torch.int64)
    return result
