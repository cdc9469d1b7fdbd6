"""What the front end of a file format gives, and how that becomes a graph with the file's own inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from requant import ops
from requant.data.example import Example
from requant.errors import DataError, Error, UnsupportedError
from requant.frontends.file_layout import channels_last_tensors
from requant.frontends.state import passed_state
from requant.frontends.value import Value, dtype_of, lift
from requant.ir import Builder, DType, Graph, Node, Role, Source, Stage, State, Type
from requant.ir.evaluate import Interpreter
from requant.ir.program import Leaf, Signature
from requant.numerics.encoding import Array, Encoding

Runtime = Callable[[Mapping[str, Array]], Sequence[Array]]  # From the inputs by name to the outputs in order.


@dataclass(frozen=True)
class Port:
    """An input or output, as the file declares it."""

    name: str
    dtype: str  # As torch names it: "float16".
    shape: tuple[int | None, ...] | None = None  # None stands for a free axis, or for a shape that is not declared.
    encoding: Encoding | None = None  # Where the tensor holds the codes of real numbers. It has one scale.
    usual: tuple[int, ...] | None = None  # The shape that free axes take when no sample fixes them.


@dataclass(frozen=True)
class Variable:
    """A tensor that the file keeps between calls. Its front end makes the input, with `Builder.input`."""

    input: Value
    next: Value
    initial: Array  # As real numbers, if it is quantized.


@dataclass(frozen=True)
class Translation:
    outputs: Sequence[tuple[Port, Value]]  # The value of a port with an encoding is its real numbers, in a Pin.
    variables: Sequence[Variable] = ()
    notes: Sequence[str] = ()  # For the report.


class ModelFile(Protocol):
    """A front end has a function `read(path, cut_at)` that gives one of these, or refuses the file.

    `cut_at` names the tensors that are the outputs in place of the file's own. The inputs stay as they are.
    """

    @property
    def path(self) -> Path: ...

    @property
    def inputs(self) -> Sequence[Port]: ...

    @property
    def reference_name(self) -> str:
        """What `reference` runs, as the report names it: "the file on onnxruntime"."""

    def translate(self, builder: Builder, inputs: Mapping[str, Value]) -> Translation:
        """`inputs` have static shapes. One with an encoding is its real numbers in a Pin; a fixed one is a constant."""

    def reference(self) -> Runtime | None:
        """The file on its own runtime, with its variables as they start. It takes and gives the file's own dtypes.

        None if that runtime is not installed: the float interpreter then runs the translated graph.
        """


def at_node(builder: Builder, name: str, operator: str) -> str:
    """The nodes that follow implement the file's node `name`. `overrides`, `tap` and the report go by that name.

    Returns the stem of their own names.
    """
    builder.at(stem := f"{name}.{operator.lower()}", Source(name, operator, "node"))
    return stem


@dataclass(frozen=True)
class CapturedFile:
    graph: Graph
    signature: Signature
    notes: tuple[str, ...]
    file: ModelFile

    @property
    def reference_name(self) -> str:
        return self.file.reference_name

    @property
    def channels_last(self) -> frozenset[str]:
        return channels_last_tensors(self.graph, usual=self.file.path.suffix.lower() == ".tflite")

    def reference(self) -> Callable[..., Any]:
        """The file, called like the compiled program. Each new one starts from the variables' first values."""
        runtime = self.file.reference() or _interpreted(self.graph, self.signature)
        ports = {port.name: port for port in self.file.inputs}
        fixed = {name: x.value for name, x in zip(ports, self.signature.inputs, strict=True) if x.name is None}

        def call(*args: Any, **kwargs: Any) -> Any:
            given = {**fixed, **dict(zip(ports, args, strict=False)), **kwargs}
            outputs = runtime({name: _array(given[name], port) for name, port in ports.items()})
            return pytree.tree_unflatten([torch.from_numpy(np.array(x)) for x in outputs], self.signature.output_tree)

        return call


