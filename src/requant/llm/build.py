"""From the quantized prefill graph to the files and the manifest of both entries."""

from __future__ import annotations

import numpy as np
import torch

from requant.codegen.boundary import Boundary
from requant.codegen.describe import graph_file, tools
from requant.codegen.partition import partition
from requant.codegen.sampled import with_samples
from requant.codegen.shards import assign_shards
from requant.data.nesting import Container, Nesting
from requant.ir import Graph, rewrite
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.llm.in_place import read_cache_in_place
from requant.llm.layout import DECODE, PREFILL, Layout
from requant.llm.resize import resized
from requant.llm.texts import Passage
from requant.manifest import Manifest, Tensor
from requant.options import Options
from requant.targets.base import Built, Target


def build(prefill: Graph, layout: Layout, target: Target, options: Options, text: Passage) -> list[tuple[Part, Built]]:
    """Shard by shard, prefill before decode. Both are cut at the same places, so that they can share weights.

    The target's own check reads the start of `text`.
    """
    stages = assign_shards(prefill, [("npu", list(prefill.operations))], options.shards)
    # A node that only decode has is on cpu, where there is one shard.
    shard_of = {node.name: index for index, (_, nodes) in enumerate(stages) for node in nodes}
    # The rewrite also merges the reshapes that follow each other once there is one token.
    decode = rewrite(resized(prefill, layout, 1), read_cache_in_place)
    entries = {
        entry: partition(graph, {node: shard_of.get(node.name, 0) for node in graph.operations})
        for entry, graph in ((PREFILL, prefill), (DECODE, decode))
    }
    cache = [name for x in layout.cache for name in (x.input, x.output) if prefill.inputs[x.input].type.encoding]
    # With more effort a target would try other spellings, and each try compiles all the weights again.
    options = options.model_copy(update={"effort": "fast"})
    boundary = Boundary(integers=frozenset(cache)).with_cuts(prefill, entries[PREFILL])
    results: list[tuple[Part, Built]] = []
    suffixes = [f"_{index}" for index in range(len(stages))] if stages[1:] else [""]
    shards = []
    for (entry, graphs), count in zip(entries.items(), (layout.chunk, 1), strict=True):
        own = [Part(entry + suffix, graph, entry=entry) for suffix, graph in zip(suffixes, graphs, strict=True)]
        own = list(map(boundary.applied_to, own))
        feed = {name: torch.from_numpy(x) for name, x in layout.first_feed(np.resize(text, count).tolist()).items()}
        shards.append(with_samples(own, feed) if target.checks_builds else own)
    for parts in zip(*shards, strict=True):
        results += zip(parts, target.build(parts, options, Trace()), strict=True)
    return results


def describe(prefill: Graph, parts: list[tuple[Part, Built]], target: Target) -> Manifest:
    """Its inputs and outputs are prefill's. Decode's differ only in their sizes."""
    graphs = [graph_file(*pair) for pair in sorted(parts, key=lambda pair: pair[0].entry == DECODE)]
    ports = {port.name: port for graph in reversed(graphs) for port in (*graph.inputs, *graph.outputs)}
    inputs, outputs = (
        tuple(
            Tensor.model_validate({**dict(ports[name]), "label": name, "model_dtype": node.dtype.value})
            for name, node in edge.items()
            if name in ports
        )
        for edge in (prefill.inputs, prefill.outputs)
    )
    return Manifest(
        target=target.name,
        graphs=tuple(graphs),
        inputs=inputs,
        outputs=outputs,
        nesting=Nesting(
            arguments={x.label: index for index, x in enumerate(inputs)},
            positions=tuple(x.label for x in inputs),
            result=Container(kind="dict", items=tuple(range(len(outputs))), keys=tuple(x.label for x in outputs)),
        ),
        tools=tools([built for _, built in parts]),
    )
