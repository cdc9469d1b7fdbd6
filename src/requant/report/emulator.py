"""Try an HTP program on Qualcomm's emulator, since its compiler can get a valid graph wrong without an error."""

from __future__ import annotations

from collections.abc import Iterable

from requant.data.samples import Feeder
from requant.errors import ToolError
from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.report.accuracy import Reference, measure
from requant.reset import Reset
from requant.saved.runner import Runner
from requant.search.holdout import Head
from requant.search.prices import multiplications
from requant.targets.onnx import qnn

_MOST_SAMPLES, _MOST_MULTIPLICATIONS = 4, 1 << 31  # A few seconds of the emulator's time.
_POOR_DB, _GAP_DB = 20.0, 12.0  # Other rounding on the chip costs far less than this gap.


def emulator_warning(
    runner: Runner, graph: Graph, reference: Reference, feeder: Feeder, samples: Iterable[Feed | Reset]
) -> str | None:
    """None if it agrees with onnxruntime, or if the target has no emulator or the model is too large for it."""
    count = min(_MOST_MULTIPLICATIONS // max(sum(map(multiplications, graph.operations)), 1), _MOST_SAMPLES)
    if not (count and "htp" in runner.target.engines and qnn.installed()):
        return None
    own = Runner(runner.manifest, runner.files)  # The emulator's process ends with it.
    try:
        usual, emulated = (measure(own, reference, feeder, Head(samples, count), x).outputs for x in (None, "htp"))
    except ToolError as error:
        return f"The program compiles, but fails on Qualcomm's emulator. {str(error).splitlines()[0]}"
    for ours, theirs in zip(usual, emulated, strict=True):
        if ours.sqnr is not None and theirs.sqnr is not None and theirs.sqnr < min(ours.sqnr - _GAP_DB, _POOR_DB):
            return (
                f"On Qualcomm's emulator, {ours.title} has an SQNR of {theirs.sqnr:.1f} dB, where compiled(x) has "
                f"{ours.sqnr:.1f}. The chip is likely to be wrong too. Try another precision, check it with "
                'compiled.run(x, engine="htp"), and report the model as a bug.'
            )
    return None
