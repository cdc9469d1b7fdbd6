"""Functions of one tensor. `numerics.piecewise` chooses the 16-bit tables, and this lowers its choice to TOSA."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import numpy as np
import torch

from requant import ops
from requant.ir import DType, Node
from requant.numerics.encoding import Array, Encoding
from requant.numerics.piecewise import CODES, Piece, Problem, Staircase, approximate
from requant.numerics.tables import HIGHEST, LOWEST, ideal_codes, limit_steps, sample
from requant.ops.pointwise import FUNCTIONS
from requant.targets.tosa.dialect import I8, I16, I32
from requant.targets.tosa.lower.emitter import Emitter, lowers

_BYTE_CODES = np.arange(-128, 128)
_ROUNDINGS = "ceil", "floor", "round", "trunc"
_PERIODS = {"cos": math.tau, "sin": math.tau, "tan": math.pi}


@lowers(ops.Table)
def table(emit: Emitter, node: Node, op: ops.Table, x: Node) -> Node:
    given, to = node.inputs[0].encoding, node.encoding
    inputs = _inputs(op, _BYTE_CODES if x.dtype is I8 else CODES, given)
    wanted = ideal_codes(_values(op, inputs), to)
    dtype = DType.signed(to.bits)
    if x.dtype is dtype is I8:
        return emit.lookup(x, np.rint(wanted - to.zero_point) + to.zero_point)

    # Tables give 16 bits, and one step of those is `unit` codes of the result.
    first, last = given.quantize(np.array(op.domain or given.range)).tolist()
    peak = np.abs(wanted if x.dtype is I8 else wanted[first - LOWEST : last - LOWEST + 1]).max()
    unit = max(peak / HIGHEST, 1.0) if dtype is I32 else 2.0 ** (to.bits - 16)
    bounds = max(math.ceil(to.codes.low / unit), LOWEST), min(math.floor(to.codes.high / unit), HIGHEST)
    wanted = np.clip(wanted / unit, *bounds)
    if x.dtype is I8:
        # Each code falls on every other knot, so no step between entries is too large.
        found = emit.lookup(emit.rescale(x, 256, I16), limit_steps(sample(256 * _BYTE_CODES, wanted), 0))
        return _in_units(emit, found, unit, dtype)

    slack = 4.0 if dtype is I8 else 1.0
    chosen = approximate(Problem(wanted, (first, last), bounds, slack, _staircases(op, inputs)))
    found, *others = (emit.lookup(_index(emit, x, piece), piece.entries) for piece in chosen.pieces)
    if others:
        total = reduce(lambda a, b: emit.binary("ADD", a, emit.widen(b)), others, emit.widen(found))
        found = emit.rescale(emit.binary("SUB", total, chosen.offset), 1, I16, bound=2**17)
        found = emit.clamp(found, *bounds)
    return _in_units(emit, found, unit, dtype)


def _in_units(emit: Emitter, x: Node, unit: float, dtype: DType) -> Node:
    """x * unit, which may fill 32 bits. A RESCALE is defined only up to 30."""
    if dtype is not I32 or unit < 2**14:
        return emit.rescale(x, unit, dtype)
    return emit.binary("LOGICAL_LEFT_SHIFT", emit.widen(x, factor=unit / 8), 3)


def _index(emit: Emitter, x: Node, piece: Piece) -> Node:
    bound = 2**16 + 2**8
    if (fold := piece.fold) is not None:
        fixed = emit.binary("ADD", emit.widen(emit.clamp(x, *piece.span), factor=fold.ratio), fold.offset)
        x, bound = emit.binary("ARITHMETIC_RIGHT_SHIFT", fixed, fold.fraction), 2 ** (31 - fold.fraction) + 2**9
        if fold.rest:
            x = emit.binary("SUB", fixed, emit.binary("LOGICAL_LEFT_SHIFT", x, fold.fraction))
            bound = 2**fold.fraction + 2**9
    if not piece.centre:
        return emit.rescale(x, piece.ratio, I16, bound=bound if fold else None)
    # Vela fuses the subtraction only if both its operands are int16.
    narrow = x.dtype is I16 and LOWEST <= piece.centre <= HIGHEST
    centre = emit.widen(emit.scalar(piece.centre, x, I16 if narrow else I32))
    return emit.rescale(emit.binary("SUB", emit.widen(x), centre), piece.ratio, I16, bound=bound)


def _inputs(op: ops.Table, codes: Array, given: Encoding) -> Array:
    """What the codes stand for. At a jump it matters that the user's tensor is float32: floor(8.0) is not 7."""
    real: Array = (codes - given.zero_point) * given.scale
    jumps = any(
        not node.is_real or (isinstance(node.op, ops.Pointwise) and FUNCTIONS[node.op.function].jumps)
        for node in op.body.operations
    )
    return real.astype(np.float32).astype(np.float64) if jumps else real


def _values(op: ops.Table, inputs: Array, of: Node | None = None) -> Array:
    """The function, or one node of its body, in float64."""
    if of is not None:
        op = ops.Table(replace(op.body, outputs={"y": of}))
    return np.broadcast_to(op.evaluate(torch.from_numpy(inputs)).double().numpy(), inputs.shape)


def _staircases(op: ops.Table, inputs: Array) -> tuple[Staircase, ...]:
    """One for each rounding, remainder or periodic function whose operand is linear in the input."""
    found = []
    for node in op.body.operations:
        match node.op:
            case ops.Pointwise("remainder" | "fmod", (int() | float() as period,)) if period:
                turns = _values(op, inputs, node.inputs[0]) / period
                steps = np.rint(turns - _values(op, inputs, node) / period)
            case ops.Pointwise(name) if name in _PERIODS:
                turns = _values(op, inputs, node.inputs[0]) / _PERIODS[name]
                steps = np.floor(turns)
            case ops.Pointwise(name) if name in _ROUNDINGS:
                turns, steps = _values(op, inputs, node.inputs[0]), _values(op, inputs, node)
            case ops.Cast(dtype) if dtype not in (DType.FLOAT, DType.BOOL):
                turns, steps = _values(op, inputs, node.inputs[0]), _values(op, inputs, node)
            case _:
                continue
        if not (np.abs(turns) < 2**30).all():
            continue
        # A least-squares slope averages away the rounding of the inputs.
        slope, start = np.polyfit(CODES, turns, 1)
        if np.abs(turns - (start + slope * CODES)).max() < abs(slope) / 16:
            found.append(Staircase(abs(slope), (steps * np.sign(slope)).astype(np.int64)))
    return tuple(found)
