"""An ONNX file's inputs, its translation, and onnxruntime as its reference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from requant.errors import DataError, UnsupportedError
from requant.frontends.file import Port, Runtime, Translation
from requant.frontends.file_refusal import refusal
from requant.frontends.formulas.quantized import quantized
from requant.frontends.onnx import reader
from requant.frontends.onnx.codes import decoded, pinned_encoding, stated_encoding
from requant.frontends.onnx.refusal import RefusedError, causes_in
from requant.frontends.onnx.tensors import element_of, empty, sizes, typed
from requant.frontends.onnx.translate import Walk, read_by
from requant.frontends.onnx_runtime import onnxruntime, session_options
from requant.frontends.value import Value, dtype_of
from requant.ir import Builder
from requant.numerics.encoding import Array

_PORT_TYPES = "float32 float16 float64 bool int8 uint8 int16 uint16 int32 uint32 int64 uint64".split()  # noqa: SIM905


def read(path: Path, cut_at: tuple[str, ...] = ()) -> OnnxFile:
    model = reader.opened(path)
    reader.locate_external_data(model, path)
    if cut_at:
        reader.cut(model, cut_at)
    return OnnxFile(path, model, bool(cut_at))


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    model: ir.Model
    is_cut: bool = False

    @cached_property
    def _given(self) -> list[ir.Value]:
        """Old files list their weights among the inputs too."""
        return [tensor for tensor in self.model.graph.inputs if tensor.const_value is None]

    @cached_property
    def inputs(self) -> Sequence[Port]:
        ports = []
        for tensor in self._given:
            element = tensor.dtype if isinstance(tensor.type, ir.TensorType) else None
            dtype = self._port_type(f"input {tensor.name}", element)
            shape = (size if isinstance(size, int) and size > 0 else None for size in tensor.shape or ())
            holds_codes = element is not None and element.is_integer() and element.bitwidth <= 16
            encoding = stated_encoding(tensor, element) if element is not None and holds_codes else None
            ports.append(Port(str(tensor.name), dtype, None if tensor.shape is None else tuple(shape), encoding))
        if len({port.name for port in ports} - {"", "None"}) < len(ports):
            raise DataError(f"The inputs of {self.path} do not each have a name of their own. Export it again.")
        return ports

    def _port_type(self, subject: str, element: ir.DataType | None) -> str:
        name = "no tensor" if element is None else element.name.lower()
        name = {"float": "float32", "double": "float64"}.get(name, name)
        if name not in _PORT_TYPES:
            raise UnsupportedError(
                f"The {subject} of {self.path} is {name}. A program takes and gives tensors of floats, booleans, or "
                "integers of 8 bits or more. Export the model with those, or choose other outputs with cut_at=."
            )
        return name

    def translate(self, builder: Builder, inputs: Mapping[str, Value]) -> Translation:
        graph, walk = self.model.graph, Walk(builder, reader.opset_of(self.model), self.model.functions)
        for tensor, port in zip(self._given, self.inputs, strict=True):
            x = inputs[port.name]
            if 0 in x.shape:  # As a cache is at first.
                x = empty(x, sizes(x))
            walk.values[tensor] = typed(quantized(x, port.encoding) if port.encoding else x, tensor.dtype or 0)
        results = walk.run(graph, graph.outputs)
        if causes := causes_in(results):
            raise refusal(self.path, causes, self._cut_before_refusals(walk.values))
        return Translation([self._output(*pair) for pair in zip(graph.outputs, results, strict=True)])

    def _output(self, tensor: ir.Value, y: Any) -> tuple[Port, Value]:
        element = (tensor.dtype or element_of(y)) if isinstance(y, Value) else None
        name, dtype = str(tensor.name), self._port_type(f"output {tensor.name}", element)
        encoding = None if y.is_real else pinned_encoding(y)
        if encoding is not None and encoding.codes.dtype == dtype and (real := decoded(y, encoding)) is not None:
            return Port(name, dtype, tuple(y.shape), encoding), real
        return Port(name, dtype, tuple(y.shape)), y.cast(dtype_of(getattr(torch, dtype)))

    def _cut_before_refusals(self, values: Mapping[ir.Value, Any]) -> list[str]:
        """The outputs that can be computed, and the computed tensors that the refused nodes read."""
        graph = self.model.graph
        refused = (node for node in graph if any(isinstance(values.get(y), RefusedError) for y in node.outputs))
        read = (*(x for node in refused for x in read_by(node) if x.graph is graph), *graph.outputs)
        computed = (x for x in read if isinstance(y := values.get(x), Value) and x.producer() and y.node.inputs)
        return [str(x.name) for x in computed]

    @contextmanager
    def _as_file(self) -> Iterator[Path]:
        if not self.is_cut:
            yield self.path
            return
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            ir.save(self.model, Path(folder, "cut.onnx"), external_data="weights", size_threshold_bytes=1 << 16)
            yield Path(folder, "cut.onnx")

    @cached_property
    def _session(self) -> Any:
        """Or why there is none. The graph is not optimized, since fused integer kernels differ between processors."""
        options = session_options("ORT_DISABLE_ALL")
        try:
            with self._as_file() as path:
                return onnxruntime().InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # onnxruntime's own have no common base.
            reason = " ".join(str(error).split())
            if any(words in reason for words in ("NOT_IMPLEMENTED", "IR version", "official support for domain")):
                return "it lacks an operator" if "NOT_IMPLEMENTED" in reason else "the file is newer than it"
            raise DataError(f"onnxruntime refuses {self.path}: {reason[:400]}. Export it again.") from None

    @property
    def reference_name(self) -> str:
        if isinstance(self._session, str):
            return f"requant's float interpreter (onnxruntime cannot run the file: {self._session})"
        return "the file on onnxruntime"

    def reference(self) -> Runtime | None:
        def run(inputs: Mapping[str, Array]) -> Sequence[Array]:
            try:
                return list(self._session.run(None, {name: np.asarray(x, order="C") for name, x in inputs.items()}))
            except Exception as error:
                reason = " ".join(str(error).split())[:400]
                raise DataError(f"onnxruntime cannot run {self.path} on a sample: {reason}. Correct it.") from None

        return None if isinstance(self._session, str) else run
