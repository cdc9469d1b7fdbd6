"""`compile` and `load`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from torch import nn
from torch.export import ExportedProgram

from requant.codegen.build import Outcome
from requant.codegen.checks import check_options
from requant.codegen.describe import describe, example_file
from requant.codegen.describe import recipe as recipe_options
from requant.compiled import Compiled
from requant.data.example import example_for
from requant.data.samples import Feeder, Source
from requant.errors import AccuracyWarning, DataError, Error
from requant.frontends.torch import capture, open_model
from requant.ir.trace import Trace
from requant.options import Options
from requant.pipeline.calibration import calibration_warnings
from requant.pipeline.tune import Tuner, divide
from requant.progress import bar
from requant.report.accuracy import Accuracy, independent_rows, measure
from requant.report.data import MetricResult
from requant.report.emulator import EmulatorCheck, check_on_emulator
from requant.report.gather import gather, least_sqnr
from requant.report.metric import check_metric, scored_by
from requant.report.report import Report
from requant.reset import RESET
from requant.runtime.folder import EXAMPLE, RECIPE, REPORT, json_bytes, parse, read_folder
from requant.runtime.runner import Runner
from requant.search.budget import Budget, Figures
from requant.search.holdout import Head
from requant.search.recipe import Recipe, architecture, read_recipe
from requant.sensor import Input
from requant.targets.registry import find_target

_TRACED_SAMPLES = 2  # For each layer's error so far.


@dataclass(frozen=True)
class _Findings:
    runner: Runner
    accuracy: Accuracy
    metric: MetricResult | None
    emulator: EmulatorCheck | None  # None until it is run.


def compile(
    model: nn.Module | ExportedProgram | str | os.PathLike[str],
    calibration: Iterable[Any] | None = None,
    target: str | None = None,
    *,
    example: Any = None,
    evaluation: Iterable[Any] | None = None,
    precision: str | None = None,
    overrides: Mapping[str, str] | None = None,
    min_sqnr: float | None = None,
    metric: Callable[[Callable[..., Any]], float] | None = None,
    max_drop: float | None = None,
    effort: Literal["fast", "normal", "thorough"] | None = None,
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    state: Mapping[str, int] | None = None,
    channels_last: bool | Sequence[str] | None = None,
    quantized_io: bool | Sequence[str] | None = None,
    dynamic_shapes: Any = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    vela_config: str | os.PathLike[str] | None = None,
    max_sram: int | None = None,
    max_flash: int | None = None,
    vtcm_mb: int | None = None,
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
        evaluation: The samples on which accuracy is measured. The default is calibration samples, of which a search
            holds a quarter out.
        precision: "auto", the default, for the cheapest program that meets the budget. Or the widths of activations
            and weights, such as "a8w8" or "a16w8".
        overrides: A precision, or "float", for the modules that match each glob. The last match wins.
        min_sqnr: The budget in dB, for the worst output. With no budget, "auto" aims for 25 dB.
        metric: Takes something to call like the model, and returns a number. Higher is better.
        max_drop: The budget as the most by which `metric` may fall below the float model's.
        effort: "fast" rounds to nearest and searches nothing. "normal" is the default. "thorough" takes minutes.
        recipe: An earlier recipe.json, to replay with no search. Its budget binds, and an argument that is passed wins.
        state: For state that is passed as arguments, the index of the output that feeds each input, by its name.
        channels_last: True, or the names of the rank-4 inputs and outputs that are NHWC in the saved program.
        quantized_io: HTP and cpu. True, or the names of the tensors that cross the boundary as integers.
        dynamic_shapes: cpu only. The free axes, as torch.export spells them.
        system_config: Ethos-U. Vela's system configuration.
        memory_mode: Ethos-U. Vela's memory mode.
        vela_config: Ethos-U. The path of a Vela `.ini` file that defines those two.
        max_sram: Ethos-U. The most SRAM that the program may use, in bytes.
        max_flash: Ethos-U. The most flash that its weights and commands may take, in bytes.
        vtcm_mb: HTP. The MB of VTCM to compile for. The default is the chip's own, or a generation's smallest.
        shards: Cut the program into this many graphs.
        inputs: By name, the inputs whose encoding is pinned, or that take a sensor's raw values.
        fallback: "host" runs what the chip lacks on the host. The default refuses it.
        tap: Globs of modules whose results become extra outputs of the saved program, for `requant compare`.
        debug: A folder that receives the graph after every pass.

    Raises:
        requant.Error: For every refusal, with its cause and a way out.

    Warns:
        requant.AccuracyWarning: If the program is far from the float model, or the samples cannot set its ranges.
    """
    arguments = dict(locals())
    replayed = None if recipe is None else read_recipe(recipe)
    options = _options(arguments, replayed)
    check_metric(metric, options.max_drop)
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
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        captured = capture(opened, call.args, call.kwargs, state=options.state, dynamic_shapes=dynamic_shapes)
    remarks = [warning for warning in caught if Path(warning.filename).is_relative_to(Path(__file__).parent)]
    for warning in {str(warning.message): warning for warning in caught}.values():
        warnings.warn(warning.message, stacklevel=2)
    feeder = Feeder(captured.graph, captured.signature, call)

    if replayed is not None:
        replayed.check(captured.graph, chip)
        replayed = replayed if replayed.decides_for(options) else None
    if options.min_sqnr is not None and not any(node.is_real for node in captured.graph.outputs.values()):
        raise Error("min_sqnr needs an output of real numbers, and this model has none. Use metric and max_drop.")

    samples = None if calibrating is None else feeder.repeatable(calibrating)
    unseen = None if evaluation is None else samples  # It may be the calibration data itself, all of it.
    if evaluating is not None:
        feeder.check(evaluating)
        unseen = feeder.repeatable(evaluating)
    data = divide(captured.graph, samples, unseen, options)
    scored = [feeder.example] if data.judged is None else data.judged
    # Read before the long work, so that a sample of the wrong form is refused at once.
    traced = [item for item in Head(scored, _TRACED_SAMPLES) if item is not RESET]
    in_float = None if metric is None else scored_by(metric, captured.reference(), "the float model")

    def on_emulator(runner: Runner, outcome: Outcome) -> EmulatorCheck:
        return check_on_emulator(
            runner, outcome.float_graph, captured.reference, feeder, scored, options, least_sqnr(options)
        )

    def examine(outcome: Outcome) -> tuple[_Findings, Figures]:
        manifest = describe(outcome, captured.signature, feeder.nesting, feeder.example, chip.name)
        if independent_rows(manifest, captured.reference, feeder, traced):
            manifest = manifest.model_copy(update={"batch": feeder.batch})
        runner = Runner(manifest, {name: file for built in outcome.built for name, file in built.files.items()})
        quiet = data.quiet if evaluation is None else ()  # Evaluation samples are all scored.
        measuring = bar(scored, "Measuring accuracy")
        accuracy = measure(runner, outcome.float_graph, captured.reference, feeder, measuring, quiet=quiet)
        figures, emulator = Figures(accuracy.sqnr, weakest=accuracy.weakest), None
        if budget.aim is not None and budget.accurate(figures):
            emulator = on_emulator(runner, outcome)
            figures = emulator.applied_to(figures)
        if metric is None or in_float is None or options.max_drop is None:
            return _Findings(runner, accuracy, None, emulator), figures
        program = Compiled(runner, Report.model_construct(arguments=()), captured.signature.output_tree)
        value = scored_by(metric, program, "the integer program")
        runner.reset()
        result = MetricResult(float_model=in_float, program=value, max_drop=options.max_drop)
        return _Findings(runner, accuracy, result, emulator), replace(figures, drop=in_float - value)

    budget = Budget(options.min_sqnr, options.max_drop, options.max_flash)
    tuner = Tuner(chip, options, Trace(None if debug is None else Path(debug)), examine, traced[0])
    tuned = tuner.tune(captured.graph, data, budget, replayed)

    runner, decisions = tuned.measured.runner, tuned.decisions
    written = Recipe(
        options=recipe_options(options)["options"],
        techniques=decisions.techniques,
        precisions=dict(decisions.precisions),
        balanced_wide=decisions.balanced_wide,
        free_axes=not all(node.type.static for node in captured.graph.inputs.values()),
        architecture=architecture(captured.graph),
    )
    extra = {
        RECIPE: json_bytes({"format_version": 1} | written.model_dump(exclude_defaults=True)),
        EXAMPLE: example_file(runner.manifest, traced[0]),
    }
    runner.files = {**runner.files, **extra}
    report = gather(
        tuned.outcome,
        runner.manifest,
        chip,
        options,
        tuned.measured.accuracy,
        captured=captured.graph,
        measured_on="example" if data.judged is None else data.kind,
        too_few=data.judged is not None and data.trust == "little",
        traced=traced,
        notes=(*call.notes, *decisions.notes, *(str(warning.message) for warning in remarks)),
        decisions=decisions,
        metric=tuned.measured.metric,
        emulator=tuned.measured.emulator or on_emulator(runner, tuned.outcome),
        faults=calibration_warnings(samples, tuned.plan),
    )
    if report.warning is not None:
        warnings.warn(report.warning, AccuracyWarning, stacklevel=2)
    return Compiled(runner, report, captured.signature.output_tree)


