"""What the simulator gives for each entry's stored input."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from requant.numerics.encoding import Array
from requant.targets.base import Engine
from requant.targets.ethos_u.deploy.image import Entry
from requant.targets.ethos_u.deploy.steps import CONVERSIONS, Tensor, converted
from requant.targets.onnx.runtime import SessionEngine, open_session
from requant.targets.tosa.deserialize import deserialize
from requant.targets.tosa.simulate import Simulator


@dataclass(frozen=True)
class Expected:
    outputs: Mapping[str, Array]
    graphs: Mapping[str, tuple[dict[str, Array], dict[str, Array]]]  # By its file, each graph's inputs and outputs.


def simulate(entry: Entry, files: Mapping[str, bytes]) -> Expected:
    """`entry` has each host part as a callback, so that onnxruntime runs it."""
    values, graphs = dict(entry.first_call), {}

    def read(x: Tensor) -> Array:
        return values[x.root].view(x.dtype).reshape(x.shape)

    for operation in entry.operations:
        if operation.kind in CONVERSIONS:
            values[operation.outputs[0]] = converted(operation, read(operation.inputs[0]))
            continue
        graph = operation.attributes["graph"]
        engine: Engine
        if graph.device == "host":
            engine = SessionEngine(open_session(graph.file, files, "ORT_ENABLE_ALL", {}))
        else:
            engine = Simulator(deserialize(files[graph.file]))
        feed = {port.name: read(x) for port, x in zip(graph.inputs, operation.inputs, strict=True)}
        results = engine({name: array[None] for name, array in feed.items()})
        values |= {x: results[x.name] for x in operation.outputs}
        graphs[graph.file] = feed, {x.name: read(x) for x in operation.outputs}
    return Expected({x.name: read(x) for x in entry.outputs}, graphs)
