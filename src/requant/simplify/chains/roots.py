"""Sums of powers that end in a root or a logarithm: magnitudes, power means and the bands of a power spectrum.

A square has twice the decibels of its root. So the chain is read as gain * |base| ** exponent + offset, and each of
its steps is done on the base. Only the last function sees the power, inside one table.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from requant import ops
from requant.ir import Builder, Node, Op, Role, Stage, Type
from requant.ops.signs import is_nonnegative
from requant.simplify.chains.linear import applied, by_peak, past_views, summed_axes
from requant.simplify.support.axes import along
from requant.simplify.support.edit import is_plain, remake_chain, scalar

_LOGARITHMS = tuple(map(ops.Pointwise, ("log", "log10", "log1p", "log2")))

_REACH = 16  # It bounds the recursion.
_SQRT, _EXP = ops.Pointwise("sqrt"), ops.Pointwise("exp")
# Where the ranges of a power end, as parts of its row's peak. The lowest has steps of about 2**-28, or -84 dB.
_RANGES = 0.0, 2.0**-14, 2.0**-7, 1.0
_MOST_PADDED = 3  # Terms of a norm whose epsilon becomes one more.
_HIGHEST_RANK = 5  # Of terms that get one more axis.
_LARGEST_GUARD = 0.1  # Under a root, a larger offset hides the small powers, as in a local response norm.


@dataclass(frozen=True)
class Power:
    """gain * |base| ** exponent + offset, with a gain above 0 and an offset of 0 or more."""

    base: Node
    exponent: float
    gain: float = 1.0
    offset: float = 0.0


def root_of_powers(builder: Builder, node: Node) -> Node | None:
    degree = _degree(node.op)
    if degree is None and node.op not in _LOGARITHMS:
        return None
    if node.source.wide and compresses(node.op):  # The end of a spectrum, which shows as much as a logarithm would.
        degree = None
    chain = _Chain(builder, node, _RANGES if degree is None else (0.0, 1.0))
    if degree is None:
        builder.keep_wide()
    power = chain.read(node.inputs[0], _REACH)
    if power is None or (degree and power.offset > _LARGEST_GUARD):
        builder.at(node.name, node.source)
        return None
    if degree is None:
        return chain.table(power, node.op)
    power = chain.without_offset(power)
    root = _raised(builder, chain.magnitude(power), power.exponent * degree)
    return builder.add(ops.Scale(power.gain**degree), root)


def compresses(op: Op) -> bool:
    """Whether it is a logarithm, or a root that is steeper than the square root."""
    return op in _LOGARITHMS or (_degree(op) or 1) < 0.5


def _degree(op: Op) -> float | None:
    """The exponent of a root."""
    match op:
        case ops.Pointwise("pow", (float() as exponent,)) if 0 < exponent < 1:
            return exponent
    return 0.5 if op == _SQRT else None


def _raised(builder: Builder, x: Node, exponent: float) -> Node:
    if math.isclose(exponent, 1, rel_tol=1e-6):  # p * (1 / p), in float32.
        return x
    return builder.add(_SQRT if exponent == 0.5 else ops.Pointwise("pow", (exponent,)), x)


@dataclass(frozen=True)
class _Chain:
    """Builds the bases of the values before `last`. The builder drops those of a chain that turns out not to fit."""

    builder: Builder
    last: Node
    ranges: tuple[float, ...]

    def read(self, node: Node, reach: int) -> Power | None:
        match node.op:
            case ops.Pointwise("pow", (int() | float() as exponent,)) if exponent > 1:
                (x,) = node.inputs
                return Power(x, exponent) if exponent % 2 != 1 or is_nonnegative(x) else None
            case ops.Add() if reach:
                return self._added(node, reach)
            case ops.Mul() if reach and (same := _signed_size(node)):
                return self.read(same, reach - 1)
            case ops.Mul() if (product := _repeated(node, reach)) is not None:
                x, exponent = product
                return Power(x, exponent) if exponent % 2 == 0 or is_nonnegative(x) else None
        variable = [index for index, x in enumerate(node.inputs) if x.is_real and not x.is_constant]
        if not (reach and len(variable) == 1 and (power := self.read(node.inputs[variable[0]], reach - 1))):
            return None
        match node.op:
            case ops.Scale(gain, offset) if gain > 0 and gain * power.offset + offset >= 0:
                return replace(power, gain=gain * power.gain, offset=gain * power.offset + offset)
            case ops.Clamp(low, high) if high > power.offset:
                ends = ((max(end - power.offset, 0) / power.gain) ** (1 / power.exponent) for end in (low, high))
                return replace(power, base=self.builder.add(ops.Clamp(*ends), self.magnitude(power)))
            case ops.Reshape() | ops.Permute() | ops.Slice() | ops.Flip() | ops.Expand() | ops.Gather():
                return replace(power, base=applied(self.builder, node, 0, power.base))
            case ops.Pad(_, 0) if not power.offset:
                return replace(power, base=self.builder.add(node.op, power.base))
            case ops.Amax() | ops.Amin() | ops.MaxPool():
                return replace(power, base=self.builder.add(node.op, self.magnitude(power)))
            case ops.Sum(axes) | ops.Mean(axes):
                return self._total(power, axes, mean=isinstance(node.op, ops.Mean))
        return self._weighted(node, variable[0], power)

    def magnitude(self, power: Power) -> Node:
        return power.base if is_nonnegative(power.base) else self.builder.add(ops.Pointwise("abs"), power.base)

    def table(self, power: Power, function: Op) -> Node:
        """`function` of the power, looked up from its base."""
        body = Builder(Stage.FLOAT)
        body.at(self.last.name, self.last.source)
        x = body.input("x", Type(()))
        for op in ops.Pointwise("abs"), ops.Pointwise("pow", (power.exponent,)), ops.Scale(power.gain, power.offset):
            x = body.add(op, x)
        return self.builder.add(ops.Table(body.finish({"y": body.add(function, x)})), power.base)

    def without_offset(self, power: Power) -> Power:
        if not power.offset:
            return power
        norm = power.base.inputs[0] if isinstance(power.base.op, ops.Reshape) else power.base
        match norm:
            case Node(ops.L2Norm((axis,)), (x,)) if power.exponent == 2 and x.shape[axis] <= _MOST_PADDED:
                # A table would round the norm a second time.
                amounts = tuple((0, int(other == axis)) for other in range(x.rank))
                terms = self.builder.add(ops.Pad(amounts, math.sqrt(power.offset / power.gain)), x)
                base = self.builder.add(ops.Reshape(power.base.shape), self.builder.add(norm.op, terms))
                return replace(power, base=base, offset=0.0)
        return Power(self.table(power, ops.Pointwise("pow", (1 / power.exponent,))), power.exponent)

    def _added(self, node: Node, reach: int) -> Power | None:
        terms = []
        for x in _terms(node, reach):
            if (term := self.read(x, reach // 2)) is None:
                return None
            terms.append(term)
        first = terms[0]
        if node.rank > _HIGHEST_RANK or any(term.exponent != first.exponent for term in terms):
            return None
        add = self.builder.add
        bases = (add(ops.Scale((term.gain / first.gain) ** (1 / first.exponent)), term.base) for term in terms)
        stacked = _stacked(self.builder, [add(ops.Expand(node.shape), base) for base in bases])
        total = self._total(Power(stacked, first.exponent, first.gain), (node.rank,))
        return replace(total, base=add(ops.Reshape(node.shape), total.base), offset=sum(x.offset for x in terms))

    def _total(self, power: Power, axes: tuple[int, ...], mean: bool = False) -> Power:
        """A row's peak is one of its terms, so their sum is never small beside the peak's power."""
        add, count = self.builder.add, int(math.prod(power.base.shape[axis] for axis in axes))
        share = 1 / count if mean else 1
        offset = power.offset * count * share
        if power.exponent == 2:
            return Power(add(ops.L2Norm(axes), power.base), 2, power.gain * share, offset)
        self.builder.keep_wide()
        unit, peak = by_peak(self.builder, self.magnitude(power), axes)
        average = add(ops.Mean(axes), _raised(self.builder, unit, power.exponent))
        base = add(ops.Mul(), _raised(self.builder, average, 1 / power.exponent), peak)
        return Power(base, power.exponent, power.gain * (1 if mean else count), offset)

    def _weighted(self, node: Node, index: int, power: Power) -> Power | None:
        """A linear operator with no negative weight, such as a bank of mel filters."""
        axes, constants = summed_axes(node, index), [x for x in node.inputs if x.is_constant]
        bias = scalar(node.inputs[2]) if node.op.role is Role.WEIGHTED else 0.0
        if axes is None or bias is None or not all(is_plain(x) and is_nonnegative(x) for x in constants):
            return None
        if isinstance(node.op, ops.Scale):  # Its gain is not positive.
            return None
        builder, power = self.builder, self.without_offset(power)
        if isinstance(node.op, ops.Mul | ops.ChannelAffine):
            weights = constants[0].data ** (1 / power.exponent)
            weights = along(weights, node.op.axis, node.rank) if isinstance(node.op, ops.ChannelAffine) else weights
            return replace(power, base=builder.add(ops.Mul(), power.base, builder.constant(weights)), offset=bias)
        if not axes:
            return None
        builder.keep_wide()
        unit, peak = by_peak(builder, self.magnitude(power), axes)
        totals = [applied(builder, node, index, part, biased=False) for part in self._in_ranges(unit, power.exponent)]
        if len(totals) == 1:
            root = _raised(builder, totals[0], 1 / power.exponent)
        else:
            tops = builder.constant(along(np.sqrt(self.ranges[1:]), node.rank, node.rank + 1))
            roots = builder.add(ops.Mul(), builder.add(_SQRT, _stacked(builder, totals)), tops)
            norm = builder.add(ops.L2Norm((node.rank,)), roots)
            root = _raised(builder, builder.add(ops.Reshape(node.shape), norm), 2 / power.exponent)
        return replace(power, base=builder.add(ops.Mul(), root, peak), offset=bias)

    def _in_ranges(self, unit: Node, exponent: float) -> Iterator[Node]:
        """The part of unit ** exponent that lies in each range, divided by that range's top."""
        add = self.builder.add
        for bottom, top in pairwise(self.ranges):
            limit = top ** (1 / exponent)
            part = unit if top == 1 else add(ops.Scale(1 / limit), add(ops.Clamp(high=limit), unit))
            part = _raised(self.builder, part, exponent)
            yield add(ops.Clamp(0.0), add(ops.Scale(1.0, -bottom / top), part)) if bottom else part


