"""Keep a quarter of the calibration samples aside, to judge what was fitted to the rest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from requant.ir.evaluate import Feed
from requant.reset import RESET, Reset

_EVERY = 4
_MOST_HELD = 64


@dataclass(frozen=True)
class Share:
    """Every fourth sample, or the others: data is often sorted by class. With state, whole sequences are dealt."""

    samples: Iterable[Feed | Reset]
    stateful: bool
    held: bool

    def __iter__(self) -> Iterator[Feed | Reset]:
        unit, within = 0, False
        for sample in self.samples:
            if (unit % _EVERY == _EVERY - 1 and unit < _EVERY * _MOST_HELD) == self.held:
                yield sample
            unit += (sample is RESET and within) if self.stateful else sample is not RESET
            within = sample is not RESET


@dataclass(frozen=True)
class Head:
    """The first `count` samples, with the resets among them."""

    samples: Iterable[Feed | Reset]
    count: int

    def __iter__(self) -> Iterator[Feed | Reset]:
        left = self.count
        for sample in self.samples:
            yield sample
            left -= sample is not RESET
            if left == 0:
                return


def hold_out(samples: Iterable[Feed | Reset], stateful: bool) -> tuple[Share, Share] | None:
    """The samples to fit to and those to judge by, if there are enough to divide."""
    held = Share(samples, stateful, held=True)
    return (Share(samples, stateful, held=False), held) if any(sample is not RESET for sample in held) else None
