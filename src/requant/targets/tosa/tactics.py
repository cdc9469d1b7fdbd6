"""The ways to spell one quantized graph in TOSA. All give the same integers; they differ in cycles and memory."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tactics:
    """The default is the plain spelling."""

    # A layer with few input channels takes neighbouring columns as channels, and gives up to this many at once.
    columns: int = 0
    # The most bytes of tokens that a linear layer reads at once, and of scores that a softmax does.
    token_bytes: int | None = None
    head_bytes: int | None = None
    # The SRAM into which large layers' inputs are staged, where working memory is DRAM.
    staging_bytes: int | None = None
    # Operators that Vela miscompiled, and that are now kept from fusing with anything.
    isolated: tuple[str, ...] = ()


PLAIN = Tactics()
