"""The work in a graph, and how much an effort allows. It is counted and not timed, so that a compile repeats."""

from __future__ import annotations

import math

from requant.ir import Graph, Node, Role, Shape
from requant.ops import MatMul
from requant.options import Effort

_PRODUCTS = {"normal": 1 << 37, "thorough": 1 << 41}
_PER_OPERATION, _PER_ELEMENT = 1 << 21, 128  # What calling PyTorch, and a histogram, cost in products.
_MOST_FRAMES = 1024
_FREE_IN_PROGRAM, _FREE_IN_SAMPLE = 32, 16  # The size that is assumed for a free axis.


def elements(node: Node, free: int = _FREE_IN_PROGRAM) -> int:
    return _size(node.shape, free)


def multiplications(node: Node, free: int = _FREE_IN_PROGRAM) -> int:
    if isinstance(node.op, MatMul):
        return elements(node, free) * _size(node.inputs[0].shape[-1:], free)
    return elements(node, free) * node.inputs[1].data[0].size if node.op.role is Role.WEIGHTED else 0


def weight_count(node: Node) -> int:
    return node.inputs[1].data.size if node.op.role is Role.WEIGHTED else 0


def samples_within(graph: Graph, products: int) -> int:
    """How many samples take no more than this many multiplications."""
    return products // max(sum(map(multiplications, graph.operations)), 1)


def passes(graph: Graph, effort: Effort) -> int:
    """How many samples may be run through `graph` for one technique."""
    each = (multiplications(x, _FREE_IN_SAMPLE) + _PER_ELEMENT * elements(x, _FREE_IN_SAMPLE) for x in graph.operations)
    return _PRODUCTS[effort] // (_PER_OPERATION * (len(graph.operations) + 1) + sum(each))


def to_score(graph: Graph, samples: int, share: float = 1.0) -> int:
    """With state, errors add up from call to call. So more than `samples` are scored, as far as the work allows."""
    return max(samples, int(share * min(passes(graph, "normal"), _MOST_FRAMES))) if graph.state else samples


def _size(shape: Shape, free: int) -> int:
    return math.prod(size if isinstance(size, int) else free for size in shape)
