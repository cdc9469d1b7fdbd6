"""One compile, pass by pass."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.ir.program import Part, Program
from requant.ir.trace import Trace
from requant.options import Options
from requant.pipeline.checks import check_names, finite, objections, refuse, refuse_uncalibrated
from requant.pipeline.edges import Joined, spell_out_edges, take_apart
from requant.pipeline.partition import partition
from requant.pipeline.shards import assign_shards
from requant.precision import Precision
from requant.progress import bar
from requant.quantize.materialize import materialize
from requant.quantize.noise import LayerError, layer_errors
from requant.quantize.plan import make_plan
from requant.quantize.precisions import assign_precisions, check_overrides
from requant.quantize.ranges import RangePolicy
from requant.quantize.statistics import Statistics, calibrate, mask_ranges
from requant.recover.equalize import channel_axes, equalize
from requant.recover.parts import sliced_axes, split_outputs, split_uneven
from requant.reset import Reset
from requant.simplify import bound_mask_inputs, mask_input_candidates, prune_channels, simplify
from requant.targets.base import Built, Target


@dataclass(frozen=True)
class Outcome:
    program: Program
    built: tuple[Built, ...]  # One for each part.
    joins: Mapping[str, Joined]
    float_graph: Graph
    quantized: Graph  # Its nodes have the names of the float graph's.
    statistics: Mapping[str, Statistics]
    precisions: Mapping[str, Precision]
    layers: tuple[LayerError, ...]
    notes: tuple[str, ...]


def build(
    graph: Graph, samples: Iterable[Feed | Reset] | None, target: Target, options: Options, trace: Trace
) -> Outcome:
    """`samples` must bear being iterated more than once. None will do if every encoding is pinned."""
    check_names(graph, options)
    check_overrides(graph, options.overrides)
    default = Precision.parse("a8w8" if options.precision == "auto" else options.precision)

    graph = trace("prune", prune_channels(trace("simplify", simplify(graph))))
    masks = mask_input_candidates(graph)
    if masks and samples is not None:
        graph = trace("masks", bound_mask_inputs(graph, mask_ranges(finite(samples, masks), masks)))
    graph = trace("prepare", target.prepare(graph))
    refuse(objections(graph, assign_precisions(graph, default, options.overrides), target), target)

    statistics: dict[str, Statistics] = {}
    if samples is not None:
        watched = channel_axes(graph) | sliced_axes(graph)
        statistics = calibrate(graph, bar(finite(samples, masks), "Calibrating"), watched)
        balanced = equalize(split_uneven(split_outputs(graph, statistics), statistics), statistics)
        if balanced is not graph:
            graph = trace("balance", balanced)
            statistics = calibrate(graph, bar(samples, "Calibrating again"))
    precisions = assign_precisions(graph, default, options.overrides)
    plan = make_plan(graph, precisions, statistics, target.scheme, RangePolicy())
    refuse_uncalibrated(plan.uncalibrated)
    quantized = trace("quantize", materialize(plan))

    flat, joins = take_apart(quantized)
    graphs = partition(flat, assign_shards(flat, options.shards)) if options.shards > 1 else [flat]
    names = [f"model_{index}" for index in range(len(graphs))] if graphs[1:] else ["model"]
    program = Program(tuple(map(Part, names, graphs)))
    edges = spell_out_edges(options, flat, graphs, joins)
    built = tuple(target.build(part, edges, trace) for part in program.parts)
    return Outcome(
        program,
        built,
        joins,
        graph,
        quantized,
        {node.name: seen for node, seen in plan.statistics.items()},
        {node.name: precision for node, precision in plan.precisions.items()},
        layer_errors(plan, quantized),
        tuple(dict.fromkeys(plan.notes)),
    )
