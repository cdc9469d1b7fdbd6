"""`compile` and `load`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from torch import nn
from torch.export import ExportedProgram

from requant.capture import capture, open_model
from requant.compiled import Compiled
from requant.data.example import example_for
from requant.data.samples import Feeder, Source
from requant.errors import AccuracyWarning, DataError, Error
from requant.ir.evaluate import Feed
from requant.ir.trace import Trace
from requant.options import Options
from requant.pipeline import build, check_options
from requant.progress import bar
from requant.report.accuracy import independent_rows, measure
from requant.report.gather import gather
from requant.report.report import Report
from requant.reset import RESET, Reset
from requant.saved.describe import describe, example_file, recipe
from requant.saved.folder import EXAMPLE, RECIPE, REPORT, json_bytes, parse, read_folder
from requant.saved.runner import Runner
from requant.sensor import Input
from requant.targets.registry import find_target

_SCORED_SAMPLES = 32  # Of the calibration samples, where there is no evaluation data.
_TRACED_SAMPLES = 2  # For each layer's error so far.


def compile(
    model: nn.Module | ExportedProgram | str | os.PathLike[str],
    calibration: Iterable[Any] | None = None,
    target: str | None = None,
    *,
    example: Any = None,
    evaluation: Iterable[Any] | None = None,
    precision: str = "auto",
    overrides: Mapping[str, str] | None = None,
    effort: Literal["fast"] | None = None,
    state: Mapping[str, int] | None = None,
    channels_last: bool | Sequence[str] = False,
    quantized_io: bool | Sequence[str] = False,
    dynamic_shapes: Any = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    vela_config: str | os.PathLike[str] | None = None,
    max_sram: int | None = None,
    shards: int | None = None,
    inputs: Mapping[str, Input] | None = None,
    fallback: Literal["host"] | None = None,
    tap: Sequence[str] | None = None,
    debug: str | os.PathLike[str] | None = None,
) -> Compiled:
    """Compile a PyTorch model to an integer program, and measure it against the float model.

    Args:
        model: A module, an exported program or the path of a `.pt2` file. It is never modified.
        calibration: Any iterable of samples. A sample is a tensor, a tuple of positional arguments or a dict of
            keyword arguments. `requant.RESET` between two samples starts a new sequence.
        target: The chip or runtime, such as "ethos-u55-128". `requant targets` lists them.
        example: One sample that fixes the arguments and their shapes. The default is the first calibration sample.
        evaluation: The samples on which accuracy is measured. The default is the first 32 calibration samples.
        precision: "auto", or the widths of activations and weights, such as "a8w8" or "a16w8".
        overrides: A precision, or "float", for the modules that match each glob. The last match wins.
        effort: How long to work on accuracy and cycles.
        state: For state that is passed as arguments, the index of the output that feeds each input, by its name.
        channels_last: True, or the names of the rank-4 inputs and outputs that are NHWC in the saved program.
        quantized_io: HTP and cpu. True, or the names of the tensors that cross the boundary as integers.
        dynamic_shapes: cpu only. The free axes, as torch.export spells them.
        system_config: Ethos-U. Vela's system configuration.
        memory_mode: Ethos-U. Vela's memory mode.
        vela_config: Ethos-U. The path of a Vela `.ini` file that defines those two.
        max_sram: Ethos-U. The most SRAM that the program may use, in bytes.
        shards: Cut the program into this many graphs.
        inputs: By name, the inputs whose encoding is pinned, or that take a sensor's raw values.
        fallback: "host" runs what the chip lacks on the host. The default refuses it.
        tap: Globs of modules whose results become extra outputs of the saved program, for `requant compare`.
        debug: A folder that receives the graph after every pass.

    Raises:
        requant.Error: For every refusal, with its cause and a way out.

    Warns:
        requant.AccuracyWarning: If the program is far from the float model.
    """
    options = _options(locals())
    chip = find_target(options.target)
    check_options(chip, options)
    if dynamic_shapes is not None and chip.name != "cpu":
        raise Error(f'{chip.name} needs static shapes. Leave out dynamic_shapes, or use target="cpu".')

    opened = open_model(model)
    calibrating = None if calibration is None else Source(calibration, "calibration")
    evaluating = None if evaluation is None or evaluation is calibration else Source(evaluation, "evaluation")
    if example is None and calibrating is None and not isinstance(opened, ExportedProgram):
        raise DataError("There are no samples. Pass calibration data or, for a model that needs none, example=.")
    first = calibrating.first if example is None and calibrating is not None else example
    call = example_for(opened, first, explicit=example is not None)
    captured = capture(opened, call.args, call.kwargs, state=options.state, dynamic_shapes=dynamic_shapes)
    feeder = Feeder(captured.graph, captured.signature, call)

    samples = None if calibrating is None else feeder.repeatable(calibrating)
    scored: Iterator[Feed | Reset]
    if evaluating is not None:
        feeder.check(evaluating)
        measured_on, scored = "evaluation", feeder.feeds(evaluating)
    elif samples is not None:
        measured_on, scored = "calibration", _head(samples, _SCORED_SAMPLES) if evaluation is None else iter(samples)
    else:
        measured_on, scored = "example", iter([feeder.example])
    # Read before the long work, so that a sample of the wrong form is refused at once.
    opening = list(_head(scored, _TRACED_SAMPLES))

    outcome = build(captured.graph, samples, chip, options, Trace(None if debug is None else Path(debug)))

    traced = [item for item in opening if item is not RESET]
    manifest = describe(outcome, captured.signature, feeder.nesting, feeder.example, chip.name)
    if independent_rows(manifest, captured.reference, feeder, traced):
        manifest = manifest.model_copy(update={"batch": feeder.batch})
    files = {name: data for built in outcome.built for name, data in built.files.items()}
    runner = Runner(manifest, files | {RECIPE: json_bytes(recipe(options)), EXAMPLE: example_file(manifest, traced[0])})
    accuracy = measure(runner, captured.reference, feeder, bar(chain(opening, scored), "Measuring accuracy"))
    report = gather(
        outcome, manifest, chip, options, accuracy, measured_on=measured_on, traced=traced, notes=call.notes
    )
    if report.warning is not None:
        warnings.warn(report.warning, AccuracyWarning, stacklevel=2)
    return Compiled(runner, report, captured.signature.output_tree)


def load(folder: str | os.PathLike[str]) -> Compiled:
    """Open a folder that `Compiled.save` wrote. This runs no code from it, and reads nothing outside it."""
    manifest, files = read_folder(Path(folder))
    return Compiled(Runner(manifest, files), parse(Report, Path(folder, REPORT), files[REPORT]))


def _options(arguments: Mapping[str, Any]) -> Options:
    """Every parameter of `compile` that is a field of `Options` goes there. None leaves its default."""
    given = {name: value for name, value in arguments.items() if name in Options.model_fields and value is not None}
    if "target" not in given:
        raise Error('No target was given. Pass one, such as target="ethos-u55-128"; `requant targets` lists them.')
    # One name may stand alone. Left a string, "y" would be read as a boolean.
    alone = {
        name: (given[name],) for name in ("channels_last", "quantized_io", "tap") if isinstance(given.get(name), str)
    }
    return Options.checked(**given | alone)


def _head(samples: Iterable[Feed | Reset], count: int) -> Iterator[Feed | Reset]:
    """The first `count` samples, with the resets among them."""
    for sample in samples:
        yield sample
        count -= sample is not RESET
        if count == 0:
            return
