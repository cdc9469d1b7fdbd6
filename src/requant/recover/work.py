"""How much an effort allows, counted in products so that the same inputs always give the same program."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from requant.ir import Graph, Role, Shape
from requant.ir.evaluate import Feed
from requant.ops import MatMul
from requant.recover.candidate import Effort
from requant.reset import RESET, Reset

_PRODUCTS = {"normal": 1 << 37, "thorough": 1 << 41}
_PER_OPERATION, _PER_ELEMENT = 1 << 21, 128  # What calling PyTorch, and a histogram, cost in products.
_FREE_AXIS = 16


def passes(graph: Graph, effort: Effort) -> int:
    """How many samples may be run through `graph` for one technique."""
    products = _PER_OPERATION
    for node in graph.operations:
        depth = _size(node.inputs[1].shape[1:]) if node.op.role is Role.WEIGHTED else 0
        depth += _size(node.inputs[0].shape[-1:]) if isinstance(node.op, MatMul) else 0
        products += _PER_OPERATION + _size(node.shape) * (depth + _PER_ELEMENT)
    return _PRODUCTS[effort] // products


def count(samples: Iterable[Feed | Reset]) -> int:
    return sum(sample is not RESET for sample in samples)


@dataclass(frozen=True)
class Subset:
    """`most` samples, spread evenly over the first `among`."""

    samples: Iterable[Feed | Reset]
    most: int
    among: int

    @classmethod
    def of(cls, samples: Iterable[Feed | Reset], most: int, graph: Graph) -> Subset:
        """Data is often sorted by class, so they come from all of it. With state, none may be skipped."""
        return cls(samples, most, most if graph.state else max(count(samples), most))

    def __iter__(self) -> Iterator[Feed | Reset]:
        index = 0
        for sample in self.samples:
            if index == self.among:
                return
            if sample is RESET or index * self.most % self.among < self.most:
                yield sample
            index += sample is not RESET


def _size(shape: Shape) -> int:
    return math.prod(size if isinstance(size, int) else _FREE_AXIS for size in shape)
