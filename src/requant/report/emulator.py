"""Try an HTP program on Qualcomm's emulator, since its compiler can get a valid graph wrong without an error."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from requant.data.samples import Feeder
from requant.errors import ToolError
from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.ops import Join
from requant.options import Options
from requant.report.accuracy import Reference, measure
from requant.report.data import EmulatorResult, OutputAccuracy
from requant.reset import Reset
from requant.runtime.runner import Runner
from requant.search.budget import Figures
from requant.search.cost_model import elements, multiplications
from requant.search.holdout import Head
from requant.targets.htp import qnn

_MOST_SAMPLES, _MOST_MULTIPLICATIONS = 4, 1 << 31  # A few seconds of the emulator's time.
_POOR_DB, _GAP_DB = 20.0, 12.0  # Other rounding on the chip costs far less than this gap.
_SAME_DB = 0.5
# Two roundings of n elements differ in SQNR by chance, with a standard deviation of 8.7 dB / sqrt(n). This is three.
_CHANCE_DB = 26.0


@dataclass(frozen=True)
class EmulatorCheck:
    result: EmulatorResult | None = None
    warning: str | None = None
    notes: tuple[str, ...] = ()
    missed: float | None = None  # The emulator's SQNR, if it is too low, and lower than the default engine's.

    def applied_to(self, figures: Figures) -> Figures:
        return figures if self.missed is None else replace(figures, sqnr=self.missed, basis="Qualcomm's emulator")


def check_on_emulator(
    runner: Runner,
    graph: Graph,
    reference: Reference,
    feeder: Feeder,
    samples: Iterable[Feed | Reset],
    options: Options,
    least: float,
) -> EmulatorCheck:
    """`least` is the SQNR that the program must have. The check is empty for a target that has no emulator."""
    if "htp" not in runner.target.engines:
        return EmulatorCheck()
    count = min(_MOST_MULTIPLICATIONS // max(sum(map(multiplications, graph.operations)), 1), _MOST_SAMPLES)
    if why := _why_not(count, options):
        note = f'The program was not run on Qualcomm\'s emulator: {why}. compiled.run(x, engine="htp") runs it there.'
        return EmulatorCheck(notes=(note,))
    own = Runner(runner.manifest, runner.files)  # The emulator's process ends with it.
    try:
        usual, emulated = (
            measure(own, graph, reference, feeder, Head(samples, count), engine=x) for x in (None, "htp")
        )
    except ToolError as error:
        return EmulatorCheck(
            warning=f"The program compiles, but fails on Qualcomm's emulator. {str(error).splitlines()[0]}"
        )
    notes = ("The metric was not run on Qualcomm's emulator.",) * (options.max_drop is not None)
    if usual.sqnr is None or emulated.sqnr is None:
        return EmulatorCheck(notes=notes)
    result = EmulatorResult(samples=usual.samples, sqnr=emulated.sqnr, default_sqnr=usual.sqnr)
    faults = [
        (theirs.sqnr, ours.sqnr, ours.title)
        for ours, theirs in zip(usual.outputs, emulated.outputs, strict=True)
        if ours.sqnr is not None
        and theirs.sqnr is not None
        and theirs.sqnr
        < max(min(ours.sqnr - _chance(graph, ours, usual.samples), least), min(ours.sqnr - _GAP_DB, _POOR_DB))
    ]
    if not faults:
        return EmulatorCheck(result, notes=notes)
    sqnr, expected, title = min(faults)
    warning = (
        f"On Qualcomm's emulator, {title} has an SQNR of {sqnr:.1f} dB, where compiled(x) has {expected:.1f}. "
        'The chip is likely to lose as much. Try another precision, check it with compiled.run(x, engine="htp"), '
        "and report the model as a bug."
    )
    return EmulatorCheck(result, warning, notes, sqnr if sqnr < least else None)


def _why_not(count: int, options: Options) -> str | None:
    if not qnn.installed():
        return "that is not installed"
    if not count:
        return "a model of this size takes too long on it"
    return 'effort="fast" leaves that out' if options.effort == "fast" and options.min_sqnr is None else None


def _chance(graph: Graph, output: OutputAccuracy, samples: int) -> float:
    """By how many dB the engines can differ on so few elements, if both are right."""
    node = graph.outputs[output.name]
    part = node.inputs[output.part or 0] if isinstance(node.op, Join) else node
    return _SAME_DB + min(_CHANCE_DB / math.sqrt(samples * elements(part)), _GAP_DB)
