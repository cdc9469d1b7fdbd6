"""Run a float or quantized graph in PyTorch.

A quantized graph is emulated: each operator works on real numbers and its result is rounded to its encoding.
That predicts a program's error on any target, but it is no target's exact arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

import sympy
import torch
from torch import Tensor

from requant.errors import DataError
from requant.ir.graph import Graph, Input, Node, Op, Role, tensor_of
from requant.numerics.encoding import Encoding
from requant.reset import RESET, Reset

CPU = torch.device("cpu")

# One call's tensors, by name.
Feed = Mapping[str, Tensor]

# Sees each computed value before it is rounded. If it returns a tensor, that goes on instead, unrounded.
Observer = Callable[[Node, Tensor], Tensor | None]


def round_to(real: Tensor, encoding: Encoding) -> Tensor:
    """The nearest numbers that a per-tensor encoding holds."""
    low, high = encoding.codes.low - encoding.zero_point, encoding.codes.high - encoding.zero_point
    return (real / encoding.scale).round_().clamp_(low, high).mul_(encoding.scale)


class Interpreter:
    """Holds a value only until its last reader has run."""

    def __init__(self, graph: Graph, device: torch.device = CPU) -> None:
        self.graph, self._device = graph, device
        self._constants = {node: tensor_of(node).to(device) for node in graph.nodes if node.is_constant}
        # A convolution follows its weight's layout, and it and what reads it are a third faster with channels last.
        for weight in {node.inputs[1] for node in graph.operations if node.op.role is Role.WEIGHTED}:
            if weight.rank == 4 and weight.is_constant:
                self._constants[weight] = self._constants[weight].contiguous(memory_format=torch.channels_last)

    def __call__(self, feed: Feed, observe: Observer | None = None) -> dict[str, Tensor]:
        graph = self.graph.views[self.graph.entry_called_with(feed)]
        sizes = free_sizes(graph, feed)
        values = dict(self._constants)
        for node in graph.nodes:
            if node.is_constant:
                continue
            if isinstance(node.op, Input):
                value = feed[node.op.name].float() if node.is_real else feed[node.op.name]
            else:
                op = bound(node.op, sizes) if sizes else node.op
                try:
                    value = op.evaluate(*(values[operand] for operand in node.inputs))
                except (IndexError, RuntimeError) as error:
                    if all(x.is_real or x.is_constant for x in node.inputs):
                        raise
                    # Integers from a sample can be out of range, or a divisor of 0.
                    raise DataError(
                        f"A sample fails at {op.kind} in {node.source}: {error}. Correct it or leave it out."
                    ) from error
            if not node.inputs:
                value = value.to(self._device)
            if observe is not None and (replacement := observe(node, value)) is not None:
                value = replacement
            elif node.type.encoding is not None:
                value = round_to(value, node.type.encoding)
            values[node] = value
            for operand in node.inputs:
                if graph.readers[operand][-1] is node and operand not in graph.results:
                    values.pop(operand, None)
        return {name: values[node] for name, node in graph.outputs.items()}

    def stream(self, samples: Iterable[Feed | Reset], observe: Observer | None = None) -> Iterator[dict[str, Tensor]]:
        """The outputs for samples in time order, with state fed back from each to the next."""
        start = {state.input: torch.tensor(state.initial) for state in self.graph.state if state.initial is not None}
        carried = start
        for sample in samples:
            if sample is RESET:
                carried = start
                continue
            outputs = self({**sample, **carried}, observe)
            carried = carried | {x.input: outputs[x.output] for x in self.graph.state if x.output in outputs}
            yield outputs


def free_sizes(graph: Graph, feed: Feed) -> dict[sympy.Symbol, int]:
    free = {name: node for name, node in graph.inputs.items() if not node.type.static}
    pairs = (pair for name, node in free.items() for pair in zip(node.shape, feed[name].shape, strict=True))
    return {symbol: size for symbol, size in pairs if isinstance(symbol, sympy.Symbol)}


def bound(op: Op, sizes: Mapping[sympy.Symbol, int]) -> Op:
    """`op` with a number for each symbol in its attributes."""

    def bind(attribute: Any) -> Any:
        if type(attribute) is tuple:
            return tuple(map(bind, attribute))
        return int(attribute.xreplace(sizes)) if isinstance(attribute, sympy.Expr) else attribute

    return replace(op, **{field.name: bind(getattr(op, field.name)) for field in fields(op)})
