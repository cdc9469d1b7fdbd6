"""The ways to lower one quantized graph for Vela. All give the same integers; they differ in cycles and memory."""

from __future__ import annotations

from dataclasses import dataclass

from requant.ir import Graph
from requant.ir.trace import Trace
from requant.targets.ethos_u.borders import fold_borders
from requant.targets.ethos_u.concats import copy_into_concats
from requant.targets.ethos_u.edges import speed_up_edges
from requant.targets.ethos_u.elementwise import prefer_elementwise
from requant.targets.ethos_u.exchanges import transpose_by_exchanges
from requant.targets.ethos_u.long_rows import transpose_in_runs
from requant.targets.ethos_u.pixels import join_pixels
from requant.targets.ethos_u.staging import stage_in_sram
from requant.targets.ethos_u.tiling import tile_heads, tile_tokens
from requant.targets.ethos_u.vela_faults import avoid_faults, isolate
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.target import to_tosa


@dataclass(frozen=True)
class Schedule:
    """The default is the plain lowering."""

    columns: int = 0  # The most that a layer with few input channels gives at once.
    pixels: bool = False  # A 1x1 layer with few input channels takes several pixels at once.
    # The most bytes of tokens that a linear layer reads at once, and of scores that a softmax does.
    token_bytes: int | None = None
    head_bytes: int | None = None
    # The SRAM into which large layers' inputs are staged, where working memory is DRAM.
    staging_bytes: int | None = None
    # The bytes of a plane that are moved together, where convolutions stand in for transposes of few channels.
    run_bytes: int | None = None
    exchanges: bool = False  # Transposes of many axes are planned here, and not by Vela.
    copies: bool = False  # So are the copies into a concatenation of channels.
    borders: bool = False  # Constant columns beside a picture go into its layer's biases.
    elementwise: bool = False  # Changes of width and repetitions are products and maxima.
    # Operators that Vela miscompiled, and that are now kept from fusing with anything.
    isolated: tuple[str, ...] = ()


PLAIN = Schedule()


def lower_scheduled(laid_out: Graph, chip: Chip, schedule: Schedule = PLAIN, trace: Trace | None = None) -> Graph:
    """The TOSA graph that Vela gets."""
    trace = trace or Trace()
    if schedule.token_bytes:
        laid_out = trace.run(tile_tokens, laid_out, schedule.token_bytes)
    if schedule.head_bytes:
        laid_out = trace.run(tile_heads, laid_out, schedule.head_bytes)
    if schedule.pixels:
        laid_out = trace.run(join_pixels, laid_out)
    if schedule.borders:
        laid_out = trace.run(fold_borders, laid_out)
    integer = to_tosa(laid_out, chip, trace, schedule.columns)
    if schedule.exchanges:
        integer = trace.run(transpose_by_exchanges, integer, chip)
    if schedule.staging_bytes:
        integer = trace.run(stage_in_sram, integer, chip, schedule.staging_bytes)
    if schedule.run_bytes:
        integer = trace.run(speed_up_edges, integer, chip, schedule.run_bytes, schedule.staging_bytes)
    if schedule.staging_bytes:
        integer = trace.run(transpose_in_runs, integer, chip)
    if schedule.copies:
        integer = trace.run(copy_into_concats, integer, chip)
    if schedule.elementwise:
        integer = trace.run(prefer_elementwise, integer, chip, schedule.staging_bytes)
    return trace.run(avoid_faults, trace.run(isolate, integer, chip, schedule.isolated), chip)
