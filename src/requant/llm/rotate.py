"""Rotate the residual stream, so that its few huge channels are spread over all of them.

An RMS norm commutes with a rotation. So the rotation goes into each table and layer that writes the stream, and its
inverse, with the norms' gains, into each layer that reads it (QuaRot, Ashkboos et al., 2024). A layer norm becomes an
RMS norm once the writers subtract their mean (SliceGPT, Ashkboos et al., 2024). A tied head gets weights of its own.

Limits. Only sums may act on the stream, and only linear layers on its norms. A norm after each branch rules it out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from requant.ir import Builder, Graph, Node, rewrite
from requant.llm.layout import TOKENS
from requant.numerics.encoding import Array
from requant.ops import Add, ChannelAffine, Gather, Linear, Normalize, Reshape, Scale


class UnsuitedError(Exception):
    """The graph lacks the structure that a rewrite needs, at this node."""

    def __init__(self, node: Node) -> None:
        super().__init__(f"{node.op.kind} in {node.source} is in its way")


def rotation(size: int) -> Array:
    """An orthogonal matrix whose entries are of nearly one size: Hadamard's, times Hartley's for an odd factor."""
    odd = size // (size & -size)
    angles = np.outer(np.arange(odd), np.arange(odd)) * (2 * np.pi / odd)
    matrix = np.cos(angles) + np.sin(angles)
    while len(matrix) < size:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    signs = np.random.RandomState(0).choice([-1, 1], size)
    return np.asarray(matrix * signs / np.sqrt(size), np.float32)


def product(left: Array, right: Array) -> Array:
    """`right` is a matrix. This runs on PyTorch's threads, which the user controls."""
    rows, columns = (torch.from_numpy(np.require(x, requirements=["C", "W"])) for x in (left, right.T))
    return Linear().evaluate(rows, columns, torch.zeros(len(columns))).numpy()


def with_weights(graph: Graph, layers: Mapping[str, tuple[Array, Array]]) -> Graph:
    """`layers` has a new weight and bias by node name."""

    def change(builder: Builder, node: Node) -> Node | None:
        new = layers.get(node.name)
        return new and builder.add(node.op, node.inputs[0], *map(builder.constant, new))

    return rewrite(graph, change)


def rotate_stream(graph: Graph) -> Graph:
    embedding = _embedding(graph)
    writers, norms = _stream(graph, embedding)
    readers, absorbed = _readers(graph, norms)
    turn = rotation(embedding.shape[-1])
    centred = {norm.op.centred for norm in norms if isinstance(norm.op, Normalize)}
    if len(centred) != 1:
        raise UnsuitedError(embedding)
    write = turn - turn.mean(1, keepdims=True) if centred.pop() else turn
    writing, plain = {node.name for node in writers}, {node.name for node in norms}

    def change(builder: Builder, node: Node) -> Node | None:
        if node.name in absorbed:
            return node.inputs[0]
        if node.name in plain and isinstance(node.op, Normalize):
            return builder.add(replace(node.op, centred=False), *node.inputs)
        if node.name in writing and isinstance(node.op, Gather):
            return builder.add(node.op, builder.constant(product(node.inputs[0].values, write.T)), node.inputs[1])
        if node.name not in writing and node.name not in readers:
            return None
        x, weight, bias = node.inputs[0], node.inputs[1].values, node.inputs[2].values
        if node.name in readers:
            gain, shift = readers[node.name]
            weight, bias = product(weight, (turn * gain).T), bias + product(shift, weight.T)
        if node.name in writing:
            weight, bias = product(write, weight), product(bias, write.T)
        return builder.add(node.op, x, builder.constant(weight), builder.constant(bias))

    return rewrite(graph, change)


def _embedding(graph: Graph) -> Node:
    node = graph.inputs[TOKENS]
    while not node.is_real and graph.readers[node]:
        node = graph.readers[node][0]
    return node


def _keeps_rows(node: Node) -> bool:
    if isinstance(node.op, Reshape):
        return bool(node.shape[-1] == node.inputs[0].shape[-1])
    return isinstance(node.op, Scale) and not node.op.offset


def _stream(graph: Graph, start: Node) -> tuple[list[Node], list[Node]]:
    """The nodes that write the stream, and the norms that read it."""
    writers, norms, pending, seen = [], [], [start], {start}
    while pending:
        node = pending.pop()
        neighbours: list[Node] = []
        if isinstance(node.op, Linear) or (node.op == Gather(0) and node.inputs[0].is_constant and node.rank == 2):
            writers.append(node)
        elif (isinstance(node.op, Add) or _keeps_rows(node)) and node not in graph.results:
            neighbours += node.inputs
        else:
            raise UnsuitedError(node)
        for reader in graph.readers[node]:
            if isinstance(reader.op, Normalize) and reader.op.axis == node.rank - 1:
                norms.append(reader)
            elif isinstance(reader.op, Linear | Gather):
                raise UnsuitedError(reader)
            else:
                neighbours.append(reader)
        pending += [x for x in dict.fromkeys(neighbours) if x not in seen]
        seen.update(neighbours)
    return writers, norms


def _readers(graph: Graph, norms: list[Node]) -> tuple[dict[str, tuple[Array, Array]], set[str]]:
    """The gain and shift between each layer and its norm, and the nodes that apply them."""
    readers, absorbed = {}, set()
    pending = [(norm, np.ones(norm.shape[-1], np.float32), np.zeros(norm.shape[-1], np.float32)) for norm in norms]
    while pending:
        node, gain, shift = pending.pop()
        for reader in graph.readers[node]:
            if isinstance(reader.op, Linear):
                readers[reader.name] = gain, shift
            elif reader.op == ChannelAffine(node.rank - 1):
                weight, bias = (operand.values for operand in reader.inputs[1:])
                absorbed.add(reader.name)
                pending.append((reader, gain * weight, shift * weight + bias))
            elif isinstance(reader.op, Scale):
                absorbed.add(reader.name)
                pending.append((reader, gain * reader.op.gain, shift * reader.op.gain + reader.op.offset))
            elif _keeps_rows(reader):
                pending.append((reader, gain, shift))
            else:
                raise UnsuitedError(reader)
    return readers, absorbed
