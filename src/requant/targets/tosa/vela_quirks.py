"""Rewrites of a TOSA graph that change no integer, and only keep Vela from wasting or losing work."""

from __future__ import annotations

from dataclasses import replace

from requant.ir import Builder, Graph, Node, Op, rewrite
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.lower.emitter import Emitter

_RANK = 4


def guard_outputs(graph: Graph, chip: Chip) -> Graph:
    """Copy an output that is also transposed: where Vela merges two transposes, it drops the tensor between them.

    MATMUL and the reductions count, since Vela transposes their operands itself. Copy also one that is reshaped to
    more than four axes while another operator reads it, which can crash Vela.
    """
    transposed = {
        _unshaped(operand)
        for node in graph.operations
        if isinstance(node.op, tosa.Transpose | tosa.MatMul | tosa.Reduce | tosa.ArgMax)
        for operand in node.inputs
    }
    shared = {node for node in graph.results if node.rank > _RANK and graph.uses(_unshaped(node)) > 1}
    exposed = [
        name
        for name, node in graph.outputs.items()
        if (_unshaped(node) in transposed or node in shared) and _unshaped(node).inputs
    ]
    if not exposed:
        return graph
    emit = Emitter(chip)
    made = emit.replay(graph, emit.copy)
    outputs = {name: made[node] for name, node in graph.outputs.items()}
    for name in exposed:
        x = _unshaped(outputs[name])
        emit.at(x.name, x.source)
        outputs[name] = emit.reshape(emit.copied(x), outputs[name].shape)
    return emit.finish(outputs, graph.state)


def _unshaped(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, tosa.Reshape) else node


def unify_ranks(graph: Graph) -> Graph:
    """Give tensors four axes, by leading ones.

    Vela copies a tensor that is reshaped while another operator reads it too, even from [tokens, features] to the
    [1, 1, tokens, features] of a convolution. With one rank throughout, most such reshapes are identities and vanish.
    """
    return rewrite(graph, _promoted)


def _promoted(builder: Builder, node: Node) -> Node | None:
    missing = _RANK - node.rank
    # A product has three axes, and its RESCALE must follow it directly.
    follows_product = isinstance(node.inputs[0].op, tosa.MatMul)
    op = _with_leading_axes(node.op, missing) if missing > 0 and not follows_product else None
    if op is None:
        return None
    count = 1 if isinstance(op, tosa.Table) else len(node.inputs)
    operands = [builder.add(tosa.Reshape((1,) * missing + x.shape), x) for x in node.inputs[:count]]
    return builder.add(tosa.Reshape(node.shape), builder.add(op, *operands, *node.inputs[count:]))


def _with_leading_axes(op: Op, count: int) -> Op | None:
    match op:
        case tosa.Rescale() | tosa.Clamp() | tosa.Table() | tosa.Unary() | tosa.Binary() | tosa.Mul():
            return op
        case tosa.Reduce() | tosa.Concat() | tosa.Reverse():
            return replace(op, axis=op.axis + count)
        case tosa.Transpose(order):
            return tosa.Transpose((*range(count), *(axis + count for axis in order)))
        case tosa.Slice(start, size):
            return tosa.Slice((0,) * count + start, (1,) * count + size)
        case tosa.Pad(amounts, value):
            return tosa.Pad(((0, 0),) * count + amounts, value)
        case tosa.Tile(multiples):
            return tosa.Tile((1,) * count + multiples)
    return None
