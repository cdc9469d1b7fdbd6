"""Write down a built program: its manifest, its files and its recipe."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from requant.codegen.build import Outcome
from requant.codegen.calibrated_range import calibrated
from requant.codegen.example import drawn, to_bytes
from requant.data.nesting import Nesting
from requant.ir import Node
from requant.ir import State as GraphState
from requant.ir.evaluate import Feed
from requant.ir.program import Leaf, Part, Signature
from requant.manifest import FORMAT_VERSION, Fixed, GraphFile, Joined, Manifest, Port, Shape, State, Tap, Tensor
from requant.options import Options
from requant.runtime.convert import array_of, file_inputs, to_file
from requant.targets.base import Built, StreamCheck
from requant.targets.base import Port as BuiltPort


def describe(outcome: Outcome, signature: Signature, nesting: Nesting, example: Feed, target: str) -> Manifest:
    raw = {name: sensor for name, sensor in outcome.boundary.sensors.items() if sensor.mean is not None}
    graphs = [graph_file(*pair, raw) for pair in zip(outcome.parts, outcome.built, strict=True)]
    read = {port.name: port for graph in reversed(graphs) for port in graph.inputs}
    written = {port.name: port for graph in graphs for port in graph.outputs}
    whole = outcome.quantized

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
        seen = calibrated(outcome.float_graph, outcome.statistics, leaf.name, example[leaf.name])
        return Tensor.model_validate({**port, "label": leaf.name, "model_dtype": leaf.dtype, "calibrated": seen})

    def result(leaf: Leaf) -> Tensor | Joined | Fixed:
        if leaf.name is None:
            return Fixed(value=leaf.value)
        model = {"label": leaf.name, "model_dtype": leaf.dtype}
        if (join := outcome.boundary.joins.get(leaf.name)) is None:
            return Tensor.model_validate({**dict(written[leaf.name]), **model})
        parts = [written[name] for name in join.parts]
        return Joined.model_validate(
            {"shape": _shape(whole.outputs[leaf.name]), "axis": join.axis, "parts": parts, **model}
        )

    return Manifest(
        target=target,
        graphs=tuple(graphs),
        inputs=tuple(map(argument, signature.inputs)),
        outputs=tuple(map(result, signature.outputs)),
        state=tuple(_state(pair, read.get(pair.input) or written[pair.output], example) for pair in whole.state),
        taps=tuple(Tap(**dict(written[name]), module=module) for name, module in outcome.boundary.taps.items()),
        nesting=nesting,
        synthetic_example=True,
        tools=tools(outcome.built),
    )


def graph_file(part: Part, built: Built, raw: Container[str] = ()) -> GraphFile:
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


def tools(parts: Sequence[Built]) -> dict[str, Any]:
    used = {"requant": version("requant")} | {key: value for built in parts for key, value in built.tools.items()}
    return used | {"stream_check": asdict(check)} if (check := StreamCheck.of(parts)) else used


def recipe(options: Options) -> dict[str, Any]:
    """The options as JSON. Of a path it keeps the last name, so that no file depends on the machine."""
    names = {name: value.name for name, value in options if isinstance(value, Path)}
    chosen = {"target", "precision", "effort"} | options.model_dump(exclude_defaults=True).keys()
    return {"format_version": FORMAT_VERSION, "options": options.model_dump(mode="json", include=chosen) | names}


def example_file(manifest: Manifest, feed: Feed) -> bytes:
    """One call's inputs as the file takes them, by name: random ones, with the shapes of `feed`."""
    return to_bytes(drawn(manifest, file_inputs(manifest, [feed])))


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
