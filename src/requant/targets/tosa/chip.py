"""What the lowering needs to know of the chip that will run its TOSA."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    # Ethos-U55 and U65 have no GATHER, INTDIV, 16-bit MATMUL, 32-bit REDUCE_MAX or bilinear RESIZE.
    limited: bool = False
    macs: int = 256  # Multiply-accumulates in a cycle.
    vela: bool = False  # Vela compiles the file, so the patterns that it gets wrong are avoided.
