"""From a plan to built files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from requant.budget import Figures
from requant.codegen.boundary import Boundary, build_in_order, detach_boundary, refuse_lost_taps
from requant.codegen.checks import asked_precisions, refuse_uncalibrated, unsupported
from requant.codegen.delay_lines import Entries, detach_delay_lines, ring_bytes
from requant.codegen.host import build_on_host, falls_back, host_notes
from requant.codegen.partition import cut_entries
from requant.errors import Error, TooLargeError
from requant.ir import Graph
from requant.ir.evaluate import Feed, Interpreter
from requant.ir.graph import MAIN, owner
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.ops import Gather, Spatial
from requant.options import Options
from requant.precision import FLOAT
from requant.quantize.materialize import materialize
from requant.quantize.plan import Plan
from requant.quantize.precisions import idle_overrides
from requant.quantize.sensors import sensor_notes
from requant.simplify import drop_unread_rows
from requant.targets.base import Built, Cost, LiveTensor, Target, peak_sentence, peak_sram


@dataclass(frozen=True)
class Artifact:
    """A built program."""

    target: Target
    quantized: Graph  # Its nodes have the names of the float graph's.
    boundaries: Mapping[str, Boundary]  # By entry.
    parts: tuple[Part, ...]  # Entry by entry.
    built: tuple[Built, ...]  # One for each part.
    notes: tuple[str, ...]

    @property
    def files(self) -> dict[str, bytes]:
        return {name: data for built in self.built for name, data in built.files.items()}

    @property
    def costs(self) -> list[Cost]:
        return [built.cost for built in self.built]

    @property
    def slowest_call(self) -> list[Cost]:
        """The costs of the entry that takes the most cycles."""
        calls = ([x.cost for part, x in self.parts_of(entry)] for entry in self.boundaries)
        return max(calls, key=lambda costs: sum(cost.cycles or 0 for cost in costs))

    @property
    def figures(self) -> Figures:
        call, flash = self.slowest_call, sum(x.flash_bytes or 0 for x in self.costs)
        cycles, milliseconds = sum(x.cycles or 0 for x in call), sum(x.milliseconds or 0 for x in call)
        return Figures(cycles=cycles or None, milliseconds=milliseconds or None, flash=flash)

    @property
    def peak(self) -> tuple[tuple[LiveTensor, ...], Graph]:
        """The most tensors that lie in SRAM at once, and the graph of their part."""
        peaks = ((built.cost.peak, part.graph) for part, built in zip(self.parts, self.built, strict=True))
        return max(peaks, key=lambda peak: sum(x.bytes for x in peak[0]), default=((), self.quantized))

    def parts_of(self, entry: str) -> list[tuple[Part, Built]]:
        return [(part, built) for part, built in zip(self.parts, self.built, strict=True) if part.entry == entry]


def build(
    plan: Plan, target: Target, options: Options, trace: Trace, feeds: Mapping[str, Feed] | None, *, draft: bool = False
) -> Artifact:
    """`feeds` has a sample of each entry for the target's own check, which a `draft` goes without."""
    refuse_uncalibrated(plan.uncalibrated)
    quantized = trace.run(materialize, plan)
    refuse_lost_taps(quantized, plan.graph, options.tap)
    entries: Entries = {entry: detach_boundary(quantized, plan.graph, entry, options) for entry in quantized.views}
    for graph, _ in entries.values():
        trace("detach_boundary", graph)
    if target.keeps_delay_lines and (apart := detach_delay_lines(entries, plan.graph)) is not entries:
        entries = {entry: (trace("detach_delay_lines", graph), edges) for entry, (graph, edges) in apart.items()}
    if target.drops_unread_rows(options):
        entries = {entry: (trace.run(drop_unread_rows, graph), edges) for entry, (graph, edges) in entries.items()}
    causes = _host_causes(plan, quantized, target, options) if falls_back(target, options) else None
    artifact = build_entries(entries, target, options, trace, feeds or {}, causes, draft)
    if options.max_sram and (needed := peak_sram(artifact.costs) or 0) > options.max_sram:
        raise TooLargeError(
            f"With the weights of all its parts, the program needs {needed:,} bytes of SRAM, and max_sram allows "
            f"{options.max_sram:,}. Allow more, or choose a memory mode that keeps weights in flash."
            + peak_sentence(*artifact.peak)
        )
    notes = *plan.notes, *idle_overrides(plan, options.overrides), *sensor_notes(plan.graph, plan.statistics)
    return replace(artifact, quantized=quantized, notes=tuple(dict.fromkeys((*notes, *artifact.notes))))


