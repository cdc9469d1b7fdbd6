"""From a plan to built files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, starmap

import torch

from requant.codegen.boundary import Boundary, build_in_order, detach_boundary
from requant.codegen.checks import asked_precisions, refuse_uncalibrated, unsupported
from requant.codegen.host import build_on_host, falls_back, host_notes
from requant.codegen.partition import Partitions, assign_devices, assign_shards, partition
from requant.errors import TooLargeError
from requant.ir import Graph
from requant.ir.evaluate import Feed, Interpreter
from requant.ir.program import MAIN, Part
from requant.ir.trace import Trace
from requant.ops import Spatial
from requant.options import Options
from requant.precision import FLOAT
from requant.quantize.materialize import materialize
from requant.quantize.plan import Plan
from requant.quantize.precisions import idle_overrides
from requant.quantize.sensors import sensor_notes
from requant.simplify import drop_unread_rows
from requant.targets.base import Built, Cost, Target, peak_sram


@dataclass(frozen=True)
class Artifact:
    """A built program."""

    target: Target
    quantized: Graph  # Of the first entry. Its nodes have the names of the float graph's.
    boundary: Boundary
    parts: tuple[Part, ...]  # Entry by entry.
    built: tuple[Built, ...]  # One for each part.
    notes: tuple[str, ...]

    @property
    def files(self) -> dict[str, bytes]:
        return {name: data for built in self.built for name, data in built.files.items()}

    @property
    def costs(self) -> list[Cost]:
        return [built.cost for built in self.built]


def build(
    plan: Plan, target: Target, options: Options, trace: Trace, feed: Feed | None, *, draft: bool = False
) -> Artifact:
    """`feed` is a sample for the target's own check, which a `draft` goes without."""
    refuse_uncalibrated(plan.uncalibrated)
    quantized = trace.run(materialize, plan)
    graph, boundary = detach_boundary(quantized, plan.graph, options)
    trace("detach_boundary", graph)
    if target.drops_unread_rows(options):
        graph = trace.run(drop_unread_rows, graph)
    causes = _host_causes(plan, target, options) if falls_back(target, options) else None
    feeds = {} if feed is None else {MAIN: feed}
    artifact = build_entries({MAIN: graph}, boundary, target, options, trace, feeds, causes, draft)
    if options.max_sram and (needed := peak_sram(artifact.costs) or 0) > options.max_sram:
        raise TooLargeError(
            f"With the weights of all its parts, the program needs {needed:,} bytes of SRAM, and max_sram allows "
            f"{options.max_sram:,}. Allow more, or choose a memory mode that keeps weights in flash."
        )
    notes = *plan.notes, *idle_overrides(plan, options.overrides), *sensor_notes(plan.graph, plan.statistics)
    return replace(artifact, quantized=quantized, notes=tuple(dict.fromkeys((*notes, *artifact.notes))))


def build_entries(
    entries: Mapping[str, Graph],
    boundary: Boundary,
    target: Target,
    options: Options,
    trace: Trace,
    feeds: Mapping[str, Feed],
    host_causes: Mapping[str, str] | None = None,
    draft: bool = False,
) -> Artifact:
    """Quantized graphs are all cut where the first is, by node name, so that each shard's entries share its weights.

    `feeds` has a sample of each entry, for the target's own check. With `host_causes`, what it names goes to the host.
    """
    first = next(iter(entries.values()))
    on_chip: Partitions = [("npu", list(first.operations))]
    partitions = assign_shards(
        first, on_chip if host_causes is None else assign_devices(first, host_causes), options.shards
    )
    index_of = {node.name: index for index, (_, nodes) in enumerate(partitions) for node in nodes}
    nhwc = target.lays_out_tensors and any(isinstance(node.op, Spatial) for node in first.nodes)

    def parts_of(entry: str, whole: Graph) -> Iterator[Part]:
        graphs = partition(whole, {node: index_of.get(node.name, 0) for node in whole.operations})
        edges = boundary.with_cuts(whole, graphs, nhwc=nhwc)
        buffers = {state.input: torch.tensor(state.initial) for state in whole.state if state.initial is not None}
        state_bytes = sum(whole.inputs[name].type.bytes for name in buffers if whole.inputs[name].type.static)
        values = boundary.sensed(feeds[entry]) | buffers if target.checks_builds and entry in feeds else None
        for index, (graph, (device, _)) in enumerate(zip(graphs, partitions, strict=True)):
            name = ("model" if entry == MAIN else entry) + f"_{index}" * (len(graphs) > 1)
            sample = None if values is None else {name: values[name].numpy() for name in graph.inputs}
            graph = trace("partition", graph) if graphs[1:] else graph
            yield edges.applied_to(
                Part(name, graph, device, entry, state_bytes=state_bytes, sample=sample, draft=draft)
            )
            if values is not None and graph is not graphs[-1]:
                values |= Interpreter(graph)(values)

    shards = []
    for shard in zip(*starmap(parts_of, entries.items()), strict=True):
        build_shard = build_on_host if shard[0].device == "host" else build_in_order
        shards.append(zip(shard, build_shard(shard, target, options, trace), strict=True))
    parts, built = zip(*chain.from_iterable(zip(*shards, strict=True)), strict=True)
    notes = *host_notes(parts, host_causes or {}), *(note for x in built for note in x.notes)
    return Artifact(target, first, boundary, parts, built, tuple(dict.fromkeys(notes)))


def _host_causes(plan: Plan, target: Target, options: Options) -> dict[str, str]:
    """By node name, why the chip does not run it. A float one is tried at the precision that was asked for."""
    asked = asked_precisions(plan.graph, options)
    tried = {node: asked[node] if given == FLOAT else given for node, given in plan.precisions.items()}
    return {
        node.name: 'overrides asks for "float"' if asked[node] == FLOAT else cause
        for node, cause in unsupported(plan.graph, tried, target).items()
    }
