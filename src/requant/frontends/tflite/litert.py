"""The file on LiteRT, which the extra `tflite` installs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.schema_py_generated import ModelT

from requant.errors import ToolError
from requant.frontends.tflite.reader import Subgraph
from requant.numerics.encoding import Array


class LiteRt:
    """Each new one has its variables as they start. It raises ToolError for a file that LiteRT does not take."""

    def __init__(self, content: bytes, graph: Subgraph) -> None:
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        if any(operator.custom_options for operator in graph.operators):
            kernels = OpResolverType.AUTO  # Only XNNPACK has MediaPipe's operators.
        elif any(x.encoding for operator in graph.operators for x in operator.outputs):
            kernels = OpResolverType.BUILTIN_REF  # They define integer arithmetic. In float they are only slow.
        self._names = [tensor.name for tensor in graph.inputs]
        try:
            self._interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels, num_threads=1)
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise ToolError(" ".join(str(error).split())) from error

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        interpreter = self._interpreter
        arrays = [(port, inputs[name]) for port, name in zip(interpreter.get_input_details(), self._names, strict=True)]
        try:
            if any(tuple(port["shape"]) != array.shape for port, array in arrays):
                for port, array in arrays:
                    interpreter.resize_tensor_input(port["index"], array.shape)
                interpreter.allocate_tensors()
            for port, array in arrays:
                interpreter.set_tensor(port["index"], np.array(array, port["dtype"], order="C"))
            interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise ToolError(f"LiteRT fails on a sample: {' '.join(str(error).split())} Leave it out.") from error
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def runnable(content: bytes, graph: Subgraph) -> bytes:
    """The file with the outputs and operators of `graph`, and without what only TensorFlow Lite Micro accepts."""
    model, builder = ModelT.InitFromPackedBuf(content), flatbuffers.Builder(len(content))
    main: Any = model.subgraphs[0]
    main.outputs = [graph.tensors.index(tensor) for tensor in graph.outputs]
    main.operators = [main.operators[operator.place] for operator in graph.operators]
    model.signatureDefs = None
    for tensor in main.tensors:
        if tensor.quantization and tensor.shape is not None and len(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data, buffer.offset, buffer.size = np.frombuffer(content, np.uint8, buffer.size, buffer.offset), 0, 0
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