def _stacked(builder: Builder, parts: list[Node]) -> Node:
    """On a new last axis."""
    return builder.add(ops.Concat(parts[0].rank), *(builder.add(ops.Reshape((*x.shape, 1)), x) for x in parts))


def _repeated(node: Node, reach: int) -> tuple[Node, float] | None:
    """(x, n), if this is a product of whole powers of one x, such as x * x * x."""

    def factor(x: Node) -> tuple[Node, float]:
        match x.op:
            case ops.Pointwise("pow", (int() | float() as exponent,)) if exponent > 1 and exponent % 1 == 0:
                return x.inputs[0], exponent
        return (isinstance(x.op, ops.Mul) and reach and _repeated(x, reach // 2)) or (x, 1)

    (x, first), (y, second) = map(factor, node.inputs)
    return (x, first + second) if x is y else None


def _signed_size(product: Node) -> Node | None:
    """x, if this is sign(x) * relu(|x|), as in PyTorch's power pooling."""
    match product.inputs:
        case Node(ops.Pointwise("sign"), (x,)), Node(ops.Clamp(0, math.inf), (Node(ops.Pointwise("abs"), (same,)),)):
            return x if x is same else None
    return None


def _terms(node: Node, reach: int) -> Iterator[Node]:
    if isinstance(node.op, ops.Add) and reach:
        for x in node.inputs:
            yield from _terms(x, reach // 2)
    else:
        yield node


def logarithm_of_exponentials(builder: Builder, node: Node) -> Node | None:
    """log(mean(exp(x))) takes its row's largest out of the exponentials. A learned power mean has this form."""
    if node.op != ops.Pointwise("log"):
        return None
    total, outer = past_views(node.inputs[0])
    if not isinstance(total.op, ops.Sum | ops.Mean):
        return None
    powers, inner = past_views(total.inputs[0])
    if powers.op != _EXP:
        return None
    match powers.inputs[0]:
        case Node(ops.Sub(), (x, Node(ops.Amax(), (same,)))) if x is same:
            return None
    x = remake_chain(builder, powers.inputs[0], inner)
    builder.at(node.name, node.source)
    builder.keep_wide()
    peak = builder.add(ops.Amax(total.op.axes), x)
    shifted = builder.add(total.op, builder.add(_EXP, builder.add(ops.Sub(), x, peak)))
    return remake_chain(builder, builder.add(ops.Add(), builder.add(node.op, shifted), peak), outer)