def build_entries(
    entries: Entries,
    target: Target,
    options: Options,
    trace: Trace,
    feeds: Mapping[str, Feed],
    host_causes: Mapping[str, str] | None = None,
    draft: bool = False,
) -> Artifact:
    """Each entry's n-th graph on a device is built with the other entries', and shares its weights with them.

    `feeds` has a sample of each entry, for the target's own check. With `host_causes`, what it names goes to the host.
    """
    graphs = {entry: graph for entry, (graph, _) in entries.items()}
    cut = cut_entries(graphs, host_causes, options.shards)
    buffers = {name: torch.tensor(x) for _, boundary in entries.values() for name, x in boundary.buffers.items()}
    types = {name: node.type for graph in graphs.values() for name, node in graph.inputs.items() if name in buffers}
    state_bytes = sum(type.bytes for type in types.values() if type.static) + ring_bytes(entries)

    def parts_of(entry: str) -> Iterator[Part]:
        (whole, boundary), pieces = entries[entry], cut[entry]
        nhwc = target.lays_out_tensors and any(isinstance(node.op, Spatial) for node in whole.nodes)
        edges = boundary.with_cuts(whole, [graph for _, graph in pieces], nhwc=nhwc)
        values = boundary.sensed(feeds[entry]) | buffers if target.checks_builds and entry in feeds else None
        values = values and values | boundary.delayed(values)
        for index, (device, graph) in enumerate(pieces):
            name = ("model" if entry == MAIN else entry) + f"_{index}" * (len(pieces) > 1)
            sample = None if values is None else {name: values[name].numpy() for name in graph.inputs}
            graph = trace("partition", graph) if pieces[1:] else graph
            yield edges.applied_to(
                Part(name, graph, device, entry, state_bytes=state_bytes, sample=sample, draft=draft)
            )
            if values is not None and index + 1 < len(pieces):
                values |= Interpreter(graph)(values)

    parts = [part for entry in entries for part in parts_of(entry)]
    if len({part.name.lower() for part in parts}) < len(parts):
        raise Error(f"Two of the entries {', '.join(entries)} would have files of one name. Rename one.")
    shards: dict[tuple[str, int], list[Part]] = defaultdict(list)
    for index, part in enumerate(parts):
        shards[part.device, sum((x.entry, x.device) == (part.entry, part.device) for x in parts[:index])].append(part)
    by_name: dict[str, Built] = {}
    for index, ((device, _), together) in enumerate(shards.items()):
        build_shard = build_on_host if device == "host" else build_in_order
        shard = [replace(part, shard=f"_{index}" * (len(shards) > 1)) for part in together]
        by_name |= {x.name: built for x, built in zip(shard, build_shard(shard, target, options, trace), strict=True)}
    built = tuple(by_name[part.name] for part in parts)
    notes = *host_notes(parts, host_causes or {}), *(note for x in built for note in x.notes)
    boundaries = {entry: boundary for entry, (_, boundary) in entries.items()}
    return Artifact(target, next(iter(graphs.values())), boundaries, tuple(parts), built, tuple(dict.fromkeys(notes)))


def _host_causes(plan: Plan, quantized: Graph, target: Target, options: Options) -> dict[str, str]:
    """By node name, why the chip does not run it. A float one is tried at the precision that was asked for."""
    asked = asked_precisions(plan.graph, options)
    tried = {node: asked[node] if given == FLOAT else given for node, given in plan.precisions.items()}
    causes = {
        node.name: 'overrides asks for "float"' if asked[node] == FLOAT else cause
        for node, cause in unsupported(plan.graph, tried, target).items()
    }
    # A table of bytes has become two lookups and their product, which the chip does run.
    planned = {node.name for node in plan.graph.nodes}
    lookups = {node.name: owner(node.name, planned) for node in quantized.operations if isinstance(node.op, Gather)}
    kept = {name: cause for name, cause in causes.items() if name not in lookups.values()}
    return kept | {name: causes[own] for name, own in lookups.items() if own in causes}
