"""Try a program on its vendor's emulator, since their compiler can get a valid graph wrong without an error."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from pydantic import BaseModel

from requant.budget import POOR_DB, Figures, least_sqnr
from requant.data.dataset import Dataset
from requant.data.samples import Model
from requant.errors import ToolError
from requant.ir import Graph
from requant.ops.boundary import parts_of
from requant.options import Options
from requant.recover.tally import OutputAccuracy
from requant.recover.work import elements, samples_within
from requant.runtime.accuracy import measure
from requant.runtime.runner import Runner
from requant.targets.base import CheckEngine

_MOST_SAMPLES, _MOST_MULTIPLICATIONS = 4, 1 << 31  # A few seconds of the emulator's time.
_GAP_DB = 12.0  # Other rounding on the chip costs far less than this gap.
_SAME_DB = 0.5
# Two roundings of n elements differ in SQNR by chance, with a standard deviation of 8.7 dB / sqrt(n). This is three.
_CHANCE_DB = 26.0


class EmulatorResult(BaseModel, frozen=True):
    """The worst output on the vendor's emulator, and on the default engine for the same few samples."""

    samples: int
    sqnr: float
    default_sqnr: float


@dataclass(frozen=True)
class EmulatorCheck:
    result: EmulatorResult | None = None
    warning: str | None = None
    notes: tuple[str, ...] = ()
    missed: float | None = None  # The emulator's SQNR, if it is too low, and lower than the default engine's.
    title: str | None = None

    def applied_to(self, figures: Figures) -> Figures:
        return figures if self.missed is None else replace(figures, sqnr=self.missed, basis=self.title)


def check_on_emulator(runner: Runner, graph: Graph, model: Model, samples: Dataset, options: Options) -> EmulatorCheck:
    """The check is empty for a target that has no emulator."""
    if (engine := runner.target.check_engine) is None:
        return EmulatorCheck()
    count = min(samples_within(graph, _MOST_MULTIPLICATIONS), _MOST_SAMPLES)
    call = f'compiled.run(x, engine="{engine.name}")'
    if why := _why_not(engine, count, options):
        return EmulatorCheck(notes=(f"The program was not run on {engine.title}: {why}. {call} runs it there.",))
    least = -math.inf if (asked := least_sqnr(options)) is None else asked
    own = Runner(runner.manifest, runner.files)  # The emulator's process ends with it.
    try:
        usual, emulated = (measure(own, graph, model, samples.head(count), engine=x) for x in (None, engine.name))
    except ToolError as error:
        return EmulatorCheck(warning=f"The program compiles, but fails on {engine.title}. {str(error).splitlines()[0]}")
    notes = (f"The metric was not run on {engine.title}.",) * (options.max_drop is not None)
    if usual.sqnr is None or emulated.sqnr is None:
        return EmulatorCheck(notes=notes)
    result = EmulatorResult(samples=usual.samples, sqnr=emulated.sqnr, default_sqnr=usual.sqnr)
    faults = [
        (theirs.sqnr, ours.sqnr, ours.title)
        for ours, theirs in zip(usual.outputs, emulated.outputs, strict=True)
        if ours.sqnr is not None
        and theirs.sqnr is not None
        and theirs.sqnr
        < max(min(ours.sqnr - _chance(graph, ours, usual.samples), least), min(ours.sqnr - _GAP_DB, POOR_DB))
    ]
    if not faults:
        return EmulatorCheck(result, notes=notes)
    sqnr, expected, title = min(faults)
    warning = (
        f"On {engine.title}, {title} has an SQNR of {sqnr:.1f} dB, where compiled(x) has {expected:.1f}. "
        f"The chip is likely to lose as much. Try another precision, check it with {call}, "
        "and report the model as a bug."
    )
    return EmulatorCheck(result, warning, notes, sqnr if sqnr < least else None, engine.title)


def _why_not(engine: CheckEngine, count: int, options: Options) -> str | None:
    if not engine.installed():
        return "that is not installed"
    if not count:
        return "a model of this size takes too long on it"
    return 'effort="fast" leaves that out' if options.effort == "fast" and options.min_sqnr is None else None


def _chance(graph: Graph, output: OutputAccuracy, samples: int) -> float:
    """By how many dB the engines can differ on so few elements, if both are right."""
    part = parts_of(graph.outputs[output.name])[output.part or 0]
    return _SAME_DB + min(_CHANCE_DB / math.sqrt(samples * elements(part)), _GAP_DB)
