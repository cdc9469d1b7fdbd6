"""From the quantized prefill graph to the files and the manifest of both entries."""

from __future__ import annotations

import numpy as np
import torch

from requant.codegen.boundary import Boundary
from requant.codegen.build import Artifact, build_entries
from requant.codegen.describe import describe
from requant.data.nesting import Container, Nesting
from requant.ir import Graph, rewrite
from requant.ir.program import Leaf
from requant.ir.trace import Trace
from requant.llm.in_place import read_cache_in_place
from requant.llm.layout import DECODE, PREFILL, Layout
from requant.llm.resize import resized
from requant.llm.texts import Passage
from requant.manifest import Manifest
from requant.options import Options
from requant.targets.base import Target


def build(prefill: Graph, layout: Layout, target: Target, options: Options, text: Passage) -> Artifact:
    """The target's own check reads the start of `text`."""
    # The rewrite also merges the reshapes that follow each other once there is one token. A node that only decode has
    # is on cpu, where there is one shard.
    entries = {PREFILL: prefill, DECODE: rewrite(resized(prefill, layout, 1), read_cache_in_place)}
    feeds = {
        entry: {name: torch.from_numpy(x) for name, x in layout.first_feed(np.resize(text, count).tolist()).items()}
        for entry, count in ((PREFILL, layout.chunk), (DECODE, 1))
        if target.checks_builds
    }
    cache = [name for x in layout.cache for name in (x.input, x.output) if prefill.inputs[x.input].type.encoding]
    # With more effort a target would try other schedules, and each try compiles all the weights again.
    options = options.model_copy(update={"effort": "fast"})
    return build_entries(entries, Boundary(integers=frozenset(cache)), target, options, Trace(), feeds)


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
