"""Vela's TensorFlow Lite file, with the manifest's inputs and outputs.

From TOSA, Vela writes no scale or zero point, and may give a tensor the shape of a neighbouring RESHAPE. Offsets in a
flatbuffer point forward, so each such tensor is described anew at the end of the file and its entry is pointed there.
Everything else, the command stream's alignment included, stays as Vela wrote it.
"""

from __future__ import annotations

import struct
from enum import IntEnum

import flatbuffers
import numpy as np

from requant.targets.tosa.deploy.image import Image, Tensor
from requant.targets.tosa.flatbuffer import Table
from requant.targets.tosa.vela import vela_tflite

# From TensorFlow Lite's schema: the tables' first fields, in order, and the codes of the types.
Model = IntEnum("Model", "VERSION OPERATOR_CODES SUBGRAPHS", start=0)
SubGraph = IntEnum("SubGraph", "TENSORS INPUTS OUTPUTS", start=0)
Entry = IntEnum("Entry", "SHAPE TYPE BUFFER NAME QUANTIZATION IS_VARIABLE SPARSITY SHAPE_SIGNATURE HAS_RANK", start=0)
Quantization = IntEnum("Quantization", "MIN MAX SCALE ZERO_POINT", start=0)
_TYPES = {"int32": 2, "uint8": 3, "bool": 6, "int16": 7, "int8": 9, "uint16": 16}


def write(image: Image) -> dict[str, bytes]:
    original = vela_tflite(image.tosa, image.settings)
    (graph,) = Table(original).children(Model.SUBGRAPHS)
    entries, described = graph.entries(SubGraph.TENSORS), graph.children(SubGraph.TENSORS)
    file = bytearray(original)
    for side, tensors in ((SubGraph.INPUTS, image.inputs), (SubGraph.OUTPUTS, image.outputs)):
        indices = graph.array(side, "<i4").tolist()
        for place, tensor in zip(graph.entries(side), tensors, strict=True):
            index = indices[tensor.position]
            struct.pack_into("<i", file, place, index)
            file += bytes(-len(file) % 16)
            description = _describe(tensor, described[index].number(Entry.BUFFER))
            (root,) = struct.unpack_from("<I", description)
            struct.pack_into("<I", file, entries[index], len(file) + root - entries[index])
            file += description
    return {"model_vela.tflite": bytes(file)}


def _describe(tensor: Tensor, buffer: int) -> bytes:
    """A flatbuffer whose root is the tensor's table."""
    builder = flatbuffers.Builder()
    children = {
        Entry.SHAPE: builder.CreateNumpyVector(np.array(tensor.shape, "<i4")),
        Entry.NAME: builder.CreateString(tensor.name),
    }
    if tensor.scale is not None:
        scale = builder.CreateNumpyVector(np.array([tensor.scale], "<f4"))
        zero_point = builder.CreateNumpyVector(np.array([tensor.zero_point], "<i8"))
        builder.StartObject(len(Quantization))
        builder.PrependUOffsetTRelativeSlot(Quantization.SCALE, scale, 0)
        builder.PrependUOffsetTRelativeSlot(Quantization.ZERO_POINT, zero_point, 0)
        children[Entry.QUANTIZATION] = builder.EndObject()
    builder.StartObject(len(Entry))
    for slot, child in children.items():
        builder.PrependUOffsetTRelativeSlot(slot, child, 0)
    builder.PrependUint32Slot(Entry.BUFFER, buffer, 0)
    builder.PrependInt8Slot(Entry.TYPE, _TYPES[tensor.dtype.name], 0)
    builder.PrependBoolSlot(Entry.HAS_RANK, True, False)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())