def load(folder: str | os.PathLike[str]) -> Compiled:
    """Open a folder that `Compiled.save` wrote. This runs no code from it, and reads nothing outside it."""
    manifest, files = read_folder(Path(folder))
    return Compiled(Runner(manifest, files), parse(Report, Path(folder, REPORT), files[REPORT]))


def _options(arguments: Mapping[str, Any], recipe: Recipe | None) -> Options:
    """Each parameter of `compile` that is a field of `Options` goes there. None leaves the recipe's or the default."""
    given = {name: value for name, value in arguments.items() if name in Options.model_fields and value is not None}
    if recipe is not None:
        given = recipe.options | given
        if arguments["metric"] is None and recipe.options.get("max_drop") is not None:
            raise Error(
                f"The recipe has the budget max_drop={recipe.options['max_drop']}, which needs its metric. "
                'Pass metric= to requant.compile again, or delete "max_drop" from the recipe.'
            )
    if "target" not in given:
        raise Error('No target was given. Pass one, such as target="ethos-u55-128"; `requant targets` lists them.')
    # One name may stand alone. Left a string, "y" would be read as a boolean.
    alone = {
        name: (given[name],) for name in ("channels_last", "quantized_io", "tap") if isinstance(given.get(name), str)
    }
    return Options.checked(**given | alone)
