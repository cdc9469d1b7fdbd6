"""A model and one example become a float graph, its signature, and a float reference to compare results with."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from requant.call import FORWARD
from requant.errors import UnsupportedError
from requant.frontends.state import passed_state
from requant.frontends.torch import boundary
from requant.frontends.torch.aliasing import has_visible_writes, stored_into
from requant.frontends.torch.export import export, functionalized, open_model
from requant.frontends.torch.sizes import Sizes
from requant.frontends.torch.stand_in import copied, run, with_forward, with_own
from requant.frontends.torch.training import for_inference, trains
from requant.frontends.torch.translate import Translator
from requant.frontends.torch.weights import checked_weight, is_packed
from requant.frontends.value import Value, dtype_of, lift
from requant.ir import Builder, Graph, Source, Stage, State, Type
from requant.ir.graph import MAIN
from requant.ir.limits import check_program
from requant.ir.program import FLOAT_MODEL, Leaf, Signature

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
    method: str = FORWARD

    def reference(self) -> Callable[..., Any]:
        """The user's model in eval mode, called as it is. Each new one starts from the buffers' first values."""
        return self.called_on(self.own_module())

    def own_module(self) -> nn.Module:
        model = self._model
        with warnings.catch_warnings(action="ignore"):
            return with_own(model if isinstance(model, nn.Module) else model.module(check_guards=False), self._mutated)

    def called_on(self, module: nn.Module) -> Callable[..., Any]:
        target = module if self.method == FORWARD else attrgetter(self.method)(module)

        def call(*args: Any, **kwargs: Any) -> Any:
            if isinstance(self._model, ExportedProgram):
                args, kwargs = boundary.as_exported(self._model, args, kwargs)
            result = boundary.numbers_as_tensors(run(target, args, kwargs), self.signature.outputs)
            # A result may be a buffer that the next call overwrites.
            return copied(result) if self._mutated else result

        return call


def references(entries: Mapping[str, Captured]) -> dict[str, Callable[..., Any]]:
    """Each entry's `reference`, on one set of buffers."""
    first = next(iter(entries.values()))
    shared = first.own_module()
    return {entry: x.called_on(shared) if x._model is first._model else x.reference() for entry, x in entries.items()}


@dataclass(frozen=True)
class Method:
    """One way to call the model."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: Mapping[str, int]  # By an input's name, the index of its next value among the result's leaves.


def capture(
    model: object,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    state: Mapping[str, int] = MappingProxyType({}),
    dynamic_shapes: Any = None,
) -> Captured:
    method = Method(FORWARD, tuple(args), dict(kwargs), state)
    return capture_methods(open_model(model), {MAIN: method}, dynamic_shapes)[MAIN]


def capture_methods(
    model: nn.Module | ExportedProgram, methods: Mapping[str, Method], dynamic_shapes: Any = None
) -> dict[str, Captured]:
    """A buffer that any of them writes is an input of them all, under one name."""
    exports = {entry: _Export.of(model, method, dynamic_shapes) for entry, method in methods.items()}
    mutated = tuple(dict.fromkeys(target for x in exports.values() for target in x.mutated))

    def translated(buffers: Iterable[str]) -> dict[str, tuple[Graph, Signature]]:
        names = boundary.Names()
        names.taken += [str(leaf.name) for x in exports.values() for leaf in x.inputs(boundary.Names()) if leaf.name]
        named = {target: names.claim(target) for target in buffers}
        return {entry: _translated(x, named) for entry, x in exports.items()}

    graphs = translated(mutated)
    # A buffer that is only assigned to itself, as by `to(device)`, is a constant after all.
    changing = {
        target
        for entry, (graph, _) in graphs.items()
        for target, pair in zip(exports[entry].mutated, graph.state[len(methods[entry].state) :], strict=True)
        if graph.outputs[pair.output] is not graph.inputs[pair.input]
    }
    if len(changing) < len(mutated):
        graphs = translated(filter(changing.__contains__, mutated))
    returns = {entry: any(leaf.name for leaf in signature.outputs) for entry, (_, signature) in graphs.items()}
    if not any(returns.values()) or not all(graph.outputs for graph, _ in graphs.values()):
        silent = next(methods[entry].name for entry in methods if not returns[entry])
        subject = "The model" if silent == FORWARD else f"The method {silent}"
        raise UnsupportedError(f"{subject} returns no tensor, so there is nothing to compile. Return its result.")
    # A norm that takes its input's statistics updates the running ones, which the program does not show.
    updated = (x.program.graph_signature.buffers for x in exports.values() if trains(x.program.graph_module))
    own = tuple(dict.fromkeys(chain(mutated, *updated)))
    return {entry: Captured(*graphs[entry], x.reference, own, method=x.method.name) for entry, x in exports.items()}


@dataclass(frozen=True)
class _Export:
    method: Method
    program: ExportedProgram
    reference: nn.Module | ExportedProgram
    parameters: tuple[str, ...]
    free: bool

    @classmethod
    def of(cls, model: nn.Module | ExportedProgram, method: Method, dynamic_shapes: Any) -> _Export:
        boundary.refuse_empty((method.args, method.kwargs))
        called = with_forward(model, method.name) if isinstance(model, nn.Module) else model
        program, reference = _traced(called, method.args, method.kwargs, dynamic_shapes, method.state)
        if reference is not called:  # Its forward is the method.
            method = replace(method, name=FORWARD)
        parameters = boundary.parameter_names(called, len(method.args))
        return cls(method, program, model if reference is called else reference, parameters, dynamic_shapes is not None)

    @property
    def mutated(self) -> dict[str, int]:
        """For each buffer that it writes, the index of the new value among the program's results."""
        specs = self.program.graph_signature.output_specs
        return {str(spec.target): index for index, spec in enumerate(specs) if spec.kind in _MUTATIONS}

    def inputs(self, names: boundary.Names) -> list[Leaf]:
        return boundary.input_leaves((self.method.args, self.method.kwargs), self.parameters, names)


def _translated(export: _Export, buffers: Mapping[str, str]) -> tuple[Graph, Signature]:
    """`buffers` names the input for each buffer that is state."""
    program, example = export.program, (export.method.args, export.method.kwargs)
    builder, sizes, names = Builder(Stage.FLOAT), Sizes(), boundary.Names()
    inputs = export.inputs(names)
    values = boundary.bind_inputs(builder, sizes, program, example, inputs, export.free)
    arguments = {value.node.name: value.node for value in values.values() if isinstance(value, Value)}

    placeholders = program.graph.find_nodes(op="placeholder")
    tensors = {**program.constants, **program.state_dict}
    names.taken += buffers.values()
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
    pairs = passed_state(export.method.state, arguments, leaves, outputs)
    for target, index in ((target, index) for target, index in export.mutated.items() if target in buffers):
        initial, name = lift(builder, tensors[target]).node, names.claim(buffers[target], "next")
        outputs[name] = result(index).cast(initial.dtype).expand(*initial.shape).node
        pairs.append(State(buffers[target], name, initial.data.copy()))
    input_tree = pytree.tree_structure(example)
    return builder.finish(outputs, pairs), Signature(
        tuple(inputs), tuple(leaves), input_tree, output_tree, export.parameters
    )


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
