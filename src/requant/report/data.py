"""The report's facts. They are saved as report.json, so a new field needs a default."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, computed_field

from requant.budget import clock_of
from requant.ir.graph import MAIN
from requant.ir.program import FLOAT_MODEL
from requant.prune.cuts import LayerCut
from requant.recover.tally import OutputAccuracy
from requant.runtime.emulator import EmulatorResult
from requant.runtime.tables import TablePlot
from requant.runtime.validator import MetricResult
from requant.search.result import SearchPoint
from requant.simplify.prune import DeadChannels
from requant.targets.base import Limit, StreamCheck


class Histogram(BaseModel, frozen=True):
    """Calibration values in equal bins from `low` to `high`, and the range that the encoding holds."""

    low: float
    high: float
    counts: tuple[int, ...]
    range: tuple[float, float]


class Layer(BaseModel, frozen=True):
    node: str
    kind: str
    module: str = ""
    line: str = ""
    activation_bits: int | None = None
    weight_bits: int | None = None
    own_sqnr: float | None = None  # Of the outputs, to first order, if only this layer rounded.
    sqnr_so_far: float | None = None  # Emulated, with every earlier layer's error.
    clipped: float | None = None  # The share of calibration values outside its range.
    cycles: int | None = None
    macs: int | None = None
    mac_use: float | None = None  # The share of the MAC array that its cycles use.
    waits_for: Limit | None = None  # During most of its cycles.
    sram_bytes: int | None = None  # The most working memory that is live while it runs, with other layers' tensors.
    flash_bytes: int | None = None  # Its weights, scales and tables. What layers share counts toward the first.
    histogram: Histogram | None = None
    outlier: float | None = None  # How many times one channel's parameters exceed the others', where that is huge.

    @property
    def title(self) -> str:
        return f"argument {self.node}" if self.kind == "Input" else short_name(self.module) or f"{self.node} in forward"


def short_name(module: str) -> str:
    """TFLite's converter joins the names of all that it fuses. The first, as a glob, stands for them."""
    first, fused, _ = module.partition(";")
    return first + ";*" * bool(fused)


class Step(BaseModel, frozen=True):
    """Consecutive passes of one layer that wait for the same thing, and the most working memory that is live."""

    layer: str  # Its title.
    cycles: int
    waits_for: Limit
    sram_bytes: int
    dram_bytes: int


class GraphCost(BaseModel, frozen=True):
    file: str
    device: str
    entry: str = MAIN
    cycles: int | None = None
    sram_bytes: int | None = None
    flash_bytes: int | None = None


class StateCopies(BaseModel, frozen=True):
    """The delay lines hold `history_bytes`. The other sizes are what the CPU copies in one call."""

    delay_lines: int
    history_bytes: int
    read_bytes: int  # The frames that the NPU reads.
    new_bytes: int  # Those that it writes.
    other_bytes: int  # The rest of the state, in and out.

    @property
    def copied_bytes(self) -> int:
        return self.read_bytes + self.new_bytes + self.other_bytes


class Facts(BaseModel, frozen=True):
    target: str
    precision: str
    engine: str
    engine_description: str
    arguments: tuple[str, ...]

    measured_on: Literal["evaluation", "held-out", "calibration", "example"]
    samples: int
    reference: str = FLOAT_MODEL  # What the outputs are compared with.
    sqnr: float | None  # Of the worst output or part.
    outputs: tuple[OutputAccuracy, ...]
    worst_layers: tuple[Layer, ...] = ()
    warning: str | None = None
    min_sqnr: float | None = None
    metric: MetricResult | None = None
    emulator: EmulatorResult | None = None
    stream_check: StreamCheck | None = None
    techniques: tuple[str, ...] = ()  # Those that measured better, and were kept.

    # The vendor compiler's estimates for one call, of the slowest entry.
    cycles: int | None = None
    milliseconds: float | None = None
    sram_bytes: int | None = None
    dram_bytes: int | None = None
    flash_bytes: int | None = None
    figures: dict[str, int] = {}
    graphs: tuple[GraphCost, ...] = ()
    state: StateCopies | None = None
    steps: tuple[Step, ...] = ()  # In the order in which they run.
    peak: dict[str, int] = {}  # The bytes of each tensor in SRAM when that is fullest.
    wide_figures: dict[str, int] = {}  # `figures` and `flash_bytes` of the program at a16w8, after a search.

    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    layers: tuple[Layer, ...] = ()  # In the order in which they run.
    tables: tuple[TablePlot, ...] = ()
    search: tuple[SearchPoint, ...] = ()
    cuts: tuple[LayerCut, ...] = ()
    dead_channels: tuple[DeadChannels, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def clock_mhz(self) -> float | None:
        """The NPU's clock that `milliseconds` assumes."""
        return clock_of(self.cycles, self.milliseconds)
