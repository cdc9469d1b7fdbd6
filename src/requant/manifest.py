"""manifest.json: all that anyone needs to run a saved program. docs/reference/saved-folder.md describes each key.

A folder must open in every later release. So a key keeps its meaning for good, and a new key has a default under which
older folders mean what they did. Unknown keys are ignored, so a folder states the oldest version that reads it right.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import (
    BaseModel,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    StringConstraints,
    model_serializer,
    model_validator,
)

from requant.call import FORWARD
from requant.data.nesting import Nesting, indices
from requant.ir.graph import MAIN, tagged
from requant.numerics.encoding import Array

FORMAT_VERSION = 2
RING_POSITION_BYTES = 4  # What a firmware keeps of a delay line besides its frames.

# No separator and no leading dot: a name cannot lead out of the folder.
FileName: TypeAlias = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.\-]*$", max_length=200)]
EntryName: TypeAlias = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=64)]

# A free axis is a symbol or an expression in symbols. It is shown and compared, never evaluated.
Shape: TypeAlias = tuple[NonNegativeInt | str, ...]

Integer: TypeAlias = Literal["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FileDType: TypeAlias = Integer | Literal["float16", "float32", "float64"]
ModelDType: TypeAlias = FileDType | Literal["bfloat16"]


class Port(BaseModel, frozen=True):
    """A tensor at the edge of a file. `shape` is the model's; the file holds it permuted by `permutation`."""

    name: str | None
    shape: Shape
    dtype: FileDType
    scale: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    zero_point: int | None = None
    permutation: tuple[int, ...] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.permutation is not None and sorted(self.permutation) != list(range(len(self.shape))):
            raise ValueError(f"{list(self.permutation)} does not permute the shape {list(self.shape)}")
        if (self.scale is None) != (self.zero_point is None):
            raise ValueError("a scale and a zero point come together")
        if self.zero_point is not None and not (limits := np.iinfo(self.dtype)).min <= self.zero_point <= limits.max:
            raise ValueError(f"the zero point {self.zero_point} does not fit {self.dtype}")
        return self

    @property
    def key(self) -> tuple[object, ...]:
        return self.name, self.shape, self.dtype, self.scale, self.zero_point, self.permutation

    @property
    def file_shape(self) -> Shape:
        return self.shape if self.permutation is None else tuple(self.shape[axis] for axis in self.permutation)


class Calibrated(BaseModel, frozen=True):
    """An input's values over all the calibration data, in the model's units."""

    low: FiniteFloat | None  # None where the model itself clamps what lies further out, as it does a mask.
    high: FiniteFloat | None
    mean: FiniteFloat
    std: Annotated[FiniteFloat, Field(ge=0)]


class Leaf(BaseModel, frozen=True):
    """A tensor of the model's arguments or result."""

    label: str  # Its name in options and reports, whether or not the program reads it.
    model_dtype: ModelDType
    # Where the model's own tensor holds codes, as a quantized file's does: what they stand for.
    model_scale: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    model_zero_point: int = 0

    @model_validator(mode="after")
    def _codes_fit(self) -> Self:
        if self.model_scale is not None and not self.model_dtype.startswith(("int", "uint")):
            raise ValueError(f"{self.model_dtype} has no scale")
        return self

    @property
    def is_real(self) -> bool:
        return "float" in self.model_dtype or self.model_scale is not None


class Tensor(Leaf, Port, frozen=True):
    """A leaf that is one tensor in the file too."""

    # For a sensor's raw values: the model's value is (integer - mean) / std.
    mean: tuple[FiniteFloat, ...] | None = None
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] | None = None
    channel_axis: NonNegativeInt | None = None  # Of `shape`, where those hold several numbers.
    calibrated: Calibrated | None = None

    @model_validator(mode="after")
    def _channels_fit(self) -> Self:
        if (self.mean, self.std) != (None, None):
            channels = (1,) if self.channel_axis is None else self.shape[self.channel_axis :][:1]
            if not (len(self.mean or ()),) == (len(self.std or ()),) == channels:
                raise ValueError(f"the mean and std do not fit the shape {list(self.shape)}")
        return self


