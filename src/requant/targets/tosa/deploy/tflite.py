"""Vela's TensorFlow Lite file, with the manifest's inputs and outputs.

From TOSA, Vela writes no scale or zero point, and may give a tensor the shape of a neighbouring RESHAPE. Offsets in a
flatbuffer point forward, so each such tensor is described anew at the end of the file and its entry is pointed there.
Everything else, the command stream's alignment included, stays as Vela wrote it.
"""

from __future__ import annotations

import struct
from enum import IntEnum

import numpy as np

from requant.targets.tosa.deploy.image import Image, Tensor
from requant.targets.tosa.flatbuffer import Table, Writer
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
    file = Writer()
    fields: dict[int, int | np.uint8] = {
        Entry.SHAPE: file.array(np.array(tensor.shape, "<i4")),
        Entry.NAME: file.text(tensor.name),
        Entry.BUFFER: buffer,
        Entry.TYPE: np.uint8(_TYPES[tensor.dtype.name]),
        Entry.HAS_RANK: True,
    }
    if tensor.scale is not None:
        scale = file.array(np.array([tensor.scale], "<f4"))
        zero_point = file.array(np.array([tensor.zero_point], "<i8"))
        fields[Entry.QUANTIZATION] = file.table({Quantization.SCALE: scale, Quantization.ZERO_POINT: zero_point})
    return file.finish(file.table(fields))
