"""Find the values that hold a mask, and take each apart into a finite tensor and a boolean one.

One forward walk builds both parts beside the graph's own nodes. Nothing reads them unless masks.py does, so the builder
drops the rest. Parts are built naively, and the rules of logic.py and broadcast.py shrink them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import torch

from requant import ops
from requant.ir import Builder, DType, Input, Node
from requant.simplify.folding.broadcast import widened
from requant.simplify.support.axes import compact
from requant.simplify.support.edit import MASK_THRESHOLD, is_plain, scalar

# Added to a score, this leaves it no weight in a softmax. Windowed attention masks with -100.
SMALLEST_PENALTY = 64.0
# In place of a score, a mask must be further out, because the scores may be far from zero.
_SMALLEST_FILL = 1000.0
# Float32 forgets a score that is added to this.
_ABSORBING = 1e8


class Confidence(IntEnum):
    """The readers for which a value is surely a mask, and not just a large number. Each includes those before it."""

    SOFTMAX = 0
    MAXIMUM = 1
    ANY = 2

    @classmethod
    def of_penalty(cls, level: float) -> Confidence:
        return cls((abs(level) >= MASK_THRESHOLD) + (abs(level) >= _ABSORBING))


@dataclass(frozen=True)
class Masked:
    """`finite` where `keep`. Elsewhere `level`, plus `finite` unless `flat`. Both parts broadcast against the value."""

    finite: Node
    keep: Node
    level: float
    flat: bool
    confidence: Confidence


@dataclass(frozen=True)
class Choice:
    """One of two numbers. If `assumed`, that holds only if an integer or float input is 0 or 1."""

    condition: Node
    if_true: float
    if_false: float
    assumed: bool = False


class MaskFinder:
    """Its tables are keyed by the old graph's nodes, and hold nodes of `builder`."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.masks: dict[Node, Masked] = {}
        self._choices: dict[Node, Choice] = {}

    def visit(self, node: Node, inputs: list[Node]) -> None:
        if not node.is_real or not inputs:
            return
        if (choice := self._choice(node, inputs)) is not None:
            self._choices[node] = choice
            masked = self._of_choice(choice)
        else:
            masked = self._derive(node, inputs)
        if masked is not None and abs(masked.level) >= SMALLEST_PENALTY:
            self.masks[node] = masked

    def filled(self, value: float | bool, rank: int) -> Node:
        return self.builder.constant(np.full((1,) * rank, value))

    def _choice_of(self, old: Node, new: Node) -> Choice | None:
        if isinstance(old.op, Input) and old.is_real:
            return Choice(self.builder.add(ops.Compare("gt"), new, self.filled(0.5, new.rank)), 1, 0, assumed=True)
        if is_plain(old) and old.is_real and old.data.flat[0] in (0, 1) and np.isin(old.data, (0, 1)).all():
            return Choice(self.builder.constant(old.data == 1), 1, 0)
        return self._choices.get(old)

    def _choice(self, node: Node, inputs: list[Node]) -> Choice | None:
        add, op = self.builder.add, node.op
        if isinstance(op, ops.Cast):
            return Choice(add(ops.Cast(DType.BOOL), inputs[0]), 1, 0, assumed=inputs[0].dtype is not DType.BOOL)
        if isinstance(op, ops.Where):
            first, second = map(scalar, inputs[1:])
            return None if first is None or second is None else Choice(inputs[0], first, second)
        passes = isinstance(op, ops.Move | ops.Scale | ops.Mul | ops.Minimum | ops.Maximum)
        if isinstance(op, ops.Concat | ops.Pad) or not (passes or op == ops.Pointwise("log")):
            return None
        if (x := self._choice_of(node.inputs[0], inputs[0])) is None:
            return None
        if isinstance(op, ops.Move):
            return replace(x, condition=add(op, widened(self.builder, x.condition, inputs[0]), *inputs[1:]))
        if len(inputs) == 1:
            if_true, if_false = op.evaluate(torch.tensor([x.if_true, x.if_false], dtype=torch.float32)).tolist()
            return replace(x, if_true=if_true, if_false=if_false)
        y = self._choice_of(node.inputs[1], inputs[1])
        if y is None or (left := self._is_one(x)) is None or (right := self._is_one(y)) is None:
            return None
        return Choice(add(ops.Minimum() if isinstance(op, ops.Mul) else op, left, right), 1, 0, x.assumed or y.assumed)

    def _is_one(self, choice: Choice) -> Node | None:
        if {choice.if_true, choice.if_false} != {0, 1}:
            return None
        return choice.condition if choice.if_true else self.builder.add(ops.Not(), choice.condition)

    def _of_choice(self, choice: Choice) -> Masked | None:
        finite, level = sorted((choice.if_true, choice.if_false), key=abs)
        if not (abs(finite) < SMALLEST_PENALTY <= abs(level - finite)):
            return None
        confidence, keep = Confidence.of_penalty(level), choice.condition
        if choice.assumed:
            if confidence is Confidence.SOFTMAX or finite:
                return None
            # (1 - x) * 10,000 is a mask. x * 10,000 may well be a change of units.
            likely = confidence is Confidence.ANY or level == choice.if_false
            confidence = Confidence.MAXIMUM if likely else Confidence.SOFTMAX
        if level == choice.if_true:
            keep = self.builder.add(ops.Not(), keep)
        return Masked(self.filled(finite, keep.rank), keep, level, abs(level) >= _ABSORBING, confidence)

    def _of_constant(self, constant: Node) -> Masked | None:
        if not (is_plain(constant) and constant.is_real):
            return None
        low, high = float(constant.data.min()), float(constant.data.max())
        if not max(-low, high) >= SMALLEST_PENALTY:
            return None
        sign = -1 if -low > high else 1
        depth = sign * compact(constant.data)
        for cut in (MASK_THRESHOLD, SMALLEST_PENALTY):
            keep = depth < cut
            level = float(depth.min(initial=np.inf, where=~keep))
            if not keep.all() and level - depth.max(initial=0, where=keep) >= SMALLEST_PENALTY:
                flat = level >= _ABSORBING
                rest = 0 if flat else np.where(depth < level + SMALLEST_PENALTY, depth - level, 0)
                parts = map(self.builder.constant, (sign * np.where(keep, depth, rest), keep))
                return Masked(next(parts), next(parts), sign * level, flat, Confidence.of_penalty(level))
        return None

    def _mask_of(self, old: Node) -> Masked | None:
        return self._of_constant(old) if old.is_constant else self.masks.get(old)

    def _derive(self, node: Node, inputs: list[Node]) -> Masked | None:
        add, op = self.builder.add, node.op
        if isinstance(op, ops.Add | ops.Sub | ops.Where | ops.Concat):
            return self._combine(node, inputs)
        if isinstance(op, ops.Pad):
            return self._pad(op, self.masks.get(node.inputs[0]), inputs[0])
        if isinstance(op, ops.Scatter):
            return self._scatter(op, node, inputs)
        if isinstance(op, ops.Mul):
            return self._lifted(node, inputs, 0) or self._lifted(node, inputs, 1)
        if (x := self._mask_of(node.inputs[0]) if isinstance(op, ops.Move) else self.masks.get(node.inputs[0])) is None:
            return None
        match op:
            case _ if isinstance(op, ops.Move):
                finite, keep = (add(op, widened(self.builder, y, inputs[0]), *inputs[1:]) for y in (x.finite, x.keep))
                return replace(x, finite=finite, keep=keep)
            case ops.Scale(gain, offset) if gain and abs(offset) < SMALLEST_PENALTY:
                return replace(x, finite=add(op, x.finite), level=x.level * gain + (offset if x.flat else 0))
            case ops.Pointwise("abs") if x.flat:
                return replace(x, finite=add(op, x.finite), level=abs(x.level))
            case ops.Clamp(low, high) if low <= -MASK_THRESHOLD and high >= MASK_THRESHOLD:
                level = min(max(x.level, low), high)
                finite = add(ops.Clamp(low if x.level > 0 else -math.inf, high if x.level < 0 else math.inf), x.finite)
                return replace(x, finite=finite, level=level, flat=x.flat or level != x.level)
        return None

    def _combine(self, node: Node, inputs: list[Node]) -> Masked | None:
        add, op = self.builder.add, node.op
        first = 1 if isinstance(op, ops.Where) else 0
        # A maximum is finite once it is rewritten, and is often subtracted from its own masked operand.
        masks = [None if isinstance(x.op, ops.Reduce) and not first else self._mask_of(x) for x in node.inputs[first:]]
        for index, old in enumerate(node.inputs[first:]):
            if (mask := masks[index]) and (first or isinstance(op, ops.Concat)) and scalar(old) is not None:
                confidence = Confidence.ANY if abs(mask.level) >= MASK_THRESHOLD else Confidence.SOFTMAX
                fill = replace(mask, flat=True, confidence=confidence)
                masks[index] = fill if abs(mask.level) >= _SMALLEST_FILL else None
        signs = (1, -1) if isinstance(op, ops.Sub) else (1,) * len(masks)
        levels = [sign * mask.level for sign, mask in zip(signs, masks, strict=True) if mask]
        if not levels or min(levels) < 0 < max(levels):
            return None
        level, found = min(levels, key=abs), [mask for mask in masks if mask]
        flat, confidence = all(mask.flat for mask in found), min(mask.confidence for mask in found)
        finites = [mask.finite if mask else x for mask, x in zip(masks, inputs[first:], strict=True)]
        keeps = [mask.keep if mask else self.filled(True, node.rank) for mask in masks]
        if isinstance(op, ops.Concat):
            finite, keep = (
                add(op, *(widened(self.builder, part, x) for part, x in zip(parts, inputs, strict=True)))
                for parts in (finites, keeps)
            )
        elif isinstance(op, ops.Where):
            shown = [x for x, keep in zip(finites, keeps, strict=True) if scalar(keep) != 0]
            finite = shown[0] if len(shown) == 1 else add(op, inputs[0], *finites)
            keep = add(op, inputs[0], *keeps)
        else:
            finite, keep = add(op, *finites), add(ops.Minimum(), *keeps)
            flat, confidence = abs(level) >= _ABSORBING, min(confidence, Confidence.of_penalty(level))
        return Masked(finite, keep, level, flat, confidence)

    def _pad(self, op: ops.Pad, x: Masked | None, operand: Node) -> Masked | None:
        masks = abs(op.value) >= MASK_THRESHOLD
        if x is None and masks:
            x = Masked(operand, self.filled(True, operand.rank), op.value, True, Confidence.ANY)
        if x is None or (masks and x.level * op.value < 0):
            return None
        finite = self.builder.add(replace(op, value=0 if masks else op.value), widened(self.builder, x.finite, operand))
        keep = self.builder.add(replace(op, value=not masks), widened(self.builder, x.keep, operand))
        return replace(x, finite=finite, keep=keep)

    def _scatter(self, op: ops.Scatter, node: Node, inputs: list[Node]) -> Masked | None:
        """Into a tensor that a mask fills, so that it loses to every update. It stays where nothing is written."""
        add, (x, indices, updates), level = self.builder.add, inputs, scalar(inputs[0]) or 0
        loses = op.reduction in ("replace", "amax" if level < 0 else "amin")
        if not (loses and abs(level) >= MASK_THRESHOLD) or self._mask_of(node.inputs[2]):
            return None
        zeros, nowhere = (widened(self.builder, self.filled(value, x.rank), x) for value in (0.0, False))
        finite = add(replace(op, include_self=op.reduction == "replace"), zeros, indices, updates)
        keep = add(ops.Scatter(op.axis), nowhere, indices, self.filled(True, x.rank))
        return Masked(finite, keep, level, True, Confidence.ANY)

    def _lifted(self, node: Node, inputs: list[Node], index: int) -> Masked | None:
        """A mask times zeros and ones, which lifts it at the zeros."""
        x = self._mask_of(node.inputs[index])
        if x is None or math.isinf(x.level):
            return None
        switch = self._choice_of(node.inputs[1 - index], inputs[1 - index])
        if switch is None or (switch.assumed and x.confidence is Confidence.SOFTMAX):
            return None
        if (on := self._is_one(switch)) is None:
            return None
        add = self.builder.add
        finite = x.finite if scalar(x.finite) == 0 else add(ops.Mul(), x.finite, inputs[1 - index])
        confidence = min(x.confidence, Confidence.MAXIMUM) if switch.assumed else x.confidence
        return replace(x, finite=finite, keep=add(ops.Maximum(), x.keep, add(ops.Not(), on)), confidence=confidence)
