"""A quantized graph as an ONNX file: its nodes, the boundary and the bytes."""

from __future__ import annotations

import hashlib
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as onnx

from requant.ir import Convert, Graph, Node
from requant.ir.program import Part
from requant.numerics.encoding import Encoding
from requant.ops import Reshape
from requant.targets.base import Built, BuiltPort
from requant.targets.onnx import integer_checks, lower  # noqa: F401
from requant.targets.onnx.writer import CONTRIB, IR_VERSION, OPSET, QTensor, Writer, element_type, unsigned

# Protocol buffers end at 2 GiB. The rest is left for the graph.
LARGEST_INLINE_BYTES = 2_000_000_000
_SMALLEST_BYTES = 1024  # Of what is no weight: shapes and axes must stay in the graph.
_ALIGNMENT = 64


def write(
    parts: Sequence[Part], writer: Callable[[Graph], Writer], *, external: bool = False
) -> tuple[list[Built], dict[str, Node]]:
    """The files and, by its name, the node that each ONNX node comes from.

    Several parts keep their large constants once, in a file that has their shard's suffix. With `external`, one does.
    """
    shared = _SharedData(f"weights{parts[0].shard}.data")
    written = []
    authors: dict[str, Node] = {}
    for part in parts:
        written.append(_write(part, w := writer(part.graph), shared if external or len(parts) > 1 else None))
        authors |= w.authors
    data = shared.files()
    return [replace(built, files={**built.files, **data}) for built in written], authors


def _write(part: Part, w: Writer, shared: _SharedData | None) -> Built:
    graph = part.graph
    boundary = _Boundary(w, set(part.integers))
    inputs = {name: boundary.enter(name, node) for name, node in graph.inputs.items()}
    for node in graph.operations:
        w.current = node
        w[node] = w.lowerings[type(node.op)](w, node, node.op)
    outputs = {name: boundary.leave(name, node) for name, node in graph.outputs.items()}

    read = [value for value in w.inputs.values() if value.uses()]
    operators = Counter(node.op_type for node in w.nodes)
    opsets = {"": OPSET} | {node.domain: 1 for node in w.nodes if node.domain == CONTRIB}
    body = onnx.Graph(
        read, boundary.results, nodes=w.nodes, initializers=w.initializers, opset_imports=opsets, name=part.name
    )
    file = f"{part.name}.onnx"
    model = onnx.Model(
        body,
        ir_version=IR_VERSION,
        producer_name="requant",
        doc_string=w.description,
        functions=list(w.functions.values()),
    )
    model.metadata_props.update(integer_checks.metadata(w))
    if shared is not None:
        shared.take(body)
    files = _serialized(model, file)
    unread = frozenset(name for name, value in w.inputs.items() if not value.uses())
    return Built(file, files, inputs, outputs, unread, dict(operators), notes=tuple(boundary.notes))


class _SharedData:
    """One file of external data, in which several graphs keep each large constant once."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._data = bytearray()
        self._offsets: dict[bytes, int] = {}

    def take(self, graph: onnx.Graph) -> None:
        for value in graph.initializers.values():
            if (tensor := value.const_value) is None or (tensor.nbytes < _SMALLEST_BYTES and len(tensor.shape) < 2):
                continue
            data = tensor.tobytes()
            if (digest := hashlib.sha256(data).digest()) not in self._offsets:
                self._offsets[digest] = len(self._data)
                self._data += data + bytes(-len(data) % _ALIGNMENT)
            shape = onnx.Shape(tensor.shape.numpy())
            value.const_value = onnx.ExternalTensor(
                self.name, self._offsets[digest], len(data), tensor.dtype, shape=shape, name=str(value.name)
            )

    def files(self) -> dict[str, bytes]:
        return {self.name: bytes(self._data)} if self._data else {}


class _Boundary:
    def __init__(self, w: Writer, integers: set[str]) -> None:
        self.results: list[onnx.Value] = []
        self.notes: list[str] = []
        self._w, self._integers = w, integers
        self._last_copy: dict[Node, QTensor] = {}

    def enter(self, name: str, node: Node) -> BuiltPort:
        w, encoding = self._w, node.type.encoding
        port = self._port(name, node, encoding)
        w.current, w.inputs[name] = node, onnx.Value(name=name)
        _declare(w.inputs[name], node, encoding if port.scale else None)
        if w.graph.uses(node):
            w[node] = QTensor(w.inputs[name], encoding) if port.scale else w.quantize(QTensor(w.inputs[name]), encoding)
            if port.scale and node.encoding.codes.narrow:  # The caller clamps only to the dtype.
                w[node] = w.clip(w[node], *node.encoding.range)
        return port

    def leave(self, name: str, node: Node) -> BuiltPort:
        w = self._w
        w.current = node
        if name in self._integers and node.is_constant and node.type.encoding and node.encoding.axis is not None:
            self.notes.append(f"The output {name} is a constant with several scales. It is returned with one.")
            x = w.real(node.values, unsigned(8, float(node.values.min()), float(node.values.max())))
        else:
            x = self._last_copy.get(node) or w[node]
        port = self._port(name, node, x.encoding)
        needs_copy = _is_input(node) or (port.scale and x.value in self.results)
        if needs_copy and x.encoding and not (w.passes_codes or node.is_constant):
            x = self._last_copy[node] = w.select("Max", x, x)
        if x.encoding and port.scale is None:
            x = w.dequantize(x, shared=False)
        elif x.value.producer() is None or x.value in self.results:
            x = QTensor(w.emit("Identity", x, shared=False).value, x.encoding)
        x.value.name = name
        _declare(x.value, node, x.encoding)
        self.results.append(x.value)
        return port

    def _port(self, name: str, node: Node, encoding: Encoding | None) -> BuiltPort:
        if name in self._integers and encoding is not None:
            return BuiltPort(encoding.codes.dtype.name, encoding.scale, encoding.zero_point)
        if name in self._integers and node.is_real:
            self.notes.append(
                f"{name} crosses the boundary as a float despite quantized_io: its precision is a float one."
            )
        return BuiltPort(node.dtype.numpy.name)


def _is_input(node: Node) -> bool:
    while isinstance(node.op, Reshape | Convert):
        node = node.inputs[0]
    return not node.inputs


def _declare(value: onnx.Value, node: Node, encoding: Encoding | None) -> None:
    value.dtype = element_type(encoding.codes.dtype if encoding else node.dtype)
    value.shape = onnx.Shape([size if isinstance(size, int) else str(size) for size in node.shape])


def _serialized(model: onnx.Model, file: str) -> dict[str, bytes]:
    tensors = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in tensors if isinstance(tensor, onnx.Tensor)) <= LARGEST_INLINE_BYTES:
        return {file: onnx.to_proto(model).SerializeToString(deterministic=True)}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, file), external_data=f"{file}.data", size_threshold_bytes=1024)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
