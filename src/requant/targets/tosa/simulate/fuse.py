"""Join elementwise operators into expressions for the stack machine.

An operator joins its reader if that is its only one and has its shape, so each expression is a tree and no element is
computed twice. The machine only reports that some result is undefined: the plain kernels then say which and why.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from requant.ir import Graph, Node
from requant.numerics.encoding import Array
from requant.targets.tosa import dialect
from requant.targets.tosa.dialect import I8, I16, I32
from requant.targets.tosa.simulate import machine
from requant.targets.tosa.simulate.machine import BLOCK, Code
from requant.targets.tosa.simulate.plain import CheckedMul
from requant.targets.tosa.simulate.threads import in_parallel

# A code and its numbers. A node or an array among them stands for that tensor.
Instruction = tuple[Code, *tuple[int | Node | Array, ...]]

_STACK_CHANGE = {Code.LOAD: 1, Code.SCALE_EACH: -2} | {code: -1 for code in Code if code >= Code.ADD}


class Expression:
    """The value of the last of `nodes`, from `operands`."""

    def __init__(self, nodes: list[Node], instructions: list[Instruction]) -> None:
        self.nodes = nodes
        self._tensors: list[tuple[Node | Array, bool]] = []  # Each with whether it broadcasts against the result.
        self._program = np.zeros((len(instructions), 5), np.int64)
        for row, (code, *numbers) in zip(self._program, instructions, strict=True):
            if numbers and isinstance(numbers[0], Node | np.ndarray):
                self._tensors.append((numbers[0], code is Code.LOAD))
                numbers = [len(self._tensors) - 1]
            row[: 1 + len(numbers)] = code, *numbers
        self._depth = int(np.cumsum([_STACK_CHANGE.get(code, 0) for code, *_ in instructions]).max())

    def __call__(self, values: dict[Node, Array]) -> Array | None:
        """None if the result is undefined."""
        arrays = [values[tensor] if isinstance(tensor, Node) else tensor for tensor, _ in self._tensors]
        result = np.empty((max(map(len, arrays)), *self.nodes[-1].shape), self.nodes[-1].dtype.numpy)
        views = [
            _View.broadcast(array, result.shape) if broadcasts else _View(array)
            for array, (_, broadcasts) in zip(arrays, self._tensors, strict=True)
        ]
        tensors = np.array([view.row for view in (*views, _View(result))], np.int64)
        loop = partial(machine.evaluate, self._program, tensors, self._depth)
        return result if all(in_parallel(loop, result.size, result.size * len(self._program))) else None


@dataclass(frozen=True)
class _View:
    """A contiguous array, each element of which is read `repeat` times, over and over."""

    array: Array
    repeat: int = 1

    @classmethod
    def broadcast(cls, array: Array, shape: tuple[int, ...]) -> _View:
        own = [axis for axis, size in enumerate(array.shape) if size > 1]
        if not own:
            return cls(np.ascontiguousarray(array), math.prod(shape))
        first, last = own[0], own[-1] + 1
        if array.shape[first:last] != shape[first:last]:
            array = np.broadcast_to(array, (*array.shape[:first], *shape[first:last], *array.shape[last:]))
        repeat = math.prod(shape[last:])
        if repeat == 1 and array.size < BLOCK // 4:  # Short runs are slow to load.
            array = np.tile(array.reshape(-1), BLOCK // array.size)
        return cls(np.ascontiguousarray(array), repeat)

    @property
    def row(self) -> tuple[int, int, int, int]:
        return self.array.ctypes.data, self.array.itemsize, self.repeat, self.array.size


def fuse(graph: Graph) -> dict[Node, Expression]:
    """The expressions, by their last nodes."""
    trees: dict[Node, tuple[list[Node], list[Instruction]]] = {}
    for node in graph.operations:
        if (own := _instructions(node)) is None:
            continue
        nodes: list[Node] = []
        instructions: list[Instruction] = []
        for operand in node.inputs[:1] if isinstance(node.op, dialect.Table) else node.inputs:
            joins = operand in trees and graph.uses(operand) == 1 and operand.shape == node.shape
            more_nodes, more_instructions = trees.pop(operand) if joins else ([], [(Code.LOAD, operand)])
            nodes += more_nodes
            instructions += more_instructions
        if isinstance(node.op, dialect.Clamp) and nodes and _saturates(nodes[-1]):
            instructions.pop()  # The narrower bounds do the work of both.
        trees[node] = [*nodes, node], instructions + own
    return {node: Expression(*tree) for node, tree in trees.items()}


def _saturates(node: Node) -> bool:
    return isinstance(node.op, dialect.Rescale) and node.dtype is not I32


def _instructions(node: Node) -> list[Instruction] | None:
    """What turns the operands on the stack into the node's value, if the machine can."""
    match node.op:
        case dialect.Rescale(input_unsigned=False, output_unsigned=False) as op:
            if min(op.multipliers) < 0 or not 2 <= min(op.shifts) <= max(op.shifts) <= 62:
                return None
            clamp: list[Instruction] = [(Code.CLAMP, *op.dtype.bounds)] if _saturates(node) else []
            if len(op.multipliers) == 1 and op.scale32 and not op.double_round:
                return [(Code.SCALE, op.input_zp, op.multipliers[0], op.shifts[0], op.output_zp), *clamp]
            multipliers, shifts = (
                np.array(each, np.int32, ndmin=node.rank + 1) for each in (op.multipliers, op.shifts)
            )
            scale = Code.SCALE_EACH, op.input_zp, op.scale32, op.double_round, op.output_zp
            return [(Code.LOAD, multipliers), (Code.LOAD, shifts), scale, *clamp]
        case dialect.Clamp(low, high):
            return [(Code.CLAMP, low, high)]
        case dialect.Table() if node.inputs[1].is_constant:
            entries = np.ascontiguousarray(node.inputs[1].data)[None]
            steps = np.diff(entries.astype(np.int32))
            if I16.bounds[0] <= steps.min() and steps.max() <= I16.bounds[1]:
                return [(Code.TABLE8 if node.dtype is I8 else Code.TABLE16, entries)]
        case dialect.Binary("ADD" | "SUB" | "MAXIMUM" | "MINIMUM" as name):
            return [(Code[name], node.dtype.bits)]
        case CheckedMul():  # A sum checks its range.
            return [(Code.MUL, 0), (Code.LOAD, np.zeros((1,) * (node.rank + 1), np.int32)), (Code.ADD, 32)]
        case dialect.Mul(shift) if 0 <= shift <= 63:
            wraps = not shift and node.inputs[0].dtype is node.dtype is I32
            return [(Code.MUL, shift), (Code.WRAP, 32)] if wraps else [(Code.MUL, shift)]
    return None
