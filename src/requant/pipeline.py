"""The stages of a compile, in their order."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import torch

from requant.budget import Budget
from requant.codegen.build import build
from requant.codegen.checks import check_model, check_supported, refuse_overflow
from requant.codegen.describe import Interface, describe
from requant.compiled import Compiled
from requant.data.dataset import Dataset
from requant.data.samples import Model
from requant.errors import AccuracyWarning, DataError, Error
from requant.ir import Graph, Node
from requant.ir.entries import tie_constants
from requant.ir.graph import MAIN
from requant.ir.trace import Trace
from requant.options import Options
from requant.prepared import Prepared
from requant.quantize.executors import BySample
from requant.quantize.implied import pin_implied
from requant.quantize.outputs import named_outputs, pin_outputs
from requant.quantize.plan import Calibrated
from requant.quantize.sensors import attach_sensors, fold_into_padded
from requant.quantize.sqnr import sqnrs_so_far
from requant.quantize.statistics import calibrate, mask_ranges
from requant.recover.equalize import channel_axes, equalize
from requant.recover.faint import floor_faint_bands
from requant.recover.parts import split_outputs, split_uneven, watched_axes
from requant.recover.splits import Splits, calibration_warnings
from requant.report.gather import Diagnosis, gather
from requant.request import Request
from requant.runtime.example import drawn_like
from requant.runtime.folder import EXAMPLE, RECIPE, json_bytes
from requant.runtime.tables import tables_of
from requant.runtime.validator import Validator
from requant.search.alternatives import Alternatives
from requant.search.decision import Decision, decide
from requant.search.fine_tune import fine_tuned
from requant.search.layers import WIDE, Layers
from requant.search.pruning import Pruning
from requant.search.result import Result, enforce_budget
from requant.search.search import Realize, cheapest
from requant.sensor import Input
from requant.simplify import bound_mask_inputs, mask_input_candidates, prune_channels, simplify
from requant.simplify.algebra.distances import Arithmetic, distances_as_products
from requant.simplify.algebra.two_classes import two_class_sigmoid
from requant.simplify.chains import rescale_chains
from requant.simplify.prune import DeadChannels, dead_channels
from requant.targets.base import Target
from requant.train import Distiller

_LARGE_MODEL = 1 << 22  # With more weights than this, errors are traced on one sample.


def compile_model(request: Request, captured: tuple[Model, Splits] | None = None) -> Compiled:
    """A sweep has `captured` the model for all its targets."""
    model, splits = captured or request.capture()
    options = request.options_for(model)
    if isinstance(module := request.arguments["model"], Prepared):  # Everything is decided.
        validator = Validator(model, splits, options, request.metric)
        result = _realizer(request, model, validator)(module.decision(options), True)
        result = replace(result, dead=module.dead)
        enforce_budget(result, splits, options, searched=False)
    else:
        with request.target.reusing_tools():
            result, validator = _best_program(request, model, splits)

    # Report, and add the files that let a board test the program and a later compile repeat it.
    report = gather(result, _diagnose(result, validator, splits, options), model, splits, options)
    if report.warning is not None:
        warnings.warn(report.warning, AccuracyWarning, stacklevel=3)
    runner, samples = result.measurement.runner, {entry: feeds[0] for entry, feeds in validator.calls.items()}
    runner.files = {
        **runner.files,
        RECIPE: json_bytes(result.decision.recipe.saved(model.graph)),
        EXAMPLE: drawn_like(runner.manifest, samples),
    }
    return Compiled(runner, report, model.result_trees)


def prepare_model(request: Request) -> Prepared:
    """The program is built once, so that what would be refused is refused before any training."""
    model, splits = request.capture()
    return Prepared(model, _best_program(request, model, splits)[0], request.options).to(request.device)


def _best_program(request: Request, model: Model, splits: Splits) -> tuple[Result, Validator]:
    # Refuse what can be refused before the long work.
    target, options, trace = request.target, request.options_for(model), request.trace
    if request.recipe is not None:
        request.recipe.check(model.graph, target)
    check_model(model.graph, options)
    if request.recipe and (request.recipe.trained or request.recipe.cuts) and splits.training is None:
        raise Error('The recipe was made with training samples. Pass them again, or delete its "trained" and "cuts".')

    # Rewrite the float graph into one that the target takes.
    graph, masks, dead = simplified(model.graph, splits.calibration, target, options, trace)
    if options.outputs:
        graph = trace.run(pin_outputs, graph, named_outputs(model, options.outputs), splits.calibration, request.device)
    graph = tie_constants(trace.run(target.legalize, graph))
    if splits.calibration is None:
        graph = trace.run(pin_implied, graph)
    check_supported(graph, target, options)
    graph = request.memo.first_like(graph)
    validator = Validator(model, splits, options, request.metric)
    realize = _realizer(request, model, validator)

    layers = Layers(target, options, request.memo)
    recipe = request.recipe if request.recipe and request.recipe.decides_for(options) else None
    searched = options.searches and recipe is None and splits.calibration is not None

    def program(graph: Graph, pruned: bool = False) -> Result:
        """Calibrate, and choose precisions and techniques: by a search, or as the options or the recipe give them."""
        calibrating = partial(calibrated, graph, splits.calibration, masks, target, request.device, trace)
        start = request.memo.once((calibrated, graph, target.has_floats, target.integer_bits), calibrating)
        if searched:
            return cheapest(start, layers, splits, realize, pruned=pruned)
        return realize(decide(start, layers, splits, recipe), True)

    # With training samples, the model may be cut first, and is then trained through the program's rounding.
    if splits.training is None:
        result = program(graph)
    else:
        distiller = Distiller(graph, splits.training, model.feeders[MAIN].signature, options.effort, request.device)
        pruning, given = Pruning(layers, splits, distiller, program), request.recipe
        result = pruning.replay(given) if given and (recipe or given.cuts) else pruning.search()
        result = fine_tuned(result, distiller, Budget.of(options), realize)
    enforce_budget(result, splits, options, searched=searched)
    return replace(result, dead=dead), validator


def _realizer(request: Request, model: Model, validator: Validator) -> Realize:
    target, options, trace = request.target, request.options_for(model), request.trace
    samples = {entry: feeds[0] for entry, feeds in validator.calls.items()}
    interfaces = {entry: Interface.of(feeder) for entry, feeder in model.feeders.items()}

    def realize(decision: Decision, final: bool) -> Result:
        """The one way from a recipe to measured files: plan, build, describe, run."""
        given, passes = (options, trace) if final else (options.model_copy(update={"effort": "fast"}), Trace())
        exact = passes("equalize_ranges", decision.exact.graph)
        passes("round_weights", decision.rounded.graph)
        plan = decision.rounded.plan(decision.precisions, target.scheme)
        artifact = build(plan, target, given, passes, samples)
        manifest = describe(artifact, interfaces, plan)
        return Result(decision, plan, artifact, validator.measure(manifest, artifact.files, exact))

    return realize


def simplified(
    graph: Graph, samples: Dataset | None, target: Target, options: Options, trace: Trace
) -> tuple[Graph, Collection[str], tuple[DeadChannels, ...]]:
    """With the inputs that may be additive masks, and the channels that were removed."""
    graph = trace("capture", graph)
    if options.inputs:
        pinned = {name: options.inputs[own] for name in graph.inputs if (own := graph.untagged(name)) in options.inputs}
        graph = trace.run(attach_sensors, graph, pinned, _open_ranges(samples, pinned))
        graph = trace.run(fold_into_padded, trace.run(simplify, graph))
    whole = tie_constants(trace.run(simplify, graph))
    graph = trace.run(prune_channels, whole, target.channel_multiple)
    dead = dead_channels(whole, graph)
    if (masks := mask_input_candidates(graph)) and samples is not None:
        samples.check_finite(masks)
        graph = trace.run(bound_mask_inputs, graph, mask_ranges(samples, masks))
    floats = target.has_floats
    if not floats and (sigmoids := trace.run(two_class_sigmoid, graph)) is not graph:
        graph = trace.run(prune_channels, trace.run(simplify, sigmoids), target.channel_multiple)
    if samples is not None:
        arithmetic = Arithmetic(floats, target.tabulates, partial(_stays_wide, target))
        graph = trace.run(distances_as_products, graph, samples, arithmetic)
    return trace.run(rescale_chains, graph, floats, samples), masks, dead


def calibrated(
    graph: Graph, samples: Dataset | None, masks: Collection[str], target: Target, device: torch.device, trace: Trace
) -> Calibrated:
    """With the rewrites that run at every effort, where a tensor's channels have very different ranges."""
    if samples is None:
        return Calibrated(graph, {})
    samples.check_finite(masks)
    axes = watched_axes(graph) | channel_axes(graph)
    statistics = calibrate(BySample(graph, samples, device), axes, partial(refuse_overflow, target))
    split = trace.run(split_uneven, trace.run(split_outputs, graph, statistics), statistics)
    if not target.has_floats:
        split = trace.run(floor_faint_bands, split, statistics)
    if (even := trace.run(equalize, split, statistics)) is not graph:
        statistics = calibrate(BySample(even, samples, device), channel_axes(even), description="Calibrating again")
    return Calibrated(even, statistics, device)


