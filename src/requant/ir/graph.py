"""Graphs of single-result nodes. A node is both an operation and the value that it gives."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import ClassVar, Protocol, TypeAlias, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from requant.ir.types import DType, Shape, Type
from requant.numerics.encoding import Array, Encoding

# By the operand's position, its axis that one axis of a result comes from. None if the operator mixes that axis.
AxisMap: TypeAlias = Mapping[int, int] | None

MAIN = "main"  # The entry of a program that has only one.

_TAG = re.compile(r"@(\w+)(?=(?:\.\w+)*$)")  # Passes add suffixes after it.
_Item = TypeVar("_Item")


class Stage(Enum):
    FLOAT = auto()  # No encodings, except on constants that arrived quantized.
    QUANTIZED = auto()  # The same operators with encodings, and Convert between them.
    INTEGER = auto()  # A target's own operators on plain integers.


class Role(Enum):
    """An operator's quantization rule."""

    COMPUTES = auto()  # Its result has a range of its own.
    WEIGHTED = auto()  # The same, and it reads (input, weight, bias) with output channels on the weight's axis 0.
    SELECTS = auto()  # It commutes with rounding and saturation: real operands and result share one encoding.


class NodeFactory(Protocol):
    """What `Op.fold` needs of a Builder."""

    def add(self, op: Op, *inputs: Node) -> Node: ...

    def constant(self, data: ArrayLike, *, dtype: DType | None = None) -> Node: ...


@dataclass(frozen=True)
class Op:
    """An operator. One that adds attributes is a frozen dataclass too.

    Axes are never negative, and elementwise operands have one rank.
    """

    role: ClassVar[Role] = Role.COMPUTES
    stages: ClassVar[tuple[Stage, ...]] = (Stage.FLOAT, Stage.QUANTIZED)

    @property
    def kind(self) -> str:
        """The operator's name in messages and reports."""
        return type(self).__name__

    def infer(self, *operands: Type) -> Type:
        """The result's shape and dtype. Raises TypeError for operands that the operator does not take."""
        raise NotImplementedError

    def evaluate(self, *operands: Tensor) -> Tensor:
        """The meaning, on real numbers. It never writes to an operand."""
        raise NotImplementedError

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        """The operand axes that `axis` of the result comes from, or None if the operator mixes its indices.

        Selecting indices of a mapped axis gives the same as selecting them from those operand axes, but for any that
        broadcast, and applying `resized` of the operator. The other operands are read whole.
        """
        return None

    def resized(self, shape: Shape) -> Op:
        """The operator for a result of `shape`, where it holds its result's shape."""
        return self

    def transposed(self, order: tuple[int, ...]) -> Op | None:
        """The operator that does the same once operands and result are all permuted by `order`."""
        return None

    def fold(self, builder: NodeFactory, *operands: Node) -> Node | None:
        """A cheaper node that is exactly equal, such as the operand of an identity."""
        return None


@dataclass(frozen=True)
class Source:
    """Where the user wrote an operation."""

    module: str = ""  # As `named_modules` names it, or the name of a file's node.
    line: str = ""  # "model.py:12", or that node's operator.
    noun: str = "module"
    # A step of a chain that needs 16 bits at any precision. Whatever implements or replaces the step inherits this.
    wide: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        module = f"{self.noun} {self.module}" if self.module else "the model's forward"
        return f"{module} ({self.line})" if self.line else module


def lineage(module: str) -> list[str]:
    """The paths from a child of the model down to `module`."""
    names = module.split(".") if module else []
    return [".".join(names[: depth + 1]) for depth in range(len(names))]


def owner(name: str, known: Container[str]) -> str:
    """Of the `known` nodes, the one that a later node serves: a builder names it with suffixes."""
    while name not in known and "." in name:
        name = name.rpartition(".")[0]
    return name


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Its name is unique in its graph, and passes to the node that replaces it."""

    op: Op
    inputs: tuple[Node, ...]
    type: Type
    name: str
    source: Source = Source()
    origin: str = ""  # The captured value that it holds, up to a factor on each channel.

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def is_real(self) -> bool:
        return self.type.dtype is DType.FLOAT

    @property
    def is_constant(self) -> bool:
        return isinstance(self.op, Constant)

    @property
    def encoding(self) -> Encoding:
        """The encoding of a quantized value."""
        if self.type.encoding is None:
            raise TypeError(f"{self!r} is not quantized")
        return self.type.encoding

    @property
    def data(self) -> Array:
        """A constant's elements as they are stored: codes, if it has an encoding."""
        if not isinstance(self.op, Constant):
            raise TypeError(f"{self!r} is not a constant")
        return self.op.data

    @property
    def values(self) -> Array:
        """The numbers that a constant stands for."""
        return self.type.encoding.dequantize(self.data) if self.type.encoding else self.data

    def operand_axes(self, axis: int) -> AxisMap:
        """The operator's `axis_map`, without the operands that broadcast along `axis`."""
        if (axes := self.op.axis_map(axis, *(x.type for x in self.inputs))) is None:
            return None
        return {index: at for index, at in axes.items() if self.inputs[index].shape[at] == self.shape[axis]}

    def result_axis(self, axis: int, operand: int = 0) -> int | None:
        """Where `axis` of an operand lies in the result, if the operator keeps its indices apart."""
        return next((at for at in range(self.rank) if (self.operand_axes(at) or {}).get(operand) == axis), None)

    def __repr__(self) -> str:
        return f"%{self.name} = {self.op.kind}: {self.type}"


