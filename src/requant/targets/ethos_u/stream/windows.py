"""Operations that slide a kernel: convolutions and pools, and Ethos-U85's resize."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream.commands import StreamError
from requant.targets.ethos_u.stream.operation import Operation
from requant.targets.ethos_u.stream.scaling import magnitude, scale_of
from requant.targets.ethos_u.stream.weight_order import Layout
from requant.targets.ethos_u.stream.weights import WeightReader


class Pool(IntEnum):
    MAX = 0
    AVERAGE = 1
    REDUCE_SUM = 2
    SUM = 3  # This and the rest are Ethos-U85's.
    NONE = 4
    MIN = 5
    ARGMAX_X = 6


_MICROBLOCK_PIXELS = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 16}
_RESET, _KEEP, _FROM_IFM2 = range(3)  # What Ethos-U85's accumulators start from.
_NEAREST, _ZEROS = 1, 2  # Upscaling.
_BILINEAR, _REPLICATE = 0, 1  # Resizing.


class Window:
    """An operation's kernel. No register holds the size of its input, which follows from the output's."""

    def __init__(self, operation: Operation) -> None:
        self._operation, registers = operation, operation.registers
        flag = [registers.bits("KERNEL_STRIDE", bit) for bit in range(10)]
        if flag[5]:
            raise StreamError("it cuts its kernel into 4x4 parts")
        self.part_kernel = bool(flag[2])
        self.stride = 1 + flag[1] + 2 * flag[9], 1 + flag[0] + 2 * flag[6]
        self.dilation = 1 + flag[4], 1 + flag[3]
        self.reach = registers.size("KERNEL_HEIGHT"), registers.size("KERNEL_WIDTH")
        self.kernel = -(-self.reach[0] // self.dilation[0]), -(-self.reach[1] // self.dilation[1])
        self.padding = [
            [registers[f"IFM_PAD_{side}"] for side in sides] for sides in (("TOP", "BOTTOM"), ("LEFT", "RIGHT"))
        ]
        self.size = [
            (operation.shape[axis] - 1) * self.stride[axis] + self.reach[axis] - sum(self.padding[axis])
            for axis in (0, 1)
        ]

    def read(self, depth: int) -> Array:
        """The input without its zero point, upscaled but not padded."""
        source, upscale = self._operation.ifm, self._operation.registers["IFM_UPSCALE"]
        if min(self.size) < 1:
            raise StreamError("it reads only padding, and what the chip then does is not known")
        if upscale > _ZEROS:
            raise StreamError(f"it has the unknown upscaling {upscale}")
        height, width = (-(-size // 2) if upscale else size for size in self.size)
        kind = np.int32 if source.bits < 32 else np.int64
        x = np.subtract(source.read((height, width, depth)), source.zero_point, dtype=kind)
        if upscale:
            x = x.repeat(2, 1).repeat(2, 2)[:, : self.size[0], : self.size[1]]
        if upscale == _ZEROS:
            x[:, 1::2] = x[:, :, 1::2] = 0
        return np.asarray(x)

    def slide(self, x: Array, fill: int = 0) -> Array:
        """A view: [samples, height, width, kernel rows, kernel columns, depth]."""
        if any(map(any, self.padding)):
            x = np.pad(x, [[0, 0], *self.padding, [0, 0]], constant_values=fill)
        if self.reach == (1, 1):
            return x[:, :: self.stride[0], :: self.stride[1], None, None]
        windows = np.moveaxis(sliding_window_view(x, self.reach, (1, 2)), 3, 5)  # type: ignore[call-overload]
        return np.asarray(windows[:, :: self.stride[0], :: self.stride[1], :: self.dilation[0], :: self.dilation[1]])


class MacArray:
    """The multiply-accumulate array. `watch` sees the sums of every convolution with stored weights, with the bias."""

    def __init__(self, weights: WeightReader, watch: Callable[[Array], None] | None) -> None:
        self._weights, self._watch = weights, watch
        self._kept: Array | None = None  # Ethos-U85's accumulators, between the parts of one operation.

    def convolve(self, operation: Operation, parameter: int) -> None:
        window = Window(operation)
        x = window.read(operation.registers.size("IFM_DEPTH"))
        if operation.u85 and parameter:  # A matrix product: each row of the input has its own weights, in IFM2.
            codes = operation.ifm2.read((operation.shape[0], operation.shape[2], x.shape[3]))
            weights = np.subtract(codes, operation.ifm2.zero_point, dtype=np.int32)
            exact = _exact_float(magnitude(x) * magnitude(weights) * x.shape[3])
            self._finish(operation, (x.astype(exact) @ weights.astype(exact).swapaxes(2, 3)).astype(np.int64))
            return
        weights = self._read_weights(operation, window, x.shape[3], depthwise=False)
        exact = _exact_float(magnitude(x) * int(np.abs(weights).sum((1, 2, 3), np.int64).max()))
        windows, matrices = window.slide(x.astype(exact)), weights.astype(exact).reshape(*weights.shape[:2], -1)
        sums = windows[:, :, :, 0].reshape(-1, matrices.shape[2]) @ matrices[:, 0].T
        for row in range(1, window.kernel[0]):
            sums += windows[:, :, :, row].reshape(-1, matrices.shape[2]) @ matrices[:, row].T
        self._finish(operation, sums.astype(np.int64).reshape(-1, *operation.shape), watched=True)

    def convolve_depthwise(self, operation: Operation, _: int) -> None:
        window = Window(operation)
        windows = window.slide(window.read(operation.shape[2]).astype(np.int64))
        weights = self._read_weights(operation, window, 1, depthwise=True)[..., 0].transpose(1, 2, 0)
        sums = np.einsum("nyxijc,ijc->nyxc", windows, weights.astype(np.int64, order="C"))
        self._finish(operation, sums, watched=True)

    def pool(self, operation: Operation, parameter: int) -> None:
        if parameter not in [mode for mode in Pool if operation.u85 or mode < Pool.SUM]:
            raise StreamError(f"it has the unknown mode {parameter}")
        mode, window = Pool(parameter), Window(operation)
        if mode is Pool.NONE:
            self._finish(operation, np.zeros((1, 1, 1, 1), np.int64))
            return
        x = window.read(operation.registers.size("IFM_DEPTH") if mode is Pool.REDUCE_SUM else operation.shape[2])
        limits, zero_point = np.iinfo(operation.ifm.dtype), operation.ifm.zero_point
        lowest, highest = limits.min - zero_point, limits.max - zero_point  # Padding never wins.
        if mode in (Pool.MAX, Pool.MIN):
            join, fill = (np.maximum, lowest) if mode is Pool.MAX else (np.minimum, highest)
            extremes = join.reduce(window.slide(x, fill), (3, 4))
            self._finish(operation, extremes, join) if operation.u85 else operation.store(extremes)
        elif mode is Pool.ARGMAX_X:  # The index lies above the value's 16 bits.
            rows = window.slide(x, lowest)[:, :, :, 0]
            self._finish(operation, rows.argmax(3) << 16 | rows.max(3) & 0xFFFF, join=None)
        elif mode is Pool.REDUCE_SUM:
            self._finish(operation, window.slide(x).sum((3, 4, 5), np.int64)[..., None])
        else:
            sums = window.slide(x).sum((3, 4), np.int64)
            # Ethos-U55 divides only where there is padding, and otherwise leaves that to the scale.
            divides = mode is Pool.AVERAGE and (operation.u85 or any(map(any, window.padding)))
            if divides:  # By the number of real elements, with ties away from zero.
                counts = window.slide(np.ones((1, *x.shape[1:3], 1), np.int64)).sum((3, 4))
                sums = np.sign(sums) * ((2 * np.abs(sums) + counts) // np.maximum(2 * counts, 1))
            operation.store(sums) if divides and not operation.u85 else self._finish(operation, sums)

    def _read_weights(self, operation: Operation, window: Window, inputs: int, *, depthwise: bool) -> Array:
        registers, macs = operation.registers, operation.registers.hardware.macs
        if operation.u85:
            if (pixels := _MICROBLOCK_PIXELS.get(registers.bits("ACC_FORMAT", 8, 3))) is None:
                raise StreamError("it has an unknown microblock")
            microblock = macs // 8 // pixels
            sparse, fast = (bool(registers.bits("WEIGHT_FORMAT", bit)) for bit in (4, 0))
        else:
            microblock, sparse, fast = 4 if macs == 32 else 8, False, False
        layout = Layout(
            registers.hardware,
            (operation.shape[2], *window.kernel, inputs),
            window.stride,
            window.dilation,
            operation.ifm.bits,
            registers.size("OFM_BLK_DEPTH"),
            depthwise,
            window.part_kernel and not depthwise,
            microblock,
            sparse and not depthwise,
            fast,
        )
        return self._weights(registers, operation.memory, layout)

    def _finish(self, operation: Operation, sums: Array, join: np.ufunc | None = np.add, watched: bool = False) -> None:
        registers = operation.registers
        start = registers.bits("ACC_FORMAT", 4, 2) if operation.u85 else _RESET
        if start == _FROM_IFM2 and join is np.add:
            sums = sums + operation.ifm2.read(operation.shape) - operation.ifm2.zero_point
        elif start == _KEEP and join is not None and self._kept is not None and self._kept.shape[1:] == operation.shape:
            sums = join(self._kept, sums)
        elif start != _RESET:
            raise StreamError("its accumulators start from nothing that is known")
        bits = {0: 32, 1: 48 if operation.u85 else 40}.get(registers.bits("ACC_FORMAT", 0, 2))
        if bits is None or sums.min() < -(1 << bits - 1) or sums.max() >= 1 << bits - 1:
            raise StreamError("its sums do not fit its accumulators")
        self._kept = sums if operation.u85 and registers.bits("ACC_FORMAT", 6) else None
        if self._kept is None:
            sums, multiplier, shift = operation.biased(sums)
            if watched and self._watch:
                self._watch(sums)
            operation.store(sums, multiplier, shift)


def _exact_float(bound: int) -> type[np.floating]:  # type: ignore[type-arg]
    """One that holds every partial sum. 48 bits of accumulator are within float64's 53."""
    return np.float32 if bound <= 2**24 else np.float64