def _diagnose(result: Result, validator: Validator, splits: Splits, options: Options) -> Diagnosis:
    exact, quantized, measurement = result.decision.exact.graph, result.artifact.quantized, result.measurement
    large = sum(node.data.size for node in quantized.nodes if node.is_constant) > _LARGE_MODEL
    traced = validator.traced[:1] if large else validator.traced
    return Diagnosis(
        measurement.emulator or validator.on_emulator(measurement.runner, exact),
        result.noise_by_layer(traced),
        sqnrs_so_far(exact, quantized, traced),
        tables_of(quantized) if result.artifact.target.tabulates else (),
        calibration_warnings(splits, result.plan),
        Alternatives(result, splits, options),
    )


def _stays_wide(target: Target, product: Node) -> bool:
    return target.scheme.operand_bits(product, 1, 16) == 16 and not target.why_unsupported(product, WIDE)


def _open_ranges(samples: Dataset | None, inputs: Mapping[str, Input]) -> dict[str, tuple[float, float]]:
    """The range of each input that is given a dtype and nothing else."""
    names = [name for name, given in inputs.items() if given.scale is None and given.mean is None]
    if not names:
        return {}
    if samples is None:
        raise DataError(f"inputs gives {names[0]} no scale. Give it one, or pass calibration data.")
    samples.check_finite()
    return {name: (lowest, highest) for name, (lowest, _, highest) in mask_ranges(samples, names).items()}
