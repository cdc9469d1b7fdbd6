"""Keep masks out of every range: whatever reads a masked value reads its finite part and a boolean instead.

Limits. A mask is taken to outweigh every score. A row with nothing kept gives what PyTorch gives if the mask differs
between rows; under a mask on the keys alone, such a row is an empty sample, and its softmax is zero. The maximum of
such a row is its lowest element.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from requant import ops
from requant.ir import Builder, Graph, Input, Node
from requant.simplify.folding.broadcast import widened
from requant.simplify.masking.masked import SMALLEST_PENALTY, Confidence, Masked, MaskFinder
from requant.simplify.support.edit import MASK_THRESHOLD, scalar

# This far below a row's lowest score, a place has a weight of 2e-9 at most.
_NEGLIGIBLE_SCORE = 20.0
# The least room between the lowest bias in a mask input and the bound that stands for "masked".
_SMALLEST_MARGIN = 8.0


def split_masks(graph: Graph) -> Graph:
    builder = Builder(graph.stage)
    finder = MaskFinder(builder)
    changed = False

    def visit(node: Node, inputs: list[Node]) -> Node:
        nonlocal changed
        for old, new in zip(node.inputs, inputs, strict=True):
            if isinstance(old.op, ops.Reduce) and old in finder.masks:
                finder.masks[old] = replace(finder.masks[old], finite=new)  # It got its name after it was recorded.
        if any(x in finder.masks for x in node.inputs) and (unmasked := _unmasked(finder, node, inputs)) is not None:
            changed = True
            return unmasked
        finder.visit(node, inputs)
        return builder.copy(node, inputs)

    result = builder.transform(graph, visit)
    return result if changed else graph


def _unmasked(finder: MaskFinder, node: Node, inputs: list[Node]) -> Node | None:
    builder, op = finder.builder, node.op
    if isinstance(op, ops.Compare | ops.Clamp | ops.Pointwise):
        return _saturated(finder, node, inputs)
    x = finder.masks.get(node.inputs[0])
    if x is None or not isinstance(op, ops.Softmax | ops.LogSoftmax | ops.Amax | ops.Amin | ops.Argmax):
        return None
    if (x.level > 0) != isinstance(op, ops.Amin) or (x.finite.is_constant and x.confidence is not Confidence.ANY):
        return None
    finite = widened(builder, x.finite, inputs[0])
    if isinstance(op, ops.Softmax):
        return _softmax(finder, op, replace(x, finite=finite), inputs[1:])
    if x.confidence < Confidence.MAXIMUM:
        return None
    axes = op.axes if isinstance(op, ops.Reduce) else (op.axis,)
    margin = _NEGLIGIBLE_SCORE if isinstance(op, ops.LogSoftmax) else float(isinstance(op, ops.Argmax))
    loser = builder.add(ops.Scale(1, -margin), builder.add(ops.Amax(axes) if x.level > 0 else ops.Amin(axes), finite))
    if isinstance(op, ops.LogSoftmax):
        result = builder.add(op, builder.add(ops.Where(), x.keep, finite, loser))
        # The mask is still in the result, for a later round to take out of whatever reads it.
        return builder.add(ops.Where(), x.keep, result, finder.filled(x.level, node.rank))
    anything = builder.add(ops.Amax(axes), x.keep)
    result = builder.add(op, builder.add(ops.Where(), x.keep, finite, loser))
    if result.is_real:
        finder.masks[node] = replace(x, finite=result, keep=anything)
    return result


def _softmax(finder: MaskFinder, op: ops.Softmax, x: Masked, given: list[Node]) -> Node:
    add, finite, keep = finder.builder.add, x.finite, x.keep
    if given:
        keep = add(ops.Minimum(), keep, *given)
    if math.isfinite(x.level) and (keep.is_constant or _differs_between_rows(keep, op.axis)):
        # A finite mask on a whole row cancels out, and may wipe out the row's scores.
        anything = add(ops.Amax((op.axis,)), keep)
        keep = add(ops.Maximum(), keep, add(ops.Not(), anything))
        keep = add(ops.Minimum(), keep, *given) if given else keep
        if x.flat:
            finite = add(ops.Where(), anything, finite, finder.filled(0.0, finite.rank))
    return add(op, finite, keep)


def _differs_between_rows(keep: Node, axis: int) -> bool:
    """Whether it varies along an axis other than the batch and `axis`, once repeats are discounted."""
    rows = {index for index, size in enumerate(keep.shape) if index not in (0, axis) and size != 1}
    pending, seen = [(keep, frozenset(rows))], set()
    while pending:
        node, axes = entry = pending.pop()
        axes = frozenset(index for index in axes if node.shape[index] != 1)
        if not axes or entry in seen or scalar(node) is not None:
            continue
        seen.add(entry)
        if not isinstance(node.op, ops.Elementwise | ops.Expand | ops.Slice):
            return True
        pending += [(x, axes) for x in node.inputs]
    return False


def _saturated(finder: MaskFinder, node: Node, inputs: list[Node]) -> Node | None:
    """A function that has levelled off at the mask, such as exp, or a comparison with a number."""
    index = next(index for index, x in enumerate(node.inputs) if x in finder.masks)
    x, numbers = finder.masks[node.inputs[index]], [scalar(operand) for operand in inputs]
    if x.confidence is not Confidence.ANY or numbers.count(None) != 1 or numbers[index] is not None:
        return None
    levels = torch.tensor([x.level, x.level / 2])
    there, halfway = node.op.evaluate(*(levels if n is None else torch.tensor(n) for n in numbers)).tolist()
    if node.is_real and not (there == halfway and abs(there) < MASK_THRESHOLD):
        return None
    builder = finder.builder
    kept = builder.add(node.op, *inputs[:index], x.finite, *inputs[index + 1 :])
    return widened(builder, builder.add(ops.Where(), x.keep, kept, finder.filled(there, node.rank)), node)


def mask_input_candidates(graph: Graph) -> set[str]:
    """The float inputs that do nothing but add to the operand of a Softmax. Only these may hold -inf."""
    additive: set[Node] = set()

    def adds(node: Node, reader: Node) -> bool:
        match reader.op:
            case ops.Softmax():
                return True
            case ops.Scale(gain):
                passes = 0 < gain < SMALLEST_PENALTY
            case ops.Clamp(low):
                passes = low <= -MASK_THRESHOLD
            case ops.Sub():
                passes = reader.inputs[1] is not node
            case _:
                passes = isinstance(reader.op, ops.Move | ops.Add | ops.Where)
        return passes and reader in additive

    for node in reversed(graph.nodes):
        if node.is_real and node not in graph.results:
            readers = [reader for reader in graph.readers[node] if not _tests_for_mask(reader)]
            if readers and all(adds(node, reader) for reader in readers):
                additive.add(node)
    carried = {state.input for state in graph.state}
    return {name for name, node in graph.inputs.items() if node in additive and name not in carried}


def _tests_for_mask(node: Node) -> bool:
    return isinstance(node.op, ops.Compare) and any((scalar(x) or 0) <= -MASK_THRESHOLD for x in node.inputs)


def clamp_mask_inputs(graph: Graph, ranges: Mapping[str, tuple[float, float, float]]) -> Graph:
    """Read each input that holds a mask through a Clamp, and write its mask so that `split_masks` finds it."""
    masks = {name: ends for name, ends in ranges.items() if ends[0] <= -MASK_THRESHOLD}
    masks = {name: masks[name] for name in mask_input_candidates(graph) & masks.keys()}
    if not masks:
        return graph
    builder = Builder(graph.stage)

    def visit(node: Node, inputs: list[Node]) -> Node:
        x = builder.copy(node, inputs)
        if not isinstance(node.op, Input) or node.op.name not in masks:
            return x

        def number(value: float) -> Node:
            return builder.constant(np.full((1,) * x.rank, value, np.float32))

        level, low, high = masks[node.op.name]
        low, high = (low, high) if -MASK_THRESHOLD < low <= high else (0.0, 0.0)
        biased = bool(low or high)
        margin = max(high - low, _SMALLEST_MARGIN) if biased else SMALLEST_PENALTY
        bounded = builder.add(ops.Clamp(low - margin), x)
        keep = builder.add(ops.Compare("gt"), bounded, number(low - 0.75 * margin))
        masked = builder.add(ops.Where(), keep, bounded if biased else number(0), number(level))
        builder.at(node.name, node.source)  # The input keeps its name.
        return masked

    return builder.transform(graph, visit)
