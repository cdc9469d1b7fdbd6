"""What a file keeps between calls: variable tensors, and resource variables."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from requant.frontends import file
from requant.frontends.formulas.quantized import pinned
from requant.frontends.tflite.reader import Operator, Subgraph, Tensor
from requant.frontends.value import NoCounterpartError, Value, lift
from requant.ir import Builder, Type
from requant.ir.limits import check_shape
from requant.numerics.encoding import Encoding


def resource_key(handle: Operator) -> tuple[bytes, bytes]:
    """What the VAR_HANDLEs of one variable share."""
    return handle.options.get("Container") or b"", handle.options.get("SharedName") or b""


@dataclass(eq=False)
class Variable:
    name: str
    changes: bool  # Otherwise it is a constant, as a weight may be.
    initial: Value | None = None
    encoding: Encoding | None = None
    input: Value | None = None  # Once it is read before this call writes it.
    written: Value | None = None

    def read(self) -> Value:
        if self.written is not None:
            return self.written
        assert self.initial is not None
        if not self.changes:
            return self.initial
        if self.input is None:
            builder = self.initial.builder
            self.input = Value(builder, builder.input(self.name, Type(self.initial.shape, self.initial.dtype)))
        return pinned(self.input, self.encoding) if self.encoding else self.input

    def update(self, x: Value) -> Value:
        self.written = pinned(x, self.encoding) if self.encoding else x
        return self.written


class Variables:
    def __init__(self, builder: Builder, graphs: Sequence[Subgraph], taken: set[str]) -> None:
        """`taken` has the names of the model's inputs."""
        self._builder, self._taken = builder, taken
        self._all: dict[Hashable, Variable] = {}
        once = {x.options.get("InitSubgraphIndex") for x in graphs[0].operators if x.name == "CALL_ONCE"}
        operators = [x for index, graph in enumerate(graphs) if index not in once for x in graph.operators]
        passed = {tensor for x in operators if x.name != "READ_VARIABLE" for tensor in x.inputs}
        passed.update(tensor for graph in graphs for tensor in graph.outputs)
        self._changing = {resource_key(x) for x in operators if x.name == "VAR_HANDLE" and passed & {*x.outputs}}

    def tensor(self, tensor: Tensor) -> Variable:
        """It starts as zeros."""
        if tensor not in self._all:
            check_shape(f"The variable {tensor.name}", tensor.shape)
            zeros = lift(self._builder, torch.zeros(tensor.shape))
            self._all[tensor] = Variable(self._claim(tensor.name), True, zeros, tensor.encoding)
        return self._all[tensor]

    def resource(self, handle: Operator) -> Variable:
        if (key := resource_key(handle)) not in self._all:
            name = key[1].decode(errors="replace") or "variable"
            self._all[key] = Variable(self._claim(name), key in self._changing)
        return self._all[key]

    def writes(self) -> dict[Variable, Value]:
        return {variable: variable.written for variable in self._all.values() if variable.written}

    def start_from_written(self) -> None:
        """What the file's initializer wrote is how each variable starts."""
        for variable, value in self.writes().items():
            if not value.is_constant:
                raise NoCounterpartError(f"the first value of {variable.name} is not a constant")
            variable.initial, variable.encoding, variable.written = value, value.node.type.encoding, None

    def state(self) -> list[file.Variable]:
        """Those that a call reads before it writes them."""
        kept = []
        for variable in self._all.values():
            if (before := variable.input) is not None and variable.initial is not None:
                after = variable.read()
                if (after.node.type.size, after.dtype) != (before.node.type.size, before.dtype):
                    raise NoCounterpartError(f"{variable.name} is {before.node.type}, and becomes {after.node.type}")
                kept.append(file.Variable(before, after.reshape(*before.shape), variable.initial.node.values))
        return kept

    def _claim(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