def tensor_of(constant: Node) -> Tensor:
    values = constant.values
    return torch.from_numpy(values if values.flags.writeable and min(values.strides, default=0) >= 0 else values.copy())


@dataclass(frozen=True)
class Input(Op):
    stages = tuple(Stage)
    name: str


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """Its array is shared with the user's model and between graphs: never write to it."""

    stages = tuple(Stage)
    data: Array

    __eq__ = object.__eq__
    __hash__ = object.__hash__


@dataclass(frozen=True)
class Convert(Op):
    """Quantize, dequantize or requantize: the types of operand and result say which."""

    stages = (Stage.QUANTIZED,)

    def infer(self, *operands: Type) -> Type:
        return operands[0]

    def evaluate(self, *operands: Tensor) -> Tensor:
        return operands[0]

    def axis_map(self, axis: int, *operands: Type) -> AxisMap:
        return {0: axis}

    def transposed(self, order: tuple[int, ...]) -> Op:
        return self


@dataclass(frozen=True, eq=False)
class State:
    """An output that becomes an input of the next call.

    `initial` starts a buffer that the model mutates. It is None where the caller passes the state.
    """

    input: str
    output: str
    initial: Array | None = None


def tagged(name: str, entry: str) -> str:
    return f"{name}@{entry}"


@dataclass(frozen=True, eq=False)
class Graph:
    """`nodes` holds the inputs and every node that an output needs, operands first.

    With `entries`, a call runs one of them. Each has its own inputs and outputs, whose names are tagged: `x@short`.
    They share the constants and the inputs that are state, and any of them may have a State that writes one.
    """

    stage: Stage
    nodes: tuple[Node, ...] = field(repr=False)
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    state: tuple[State, ...] = ()
    entries: Mapping[str, str] = field(default_factory=dict)  # The model's method that each one calls.

    @cached_property
    def readers(self) -> Mapping[Node, list[Node]]:
        """The nodes that read each node, once for each time they do."""
        readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.inputs:
                readers[operand].append(node)
        return readers

    @cached_property
    def results(self) -> frozenset[Node]:
        return frozenset(self.outputs.values())

    @cached_property
    def operations(self) -> tuple[Node, ...]:
        """Every node but the inputs and constants."""
        return tuple(node for node in self.nodes if not isinstance(node.op, Input | Constant))

    @cached_property
    def layers_by_weight(self) -> Mapping[Node, list[Node]]:
        """The layers that read each matrix or kernel as their weight. To stay shared, it must change alike for all."""
        layers: dict[Node, list[Node]] = {}
        for node in self.operations:
            if node.op.role is Role.WEIGHTED and node.inputs[1].rank > 1:
                layers.setdefault(node.inputs[1], []).append(node)
        return layers

    def uses(self, node: Node) -> int:
        return len(self.readers[node]) + (node in self.results)

    def entry_of(self, name: str) -> str | None:
        """The entry whose tag a name has."""
        found = _TAG.search(name) if self.entries else None
        return found[1] if found and found[1] in self.entries else None

    def untagged(self, name: str) -> str:
        return _TAG.sub("", name) if self.entry_of(name) else name

    def tag(self, tensors: Mapping[str, _Item], entry: str) -> dict[str, _Item]:
        """An entry's inputs or outputs, by this graph's names for them."""
        shared = self.inputs if self.entries else tensors
        return {name if name in shared else tagged(name, entry): x for name, x in tensors.items()}

    def untag(self, tensors: Mapping[str, _Item]) -> dict[str, _Item]:
        return {self.untagged(name): x for name, x in tensors.items()}

    def entry_called_with(self, inputs: Iterable[str]) -> str:
        return next(filter(None, map(self.entry_of, inputs))) if self.entries else MAIN

    @cached_property
    def views(self) -> Mapping[str, Graph]:
        """What a call of each entry runs, with the same nodes and names."""
        return {entry: self._view(entry) for entry in self.entries} or {MAIN: self}

    def _view(self, entry: str) -> Graph:
        state = tuple(pair for pair in self.state if self.entry_of(pair.output) == entry)
        live = {node for name, node in (*self.inputs.items(), *self.outputs.items()) if self.entry_of(name) == entry}
        live.update(self.inputs[pair.input] for pair in state)
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.inputs)
        inputs = {name: node for name, node in self.inputs.items() if node in live}
        outputs = {name: x for name, x in self.outputs.items() if x in live and self.entry_of(name) in (entry, None)}
        return Graph(self.stage, tuple(node for node in self.nodes if node in live), inputs, outputs, state)
