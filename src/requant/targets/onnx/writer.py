"""The one place where QuantizeLinear and DequantizeLinear are written.

A `QTensor` is a value of the file with its encoding. `apply` reads each encoded operand through a DequantizeLinear and
quantizes the result, which is the pattern that both runtimes turn into one integer operator.
Each target has a subclass.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import onnx_ir as onnx
from numpy.typing import ArrayLike

from requant.ir import DType, Graph, Node, Op
from requant.numerics.encoding import Array, Codes, Encoding
from requant.ops import Window

# Later ones would shut out older runtimes, and add nothing that a program needs.
OPSET, IR_VERSION = 21, 10
CONTRIB = "com.microsoft"
_SHARED_BY_CONTENT_BYTES = 1 << 18


@dataclass(frozen=True)
class QTensor:
    value: onnx.Value
    encoding: Encoding | None = None  # If it has one, `value` holds codes.

    @property
    def codes(self) -> QTensor:
        """The same value, read as plain integers."""
        return QTensor(self.value)


# A Python float stands for a float32 scalar, and None for an optional operand that is left out.
Operand = QTensor | float | None

Lowering = Callable[[Any, Node, Any], QTensor]  # Takes the writer, a node, and the node's operator.
_Lowering = TypeVar("_Lowering", bound=Lowering)


def unsigned(bits: int, low: float, high: float) -> Encoding:
    """The encoding of an activation."""
    return Encoding.covering(Codes.full(bits, signed=False), low, high, symmetric=False)


def element_type(dtype: DType | np.dtype[Any]) -> onnx.DataType:
    return onnx.DataType.from_numpy(dtype.numpy if isinstance(dtype, DType) else dtype)


def grid_of(encoding: Encoding) -> Array:
    """The real number of each unsigned code."""
    return (np.arange(1 << encoding.bits) - encoding.zero_point) * encoding.scale


def rms_steps(emit: Callable[..., Any], x: Any, gain: Any, two: Any, axes: Any, epsilon: Any) -> Any:
    """Opset 21 has no RMS norm. These are the six operators that onnxruntime fuses into its kernel."""
    root = emit("Sqrt", emit("Add", emit("ReduceMean", emit("Pow", x, two), axes), epsilon))
    return emit("Mul", emit("Div", x, root), gain)


def is_dequantized(x: QTensor) -> bool:
    """Also through the operators that onnxruntime moves a DequantizeLinear past."""
    producer = x.value.producer()
    while producer and producer.op_type in ("Reshape", "Transpose", "Slice", "MaxPool"):
        source = producer.inputs[0]
        producer = source.producer() if source else None
    return producer is not None and producer.op_type == "DequantizeLinear"


class Writer(ABC):
    lowerings: ClassVar[ChainMap[type[Op], Lowering]] = ChainMap()  # A subclass's own, before the shared ones.
    description: str | None = None  # The file's doc string.
    integer_bits = 64  # In which the runtime works on int64 tensors.
    passes_codes = True  # An Identity, or no operator at all, can take codes to an output.
    widest_norm_gains = 16  # The most bits at which a norm applies its own gains.

    def __init_subclass__(cls) -> None:
        cls.lowerings = cls.lowerings.new_child()

    @classmethod
    def lowers(cls, *kinds: type[Op]) -> Callable[[_Lowering], _Lowering]:
        def register(lowering: _Lowering) -> _Lowering:
            cls.lowerings.update(dict.fromkeys(kinds, lowering))
            return lowering

        return register

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.inputs: dict[str, onnx.Value] = {}
        self.nodes: list[onnx.Node] = []
        self.initializers: list[onnx.Value] = []
        self.functions: dict[str, onnx.Function] = {}
        self.authors: dict[str, Node] = {}  # The node that each ONNX node comes from.
        self.current: Node | None = None
        self._tensors: dict[Node, QTensor] = {}
        self._constants: dict[Hashable, onnx.Value] = {}
        self._results: dict[Hashable, onnx.Value] = {}
        self._counts: Counter[str] = Counter()

    def __setitem__(self, node: Node, tensor: QTensor) -> None:
        self._tensors[node] = tensor

    def __getitem__(self, node: Node) -> QTensor:
        """A constant is written when it is first read, since a lowering may want it in another form."""
        if node not in self._tensors:
            self._tensors[node] = self.constant(node.data, node.type.encoding)
        return self._tensors[node]

    def constant(self, data: ArrayLike, encoding: Encoding | None = None, owner: Hashable = None) -> QTensor:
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
        return QTensor(self._constants[key], encoding)

    def real(self, values: ArrayLike, encoding: Encoding | None) -> QTensor:
        """A constant of real numbers, rounded to `encoding`."""
        array = np.asarray(values, np.float32)
        return self.constant(encoding.quantize(array) if encoding else array, encoding)

    def integers(self, values: Iterable[int]) -> QTensor:
        return self.constant(np.array(list(values), np.int64))

    def storage(self, codes: Codes) -> np.dtype[Any]:
        return codes.dtype

    def emit(self, kind: str, *inputs: QTensor | None, outputs: int = 1, shared: bool = True, **given: Any) -> QTensor:
        """One node on the values as they are stored, or an equal one from before. Gives its first result."""
        values = tuple(tensor.value if tensor else None for tensor in inputs)
        key = kind, values, repr(given) if shared else None
        if shared and key in self._results:
            return QTensor(self._results[key])
        domain, _, op_type = kind.rpartition(".")
        name = self._name(op_type)
        results = [onnx.Value(name=f"{name}.{index}" if index else name) for index in range(outputs)]
        self.nodes.append(onnx.node(op_type, values, given, domain=domain, outputs=results, name=name))
        if self.current is not None:
            self.authors[name] = self.current
        if shared:
            self._results[key] = results[0]
        return QTensor(results[0])

    def choose(
        self, condition: QTensor, if_true: Callable[[], QTensor], if_false: Callable[[], QTensor], dtype: onnx.DataType
    ) -> QTensor:
        """An If. Each function writes the nodes of one branch, and gives its result."""
        outer, branches = (self.nodes, self._results), {}
        for attribute, write in ("then_branch", if_true), ("else_branch", if_false):
            self.nodes, self._results = [], {}
            result = write().value
            result.dtype = dtype
            branches[attribute] = onnx.Graph([], [result], nodes=self.nodes, name=self._name(attribute))
        self.nodes, self._results = outer
        return self.emit("If", condition, outputs=1, shared=False, **branches)

    def apply(self, kind: str, *operands: Operand, to: Encoding | None = None, **attributes: Any) -> QTensor:
        """An operator on real numbers, with its result rounded `to` an encoding."""
        inputs = (
            None if x is None else self.dequantize(x) if isinstance(x, QTensor) else self.real(x, None)
            for x in operands
        )
        return self.quantize(self.emit(kind, *inputs, **attributes), to)

    def select(self, kind: str, *operands: QTensor | None, **attributes: Any) -> QTensor:
        """An operator that commutes with rounding. Its result has its operands' encoding."""
        encoding = next((x.encoding for x in operands if x and x.encoding), None)
        if encoding is None:
            return self.emit(kind, *operands, **attributes)
        return self._round(self.apply(kind, *operands, **attributes), encoding)

    def convert(self, x: QTensor, encoding: Encoding | None) -> QTensor:
        return x if x.encoding == encoding else self.quantize(self.dequantize(x), encoding)

    def quantize(self, x: QTensor, encoding: Encoding | None) -> QTensor:
        if encoding is None:
            return x
        rounded = self._round(x, encoding)
        return self.clip(rounded, *encoding.range) if encoding.codes.narrow else rounded

    def dequantize(self, x: QTensor, shared: bool = True) -> QTensor:
        encoding = x.encoding
        if encoding is None:
            return x
        layout = {"axis": encoding.axis, "block_size": encoding.block}
        attributes: dict[str, Any] = {name: value for name, value in layout.items() if value is not None}
        return self.emit("DequantizeLinear", x, *self.parameters(x), shared=shared, **attributes)

    def clip(self, x: QTensor, low: float, high: float) -> QTensor:
        if (encoding := x.encoding) is None:
            return self.apply("Clip", x, *(float(end) if np.isfinite(end) else None for end in (low, high)))
        ends = encoding.quantize(np.array([low, high], np.float32))
        # Not Clip: at 16 bits the HTP merges that into the operator before it, and loses the bounds.
        storage = np.iinfo(ends.dtype)
        for kind, end, implied in zip(("Max", "Min"), ends, (storage.min, storage.max), strict=True):
            x = x if end == implied else self.select(kind, x, self.constant(end, encoding))
        return x

    def cast(self, x: QTensor, dtype: DType) -> QTensor:
        return self.emit("Cast", self.dequantize(x), to=int(element_type(dtype)))

    def table_index(self, x: QTensor) -> tuple[QTensor, Array]:
        """An int32 index for each of x's codes, and the real number for which each index stands."""
        assert x.encoding is not None
        return self.cast(x.codes, DType.INT32), grid_of(x.encoding)

    def rms_norm(self, x: QTensor, gain: QTensor, *, epsilon: float, to: Encoding | None) -> QTensor:
        """Along the last axis."""
        constants = self.real(2, None), self.integers([-1]), self.real(epsilon, None)
        return self.quantize(rms_steps(self.emit, self.dequantize(x), self.dequantize(gain), *constants), to)

    @abstractmethod
    def weights(self, weight: Node, codes: Array) -> QTensor:
        """A layer's quantized weights, with `codes` in the operator's own shape."""

    @abstractmethod
    def convolve(self, node: Node, x: QTensor, codes: Array, window: Window, groups: int) -> QTensor:
        """A Conv with the encodings and bias of `node`."""

    def parameters(self, x: QTensor) -> tuple[QTensor, QTensor]:
        """The scales and zero points."""
        assert x.encoding is not None
        zero_points = x.encoding.zero_points.astype(self.storage(x.encoding.codes))
        # onnxruntime rewrites a weight's zero points in place.
        owner = x.value if x.value.const_value or x.encoding.axis is not None else None
        return self.constant(x.encoding.scales.astype(np.float32)), self.constant(zero_points, owner=owner)

    def _round(self, x: QTensor, encoding: Encoding) -> QTensor:
        return QTensor(self.emit("QuantizeLinear", x, *self.parameters(QTensor(x.value, encoding))).value, encoding)

    def _name(self, kind: str) -> str:
        stem = f"{self.current.name if self.current else ''}/{kind}"
        self._counts[stem] += 1
        name = f"{stem}_{self._counts[stem]}"
        return self._name(kind) if name in self.graph.inputs or name in self.graph.outputs else name
