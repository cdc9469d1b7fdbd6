"""Sum up, sample by sample and in constant memory, how far each output is from the float model's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np
from pydantic import BaseModel

from requant.numerics.encoding import Array
from requant.quantize.sqnr import bounded, decibels, energies
from requant.quantize.statistics import SATURATED
from requant.recover.breakdown import Breakdown
from requant.recover.scores import ScoreEvidence

Pieces = Sequence[tuple[Array, Array]]  # Each part of one output: what is expected, and what came.


class OutputAccuracy(BaseModel, frozen=True):
    """One output, or one part of it, against the float model."""

    name: str
    part: int | None = None
    sqnr: float | None = None  # Of real numbers.
    agreement: float | None = None  # The share of rows of scores whose largest is at the same index.
    constant_agreement: float | None = None  # What always giving the float model's commonest answer gets.
    exact: float | None = None  # The share of integers or booleans that are equal.

    # What the pooled SQNR hides: see recover/breakdown.py.
    quiet_sqnr: float | None = None
    channel_sqnr: float | None = None
    channel: tuple[int, int] | None = None  # An axis and an index.
    varying_sqnr: float | None = None
    worst_sample: int | None = None  # Its index among those that were scored.
    worst_sample_sqnr: float | None = None

    @property
    def weakest(self) -> dict[str, float]:
        """The SQNRs that have a floor of their own, each with words for what it measures."""
        axis, index = self.channel or (0, 0)
        figures = {
            "its quiet samples": self.quiet_sqnr,
            f"its worst sample (number {self.worst_sample} of those scored)": self.worst_sample_sqnr,
            f"its quiet channels (the worst is index {index} of axis {axis})": self.channel_sqnr,
            "what varies between samples": self.varying_sqnr,
        }
        return {words: sqnr for words, sqnr in figures.items() if sqnr is not None}

    @property
    def title(self) -> str:
        return self.name if self.part is None else f"{self.name}, part {self.part}"


@dataclass
class Tally:
    """Of one part. For integers, `signal` counts them all and `noise` the wrong ones."""

    breakdown: Breakdown | None
    signal: float = 0.0
    noise: float = 0.0
    reals: int = 0
    masked: int = 0
    rows: int = 0
    agreed: int = 0
    answers: Counter[int] = field(default_factory=Counter)
    like_an_input: bool = False  # In its size, as a waveform or a reconstruction is.
    evidence: ScoreEvidence = field(default_factory=ScoreEvidence)

    def add(self, expected: Array, actual: Array, inputs: Sequence[Array], *, decides: bool) -> tuple[float, float]:
        """Returns this sample's signal and noise."""
        signal, noise = float(expected.size), float((expected != actual).sum())
        if expected.dtype.kind == "f":
            signal, noise = energies(expected, actual)
            usable = int((np.abs(expected) < np.float32(SATURATED)).sum())
            self.reals, self.masked = self.reals + usable, self.masked + expected.size - usable
            if self.breakdown is not None:
                self.breakdown.add(expected, actual, inputs)
            if decides and (rows := self.evidence.add(expected)) is not None:
                self.like_an_input |= any(x.size == expected.size for x in inputs)
                same = rows.argmax(1) == actual.reshape(rows.shape).argmax(1)
                self.answers.update(rows.argmax(1).tolist())
                self.rows, self.agreed = self.rows + same.size, self.agreed + int(same.sum())
        self.signal, self.noise = self.signal + signal, self.noise + noise
        return signal, noise

    def result(self, name: str, part: int | None) -> OutputAccuracy:
        seen = self.evidence
        scores = seen.is_distribution or ((seen.is_peaked or seen.is_few_logits) and not self.like_an_input)
        weakest = {} if self.breakdown is None else asdict(self.breakdown.result())
        return OutputAccuracy(
            name=name,
            part=part,
            sqnr=decibels(self.signal, self.noise) if self.reals else None,
            agreement=self.agreed / self.rows if scores else None,
            constant_agreement=max(self.answers.values()) / self.rows if scores else None,
            exact=(self.signal - self.noise) / self.signal if self.signal and not self.reals else None,
            **{key: bounded(value) if isinstance(value, float) else value for key, value in weakest.items()},  # type: ignore[arg-type]
        )


class Tallies:
    """`carried` names the outputs that are only fed back. `probabilities` is as scores.py gives it.

    Without a float graph to tell them, probabilities are those whose first sample lies in [0, 1].
    """

    def __init__(self, carried: Container[str], probabilities: Container[tuple[str, int]] | None) -> None:
        self._carried, self._probabilities = carried, probabilities
        self.parts: dict[tuple[str, int | None], Tally] = {}  # An output that is whole has no index.

    def add(self, name: str, pieces: Pieces, inputs: Sequence[Array]) -> list[tuple[float, float]]:
        """Returns each part's signal and noise. `inputs` are the sample's real ones."""
        decides = len(pieces) == 1 and name not in self._carried
        return [tally.add(*x, inputs, decides=decides) for tally, x in zip(self._of(name, pieces), pieces, strict=True)]

    def add_quiet(self, name: str, pieces: Pieces, inputs: Sequence[Array]) -> None:
        """For a sample that was picked for being quiet. It counts only towards the SQNR of quiet samples."""
        for tally, (expected, actual) in zip(self._of(name, pieces), pieces, strict=True):
            if tally.breakdown is not None and expected.dtype.kind == "f":
                tally.breakdown.add(expected, actual, inputs, only_quiet=True)

    def results(self) -> tuple[OutputAccuracy, ...]:
        return tuple(tally.result(*part) for part, tally in self.parts.items())

    def _of(self, name: str, pieces: Pieces) -> list[Tally]:
        parts = [(name, index if len(pieces) > 1 else None) for index in range(len(pieces))]
        for index, (part, (truth, _)) in enumerate(zip(parts, pieces, strict=True)):
            if part not in self.parts:
                known = self._probabilities
                unit = bool(((truth >= 0) & (truth <= 1)).all()) if known is None else (name, index) in known
                self.parts[part] = Tally(None if name in self._carried else Breakdown(probabilities=unit))
        return [self.parts[part] for part in parts]
