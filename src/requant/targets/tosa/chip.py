"""What the lowering needs to know of the chip that will run its TOSA."""

from __future__ import annotations

from dataclasses import dataclass

# The windows that an Ethos-U takes as they are.
MAX_STRIDE, MAX_DILATION = 3, 2
MAX_KERNEL_AREA, MAX_KERNEL_HEIGHT = 4096, 64


@dataclass(frozen=True)
class Chip:
    """The defaults are all that TOSA has."""

    name: str
    macs: int = 256  # Multiply-accumulates in a cycle.
    gathers: bool = True  # GATHER.
    divides: bool = True  # INTDIV.
    wide_matmul: bool = True  # MATMUL of 16 bits.
    wide_extremes: bool = True  # REDUCE_MAX and REDUCE_MIN of 32 bits, and ARGMAX of 16 or over any length.
    wide_reverse: bool = True  # REVERSE of 32 bits.
    bilinear_resize: bool = True
    long_strides: bool = True  # Above 3.
    long_stride_cycles: int = 0  # For each position, where Vela makes an operation of each.
    long_dilations: bool = True  # Above 2.
    u55_backend: bool = False  # Vela compiles for U55 and U65 in one back end, whose slow and wrong cases are its own.
