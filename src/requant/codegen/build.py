"""From a plan to built files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from requant.codegen.boundary import Boundary, build_in_order, detach_boundary
from requant.codegen.checks import asked_precisions, refuse_uncalibrated, unsupported
from requant.codegen.host import build_on_host, falls_back, host_notes
from requant.codegen.partition import partition
from requant.codegen.placement import Stages, assign_stages
from requant.codegen.sampled import with_samples
from requant.codegen.shards import assign_shards
from requant.codegen.taps import add_taps
from requant.errors import TooLargeError
from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.ops import Spatial
from requant.options import Options
from requant.precision import FLOAT, Precision
from requant.quantize.materialize import materialize
from requant.quantize.noise import LayerNoise, layer_noise
from requant.quantize.plan import Plan
from requant.quantize.precisions import idle_overrides
from requant.quantize.sensors import sensor_notes
from requant.quantize.statistics import Statistics
from requant.simplify import drop_unread_rows
from requant.targets.base import Built, Target, peak_sram


@dataclass(frozen=True)
class Outcome:
    parts: tuple[Part, ...]
    built: tuple[Built, ...]  # One for each part.
    boundary: Boundary
    float_graph: Graph
    quantized: Graph  # Its nodes have the names of the float graph's.
    statistics: Mapping[str, Statistics]
    precisions: Mapping[str, Precision]
    layers: tuple[LayerNoise, ...]
    notes: tuple[str, ...]


def back(
    plan: Plan, target: Target, options: Options, trace: Trace, feed: Feed | None, *, draft: bool = False
) -> Outcome:
    """`feed` is a sample for the target's own check, which a `draft` goes without."""
    refuse_uncalibrated(plan.uncalibrated)
    quantized = trace("quantize", materialize(plan))
    flat, boundary = detach_boundary(quantized, options)
    tapped, taps = add_taps(flat, plan.graph, options.tap)
    if target.drops_unread_rows(options):
        tapped = drop_unread_rows(tapped)
    stages: Stages = [("npu", list(tapped.operations))]
    causes: dict[str, str] = {}
    if falls_back(target, options):
        causes = _host_causes(plan, target, options)
        stages = assign_stages(tapped, causes)
    stages = assign_shards(tapped, stages, options.shards)
    graphs = partition(tapped, {node: index for index, (_, nodes) in enumerate(stages) for node in nodes})
    nhwc = "channels_last" in target.own_options and any(isinstance(node.op, Spatial) for node in flat.nodes)
    boundary = replace(boundary, taps=taps).with_cuts(flat, graphs, nhwc=nhwc)
    names = [f"model_{index}" for index in range(len(graphs))] if graphs[1:] else ["model"]
    buffers = {state.input: torch.tensor(state.initial) for state in flat.state if state.initial is not None}
    state_bytes = sum(flat.inputs[name].type.bytes for name in buffers if flat.inputs[name].type.static)
    parts = [
        boundary.applied_to(Part(name, graph, device, state_bytes=state_bytes, draft=draft))
        for name, graph, (device, _) in zip(names, graphs, stages, strict=True)
    ]
    if target.checks_builds and feed is not None:
        sensed = {name: sensor.evaluate(feed[name].float()) for name, sensor in boundary.sensors.items()}
        parts = list(with_samples(parts, {**feed, **sensed, **buffers}))
    notes = (
        *plan.notes,
        *idle_overrides(plan, options.overrides),
        *sensor_notes(plan.graph, plan.statistics),
        *host_notes(parts, causes),
    )
    built = tuple((build_on_host if x.device == "host" else build_in_order)(x, target, options, trace) for x in parts)
    if options.max_sram and (needed := peak_sram(x.cost for x in built) or 0) > options.max_sram:
        raise TooLargeError(
            f"With the weights of all its parts, the program needs {needed:,} bytes of SRAM, and max_sram allows "
            f"{options.max_sram:,}. Allow more, or choose a memory mode that keeps weights in flash."
        )
    return Outcome(
        tuple(parts),
        built,
        boundary,
        plan.graph,
        quantized,
        {node.name: seen for node, seen in plan.statistics.items()},
        {node.name: precision for node, precision in plan.precisions.items()},
        layer_noise(plan, quantized),
        tuple(dict.fromkeys(notes)),
    )


def _host_causes(plan: Plan, target: Target, options: Options) -> dict[str, str]:
    """By node name, why the chip does not run it. A float one is judged at the precision that was asked for."""
    asked = asked_precisions(plan.graph, options)
    judged = {node: asked[node] if given == FLOAT else given for node, given in plan.precisions.items()}
    return {
        node.name: 'overrides asks for "float"' if asked[node] == FLOAT else cause
        for node, cause in unsupported(plan.graph, judged, target).items()
    }
