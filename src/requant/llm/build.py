"""From the quantized prefill graph to the files and the manifest of both entries."""

from __future__ import annotations

import numpy as np

from requant.codegen.boundary import Boundary
from requant.codegen.build import Artifact, build_entries
from requant.codegen.describe import describe
from requant.data.nesting import Container, Nesting
from requant.ir import Graph
from requant.ir.program import Leaf
from requant.ir.trace import Trace
from requant.llm.layout import DECODE, PREFILL, Layout
from requant.llm.resize import decode_graph
from requant.llm.texts import Passage
from requant.manifest import Manifest
from requant.options import Options
from requant.targets.base import Target


def build(prefill: Graph, layout: Layout, target: Target, options: Options, text: Passage, trace: Trace) -> Artifact:
    """The target's own check reads the start of `text`."""
    # A node that only decode has is in a float cache's attention, and such a program has one shard.
    entries = {PREFILL: prefill, DECODE: trace.run(decode_graph, prefill, layout)}
    counts = {PREFILL: layout.chunk, DECODE: 1}
    feeds = {entry: layout.first_feed(np.resize(text, count).tolist()) for entry, count in counts.items()}
    cache = [name for x in layout.cache for name in (x.input, x.output) if prefill.inputs[x.input].type.encoding]
    # With more effort a target would try other schedules, and each try compiles all the weights again.
    options = options.model_copy(update={"effort": "fast"})
    return build_entries(entries, Boundary(integers=frozenset(cache)), target, options, trace, feeds)


def manifest_of(artifact: Artifact) -> Manifest:
    """Its inputs and outputs are prefill's. Decode's differ only in their sizes."""
    read = {name for built in artifact.built for name in built.inputs if name not in built.unread}
    inputs = [Leaf(name, node.dtype.value) for name, node in artifact.quantized.inputs.items() if name in read]
    outputs = [Leaf(name, node.dtype.value) for name, node in artifact.quantized.outputs.items()]
    nesting = Nesting(
        arguments={str(x.name): index for index, x in enumerate(inputs)},
        positions=tuple(str(x.name) for x in inputs),
        result=Container(kind="dict", items=tuple(range(len(outputs))), keys=tuple(artifact.quantized.outputs)),
    )
    return describe(artifact, inputs, outputs, nesting)
