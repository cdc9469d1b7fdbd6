"""Write the manifest of a built program."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from itertools import starmap

import numpy as np
import torch

from requant import ops
from requant.call import FORWARD
from requant.codegen.boundary import Line
from requant.codegen.build import Artifact
from requant.data.nesting import Nesting
from requant.data.samples import Feeder
from requant.ir import Graph, Node
from requant.ir.entries import entry_graph
from requant.ir.evaluate import Feed
from requant.ir.graph import tagged
from requant.ir.program import Leaf, Part
from requant.manifest import (
    Calibrated,
    DelayLine,
    Entry,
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
from requant.numerics.encoding import Array
from requant.ops.spatial import CHANNELS_LAST
from requant.quantize.plan import Plan
from requant.quantize.statistics import passes_through
from requant.runtime.convert import array_of, to_file
from requant.simplify.delay_lines import strides_of
from requant.targets.base import Built, BuiltPort, StreamCheck

_DIGITS = 3
_UNREAD_MARGIN = 4


@dataclass(frozen=True)
class Interface:
    """How an entry is called. `example` has the starting values of the state that the caller passes."""

    inputs: Sequence[Leaf]
    outputs: Sequence[Leaf]
    nesting: Nesting
    example: Feed | None = None

    @classmethod
    def of(cls, feeder: Feeder) -> Interface:
        return cls(feeder.signature.inputs, feeder.signature.outputs, feeder.nesting, feeder.example)


def describe(artifact: Artifact, interfaces: Mapping[str, Interface], plan: Plan | None = None) -> Manifest:
    """`plan` has the statistics."""
    graphs = []
    for part, built in zip(artifact.parts, artifact.built, strict=True):
        sensors = artifact.boundaries[part.entry].sensors
        graphs.append(_graph_file(part, built, [name for name, x in sensors.items() if x.mean is not None]))
    entries = {name: _entry(artifact, graphs, name, interface, plan) for name, interface in interfaces.items()}
    tools = {"requant": version("requant")} | {key: x for built in artifact.built for key, x in built.tools.items()}
    return Manifest(
        target=artifact.target.name,
        graphs=tuple(graphs),
        **next(iter(entries.values())).keys,
        entries=entries if artifact.quantized.entries or len(entries) > 1 else {},
        synthetic_example=all(interface.example is not None for interface in interfaces.values()),
        tools=tools | {"stream_check": asdict(check)} if (check := StreamCheck.of(artifact.built)) else tools,
    )


def _entry(artifact: Artifact, files: Sequence[GraphFile], name: str, interface: Interface, plan: Plan | None) -> Entry:
    whole, boundary, example = entry_graph(artifact.quantized, name), artifact.boundaries[name], interface.example
    raw = {name: sensor for name, sensor in boundary.sensors.items() if sensor.mean is not None}
    graphs = [graph for graph in files if graph.entry == name]
    read = {port.name: port for graph in reversed(graphs) for port in graph.inputs}
    written = {port.name: port for graph in reversed(graphs) for port in graph.outputs}
    fed_back = {pair.input: pair.output for pair in whole.state}
    for input in boundary.lines:
        read[input] = _whole_state(whole.inputs[input], input in boundary.channels_last)
        if output := fed_back.get(input):
            written[output] = read[input].model_copy(update={"name": output})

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
        known_as = tagged(leaf.name, name) if plan and leaf.name not in plan.graph.inputs else leaf.name
        seen = _calibrated(plan, known_as, example[leaf.name]) if plan and example else None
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

    def state(input: str, output: str | None) -> State:
        start = boundary.buffers[input] if input in boundary.buffers else array_of((example or {})[input])
        plain = _state(input, output, read.get(input) or written[output], start, input in boundary.buffers)
        return plain.model_copy(update={"lines": tuple(map(_delay_line, boundary.lines.get(input, ())))})

    only_read = {input: None for input in boundary.buffers if input in read and input not in fed_back}
    return Entry(
        method=artifact.quantized.entries.get(name, FORWARD),
        inputs=tuple(map(argument, interface.inputs)),
        outputs=tuple(map(result, interface.outputs)),
        state=tuple(starmap(state, (*fed_back.items(), *only_read.items()))),
        taps=tuple(Tap(**dict(written[tap]), module=module) for tap, module in boundary.taps.items()),
        nesting=interface.nesting,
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


def _whole_state(node: Node, channels_last: bool) -> Port:
    """As a file would hold it, where the files hold only frames of it."""
    encoding, order = node.encoding, CHANNELS_LAST if channels_last and node.rank == 4 else None
    return _port(node.name, node, BuiltPort(encoding.codes.dtype.name, encoding.scale, encoding.zero_point, order))


def _delay_line(line: Line) -> DelayLine:
    places = line.places
    view = {"shape": places.shape, "offset": int(places.flat[0]), "strides": strides_of(places)}
    return DelayLine.model_validate(vars(line) | view)


def _state(input: str, output: str | None, port: Port, start: Array, is_buffer: bool) -> State:
    elements = to_file(port, np.asarray(start)[None]).ravel()
    elements = elements.astype(np.uint8) if elements.dtype == np.bool_ else elements
    return State(
        **{**dict(port), "name": input if port.name == input else None},
        input=input,
        output=output,
        kind="buffer" if is_buffer else "argument",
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
