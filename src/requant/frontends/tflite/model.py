"""A TFLite file as a `ModelFile`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from requant.errors import DataError, ToolError, UnsupportedError
from requant.frontends.file import Port, Runtime, Translation
from requant.frontends.tflite.cut import cut
from requant.frontends.tflite.reader import Subgraph, Tensor, read_subgraphs
from requant.frontends.tflite.translate import Translator
from requant.frontends.value import NoCounterpartError, Value
from requant.ir import Builder
from requant.ir.limits import check_shape

_PORT_TYPES = "bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"


def read(path: Path, cut_at: tuple[str, ...]) -> TfliteFile:
    content = path.read_bytes()
    main, *others = read_subgraphs(content, str(path))
    if len({tensor.name for tensor in main.inputs}) < len(main.inputs):
        raise DataError(f"Two inputs of {path} have one name. Convert the model again with a name for each.")
    return TfliteFile(path, content, [cut(main, cut_at) if cut_at else main, *others])


@dataclass(frozen=True)
class TfliteFile:
    path: Path
    content: bytes = field(repr=False)
    graphs: Sequence[Subgraph] = field(repr=False)

    @cached_property
    def inputs(self) -> Sequence[Port]:
        return [self._port(tensor) for tensor in self.graphs[0].inputs]

    def translate(self, builder: Builder, inputs: Mapping[str, Value]) -> Translation:
        translator, main = Translator(builder, self.graphs, str(self.path)), self.graphs[0]
        outputs = translator.run([inputs[tensor.name] for tensor in main.inputs])
        try:
            variables = translator.variables.state()
        except NoCounterpartError as error:
            raise UnsupportedError(f"A variable of {self.path} must keep its type, but {error}.") from None
        return Translation(list(zip(map(self._port, main.outputs), outputs, strict=True)), variables)

    @property
    def reference_name(self) -> str:
        if isinstance(self._for_litert, bytes):
            return "the file on LiteRT"
        return f"the file on requant's float interpreter ({self._for_litert})"

    def reference(self) -> Runtime | None:
        if not isinstance(self._for_litert, bytes):
            return None
        from requant.frontends.tflite.litert import LiteRt

        return LiteRt(self._for_litert, self.graphs[0])

    @cached_property
    def _for_litert(self) -> bytes | str:
        """What LiteRT runs, or why it does not."""
        if find_spec("ai_edge_litert") is None:
            return "requant's extra `tflite` installs LiteRT"
        from requant.frontends.tflite.litert import LiteRt, runnable

        try:
            LiteRt(content := runnable(self.content, self.graphs[0]), self.graphs[0])
        except ToolError as error:
            return f"LiteRT refuses it: {error}"
        return content

    def _port(self, tensor: Tensor) -> Port:
        encoding = tensor.encoding
        if tensor.type not in _PORT_TYPES or (encoding and (encoding.axis is not None or encoding.bits > 16)):
            raise UnsupportedError(
                f"{self.path} takes or gives {tensor.name} as {encoding or tensor.type}, which no program can. "
                "Convert the model again with a float, int8 or int16 tensor there."
            )
        check_shape(f"The tensor {tensor.name}", tensor.shape)
        shape = tuple(None if axis in tensor.free else size for axis, size in enumerate(tensor.shape))
        return Port(tensor.name, tensor.type, shape, encoding, tensor.shape)
