"""The one place where QuantizeLinear and DequantizeLinear are spelled.

A `Tensor` is a value of the file with its encoding. `apply` reads each encoded operand through a DequantizeLinear and
quantizes the result, which is the pattern that both runtimes turn into one integer operator.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as onnx
from numpy.typing import ArrayLike

from requant.ir import DType, Graph, Node
from requant.numerics.encoding import Codes, Encoding
from requant.targets.htp.chips import Chip

# Later ones would shut out older runtimes, and add nothing that a program needs.
OPSET, IR_VERSION = 21, 10
CONTRIB = "com.microsoft"
_SHARED_BY_CONTENT_BYTES = 1 << 18


@dataclass(frozen=True)
class Tensor:
    value: onnx.Value
    encoding: Encoding | None = None  # If it has one, `value` holds codes.

    @property
    def codes(self) -> Tensor:
        """The same value, read as plain integers."""
        return Tensor(self.value)


# A Python float stands for a float32 scalar, and None for an optional operand that is left out.
Operand = Tensor | float | None


def unsigned(bits: int, low: float, high: float) -> Encoding:
    """The encoding of an activation."""
    return Encoding.covering(Codes.full(bits, signed=False), low, high, symmetric=False)


def element_type(dtype: DType | np.dtype[Any]) -> onnx.DataType:
    return onnx.DataType.from_numpy(dtype.numpy if isinstance(dtype, DType) else dtype)


def is_dequantized(x: Tensor) -> bool:
    """Also through the operators that onnxruntime moves a DequantizeLinear past."""
    producer = x.value.producer()
    while producer and producer.op_type in ("Reshape", "Transpose", "Slice", "MaxPool"):
        source = producer.inputs[0]
        producer = source.producer() if source else None
    return producer is not None and producer.op_type == "DequantizeLinear"


class Writer:
    def __init__(self, graph: Graph, chip: Chip | None) -> None:
        self.graph = graph
        self.chip = chip  # None for a CPU.
        self.inputs: dict[str, onnx.Value] = {}
        self.nodes: list[onnx.Node] = []
        self.initializers: list[onnx.Value] = []
        self.authors: dict[str, Node] = {}  # The node that each ONNX node spells.
        self.current: Node | None = None
        self._tensors: dict[Node, Tensor] = {}
        self._constants: dict[Hashable, onnx.Value] = {}
        self._results: dict[Hashable, onnx.Value] = {}
        self._counts: Counter[str] = Counter()

    def __setitem__(self, node: Node, tensor: Tensor) -> None:
        self._tensors[node] = tensor

    def __getitem__(self, node: Node) -> Tensor:
        """A constant is written when it is first read, since a spelling may want it in another form."""
        if node not in self._tensors:
            self._tensors[node] = self.constant(node.data, node.type.encoding)
        return self._tensors[node]

    def constant(self, data: ArrayLike, encoding: Encoding | None = None, owner: Hashable = None) -> Tensor:
        """Equal constants are shared, within one encoding and owner: the HTP knows a tensor's encoding by its name."""
        array = np.asarray(data)
        if encoding is not None:
            array = array.astype(self.storage(encoding.codes), copy=False)
        # A large one is known by its owner, or else by its address.
        content = array.tobytes() if array.nbytes <= _SHARED_BY_CONTENT_BYTES else owner or array.ctypes.data
        key = array.dtype, array.shape, array.strides, content, encoding, owner
        if key not in self._constants:
            name = self._name("constant")
            self._constants[key] = onnx.val(name, element_type(array.dtype), array.shape)
            self._constants[key].const_value = onnx.Tensor(array, name=name)
            self.initializers.append(self._constants[key])
        return Tensor(self._constants[key], encoding)

    def real(self, values: ArrayLike, encoding: Encoding | None) -> Tensor:
        """A constant of real numbers, rounded to `encoding`."""
        array = np.asarray(values, np.float32)
        return self.constant(encoding.quantize(array) if encoding else array, encoding)

    def integers(self, values: Iterable[int]) -> Tensor:
        return self.constant(np.array(list(values), np.int64))

    def storage(self, codes: Codes) -> np.dtype[Any]:
        """The CPU's Q/DQ kernels take nothing narrower than a byte."""
        return onnx.DataType.INT4.numpy() if self.chip and codes.bits == 4 and codes.signed else codes.dtype

    def emit(self, kind: str, *inputs: Tensor | None, outputs: int = 1, shared: bool = True, **given: Any) -> Tensor:
        """One node on the values as they are stored, or an equal one from before. Gives its first result."""
        values = tuple(tensor.value if tensor else None for tensor in inputs)
        key = kind, values, repr(given) if shared else None
        if shared and key in self._results:
            return Tensor(self._results[key])
        domain, _, op_type = kind.rpartition(".")
        name = self._name(op_type)
        results = [onnx.Value(name=f"{name}.{index}" if index else name) for index in range(outputs)]
        self.nodes.append(onnx.node(op_type, values, given, domain=domain, outputs=results, name=name))
        if self.current is not None:
            self.authors[name] = self.current
        if shared:
            self._results[key] = results[0]
        return Tensor(results[0])

    def choose(
        self, condition: Tensor, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor], dtype: onnx.DataType
    ) -> Tensor:
        """An If. Each function writes the nodes of one branch, and gives its result."""
        outer, branches = (self.nodes, self._results), {}
        for attribute, write in ("then_branch", if_true), ("else_branch", if_false):
            self.nodes, self._results = [], {}
            result = write().value
            result.dtype = dtype
            branches[attribute] = onnx.Graph([], [result], nodes=self.nodes, name=self._name(attribute))
        self.nodes, self._results = outer
        return self.emit("If", condition, outputs=1, shared=False, **branches)

    def apply(self, kind: str, *operands: Operand, to: Encoding | None = None, **attributes: Any) -> Tensor:
        """An operator on real numbers, with its result rounded `to` an encoding."""
        inputs = (
            None if x is None else self.dequantize(x) if isinstance(x, Tensor) else self.real(x, None) for x in operands
        )
        return self.quantize(self.emit(kind, *inputs, **attributes), to)

    def select(self, kind: str, *operands: Tensor | None, **attributes: Any) -> Tensor:
        """An operator that commutes with rounding. A CPU runs it on the bytes; the HTP needs to see its encoding."""
        encoding = next((x.encoding for x in operands if x and x.encoding), None)
        if encoding is None or (self.chip is None and encoding.bits == 8):
            return Tensor(self.emit(kind, *operands, **attributes).value, encoding)
        return self._round(self.apply(kind, *operands, **attributes), encoding)

    def convert(self, x: Tensor, encoding: Encoding | None) -> Tensor:
        return x if x.encoding == encoding else self.quantize(self.dequantize(x), encoding)

    def quantize(self, x: Tensor, encoding: Encoding | None) -> Tensor:
        if encoding is None:
            return x
        if self.chip is None and is_dequantized(x):
            x = self.emit("Sum", x)  # A copy. onnxruntime would merge the two encodings into a third.
        rounded = self._round(x, encoding)
        return self.clip(rounded, *encoding.range) if encoding.codes.narrow else rounded

    def dequantize(self, x: Tensor, shared: bool = True) -> Tensor:
        encoding = x.encoding
        if encoding is None:
            return x
        layout = {"axis": encoding.axis, "block_size": encoding.block}
        attributes: dict[str, Any] = {name: value for name, value in layout.items() if value is not None}
        # Qualcomm's provider sees a file that has a function before onnxruntime has given each reader its own.
        return self.emit("DequantizeLinear", x, *self.parameters(x), shared=shared and not self.chip, **attributes)

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        if (encoding := x.encoding) is None:
            return self.apply("Clip", x, *(float(end) if np.isfinite(end) else None for end in (low, high)))
        ends = encoding.quantize(np.array([low, high], np.float32))
        if self.chip is None and encoding.bits == 8:
            return self.select("Clip", x, *map(self.constant, ends))
        # Not Clip: at 16 bits the HTP merges that into the operator before it, and loses the bounds.
        storage = np.iinfo(ends.dtype)
        for kind, end, implied in zip(("Max", "Min"), ends, (storage.min, storage.max), strict=True):
            x = x if end == implied else self.select(kind, x, self.constant(end, encoding))
        return x

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return self.emit("Cast", self.dequantize(x), to=int(element_type(dtype)))

    def parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The scales and zero points."""
        assert x.encoding is not None
        zero_points = x.encoding.zero_points.astype(self.storage(x.encoding.codes))
        # onnxruntime rewrites a weight's zero points in place.
        owner = x.value if x.value.const_value or x.encoding.axis is not None else None
        return self.constant(x.encoding.scales.astype(np.float32)), self.constant(zero_points, owner=owner)

    def _round(self, x: Tensor, encoding: Encoding) -> Tensor:
        return Tensor(self.emit("QuantizeLinear", x, *self.parameters(Tensor(x.value, encoding))).value, encoding)

    def _name(self, kind: str) -> str:
        stem = f"{self.current.name if self.current else ''}/{kind}"
        self._counts[stem] += 1
        name = f"{stem}_{self._counts[stem]}"
        return self._name(kind) if name in self.graph.inputs or name in self.graph.outputs else name
