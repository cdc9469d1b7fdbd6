"""From a plan to built files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from requant.ir import Graph
from requant.ir.program import Part, Program
from requant.ir.trace import Trace
from requant.options import Options
from requant.pipeline.checks import refuse_uncalibrated
from requant.pipeline.edges import Joined, spell_out_edges, take_apart
from requant.pipeline.partition import partition
from requant.pipeline.shards import assign_shards
from requant.precision import Precision
from requant.quantize.materialize import materialize
from requant.quantize.noise import LayerError, layer_errors
from requant.quantize.plan import Plan
from requant.quantize.statistics import Statistics
from requant.quantize.weights import WeightCache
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


def back(plan: Plan, target: Target, options: Options, trace: Trace, cache: WeightCache | None = None) -> Outcome:
    refuse_uncalibrated(plan.uncalibrated)
    quantized = trace("quantize", materialize(plan, cache))
    flat, joins = take_apart(quantized)
    graphs = partition(flat, assign_shards(flat, options.shards)) if options.shards > 1 else [flat]
    names = [f"model_{index}" for index in range(len(graphs))] if graphs[1:] else ["model"]
    program = Program(tuple(map(Part, names, graphs)))
    edges = spell_out_edges(options, flat, graphs, joins)
    return Outcome(
        program,
        tuple(target.build(part, edges, trace) for part in program.parts),
        joins,
        plan.graph,
        quantized,
        {node.name: seen for node, seen in plan.statistics.items()},
        {node.name: precision for node, precision in plan.precisions.items()},
        layer_errors(plan, quantized),
        tuple(dict.fromkeys(plan.notes)),
    )
