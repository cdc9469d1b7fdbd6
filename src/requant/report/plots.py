"""The geometry of the report's plots. The template draws it as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from requant.report.data import Histogram
from requant.runtime.tables import TablePlot
from requant.search.result import SearchPoint


@dataclass(frozen=True)
class Axis:
    """Maps `low` to the pixel `start` and `high` to the pixel `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def over(cls, values: Iterable[float], start: float, end: float) -> Axis:
        ordered = sorted(values)
        return cls(ordered[0], ordered[-1], start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    paths: tuple[str, ...]


def histogram(data: Histogram, width: int, height: int) -> Plot:
    """Heights are logarithmic, so that one outlier shows."""
    x = Axis(data.low, data.high, 0, width)
    y = Axis(0, math.log1p(max(data.counts)), height, 1)
    step = width / len(data.counts)
    bars = "".join(f"V{y(math.log1p(count)):g}h{step:g}" for count in data.counts)
    return Plot(x, y, (f"M0 {height}{bars}V{height}Z",))


def table(data: TablePlot, box: tuple[int, int, int, int]) -> Plot:
    """The function, then the table. The function may leave the box, where the table saturates."""
    left, top, right, bottom = box
    x, y = Axis(data.low, data.high, left, right), Axis.over(data.table, bottom, top)
    inputs = Axis(0, len(data.table) - 1, left, right)

    def line(values: Sequence[float | None]) -> str:
        path, drawing = "", False
        for index, value in enumerate(values):
            if value is not None:
                path += f"{'L' if drawing else 'M'}{inputs(index):g} {min(max(y(value), -1e3), 1e3):g}"
            drawing = value is not None
        return path

    return Plot(x, y, (line(data.function), line(data.table)))


def memory(sizes: Sequence[int], box: tuple[int, int, int, int]) -> Plot:
    """One bar of equal width for each step, so that a short step with the peak shows."""
    left, top, right, bottom = box
    return Plot(Axis(0, len(sizes), left, right), Axis(0, max(sizes), bottom, top), ())


def is_curve(points: Sequence[SearchPoint]) -> bool:
    """The program and its own emulation are one choice. A label ends with the choice's precisions."""
    return len({point.label.partition(", ")[2] or point.label for point in points}) > 1


def search(points: Sequence[SearchPoint], box: tuple[int, int, int, int]) -> Plot:
    left, top, right, bottom = box
    x, y = Axis.over((p.cost for p in points), left, right), Axis.over((p.sqnr for p in points), bottom, top)
    best: list[SearchPoint] = []
    for point in sorted(points, key=lambda point: (point.cost, -point.sqnr)):
        if not best or point.sqnr > best[-1].sqnr:
            best.append(point)
    return Plot(x, y, ("M" + "L".join(f"{x(point.cost):g} {y(point.sqnr):g}" for point in best),))