def capture_file(file: ModelFile, example: Example, state: Mapping[str, int]) -> CapturedFile:
    """`state` maps an input's name to the index of the output that holds its next value."""
    builder = Builder(Stage.FLOAT)
    leaves, values = [], {}
    arguments: dict[str, Node] = {}
    for port, given in zip(file.inputs, example.args, strict=True):
        if not isinstance(given, Tensor):
            leaves.append(Leaf(None, value=given))
            values[port.name] = lift(builder, torch.from_numpy(_fixed(given, port)))
            continue
        leaves.append(Leaf(port.name, port.dtype, encoding=port.encoding))
        dtype = DType.FLOAT if port.encoding else dtype_of(given.dtype)
        arguments[port.name] = builder.input(port.name, Type(tuple(given.shape), dtype))
        x = Value(builder, arguments[port.name])
        if port.encoding:
            builder.at(port.name, Source())
            x = (x if port.name in state else x.apply(ops.Sensor(port.encoding))).apply(ops.Pin(port.encoding))
        values[port.name] = x

    translation = file.translate(builder, values)
    if not translation.outputs:
        raise UnsupportedError(f"{file.path} has no outputs. Name the tensors that you want with cut_at=.")
    taken = {*values, *(variable.input.node.name for variable in translation.variables)}
    results = [Leaf(_claim(port.name, taken), port.dtype, encoding=port.encoding) for port, _ in translation.outputs]
    outputs = {str(leaf.name): value.node for leaf, (_, value) in zip(results, translation.outputs, strict=True)}
    pairs = passed_state(state, arguments, results, outputs)
    for leaf in results:
        if leaf.name and leaf.encoding and all(pair.output != leaf.name for pair in pairs):
            builder.at(leaf.name, outputs[leaf.name].source)
            outputs[leaf.name] = builder.add(ops.Edge(leaf.encoding), outputs[leaf.name])
    for variable in translation.variables:
        before = variable.input.node
        outputs[name := _claim(f"{before.name}_next", taken)] = variable.next.node
        pairs.append(State(before.name, name, variable.initial))

    result_tree = pytree.tree_structure(0 if len(results) == 1 else (0,) * len(results))
    signature = Signature(
        tuple(leaves), tuple(results), pytree.tree_structure((example.args, {})), result_tree, example.positions
    )
    graph = builder.finish(outputs, pairs)
    _check_weights(graph)
    return CapturedFile(graph, signature, tuple(translation.notes), file)


def _check_weights(graph: Graph) -> None:
    """Other constants may be infinite, as masks are."""
    for node in graph.operations:
        if node.op.role is Role.WEIGHTED and not all(np.isfinite(x.data).all() for x in node.inputs[1:]):
            raise DataError(f"A weight of {node.source} holds NaN or infinity. Export a checkpoint with valid weights.")


def _claim(name: str, taken: set[str]) -> str:
    """A file may return one tensor twice, or return its input."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _fixed(number: float, port: Port) -> Array:
    """As real numbers, if the port has an encoding."""
    array = _array(number, port)
    if port.dtype.startswith(("int", "uint", "bool")) and (array != number).any():
        raise Error(f"The sample fixes {port.name} to {number!r}, and the file takes {port.dtype} there.")
    return port.encoding.dequantize(array) if port.encoding else array


def _array(given: Any, port: Port) -> Array:
    if isinstance(given, Tensor):
        return given.numpy(force=True)
    shape = tuple(size or 1 for size in port.shape or ())
    return np.full(shape, given).astype(port.dtype) if np.isscalar(given) else np.asarray(given)


def _interpreted(graph: Graph, signature: Signature) -> Runtime:
    interpreter = Interpreter(graph)
    kept = [state for state in graph.state if state.initial is not None]
    variables = {state.input: torch.tensor(state.initial) for state in kept}

    def run(inputs: Mapping[str, Array]) -> list[Array]:
        feed = {leaf.name: leaf.real(torch.from_numpy(inputs[leaf.name])) for leaf in signature.inputs if leaf.name}
        outputs = interpreter(feed | variables)
        variables.update((state.input, outputs[state.output]) for state in kept)
        return [leaf.own(outputs[str(leaf.name)]).numpy() for leaf in signature.outputs]

    return run