class Tap(Port, frozen=True):
    """An inner tensor that a graph gives besides the model's results."""

    module: str


class Joined(Leaf, frozen=True):
    """An output that the caller concatenates from `parts`. Where they interleave, it then takes the indices `order`."""

    shape: Shape
    axis: NonNegativeInt
    parts: tuple[Port, ...] = Field(min_length=1)
    order: tuple[NonNegativeInt, ...] | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        shapes = self.shape, *(part.shape for part in self.parts)
        sizes = [shape[self.axis] if self.axis < len(shape) else None for shape in shapes]
        whole, *fixed = (size if isinstance(size, int) else -1 for size in sizes)
        if min(fixed) < 0 or sum(fixed) != whole:
            raise ValueError(f"the parts do not fill axis {self.axis} of the shape {list(self.shape)}")
        if self.order is not None and (len(self.order) != whole or sorted(self.order) != list(range(whole))):
            raise ValueError(f"the order does not hold each of the {whole} indices of axis {self.axis} once")
        return self

    @model_serializer(mode="wrap")
    def _without_empty_order(self, write: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in write(self).items() if key != "order" or value}

    @property
    def places(self) -> list[Array]:
        """For each part, the indices along `axis` that it has in the output."""
        ends = np.cumsum([part.shape[self.axis] for part in self.parts])
        return np.split(np.arange(ends[-1]) if self.order is None else np.argsort(self.order), ends[:-1])


class Fixed(BaseModel, frozen=True):
    """A leaf that is no tensor. The program holds only for this value."""

    name: None = None
    shape: None = None
    dtype: None = None
    scale: None = None
    zero_point: None = None
    permutation: None = None
    value: bool | int | float | str | None


class DelayLine(BaseModel, frozen=True):
    """A part of a state that only shifts. It is a strided view of the state's flat elements, in the model's order."""

    shape: tuple[PositiveInt, ...]
    offset: NonNegativeInt
    strides: tuple[int, ...]
    axis: NonNegativeInt  # It counts frames, the oldest first.
    input: str | None  # The graphs' tensor that takes the frames `reads`.
    reads: tuple[NonNegativeInt, ...]
    output: str | None  # The graphs' tensor that gives the `writes` new frames.
    writes: NonNegativeInt

    @model_validator(mode="after")
    def _frames_fit(self) -> Self:
        if not self.axis < len(self.shape) == len(self.strides):
            raise ValueError(f"the axis and strides do not fit the shape {list(self.shape)}")
        if max(self.reads, default=0) >= self.frames or self.writes > self.frames:
            raise ValueError(f"it reads or writes more than its {self.frames} frames")
        if (self.input is None) == bool(self.reads) or (self.output is None) == bool(self.writes):
            raise ValueError("a tensor and its frames come together")
        return self

    @property
    def frames(self) -> int:
        return self.shape[self.axis]

    def shape_of(self, frames: int) -> tuple[int, ...]:
        return *self.shape[: self.axis], frames, *self.shape[self.axis + 1 :]

    def lies_within(self, size: int) -> bool:
        reaches = [stride * (count - 1) for stride, count in zip(self.strides, self.shape, strict=True)]
        first, last = (self.offset + sum(end(reach, 0) for reach in reaches) for end in (min, max))
        return first >= 0 and last < size and math.prod(self.shape) <= size


