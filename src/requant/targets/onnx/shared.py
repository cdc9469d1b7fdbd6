"""One file of ONNX external data, in which several graphs keep each large constant once."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import onnx_ir as onnx

_SMALLEST_BYTES = 1024  # Shapes and axes must stay in the graph.
_ALIGNMENT = 64


class SharedData:
    def __init__(self, name: str) -> None:
        self.name = name
        self._data = bytearray()
        self._offsets: dict[bytes, int] = {}

    def take(self, graph: onnx.Graph) -> None:
        for value in graph.initializers.values():
            if (tensor := value.const_value) is None or tensor.nbytes < _SMALLEST_BYTES:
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


def data_files(file: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The external data that `file` names."""
    return {name: data for name, data in files.items() if name.endswith(".data") and name.encode() in files[file]}
