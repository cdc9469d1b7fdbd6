"""Elementwise operations."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream.commands import StreamError
from requant.targets.ethos_u.stream.feature_map import FeatureMap
from requant.targets.ethos_u.stream.operation import Operation
from requant.targets.ethos_u.stream.scaling import rounding_of, scale, scale_of


class Mode(IntEnum):
    MUL = 0
    ADD = 1
    SUB = 2
    MIN = 3
    MAX = 4
    ABS = 6
    CLZ = 7
    SHR = 8
    SHL = 9
    DIV = 11  # This and the rest are Ethos-U85's.
    AND = 33


_FUNCTIONS: dict[Mode, Callable[..., Array]] = {
    Mode.MUL: np.multiply,
    Mode.ADD: np.add,
    Mode.SUB: np.subtract,
    Mode.MIN: np.minimum,
    Mode.MAX: np.maximum,
    Mode.ABS: np.abs,
    Mode.CLZ: lambda x: 32 - np.frexp((x & 0xFFFFFFFF).astype(np.float64))[1].astype(np.int64),
    Mode.SHL: lambda a, b: (a << b).astype(np.int32),
    Mode.DIV: lambda a, b: np.sign(a) * np.sign(b) * (np.abs(a) // np.maximum(np.abs(b), 1)),
    Mode.AND: np.bitwise_and,
}
_UNARY = Mode.ABS, Mode.CLZ
_U55_SCALAR, _U85_SCALAR = 1 << 7, 8


def elementwise(operation: Operation, parameter: int) -> None:
    if parameter not in [mode for mode in Mode if operation.u85 or mode < Mode.DIV]:
        raise StreamError(f"it has the unknown mode {parameter}")
    mode = Mode(parameter)
    operands = (_u85_operands if operation.u85 else _u55_operands)(operation, mode)
    if mode in (Mode.SHR, Mode.SHL) and (operands[1] >> 5).any():
        raise StreamError("it shifts by less than 0 or more than 31 bits")
    if mode is Mode.SHR:
        operation.store(operands[0], 1, operands[1])
        return
    multiplier, shift = (1, 0) if operation.scales_by_channel else scale_of(operation.registers, "OFM_SCALE")
    if operation.ifm.bits == 32 and (mode is Mode.MUL or not operation.u85):
        multiplier = 1
    result = _FUNCTIONS[mode](*operands)
    if mode is Mode.MUL and not shift and operation.ofm.bits == 32 and (result != result.astype(np.int32)).any():
        raise StreamError("a product does not fit 32 bits")
    operation.store(result, multiplier, shift)


def _operand(operation: Operation, source: FeatureMap, broadcast: int, scalar: bool) -> Array:
    """Without its zero point. `broadcast` has a bit for each of height, width and depth."""
    if scalar:
        values = np.full((1, 1, 1, 1), source.number("SCALAR", 32 if operation.u85 else 16))
    else:
        height, width, depth = (1 if broadcast >> axis & 1 else size for axis, size in enumerate(operation.shape))
        values = source.read((height, width, depth))
    return np.subtract(values, source.zero_point, dtype=np.int64)


def _u85_operands(operation: Operation, mode: Mode) -> list[Array]:
    registers, operands = operation.registers, []
    for name in ("IFM",) if mode in _UNARY else ("IFM", "IFM2"):
        source, broadcast = operation.ifm if name == "IFM" else operation.ifm2, registers[f"{name}_BROADCAST"]
        values = _operand(operation, source, broadcast, broadcast == _U85_SCALAR)
        headroom = registers.bits(f"{name}_SCALE", 38, 5)
        operands.append(scale(values, *scale_of(registers, f"{name}_SCALE"), rounding_of(registers, name), headroom))
    return operands


def _u55_operands(operation: Operation, mode: Mode) -> list[Array]:
    registers, first = operation.registers, _operand(operation, operation.ifm, 0, scalar=False)
    if mode in _UNARY:
        return [first]
    broadcast = registers["IFM2_BROADCAST"]
    second = _operand(operation, operation.ifm2, broadcast, bool(broadcast & _U55_SCALAR))
    operands = [second, first] if registers.bits("IFM2_BROADCAST", 6) else [first, second]
    if mode not in (Mode.ADD, Mode.SUB):
        return operands
    scaled = registers.bits("IFM_PRECISION", 8, 2)
    if not scaled:
        return [x * registers.bits(name, 0, 16) for x, name in zip(operands, ("OPA_SCALE", "OPB_SCALE"), strict=True)]
    # One operand has a 32-bit scale. The other is shifted left, and leaves one bit of the headroom for the sum.
    headroom, rounding = 20 if operation.ifm.bits == 8 else 15, rounding_of(registers, "IFM")
    return [
        scale(x, *scale_of(registers, "OPA_SCALE"), rounding, headroom) if index == scaled else x << headroom - 1
        for index, x in enumerate(operands, 1)
    ]