class State(Port, frozen=True):
    """An output that becomes an input of the next call."""

    input: str
    output: str | None  # None in an entry that only reads this buffer.
    kind: Literal["buffer", "argument"]  # The model keeps a buffer to itself; the caller passes an argument.
    initial: int | float | tuple[int | float, ...]  # The file's elements in the file's order, or one for them all.
    lines: tuple[DelayLine, ...] = ()  # With these, no graph has `input` or `output`.

    @model_validator(mode="after")
    def _initial_fits(self) -> Self:
        sizes = [size for size in self.shape if isinstance(size, int)]
        static = len(sizes) == len(self.shape)
        if self.kind == "buffer" and not static:
            raise ValueError("a buffer has no free axis")
        if static and isinstance(self.initial, tuple) and len(self.initial) != math.prod(sizes):
            raise ValueError(f"the starting value does not fill the shape {list(self.shape)}")
        if not all(static and line.lies_within(math.prod(sizes)) for line in self.lines):
            raise ValueError(f"a delay line lies outside the shape {list(self.shape)}")
        return self

    def places(self, line: DelayLine) -> Array:
        """Where each element of the line lies among the state's, in the file's order."""
        shape = [int(size) for size in self.file_shape]
        in_model = (
            np.arange(math.prod(shape)).reshape(shape).transpose(np.argsort(self.permutation or range(len(shape))))
        )
        steps = np.ix_(*(stride * np.arange(size) for size, stride in zip(line.shape, line.strides, strict=True)))
        return np.asarray(in_model.take(line.offset + sum(steps)))

    def reader(self, line: DelayLine) -> Port:
        """The frames that the graphs read, in the state's own encoding."""
        return self._alike(line.input, line.shape_of(len(line.reads)))

    def writer(self, line: DelayLine) -> Port:
        """Likewise the new frames."""
        return self._alike(line.output, line.shape_of(line.writes))

    def _alike(self, name: str | None, shape: Shape) -> Port:
        return Port(name=name, shape=shape, dtype=self.dtype, scale=self.scale, zero_point=self.zero_point)

    def start(self) -> Array:
        shape = [int(size) for size in self.file_shape]
        return np.broadcast_to(np.array(self.initial).astype(self.dtype), math.prod(shape)).reshape(shape).copy()


class GraphFile(BaseModel, frozen=True):
    """It reads, by name, the program's inputs and state and the outputs of earlier graphs of its entry."""

    file: FileName
    device: Literal["npu", "host"]
    entry: str = MAIN
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: dict[str, int] = {}
    sources: dict[str, str] = {}  # Where in the model each output is computed.


class Checksum(BaseModel, frozen=True):
    bytes: NonNegativeInt
    sha256: str


class Entry(BaseModel, frozen=True):
    """One way to call a program. Its keys mean what the manifest's own do. Entries share a buffer by its `input`."""

    method: str = FORWARD
    inputs: tuple[Tensor | Fixed, ...]
    outputs: tuple[Tensor | Joined | Fixed, ...]
    state: tuple[State, ...] = ()
    taps: tuple[Tap, ...] = ()
    nesting: Nesting
    batch: PositiveInt | None = None

    @property
    def keys(self) -> dict[str, Any]:
        """Those that the manifest has too."""
        return {key: value for key, value in self if key != "method"}


