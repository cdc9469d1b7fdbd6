"""What a program must reach, and what it did reach."""

from __future__ import annotations

import math
from dataclasses import dataclass

from requant.options import Options

AUTO_DB = 25.0  # What "auto" aims for when the user gave no budget.
NARROWING_DB = 35.0  # With no budget, weights that layers wait for are narrowed while a program stays above this.
POOR_DB = 20.0  # Under this, a precision that the user chose gets a warning.
# The same for a quantized file. It leaves nothing to choose, and LiteRT's own kernels can lie 23 dB apart on one.
QUANTIZED_FILE_DB = 12.0

# For what a pooled SQNR hides (recover/breakdown.py). Under this it warns, and a search aims a little higher.
_FLOOR_DB, _FLOOR_ROOM_DB = 15.0, 3.0


@dataclass(frozen=True)
class Figures:
    """Of the real program."""

    sqnr: float | None = None
    drop: float | None = None
    cycles: int | None = None
    milliseconds: float | None = None
    flash: int | None = None
    basis: str | None = None  # Where `sqnr` was measured, if not as the report's is.
    weakest: float = math.inf  # The lowest of the SQNRs that the pooled one hides.


def clock_of(cycles: int | None, milliseconds: float | None) -> float | None:
    """The MHz that a time assumes, without the division's last bits."""
    return float(f"{cycles / milliseconds / 1000:.9g}") if cycles and milliseconds else None


def duration(cycles: int | None, milliseconds: float | None) -> str:
    """A time is never shown without its clock."""
    if not (cycles and milliseconds):
        return ""
    decimals = max(2, 2 - math.floor(math.log10(milliseconds)))
    return f"{milliseconds:,.{decimals}f} ms at {clock_of(cycles, milliseconds):g} MHz"


def floor(min_sqnr: float | None) -> float:
    """The SQNR that quiet samples, quiet channels and the varying part should reach. A loose budget lowers it."""
    return _FLOOR_DB - (0.0 if min_sqnr is None else max(AUTO_DB - min_sqnr, 0.0))


@dataclass(frozen=True)
class Budget:
    min_sqnr: float | None = None
    max_drop: float | None = None
    max_flash: int | None = None
    max_cycles: int | None = None
    max_milliseconds: float | None = None
    floor_room: float = _FLOOR_ROOM_DB
    pruned: bool = False  # Then wider integers cannot win back what the model has lost.

    @classmethod
    def of(cls, options: Options) -> Budget:
        return cls(options.min_sqnr, options.max_drop, options.max_flash, options.max_cycles, options.max_milliseconds)

    @property
    def binds_accuracy(self) -> bool:
        return self.min_sqnr is not None or self.max_drop is not None

    @property
    def binds_time(self) -> bool:
        return self.max_cycles is not None or self.max_milliseconds is not None

    @property
    def aim(self) -> float | None:
        """The SQNR to search for."""
        return self.min_sqnr if self.binds_accuracy else AUTO_DB

    @property
    def weakest_aim(self) -> float:
        """The same for `Figures.weakest`. A miss is no refusal, and a metric alone sets none."""
        return -math.inf if self.aim is None else floor(self.aim) + self.floor_room

    def accurate(self, figures: Figures) -> bool:
        if self.pruned and not self.binds_accuracy:
            return True
        close = self.aim is None or figures.sqnr is None or figures.sqnr >= self.aim
        # A metric is often a share, whose last bits must not decide.
        return close and (self.max_drop is None or figures.drop is None or figures.drop <= self.max_drop + 1e-9)

    def merit(self, figures: Figures) -> tuple[bool, float]:
        """For choosing among programs that fall short: first the pooled SQNR, then the weakest."""
        return (True, figures.weakest) if self.accurate(figures) else (False, figures.sqnr or 0.0)

    def met(self, figures: Figures) -> bool:
        """As far as the user gave one."""
        return self.fits(figures) and (not self.binds_accuracy or self.accurate(figures))

    def fits(self, figures: Figures) -> bool:
        return not self.excess_flash(figures) and (figures.cycles or 0) <= self.cycle_limit(figures)

    def cycle_limit(self, figures: Figures) -> float:
        """The stricter of the two, at the clock that `figures` show."""
        limit = self.max_cycles or math.inf
        if self.max_milliseconds is None or not (figures.cycles and figures.milliseconds):
            return limit
        return min(limit, figures.cycles * (self.max_milliseconds / figures.milliseconds))

    def excess_flash(self, figures: Figures) -> int:
        return max((figures.flash or 0) - self.max_flash, 0) if self.max_flash else 0


def least_sqnr(options: Options) -> float | None:
    """Under this, a compile warns or is refused."""
    if Budget.of(options).binds_accuracy:  # The user has said what is good enough.
        return options.min_sqnr
    return AUTO_DB if options.precision == "auto" and not Budget.of(options).binds_time else POOR_DB
