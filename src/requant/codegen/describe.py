"""Write the manifest of a built program."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import asdict, replace
from importlib.metadata import version

import numpy as np
import torch

from requant import ops
from requant.codegen.build import Artifact
from requant.data.nesting import Nesting
from requant.ir import Graph, Node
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
from requant.quantize.plan import Plan
from requant.quantize.statistics import passes_through
from requant.runtime.convert import array_of, to_file
from requant.targets.base import Built, BuiltPort, StreamCheck

_DIGITS = 3
_UNREAD_MARGIN = 4


def describe(
    artifact: Artifact,
    inputs: Iterable[Leaf],
    outputs: Iterable[Leaf],
    nesting: Nesting,
    example: Feed | None = None,
    plan: Plan | None = None,
) -> Manifest:
    """The leaves are the first entry's. `example` has the state's starting values, and `plan` the statistics."""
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
        seen = _calibrated(plan, leaf.name, example[leaf.name]) if plan and example else None
        return Tensor.model_validate({**port, **_as_in_model(leaf), "calibrated": seen})

    def result(leaf: Leaf) -> Tensor | Joined | Fixed:
        if leaf.name is None:
            return Fixed(value=leaf.value)
        model = _as_in_model(leaf)
        if (join := boundary.joins.get(leaf.name)) is None:
            return Tensor.model_validate({**dict(written[leaf.name]), **model})
        parts = [written[name] for name in join.parts]
        return Joined.model_validate(
            {"shape": _shape(whole.outputs[leaf.name]), "axis": join.axis, "parts": parts, "order": join.order, **model}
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


def _as_in_model(leaf: Leaf) -> dict[str, object]:
    codes = {"model_scale": leaf.encoding.scale, "model_zero_point": leaf.encoding.zero_point} if leaf.encoding else {}
    return {"label": leaf.name, "model_dtype": leaf.dtype, **codes}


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


def _calibrated(plan: Plan, name: str, example: torch.Tensor) -> Calibrated | None:
    """What is kept of a real input's calibration data: four rounded figures, and nothing of any one sample."""
    graph, node = plan.graph, plan.graph.inputs[name]
    if not node.is_real or (seen := plan.statistics.get(node)) is None:
        return None
    low, high = min(seen.low, 0.0), max(seen.high, 0.0)
    floor, ceiling = _clamps(graph, node)
    kept = example.double().clamp(floor, ceiling).nan_to_num(0, 0, 0)
    if _partly_read(graph, node) and ((kept < low) | (kept > high)).any():
        # The statistics are of the part that is read. Of the rest, the example gives only the order of magnitude.
        reach = 2.0 ** math.ceil(math.log2(_UNREAD_MARGIN * float(kept.abs().max())))
        low, high = min(low, -reach), max(high, reach)
    values, counts = seen.histogram
    mean = float(np.average(values, weights=counts))
    return Calibrated(
        low=None if floor >= seen.low else 0.0 - _rounded_up(-low),
        high=None if ceiling <= seen.high else _rounded_up(high),
        mean=float(f"{mean:.{_DIGITS}g}"),
        std=_rounded_up(math.sqrt(np.average((values - mean) ** 2, weights=counts))),
    )


def _clamps(graph: Graph, node: Node) -> tuple[float, float]:
    """The bounds past which the model itself clamps `node`, on every path."""
    if node in graph.results or not all(map(passes_through, graph.readers[node])):
        return -math.inf, math.inf
    floor, ceiling = math.inf, -math.inf
    for reader in graph.readers[node]:
        low, high = _clamps(graph, reader)
        if isinstance(reader.op, ops.Clamp):  # The statistics hold these as float32.
            low, high = max(low, float(np.float32(reader.op.low))), min(high, float(np.float32(reader.op.high)))
        floor, ceiling = min(floor, low), max(ceiling, high)
    return floor, ceiling


def _partly_read(graph: Graph, node: Node) -> bool:
    readers = graph.readers[node]
    return all(map(passes_through, readers)) and any(
        not isinstance(x.op, ops.Reshape | ops.Permute | ops.Clamp) or _partly_read(graph, x) for x in readers
    )


def _rounded_up(value: float) -> float:
    if value <= 0:
        return 0.0
    step = 10.0 ** (math.floor(math.log10(value)) + 1 - _DIGITS)
    return float(f"{math.ceil(value / step) * step:.{_DIGITS}g}")
