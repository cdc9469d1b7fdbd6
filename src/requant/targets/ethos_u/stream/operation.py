"""What all operations share: their feature maps, and the output stage."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream.commands import Registers, StreamError
from requant.targets.ethos_u.stream.feature_map import FeatureMap, Shape
from requant.targets.ethos_u.stream.memory import INTERNAL, Memory, Span
from requant.targets.ethos_u.stream.scaling import rounding_of, scale, scale_of
from requant.targets.ethos_u.stream.weights import channel_scales

_TABLE_MEMORY, _SLOT = 2048, 256
_U55_FIRST_TABLE = 16
_U55_CLIP_BITS = {3: 8, 5: 16}  # Besides the output's own width.
_U85_TABLE_BITS = {4: 8, 8: 16}  # Signed, with as many bits out as in.
_SMALLEST_INTERNAL = 16 * 1024  # With no more, an operation without a table uses the tables' bytes too.
_TRANSPOSES = {0: (1, 2, 3), 1: (2, 1, 3), 2: (1, 3, 2), 3: (2, 3, 1), 6: (3, 1, 2), 7: (3, 2, 1)}


class Operation:
    def __init__(self, registers: Registers, memory: Memory, chained: dict[int, Array]) -> None:
        self.registers, self.memory, self.u85 = registers, memory, registers.hardware.u85
        self._chained = chained
        self.ifm, self.ofm = (FeatureMap(name, registers, memory, chained) for name in ("IFM", "OFM"))
        self.shape: Shape = registers.size("OFM_HEIGHT"), registers.size("OFM_WIDTH"), registers.size("OFM_DEPTH")

    @cached_property
    def ifm2(self) -> FeatureMap:
        return FeatureMap("IFM2", self.registers, self.memory, self._chained)

    @property
    def scales_by_channel(self) -> bool:
        return not self.registers.bits("OFM_PRECISION", 8)

    def biased(self, sums: Array) -> tuple[Array, Array | int, Array | int]:
        """The accumulators with their bias, and their multipliers and shifts."""
        if not self.scales_by_channel:
            return sums, *scale_of(self.registers, "OFM_SCALE")
        biases, multipliers, shifts = channel_scales(self.registers, self.memory, self.shape[2])
        return sums + biases, multipliers, shifts

    def store(self, values: Array, multiplier: Array | int = 1, shift: Array | int = 0) -> None:
        """Scale, add the zero point, clamp, look up and write."""
        values = scale(values, multiplier, shift, rounding_of(self.registers, "OFM"))
        values = self._activate_u85(values) if self.u85 else self._activate_u55(values)
        values = np.broadcast_to(values, (len(values), *self.shape))
        if self.u85:
            reversed_axis, transpose = (self.registers.bits("OFM_PRECISION", *field) for field in ((9, 2), (11, 3)))
            if transpose not in _TRANSPOSES:
                raise StreamError(f"it has the unknown transposition {transpose}")
            values = (np.flip(values, reversed_axis) if reversed_axis else values).transpose(0, *_TRANSPOSES[transpose])
        self.ofm.write(values)

    def check_overlap(self, *, in_place: bool) -> None:
        """The chip works block by block, so an output may replace an input only element for element."""
        inputs = [span for source in (self.ifm, self.__dict__.get("ifm2")) if source for span in source.spans]
        replaced = [span[:4] for span in self.ofm.spans if in_place]
        others = [span for span in inputs if span[:4] not in replaced]
        if self.memory.overlap(others, self.ofm.spans):
            raise StreamError("it overwrites its input before it has read all of it")

    def _activate_u55(self, values: Array) -> Array:
        function, clip = self.registers.bits("ACTIVATION", 0, 5), self.registers.bits("ACTIVATION", 12, 3)
        if 0 < function < _U55_FIRST_TABLE or (clip and clip not in _U55_CLIP_BITS):
            raise StreamError(f"it has the unknown activation {self.registers['ACTIVATION']:#x}")
        bits, size = _U55_CLIP_BITS.get(clip, self.ofm.bits), self.registers.hardware.internal_bytes
        if not function and size <= _SMALLEST_INTERNAL:
            self.memory.spoil(Span(INTERNAL, size - _TABLE_MEMORY, (_TABLE_MEMORY,)))
        if bits > 16:
            return np.clip(values, -(2**31), 2**31 - 1)
        values = self._clamped(values + self.ofm.zero_point, bits)
        return self._looked_up(values, bits, _SLOT * (function - _U55_FIRST_TABLE)) if function else values

    def _activate_u85(self, values: Array) -> Array:
        function, table = self.registers.bits("ACTIVATION", 0, 5), self.registers.bits("ACTIVATION", 5, 3)
        # An 8-bit index may also give 16 or 32 bits.
        bits = _U85_TABLE_BITS.get(4 if function in (5, 7) else 8 if function == 9 else function)
        if function and bits is None:
            raise StreamError(f"it has the unknown activation {function}")
        values = values + self.ofm.zero_point
        if not self.registers.bits("ACTIVATION", 12):
            values = self._clamped(values, bits or self.ofm.bits)
        size = _TABLE_MEMORY if bits == 16 else _SLOT * self.ofm.bits // 8
        return self._looked_up(values, bits, table * size) if bits else values

    def _clamped(self, values: Array, bits: int) -> Array:
        low, high = self.ofm.number("ACTIVATION_MIN"), self.ofm.number("ACTIVATION_MAX")
        least = -(1 << bits - 1) if self.ofm.signed else 0
        return np.asarray(values.clip(max(low, least), min(high, least + (1 << bits) - 1), out=values))

    def _looked_up(self, values: Array, bits: int, offset: int) -> Array:
        address, size = self.registers.hardware.internal_bytes - _TABLE_MEMORY + offset, self.ofm.bits // 8
        if bits == 8:
            entries = self.memory.read(Span(INTERNAL, address, (256,), (size,), self.ofm.dtype))[0]
            return np.asarray(entries[values + 128 * self.ofm.signed & 255])
        # 512 pairs of a base and a slope give 16.7 fixed point. An int16 result rounds it, with ties up.
        pairs = self.memory.read(Span(INTERNAL, address, (512, 2), (4, 2), np.dtype("<i2")))[0].astype(np.int32)
        curve = (128 * pairs[:, :1] + pairs[:, 1:] * np.arange(128, dtype=np.int32)).ravel()
        if self.ofm.bits == 16:
            curve = np.clip(curve + 64 >> 7, -(2**15), 2**15 - 1)
        return np.asarray(curve[values + 2**15 & 0xFFFF])
