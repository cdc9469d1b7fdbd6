"""The logarithm of a spectrum shows its quietest bins, 60 dB and more below the loudest.

So the way from the transform to the logarithm keeps 16 bits, and so do the transform's weights: at 8 bits, each loud
bin leaks into all the others at about -50 dB.
"""

from __future__ import annotations

import math

from requant import ops
from requant.ir import Graph, Node, Role
from requant.ops.signs import is_nonnegative
from requant.simplify.chains.linear import summed_axes
from requant.simplify.chains.roots import compresses
from requant.simplify.chains.widths import split_weights, widen

_SQUARE = ops.Pointwise("pow", (2.0,))


def widen_spectra(graph: Graph) -> Graph:
    return widen(graph, _spectra(graph))


def split_transforms(graph: Graph) -> Graph:
    return split_weights(graph, {node for node in _spectra(graph) if _is_transform(node)})


def _spectra(graph: Graph) -> set[Node]:
    """Each logarithm of a magnitude, the steps between them, and the transform with its window."""
    after: set[Node] = set()  # Magnitudes, and what keeps their range.
    for node in graph.operations:
        if _is_magnitude(node) or (not after.isdisjoint(node.inputs) and _keeps_range(node)):
            after.add(node)
    chains: set[Node] = set()
    pending = [node for node in graph.operations if compresses(node.op) and node.inputs[0] in after]
    while pending:
        node = pending.pop()
        if node not in chains:
            chains.add(node)
            pending += (x for x in node.inputs if x in after or _leads_to_magnitude(x, node, after))
    return chains


def _leads_to_magnitude(x: Node, reader: Node, after: set[Node]) -> bool:
    if (reader in after and not _is_magnitude(reader)) or not x.is_real:
        return False
    frames = isinstance(x.op, ops.Move | ops.Scale | ops.ChannelAffine)
    windows = isinstance(x.op, ops.Mul) and any(operand.is_constant for operand in x.inputs)
    if isinstance(reader.op, ops.Conv | ops.Linear):
        return windows or isinstance(x.op, ops.ChannelAffine)
    return frames or windows or x.op == _SQUARE or _is_transform(x)


def _is_transform(node: Node) -> bool:
    return isinstance(node.op, ops.Conv | ops.Linear) and not is_nonnegative(node.inputs[1])


def _is_magnitude(node: Node) -> bool:
    """Of a complex number, or its square."""
    if isinstance(node.op, ops.Add):
        return all(_is_square(operand) for operand in node.inputs)
    if isinstance(node.op, ops.L2Norm) or (isinstance(node.op, ops.Sum | ops.Mean) and _is_square(node.inputs[0])):
        return bool(math.prod(node.inputs[0].shape[axis] for axis in node.op.axes) == 2)
    return False


def _is_square(node: Node) -> bool:
    while isinstance(node.op, ops.Reshape | ops.Permute | ops.Slice | ops.Scale):
        node = node.inputs[0]
    return node.op == _SQUARE


def _keeps_range(node: Node) -> bool:
    """Whether its small results come from small operands: nothing cancels in it."""
    match node.op:
        case ops.Pointwise("abs" | "pow" | "sqrt") | ops.Scale():
            return True
    constants = [x for x in node.inputs if x.is_constant]
    weighs = summed_axes(node, 0) is not None and len(constants) == len(node.inputs) - 1
    return node.op.role is Role.SELECTS or (weighs and all(map(is_nonnegative, constants)))