def resize(operation: Operation, mode: int) -> None:
    """TOSA's RESIZE, times 2^16. The kernel's registers hold the input's size."""
    if mode > 2:
        raise StreamError(f"it has the unknown mode {mode}")
    registers = operation.registers
    sizes = registers.size("KERNEL_HEIGHT"), registers.size("KERNEL_WIDTH")
    x = np.subtract(operation.ifm.read((*sizes, operation.shape[2])), operation.ifm.zero_point, dtype=np.int64)
    for axis, name in enumerate(("RESIZE_Y", "RESIZE_X")):
        numerator = registers.size(f"{name}_NUMERATOR")
        step = registers.bits(f"{name}_STEP", 32, 4) * numerator + registers.bits(f"{name}_STEP", 0, 11)
        positions = np.arange(operation.shape[axis]) * step + registers.signed(f"{name}_OFFSET", 12)
        index, fraction = np.divmod(positions * (mode != _REPLICATE), numerator)
        before, after = (x.take(index + offset, 1 + axis, mode="clip") for offset in (0, 1))
        weight = fraction.reshape(-1, *(1,) * (2 - axis))
        if mode == _BILINEAR:
            x = before * (numerator - weight) + after * weight
        else:
            x = np.where(2 * weight < numerator, before, after)
    operation.store(x << 16, *scale_of(registers, "OFM_SCALE"))
