"""A builder of TOSA whose operators are defined for every input, and written so that Vela fuses them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from requant.ir import Builder, DType, Graph, Node, Op, Stage
from requant.ir.types import with_size
from requant.numerics.encoding import Encoding
from requant.numerics.fixed_point import multiplier_and_shift
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.dialect import I16, I32, I48

_NATIVE_RANK = 4
_SHALLOW = 8  # With fewer channels, a copy takes as long as with this many.
_MOST_TILES = 1024  # Each is an operation in the command stream.
_LONGEST_LIST = 64  # TOSA's level 8K.


class Emitter(Builder):
    def __init__(self, chip: Chip, columns: int = 0) -> None:
        """A layer with few input channels may take neighbouring columns as channels, and give `columns` at once."""
        super().__init__(Stage.INTEGER)
        self.chip, self.columns = chip, columns

    def scalar(self, value: int, like: Node, dtype: DType = I32) -> Node:
        """A constant that broadcasts against `like`."""
        return self.constant(np.full((1,) * like.rank, value), dtype=dtype)

    def rescale(
        self,
        x: Node,
        ratio: ArrayLike,
        dtype: DType,
        *,
        input_zp: int = 0,
        output_zp: int = 0,
        bound: ArrayLike | None = None,
    ) -> Node:
        """(x - input_zp) * ratio + output_zp, with ties rounded up, saturated to `dtype`.

        Several ratios apply along the last axis. `bound` is the largest |x - input_zp| for any input at all;
        by default, what x's type allows. TOSA leaves a product past 2**29 undefined (2**31 from 48 bits),
        so where the bound allows one, x is first clamped to what would saturate anyway.
        """
        low, high = x.dtype.bounds
        bounds = np.asarray(max(high - input_zp, input_zp - low - 1) if bound is None else bound, np.float64)
        saturating = 2.0**dtype.bits
        ratios = np.minimum(np.atleast_1d(np.asarray(ratio, np.float64)), min(saturating, 2.0**28))
        wide = x.dtype is I48
        multipliers, shifts = multiplier_and_shift(ratios, 15 if wide else 31)
        if wide and (dtype is not I32) and ((bounds * ratios >= 2.0**30) | (shifts < 2)).any():
            first = np.minimum(2.0**28 / np.maximum(bounds, 1), 1.0)
            x = self.rescale(x, first * np.ones_like(ratios), I32, bound=bounds)
            return self.rescale(x, ratios / first, dtype, output_zp=output_zp, bound=2**28 + 2**14)
        if not wide and (bounds >= 2.0 ** (shifts - 1)).any():
            if dtype is I32:
                raise OverflowError(f"{x!r} times {ratios.max()} has no room in 32 bits")
            limits = np.minimum(np.ceil(saturating / np.maximum(ratios, 2.0**-30)), high).astype(np.int64)
            if x.dtype is not I32:
                x, input_zp = self.rescale(x, 1, I32, input_zp=input_zp), 0
            limits = limits.reshape((1,) * (x.rank - 1) + (-1,) if x.rank else ())
            x = self.binary("MINIMUM", x, self.constant(limits, dtype=I32))
            x = self.binary("MAXIMUM", x, self.constant(-limits, dtype=I32))
        if x.dtype is dtype and input_zp == output_zp and (ratios == 1).all():
            return x
        op = tosa.Rescale(dtype, tuple(multipliers.tolist()), tuple(shifts.tolist()), input_zp, output_zp, not wide)
        return self.add(op, x)

    def encode(
        self, x: Node, scale: ArrayLike, to: Encoding, *, input_zp: int = 0, bound: ArrayLike | None = None
    ) -> Node:
        """x, whose step is `scale`, as codes of `to`."""
        ratio = np.asarray(scale, np.float64) / to.scale
        codes = self.rescale(x, ratio, DType.signed(to.bits), input_zp=input_zp, output_zp=to.zero_point, bound=bound)
        return self.clamp(codes, to.codes.low, to.codes.high)

    def widen(self, x: Node, zero_point: int = 0, factor: float = 1) -> Node:
        """(x - zero_point) * factor in int32. Vela fuses a RESCALE into its reader, and never a CAST."""
        if x.dtype is I32 and (zero_point, factor) == (0, 1):
            return x
        return self.rescale(x, factor, I32, input_zp=zero_point)

    def clamp(self, x: Node, low: int, high: int) -> Node:
        return self.before_reshape(x, lambda source: self.add(tosa.Clamp(low, high), source))

    def lookup(self, x: Node, entries: ArrayLike) -> Node:
        """An int8 table's entry, or an int16 table's interpolated and rounded to int16."""

        def look_up(source: Node) -> Node:
            found = self.add(tosa.Table(), source, self.constant(entries, dtype=x.dtype))
            # Exactly this RESCALE is part of the chip's table unit.
            return self.rescale(found, 2.0**-7, x.dtype) if found.dtype is I32 else found

        return self.before_reshape(x, look_up)

    def before_reshape(self, x: Node, activation: Callable[[Node], Node]) -> Node:
        """Apply an activation right after the operator that made x, where Vela can fuse it."""
        return self.reshape(activation(x.inputs[0]), x.shape) if isinstance(x.op, tosa.Reshape) else activation(x)

    def binary(self, name: tosa.BinaryName, a: Node, b: Node | int) -> Node:
        """On int32. A right shift rounds ties up."""
        op = tosa.Binary(name, round=name == "ARITHMETIC_RIGHT_SHIFT")
        return self.add(op, a, self.scalar(b, a) if isinstance(b, int) else b)

    def mul(self, a: Node, b: Node, shift: int = 0) -> Node:
        return self.add(tosa.Mul(shift), a, b)

    def extreme(self, name: tosa.BinaryName, a: Node, b: Node) -> Node:
        """MAXIMUM or MINIMUM of one type. TOSA has them for int32 alone, and Vela fuses the widening away."""
        a, b = self._repeated(a, b), self._repeated(b, a)
        result = self.binary(name, self.widen(a), self.widen(b))
        return result if a.dtype is I32 else self.rescale(result, 1, a.dtype, bound=2**15)

    def _repeated(self, x: Node, other: Node) -> Node:
        """Ethos-U55 broadcasts one operand. Vela repeats the other at 8 cycles an element, and TILE takes about 2."""
        counts = tuple(wanted if size == 1 else 1 for size, wanted in zip(x.shape, other.shape, strict=True))
        worth = 1 < math.prod(counts) == max(counts) <= _MOST_TILES and other.shape[-1] == 1 < x.shape[-1]
        if not (self.chip.u55_backend and worth) or x.is_constant:
            return x
        axis = counts.index(max(counts))
        tiled = self.add(tosa.Tile((1, counts[axis], 1)), self.around(x, axis))
        return self.reshape(tiled, with_size(x.shape, axis, counts[axis]))

    def leading_zeros(self, x: Node) -> Node:
        return self.add(tosa.Unary("CLZ"), x)

    def power_of_two(self, exponent: Node) -> Node:
        """In int16, where 2**15 saturates."""
        return self.rescale(self.binary("LOGICAL_LEFT_SHIFT", self.scalar(1, exponent), exponent), 1, I16, bound=2**16)

    def widened(self, x: Node, factor: int = 1) -> Node:
        """A table's int16 result times `factor`, in int32. A RESCALE here would cost Ethos-U55 its table unit."""
        return self.mul(x, self.scalar(factor, x, I16))

    def difference(self, a: Node, b: Node, ratio: float, *, apart: bool = False) -> Node:
        """(a - b) * ratio in int16, as one pass.

        Vela fuses no step that has two readers. `apart` doubles both sides, so that it shares none with a plain one.
        """
        factor = 2 if apart else 1
        wide = self.binary("SUB", self.widen(a, factor=factor), self.widen(b, factor=factor))
        return self.rescale(wide, ratio / factor, I16, bound=factor * 2**a.dtype.bits)

    def along_depth(self, figures: Node) -> Node:
        """One figure a row, side by side. The chip takes as long for one channel as for eight."""
        return self.reshape(figures, (1, figures.type.size))

    def copied(self, x: Node) -> Node:
        """x, by an operator that Vela neither removes nor fuses with its neighbours."""
        return self.extreme("MAXIMUM", x, self.scalar(x.dtype.bounds[0], x, x.dtype))

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        return self.add(tosa.Reshape(tuple(shape)), x)

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        """Vela is fastest on three axes. Past that, those that stay together are joined."""
        shape = [x.shape[axis] for axis in order]
        if x.is_constant:
            return self.constant(x.data.transpose(order), dtype=x.dtype)
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if x.rank < _NATIVE_RANK or (x.rank == _NATIVE_RANK and order[0] == 0 and x.shape[0] == 1):
            return self.add(tosa.Transpose(tuple(order)), x)
        ranks = [sorted(moved).index(axis) for axis in moved]
        neighbours = groupby(range(len(moved)), lambda place: ranks[place] - place)
        runs = [[moved[place] for place in places] for _, places in neighbours]
        x = self.reshape(x, [math.prod(x.shape[axis] for axis in run) for run in sorted(runs)])
        return self.reshape(self.add(tosa.Transpose(tuple(map(sorted(runs).index, runs))), x), shape)

    def move_last(self, x: Node, axes: Sequence[int]) -> Node:
        return self.transpose(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])

    def around(self, x: Node, axis: int) -> Node:
        """x as [before, the axis, after]."""
        return self.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))

    def slice(self, x: Node, axis: int, start: int, stop: int) -> Node:
        if x.rank > _NATIVE_RANK:
            return self.reshape(
                self.slice(self.around(x, axis), 1, start, stop), with_size(x.shape, axis, stop - start)
            )
        return self.add(tosa.Slice(with_size((0,) * x.rank, axis, start), with_size(x.shape, axis, stop - start)), x)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        if parts[0].rank > _NATIVE_RANK:
            joined = self.concat([self.around(part, axis) for part in parts], 1)
            return self.reshape(joined, with_size(parts[0].shape, axis, joined.shape[1]))
        pads = sum(part.is_constant for part in parts) == len(parts) - 1 > 0
        if pads and parts[0].rank == _NATIVE_RANK > axis + 1 and parts[0].shape[3] < _SHALLOW:
            shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
            return self.reshape(self.concat([self._in_rows(part) for part in parts], axis + 1), shape)
        while len(parts) > _LONGEST_LIST:
            parts = [self.concat(parts[i : i + _LONGEST_LIST], axis) for i in range(0, len(parts), _LONGEST_LIST)]
        return self.add(tosa.Concat(axis), *parts)

    def _in_rows(self, x: Node) -> Node:
        """x with each row of pixels as channels. A change of sign comes last, to write into a concatenation."""
        shape = (1, *x.shape[:2], x.shape[2] * x.shape[3])
        if x.is_constant:
            return self.constant(x.data.reshape(shape), dtype=x.dtype)
        if isinstance(x.op, tosa.Rescale) and x.op.input_unsigned:
            return self.add(x.op, self.reshape(x.inputs[0], shape))
        return self.reshape(x, shape)

    def pad(self, x: Node, axis: int, before: int, after: int, code: int) -> Node:
        """As a concatenation: Vela folds a PAD of code 0 into the next layer, as if that were its zero point."""
        sides = [self.constant(np.full(with_size(x.shape, axis, n), code), dtype=x.dtype) for n in (before, after)]
        return self.concat([part for part in (sides[0], x, sides[1]) if part.shape[axis]], axis)


