"""A TensorFlow Lite file whose one operator runs the saved command stream, laid out as Vela lays out its own.

Vela's own file has no scales, and plans both arenas at offset 0, where they overlap unless the driver was given fast
memory. Here the fast arena lies after the other, which is right either way.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np
from ethosu.vela.tflite import Buffer, Metadata, Model, Operator, OperatorCode, QuantizationParameters, SubGraph
from ethosu.vela.tflite import Tensor as Entry
from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator
from ethosu.vela.tflite.TensorType import TensorType
from flatbuffers import flexbuffers

from requant.targets.ethos_u.deploy.image import ArenaTensor, Image
from requant.targets.tosa.flatbuffer import Writer

_SCHEMA_VERSION = 3
_ETHOS_U = 1  # The custom operator's type.
_ALIGNMENT = 16
_CONSTANT = -1  # In the memory plan.


def write(image: Image) -> dict[str, bytes]:
    file = Writer(len(image.stream.commands) + len(image.stream.weights) + 4096)
    constants = {
        "ethos_u_command_stream": image.stream.commands,
        "read_only": image.stream.weights or bytes(_ALIGNMENT),
    }
    arenas = {"scratch": (0, image.arena_size)}
    if image.fast_arena_size:
        arenas["scratch_fast"] = image.arena_size, image.fast_arena_size
    edges = [*image.inputs, *image.outputs]
    tensors = [
        *(_bytes_entry(file, name, len(data), buffer) for buffer, (name, data) in enumerate(constants.items(), 1)),
        *(_bytes_entry(file, name, size, 0) for name, (_, size) in arenas.items()),
        *(_edge_entry(file, tensor) for tensor in edges),
    ]
    offsets = [_CONSTANT, _CONSTANT, *(offset for offset, _ in arenas.values()), *(each.offset for each in edges)]
    plan = np.array([0, 1, len(offsets), *offsets], "<i4")  # Its version, the subgraphs, and each tensor's offset.

    first = len(tensors) - len(edges)
    inputs, outputs = range(first, first + len(image.inputs)), range(first + len(image.inputs), len(tensors))
    # After the command stream come regions 0, 1 and 2. With no fast arena, the arena stands in for it.
    operator = _table(
        file,
        Operator,
        Inputs=file.integers([0, 1, 2, first - 1, *inputs]),
        Outputs=file.integers(outputs),
        CustomOptions=file.CreateByteVector(bytes(flexbuffers.Dumps(_ETHOS_U))),
    )
    graph = _table(
        file,
        SubGraph,
        Tensors=file.vector(tensors),
        Inputs=file.integers(inputs),
        Outputs=file.integers(outputs),
        Operators=file.vector([operator]),
        Name=file.CreateString("main"),
    )
    code = _table(
        file,
        OperatorCode,
        DeprecatedBuiltinCode=BuiltinOperator.CUSTOM,
        BuiltinCode=BuiltinOperator.CUSTOM,
        CustomCode=file.CreateString("ethos-u"),
    )
    buffers = [_table(file, Buffer), *(_buffer(file, data) for data in (*constants.values(), plan.tobytes()))]
    metadata = _table(file, Metadata, Name=file.CreateString("OfflineMemoryAllocation"), Buffer=len(buffers) - 1)
    needed = image.arena_size + image.fast_arena_size
    model = _table(
        file,
        Model,
        Version=_SCHEMA_VERSION,
        OperatorCodes=file.vector([code]),
        Subgraphs=file.vector([graph]),
        Description=file.CreateString(f"Vela Optimised. Its tensors take {needed} bytes of the tensor arena."),
        Buffers=file.vector(buffers),
        Metadata=file.vector([metadata]),
    )
    return {"model_vela.tflite": file.finish(model, b"TFL3")}


def _bytes_entry(file: Writer, name: str, size: int, buffer: int) -> int:
    shape = file.integers([size])
    return _table(file, Entry, Shape=shape, Type=TensorType.UINT8, Buffer=buffer, Name=file.CreateString(name))


def _edge_entry(file: Writer, tensor: ArenaTensor) -> int:
    fields = {"Shape": file.integers(tensor.shape), "Name": file.CreateString(tensor.name), "HasRank": True}
    if tensor.scale is not None:
        scale = file.CreateNumpyVector(np.array([tensor.scale], "<f4"))
        zero_point = file.CreateNumpyVector(np.array([tensor.zero_point], "<i8"))
        fields["Quantization"] = _table(file, QuantizationParameters, Scale=scale, ZeroPoint=zero_point)
    return _table(file, Entry, Type=getattr(TensorType, tensor.dtype.name.upper()), **fields)


def _buffer(file: Writer, data: bytes) -> int:
    file.Prep(_ALIGNMENT, len(data))
    return _table(file, Buffer, Data=file.CreateByteVector(data))


def _table(file: Writer, kind: ModuleType, **fields: Any) -> int:
    """`kind` is a module that was generated from the schema."""
    kind.Start(file)
    for name, value in fields.items():
        getattr(kind, f"Add{name}")(file, value)
    return int(kind.End(file))
