"""Fold gains and shifts (batch norms, norms' gains, scalars) into the weights before or after them.

A gain and a shift travel as arrays that broadcast against the tensor, so one walk follows them through any
rearrangement. Going back, they pass only values that nothing else reads. Going forward, every reader must take them.
They never pass a Pin or change a weight that arrived quantized.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, rewrite
from requant.numerics.encoding import Array
from requant.simplify.folding.lookups import tied_layers
from requant.simplify.support.axes import (
    along,
    channel_axis,
    compact,
    is_view,
    per_channel,
    to_operand,
    to_result,
    varying,
)
from requant.simplify.support.edit import MASK_THRESHOLD, is_plain, per_input, remake, remake_chain, response, times

# How many operators a gain may pass. It bounds the recursion.
_REACH = 12
# A shared constant of up to this many elements may get a scaled copy.
_SMALL = 1 << 14
# Gains that differ by more than this would leave some columns of the next weight with too few codes.
_WIDEST_SPREAD = 32.0

# Builds a node. Nothing is built until the whole fold is known to work.
Plan = Callable[[], Node]


@dataclass(frozen=True)
class Affine:
    """gain * x + shift. Both arrays are compact and have the rank of x."""

    gain: Array
    shift: Array

    @classmethod
    def of(cls, node: Node) -> Affine | None:
        """What a Scale or ChannelAffine does, unless it may be a mask: adding to one would lose what is added."""
        match node.op:
            case ops.Scale(gain, offset):
                arrays = [np.full((1,) * node.rank, number, np.float64) for number in (gain, offset)]
            case ops.ChannelAffine(axis) if all(map(is_plain, node.inputs[1:])):
                arrays = [compact(along(part.data.astype(np.float64), axis, node.rank)) for part in node.inputs[1:]]
            case _:
                return None
        affine = cls(*arrays)
        return affine if affine.is_moderate else None

    @property
    def is_moderate(self) -> bool:
        return bool((np.abs(self.gain) < 1e30).all() and (np.abs(self.shift) < MASK_THRESHOLD).all())

    @property
    def axes(self) -> set[int]:
        return varying(self.gain, self.shift)

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    @property
    def unshifted(self) -> Affine:
        return Affine(self.gain, np.zeros((1,) * self.gain.ndim))

    def after(self, first: Affine) -> Affine:
        return Affine(compact(self.gain * first.gain), compact(self.gain * first.shift + self.shift))

    def moved(self, move: Callable[[Array], Array | None]) -> Affine | None:
        gain, shift = move(self.gain), move(self.shift)
        return None if gain is None or shift is None else Affine(gain, shift)

    def part(self, axis: int, indices: slice) -> Affine:
        def cut(array: Array) -> Array:
            return compact(array[(slice(None),) * axis + (indices,)]) if array.shape[axis] > 1 else array

        return Affine(cut(self.gain), cut(self.shift))

    def apply(self, builder: Builder, x: Node) -> Node:
        """As one operator, so it varies along one axis at most."""
        if not self.axes:
            return builder.add(ops.Scale(self.gain.item(), self.shift.item()), x)
        (axis,) = self.axes
        vectors = (builder.constant(per_channel(array, x.shape[axis])) for array in (self.gain, self.shift))
        return builder.add(ops.ChannelAffine(axis), x, *vectors)

    def commutes_with(self, node: Node) -> bool:
        """Whether it gives the same before `node` as after it, with no change to either."""
        match node.op:
            case ops.Slice() | ops.Flip() | ops.Gather() | ops.Expand() | ops.Mean() | ops.Resize():
                commutes = True
            case ops.Sum() | ops.CumSum() | ops.Pad(value=0):
                commutes = not self.shifts
            case ops.Amax() | ops.Amin() | ops.MaxPool():
                commutes = bool((self.gain > 0).all())
            case ops.AvgPool(window, counts_padding):
                commutes = not (self.shifts and counts_padding and window.padded)
            case _:
                commutes = False
        return commutes and all(node.operand_axes(axis) == {0: axis} for axis in self.axes)


def fold_into_producer(builder: Builder, node: Node) -> Node | None:
    """A Scale or ChannelAffine goes into the weights, constants or affine maps that its operand is made from."""
    if (affine := Affine.of(node)) is None:
        return None
    x = node.inputs[0]
    if isinstance(x.op, ops.Scale) and not affine.axes:
        plan = _merge(builder, x, affine)  # No dearer, even if others read the first.
    else:
        plan = _absorb(builder, x, affine, _REACH)
    return plan() if plan else None


def _absorb(builder: Builder, node: Node, affine: Affine | None, reach: int) -> Plan | None:
    """How to make `affine` of `node` with no operator more."""
    if affine is None or not reach or any(node.shape[axis] == 1 for axis in affine.axes):
        return None
    if node.is_constant:
        if not is_plain(node) or not (builder.is_private(node) or node.data.size <= _SMALL):
            return None
        if affine.shifts:
            return lambda: builder.constant(node.data * affine.gain + affine.shift)
        return lambda: times(builder, node, affine.gain)
    if not builder.is_private(node):
        return None

    def into(affines: dict[int, Affine | None], op: ops.Clamp | None = None) -> Plan | None:
        plans = {}
        for index, part in affines.items():
            if (plan := _absorb(builder, node.inputs[index], part, reach - 1)) is None:
                return None
            plans[index] = plan
        return lambda: remake(
            builder, node, *(plans[i]() if i in plans else x for i, x in enumerate(node.inputs)), op=op
        )

    match node.op:
        case ops.Conv() | ops.Linear():
            return _scale_outputs(builder, node, affine)
        case ops.Scale() | ops.ChannelAffine():
            return _merge(builder, node, affine)
        case ops.Reshape() | ops.Permute():
            return into({0: affine.moved(lambda array: to_operand(node, array))})
        case ops.Clamp(low, high) if not affine.axes and affine.gain.item():
            return into(
                {0: affine}, ops.Clamp(*sorted(affine.gain.item() * x + affine.shift.item() for x in (low, high)))
            )
        case ops.Clamp(0, np.inf) if not affine.shifts and (affine.gain > 0).all():
            return into({0: affine})
        case ops.Concat(axis) if node.type.static or axis not in affine.axes:
            ends = np.cumsum([0] + [x.shape[axis] for x in node.inputs])
            return into({i: affine.part(axis, slice(ends[i], ends[i + 1])) for i in range(len(node.inputs))})
        case ops.Add() | ops.Sub():
            return into({0: affine, 1: affine.unshifted})
        case ops.Mul() if not affine.shifts:
            return into({0: affine}) or into({1: affine})
        case ops.MatMul() if not affine.shifts:
            left = None if node.rank - 1 in affine.axes else into({0: affine})
            return left or (None if node.rank - 2 in affine.axes else into({1: affine}))
    return into({0: affine}) if affine.commutes_with(node) else None


def _merge(builder: Builder, node: Node, affine: Affine) -> Plan | None:
    first = Affine.of(node)
    if first is None or len((both := affine.after(first)).axes) > 1 or not both.is_moderate:
        return None

    def build() -> Node:
        if first.axes:
            builder.at(node.name, node.source)
        return both.apply(builder, node.inputs[0])

    return build


def _scale_outputs(builder: Builder, layer: Node, affine: Affine) -> Plan | None:
    x, weight, bias = layer.inputs
    if not affine.axes <= {channel_axis(layer)} or not is_plain(bias):
        return None
    if not (is_plain(weight) or (affine.gain == 1).all()):
        return None
    gain, shift = affine.gain.reshape(-1), affine.shift.reshape(-1)
    return lambda: remake(
        builder,
        layer,
        x,
        times(builder, weight, along(gain, 0, weight.rank)),
        builder.constant(bias.data * gain + shift),
    )


def fold_signs(builder: Builder, node: Node) -> Node | None:
    """Negated parts of a Concat, as in a rotary embedding, give their sign to the constant that multiplies it."""
    match node:
        case Node(op=ops.Mul(), inputs=(Node(op=ops.Concat(axis)) as joined, factor)) if is_plain(factor):
            negated = [part.op == ops.Scale(-1) for part in joined.inputs]
            if any(negated) and builder.is_private(joined) and factor.shape[axis] == joined.shape[axis]:
                signs = np.repeat(np.where(negated, -1.0, 1.0), [part.shape[axis] for part in joined.inputs])
                parts = (part.inputs[0] if sign else part for part, sign in zip(joined.inputs, negated, strict=True))
                signed = times(builder, factor, along(signs, axis, node.rank))
                return builder.add(node.op, builder.add(joined.op, *parts), signed)
    return None


def fold_into_readers(graph: Graph) -> Graph:
    """Remove each Scale and ChannelAffine that only Conv and Linear layers read, at once or after rearrangements.

    A layer that is tied to a table takes no gain for each channel, so that it can share its codes with the lookup.
    """
    folds: dict[str, tuple[int, Affine]] = {}
    tied = {layer.name for layer in tied_layers(graph)}
    for node in graph.operations:
        if (affine := Affine.of(node)) is not None and _is_even(node, affine):
            layers = _reading_layers(graph, node, affine)
            folds.update(layers if affine.gain.size == 1 or tied.isdisjoint(layers) else {})

    def fold(builder: Builder, layer: Node) -> Node | None:
        if layer.name not in folds:
            return None
        steps, affine = folds[layer.name]
        x, weight, bias = layer.inputs
        gain, shift = (per_channel(array, x.shape[channel_axis(layer)]) for array in (affine.gain, affine.shift))
        chain = []
        for _ in range(steps):
            chain.append(x)
            x = x.inputs[0]
        x = remake_chain(builder, x.inputs[0], reversed(chain))
        if affine.shifts:
            bias = builder.constant(bias.data + response(layer, shift))
        return remake(builder, layer, x, times(builder, weight, per_input(layer, gain)), bias)

    return rewrite(graph, fold) if folds else graph


def _is_even(node: Node, affine: Affine) -> bool:
    """Uneven gains may be what evens the channels out. A norm's are not: its result is even already."""
    x, gains = node.inputs[0], np.abs(affine.gain)
    while is_view(x):
        x = x.inputs[0]
    return isinstance(x.op, ops.Normalize) or gains.max() <= _WIDEST_SPREAD * gains[gains > 0].min(initial=np.inf)


def _reading_layers(graph: Graph, start: Node, first: Affine) -> dict[str, tuple[int, Affine]]:
    """Each layer that `start` reaches, how many nodes lie between, and the map there. Empty if any reader refuses."""
    layers = {}
    pending = [(start, first, 0)]
    while pending:
        node, affine, steps = pending.pop()
        if node in graph.results or steps > _REACH:
            return {}
        for reader in graph.readers[node]:
            if isinstance(reader.op, ops.Conv | ops.Linear):
                padded = isinstance(reader.op, ops.Conv) and reader.op.window.padded
                if (padded and affine.shifts) or not affine.axes <= {channel_axis(reader)}:
                    return {}
                if not all(map(is_plain, reader.inputs[1:])):
                    return {}
                layers[reader.name] = steps, affine
            elif (moved := _carried(reader, affine)) is not None:
                pending.append((reader, moved, steps + 1))
            else:
                return {}
    return layers


def _carried(reader: Node, affine: Affine) -> Affine | None:
    if is_view(reader):
        return affine.moved(lambda array: to_result(reader, array))
    if isinstance(op := reader.op, ops.Slice):
        return affine.part(op.axis, slice(op.start, op.stop, op.step))
    return affine if affine.commutes_with(reader) else None
