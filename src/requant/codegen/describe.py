"""Write the manifest of a built program."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict, replace
from importlib.metadata import version

import numpy as np

from requant.codegen.build import Artifact
from requant.data.nesting import Nesting
from requant.ir import Node
from requant.ir import State as GraphState
from requant.ir.evaluate import Feed
from requant.ir.program import Leaf, Part
from requant.manifest import (
    Calibrated,
    Fixed,
    GraphFile,
    Joined,
    Manifest,
    Port,
    Shape,
    State,
    Tap,
    Tensor,
)
from requant.runtime.convert import array_of, to_file
from requant.targets.base import Built, StreamCheck
from requant.targets.base import Port as BuiltPort


def describe(
    artifact: Artifact,
    inputs: Iterable[Leaf],
    outputs: Iterable[Leaf],
    nesting: Nesting,
    example: Feed | None = None,
    ranges: Mapping[str, Calibrated] | None = None,
) -> Manifest:
    """The inputs and outputs are the first entry's. `example` has the state's starting values."""
    whole, boundary = artifact.quantized, artifact.boundary
    raw = {name: sensor for name, sensor in boundary.sensors.items() if sensor.mean is not None}
    graphs = [_graph_file(*pair, raw) for pair in zip(artifact.parts, artifact.built, strict=True)]
    read = {port.name: port for graph in reversed(graphs) for port in graph.inputs}
    written = {port.name: port for graph in reversed(graphs) for port in graph.outputs}

    def argument(leaf: Leaf) -> Tensor | Fixed:
        if leaf.name is None:
            return Fixed(value=leaf.value)
        unread = {
            "name": None,
            "shape": _shape(whole.inputs[leaf.name]),
            "dtype": leaf.dtype.replace("bfloat16", "float32"),
        }
        port = dict(read[leaf.name]) if leaf.name in read else unread
        if sensor := raw.get(leaf.name):
            port |= {"mean": sensor.mean, "std": sensor.std, "channel_axis": sensor.axis}
        seen = (ranges or {}).get(leaf.name)
        return Tensor.model_validate({**port, "label": leaf.name, "model_dtype": leaf.dtype, "calibrated": seen})

    def result(leaf: Leaf) -> Tensor | Joined | Fixed:
        if leaf.name is None:
            return Fixed(value=leaf.value)
        model = {"label": leaf.name, "model_dtype": leaf.dtype}
        if (join := boundary.joins.get(leaf.name)) is None:
            return Tensor.model_validate({**dict(written[leaf.name]), **model})
        parts = [written[name] for name in join.parts]
        return Joined.model_validate(
            {"shape": _shape(whole.outputs[leaf.name]), "axis": join.axis, "parts": parts, **model}
        )

    tools = {"requant": version("requant")} | {key: x for built in artifact.built for key, x in built.tools.items()}
    return Manifest(
        target=artifact.target.name,
        graphs=tuple(graphs),
        inputs=tuple(map(argument, inputs)),
        outputs=tuple(map(result, outputs)),
        state=tuple(_state(pair, read.get(pair.input) or written[pair.output], example or {}) for pair in whole.state),
        taps=tuple(Tap(**dict(written[name]), module=module) for name, module in boundary.taps.items()),
        nesting=nesting,
        synthetic_example=example is not None,
        tools=tools | {"stream_check": asdict(check)} if (check := StreamCheck.of(artifact.built)) else tools,
    )


def _graph_file(part: Part, built: Built, raw: Container[str]) -> GraphFile:
    """`raw` names the inputs that take a sensor's own values."""
    return GraphFile(
        file=built.file,
        device=part.device,
        entry=part.entry,
        inputs=tuple(
            _port(name, node, replace(built.inputs[name], zero_point=0) if name in raw else built.inputs[name])
            for name, node in part.graph.inputs.items()
            if name not in built.unread
        ),
        outputs=tuple(_port(name, node, built.outputs[name]) for name, node in part.graph.outputs.items()),
        operators=dict(sorted(built.operators.items())),
        sources={name: str(node.source) for name, node in part.graph.outputs.items()},
    )


def _shape(node: Node) -> Shape:
    return tuple(size if isinstance(size, int) else str(size) for size in node.shape)


def _port(name: str, node: Node, port: BuiltPort) -> Port:
    return Port(name=name, shape=_shape(node), **asdict(port))


def _state(pair: GraphState, port: Port, example: Feed) -> State:
    start = array_of(example[pair.input]) if pair.initial is None else pair.initial
    elements = to_file(port, np.asarray(start)[None]).ravel()
    elements = elements.astype(np.uint8) if elements.dtype == np.bool_ else elements
    return State(
        **{**dict(port), "name": pair.input if port.name == pair.input else None},
        input=pair.input,
        output=pair.output,
        kind="argument" if pair.initial is None else "buffer",
        initial=elements[0].item() if len(np.unique(elements)) == 1 else elements.tolist(),
    )
