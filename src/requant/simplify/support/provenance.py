"""Where each element of a tensor comes from, through the operators that move elements or change each one alone.

The operators run on numbers that name elements, so no pattern of slices, joins and writes needs a rule of its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from requant import ops
from requant.ir import Constant, Convert, Graph, Node
from requant.ir.graph import tensor_of
from requant.numerics.encoding import Array

# An element's name is `origin * ORIGIN + index`, where the index counts its source's elements in their flat order.
ORIGIN = 1 << 32


class Origin(NamedTuple):
    source: Node
    steps: tuple[Node, ...] = ()  # The functions of one element that it has passed since.


class Provenance:
    """Follows `roots`. Any other tensor that joins them is a source too, and is not looked into."""

    def __init__(self, graph: Graph, roots: Iterable[Node]) -> None:
        self.origins: list[Origin] = []
        self._numbers: dict[Origin, int] = {}
        self.names = {root: self._own_names(root) for root in roots}  # For each node that holds some of their elements.
        for node in graph.operations:
            if self.names.keys().isdisjoint(operands := followed(node)):
                continue
            names = [self.of(x) for x in operands]
            if _is_unary(node):
                self.names[node] = self._stepped(names[0], node)
            elif isinstance(node.op, ops.Pad):
                self.names[node] = np.pad(names[0], node.op.amounts, constant_values=self.of(_fill(node, node.op)))
            else:
                given = dict(zip(operands, map(torch.from_numpy, names), strict=True))
                moved = node.op.evaluate(*(given[x] if x in given else tensor_of(x) for x in node.inputs))
                self.names[node] = moved.contiguous().numpy()

    def of(self, node: Node) -> Array:
        return self.names[node] if node in self.names else self._own_names(node)

    def origins_of(self, names: Array) -> dict[int, Origin]:
        return {number: self.origins[number] for number in np.unique(names // ORIGIN).tolist()}

    def before_last_step(self, names: Array) -> Array:
        return self._renamed(names, {n: Origin(x.source, x.steps[:-1]) for n, x in self.origins_of(names).items()})

    def _stepped(self, names: Array, step: Node) -> Array:
        origins = self.origins_of(names)
        return self._renamed(names, {n: Origin(x.source, (*x.steps, step)) for n, x in origins.items()})

    def _renamed(self, names: Array, origins: dict[int, Origin]) -> Array:
        numbers = np.zeros(len(self.origins), np.int64)
        numbers[list(origins)] = [self._number(origin) for origin in origins.values()]
        return np.asarray(numbers[names // ORIGIN] * ORIGIN + names % ORIGIN)

    def _own_names(self, node: Node) -> Array:
        return np.arange(first := self._number(Origin(node)) * ORIGIN, first + node.type.size).reshape(node.shape)

    def _number(self, origin: Origin) -> int:
        if origin not in self._numbers:
            self._numbers[origin] = len(self.origins)
            self.origins.append(origin)
        return self._numbers[origin]


def followed(node: Node) -> tuple[Node, ...]:
    """The operands whose elements `node` holds, at places that are known before it runs."""
    if not (node.is_real and all(x.type.static for x in node.inputs)):
        return ()
    match node.op:
        case ops.Slice() | ops.Concat() | ops.Reshape() | ops.Permute() | ops.Flip() | ops.Pad():
            return node.inputs
        case ops.Gather() | ops.GatherElements() if node.inputs[1].is_constant:
            return node.inputs[:1]
        case ops.Where() if node.inputs[0].is_constant:
            return node.inputs[1:]
    return node.inputs if _is_unary(node) else ()


def reaches(root: Node, node: Node) -> bool:
    """Whether `node` may hold elements of `root`. It costs nothing for each element."""
    seen, pending = {node}, [node]
    while pending:
        pending += (operands := set(followed(pending.pop())) - seen)
        seen |= operands
    return root in seen


def _fill(node: Node, pad: ops.Pad) -> Node:
    value, encoding = np.array([pad.value], np.float32), node.type.encoding
    return Node(Constant(encoding.quantize(value) if encoding else value), (), node.type.shaped([1]), node.name)


def _is_unary(node: Node) -> bool:
    return isinstance(node.op, Convert | ops.Pin | ops.Clamp | ops.Scale | ops.Table) and node.inputs[0].is_real