class Manifest(BaseModel, frozen=True):
    """With `entries`, the keys that an Entry has are those of the first."""

    format_version: int = 1
    generator: Literal["requant"] = "requant"
    target: str
    graphs: tuple[GraphFile, ...] = Field(min_length=1)
    inputs: tuple[Tensor | Fixed, ...]
    outputs: tuple[Tensor | Joined | Fixed, ...]
    state: tuple[State, ...] = ()
    taps: tuple[Tap, ...] = ()  # In the order in which they are computed.
    nesting: Nesting
    batch: PositiveInt | None = None  # The size of the leading axis, if its rows are independent samples.
    entries: dict[EntryName, Entry] = {}
    synthetic_example: bool = False  # Otherwise example.safetensors is one of the user's samples.
    tools: dict[str, Any] = {}
    files: dict[FileName, Checksum] = {}

    @model_validator(mode="after")
    def _each_connected(self) -> Self:
        for first in list(self.entries.values())[:1]:
            if first.keys != {key: getattr(self, key) for key in first.keys}:
                raise ValueError("its own inputs and outputs are not those of its first entry")
        for view in self.views.values():
            view._check_connected()
        return self

    def _check_connected(self) -> None:
        if not self.graphs:
            raise ValueError("an entry has no graph")
        arguments = sorted(index for nest in self.nesting.arguments.values() for index in indices(nest))
        result = sorted(indices(self.nesting.result))
        if (arguments, result) != (list(range(len(self.inputs))), list(range(len(self.outputs)))):
            raise ValueError("the nesting does not hold each input and output once")
        apart = {name for x in self.state if x.lines for name in (x.input, x.output)}
        lines = [line for state in self.state for line in state.lines]
        known = {port.name for port in (*self.tensors, *self.state)} - apart | {line.input for line in lines}
        for graph in self.graphs:
            if missing := [port.name for port in graph.inputs if port.name not in known]:
                raise ValueError(f"nothing gives {graph.file} its input {missing[0]!r}")
            known |= {port.name for port in graph.outputs}
        carried = filter(None, [*(state.output for state in self.state), *(line.output for line in lines)])
        for name in (*(port.name for port in (*self.results, *self.taps)), *carried):
            if name is None or name not in known | apart:
                raise ValueError(f"no graph gives the output {name!r}")
        # Each edge is written twice, so a damaged figure shows.
        edges = {port.key for graph in self.graphs for port in (*graph.inputs, *graph.outputs)}
        edges |= {(name, *x.key[1:]) for x in self.state if x.lines for name in (x.input, x.output)}
        for port in (*self.tensors, *self.results, *self.state, *self.taps):
            if port.name is not None and port.key not in edges:
                raise ValueError(f"{port.name!r} is not as its graph has it")
        shapes = {x.input: x.shape_of(len(x.reads)) for x in lines} | {x.output: x.shape_of(x.writes) for x in lines}
        for port in (port for graph in self.graphs for port in (*graph.inputs, *graph.outputs)):
            if shapes.get(port.name, port.shape) != port.shape:
                raise ValueError(f"{port.name!r} is not as its delay line has it")

    @property
    def views(self) -> dict[str, Manifest]:
        """Each entry, as the manifest of a program that has no other."""
        return {name: self._view(name, entry) for name, entry in self.entries.items()} or {MAIN: self}

    def _view(self, name: str, entry: Entry) -> Manifest:
        graphs = tuple(graph.model_copy(update={"entry": MAIN}) for graph in self.graphs if graph.entry == name)
        return self.model_copy(update={**entry.keys, "graphs": graphs, "entries": {}})

    def tagged(self, name: str, entry: str) -> str:
        """An entry's input or output, as the report and the example's file name it."""
        return tagged(name, entry) if self.entries else name

    def with_batches(self, batches: Mapping[str, int | None]) -> Manifest:
        """`batches` has the `batch` of each view."""
        entries = {name: entry.model_copy(update={"batch": batches[name]}) for name, entry in self.entries.items()}
        return self.model_copy(update={"entries": entries, "batch": next(iter(batches.values()))})

    @property
    def oldest_version(self) -> int:
        """A reader of version 1 would pass over these keys, and give wrong numbers."""
        leaves = [leaf for leaf in (*self.inputs, *self.outputs) if isinstance(leaf, Leaf)]
        newer = any(x.model_scale is not None or (isinstance(x, Joined) and x.order) for x in leaves)
        return 2 if newer or self.entries or any(state.lines for state in self.state) else 1

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs that are tensors."""
        return [entry for entry in self.inputs if isinstance(entry, Tensor)]

    @property
    def results(self) -> list[Port]:
        """The tensors that the model's result is made of."""
        return [port for entry in self.outputs for port in ports_of(entry)]

    @property
    def buffers(self) -> list[State]:
        return [state for state in self.state if state.kind == "buffer"]


def pieces_of(entry: Tensor | Joined, whole: Array) -> list[Array]:
    """An output as the model gives it, cut into its parts."""
    return [whole.take(places, entry.axis) for places in entry.places] if isinstance(entry, Joined) else [whole]


def ports_of(entry: Tensor | Joined | Fixed) -> Iterator[Port]:
    if isinstance(entry, Joined):
        yield from entry.parts
    elif isinstance(entry, Tensor):
        yield entry