# It sees a node of TOSA whose operands are already rewritten, and returns one with the same integers, or None to pass.
Rule = Callable[[Emitter, Node], Node | None]


def rewritten(graph: Graph, chip: Chip, rule: Rule) -> Graph:
    emit = Emitter(chip)
    if not any(rule(emit, node) for node in graph.operations):
        return graph
    emit = Emitter(chip)

    def visit(node: Node, operands: list[Node]) -> Node:
        return (operands and rule(emit, replace(node, inputs=tuple(operands)))) or emit.copy(node, operands)

    return emit.transform(graph, visit)


# (emitter, node of the quantized graph, its operator, its lowered operands...) -> its codes, in the node's shape.
# Reals are int8 or int16, booleans are int8 holding 0 or 1, and every plain integer is int32.
Lower = TypeVar("Lower", bound=Callable[..., Node])

# (node of the float graph, the width at which it works, chip) -> why it cannot run there.
Limit = Callable[[Node, int, Chip], str | None]


LOWERINGS: dict[type[Op], Callable[..., Node]] = {}
LIMITS: dict[type[Op], Limit | None] = {}  # Refusals and the table of operators come from these.


def lowers(*kinds: type[Op], limit: Limit | None = None) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        LOWERINGS.update(dict.fromkeys(kinds, lower))
        LIMITS.update(dict.fromkeys(kinds, limit))
        return lower

    return register
