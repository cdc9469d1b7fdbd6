"""Run a graph's kernels in order, a few samples at a time, holding each value only until its last reader."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from requant.errors import DataError
from requant.ir import Graph, Node, Type
from requant.numerics.encoding import Array
from requant.targets.tosa.simulate.plain import run
from requant.targets.tosa.simulate.tuned import tune

if TYPE_CHECKING:
    from requant.targets.tosa.simulate.fuse import Expression

# Samples run together until the largest tensor has this many elements.
BATCH_ELEMENTS = 2**22
# NumPy computes about this many elements in the time that numba takes to load. Less work than that never loads it.
COMPILE_AFTER_ELEMENTS = 2**25
# A graph that runs once will probably run this often.
_LIKELY_SAMPLES = 8


class Simulator:
    """With `plain`, it uses only the kernels that mirror the specification."""

    def __init__(self, graph: Graph, *, plain: bool = False) -> None:
        self.graph, self.plain = graph, plain
        sizes = [int(node.type.size) for node in graph.nodes if not node.is_constant]
        self._batch = max(1, BATCH_ELEMENTS // max(sizes, default=1))
        self._elements_per_sample, self._elements_done = sum(sizes), 0

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Every array has an extra leading axis of independent samples. Inputs that nothing reads may be left out."""
        pieces: dict[str, list[Array]] = {name: [] for name in self.graph.outputs}
        for name, result in self.results(inputs):
            pieces[name].append(result)
        return {name: np.concatenate(results) for name, results in pieces.items()}

    def results(self, inputs: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """Each output as soon as it is known, for a few samples at a time."""
        read = {name: node for name, node in self.graph.inputs.items() if self.graph.uses(node)}
        arrays = {name: checked_input(inputs, name, node.type, sample_axes=1) for name, node in read.items()}
        counts = {len(array) for array in (arrays or inputs).values()} or {1}
        if len(counts) > 1:
            raise DataError(f"The inputs hold different numbers of samples: {sorted(counts)}.")
        (count,) = counts
        self._elements_done += count * self._elements_per_sample
        expected = max(self._elements_done, _LIKELY_SAMPLES * self._elements_per_sample)
        schedule = self._compiled if not self.plain and _should_compile(expected) else self._uncompiled
        for start in range(0, count, self._batch):
            batch = slice(start, min(start + self._batch, count))
            for name, result in schedule({name: array[batch] for name, array in arrays.items()}):
                node = self.graph.outputs[name]
                yield name, np.broadcast_to(np.asarray(result, node.dtype.numpy), (batch.stop - start, *node.shape))

    @cached_property
    def _uncompiled(self) -> _Schedule:
        return _Schedule(self.graph if self.plain else tune(self.graph, compiled=False), {})

    @cached_property
    def _compiled(self) -> _Schedule:
        from requant.targets.tosa.simulate.fuse import fuse

        graph = tune(self.graph, compiled=True)
        return _Schedule(graph, fuse(graph))


def checked_input(inputs: Mapping[str, Array], name: str, type: Type, sample_axes: int = 0) -> Array:
    """Integers of any width that fit `type`. TOSA's carry no sign, so those of its own width are taken as bits."""
    if name not in inputs:
        raise DataError(f"The program needs the input {name!r}, but got {', '.join(map(repr, inputs)) or 'none'}.")
    array = np.asarray(inputs[name])
    shaped = array.ndim == sample_axes + type.rank and array.shape[sample_axes:] == type.shape
    if not shaped or array.dtype.kind not in "iub":
        raise DataError(f"Input {name!r} must be {type}, but is {array.dtype}{list(array.shape[sample_axes:])}.")
    low, high = type.dtype.bounds
    if 8 * array.itemsize != type.dtype.bits and array.size and not low <= array.min() <= array.max() <= high:
        raise DataError(f"Input {name!r} must be {type}, but holds values from {array.min()} to {array.max()}.")
    return array.astype(type.dtype.numpy, copy=False)


def _should_compile(elements: int) -> bool:
    return elements >= COMPILE_AFTER_ELEMENTS or f"{__package__}.machine" in sys.modules


class _Schedule:
    def __init__(self, graph: Graph, expressions: Mapping[Node, Expression]) -> None:
        self._graph, self._expressions = graph, expressions
        self._constants = {node: node.data[None] for node in graph.nodes if node.is_constant}
        inner = {node for expression in expressions.values() for node in expression.nodes[:-1]}
        self._steps = {
            node: expressions[node].nodes if node in expressions else [node]
            for node in graph.operations
            if node not in inner
        }
        last_step = {step: step for step in self._steps}
        last_step |= {operand: step for step, nodes in self._steps.items() for node in nodes for operand in node.inputs}
        self._dead_after: dict[Node, list[Node]] = {step: [] for step in self._steps}
        for operand, step in last_step.items():
            self._dead_after[step].append(operand)
        self._names: dict[Node, list[str]] = {}
        for name, node in graph.outputs.items():
            self._names.setdefault(node, []).append(name)

    def __call__(self, inputs: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        values = self._constants | {self._graph.inputs[name]: array for name, array in inputs.items()}
        yield from ((name, values[node]) for name, node in self._graph.outputs.items() if not node.inputs)
        for step, nodes in self._steps.items():
            if step in self._expressions and (result := self._expressions[step](values)) is not None:
                values[step] = result
            else:
                for node in nodes:
                    values[node] = run(node, *(values[operand] for operand in node.inputs))
            yield from ((name, values[step]) for name in self._names.get(step, ()))
            for operand in self._dead_after[step]:
                values.pop(operand, None)
