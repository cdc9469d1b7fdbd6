"""A TensorFlow Lite file for each entry, with an Ethos-U operator for each command stream, laid out as Vela's own.

Vela's own file has no scales, and plans both arenas at offset 0, where they overlap unless the driver was given fast
memory. Here the fast arena lies after the other, which is right either way.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from ethosu.vela.tflite import Buffer, Metadata, Model, Operator, OperatorCode, QuantizationParameters, SubGraph
from ethosu.vela.tflite import Tensor as TensorTable
from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator
from ethosu.vela.tflite.BuiltinOptions import BuiltinOptions
from ethosu.vela.tflite.TensorType import TensorType
from flatbuffers import flexbuffers

from requant.errors import UnsupportedError
from requant.manifest import Manifest
from requant.targets.ethos_u.deploy.arena import Layout, lay_out, warn_of_sram, warn_of_whole_state
from requant.targets.ethos_u.deploy.image import Entry, Image, as_operations
from requant.targets.ethos_u.deploy.micro_kernels import BUILTINS, MicroSteps
from requant.targets.ethos_u.deploy.steps import INT32, NoKernelError, Operation, Tensor
from requant.targets.tosa.flatbuffer import Writer

_SCHEMA_VERSION = 3
_ETHOS_U = 1  # The custom operator's type.
_ALIGNMENT = 16
_CONSTANT = -1  # In the memory plan.
_BYTE = np.dtype(np.uint8)
_LINUX_MOST_TENSORS = 16  # The driver's ETHOSU_FD_MAX.


def write(manifest: Manifest, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """TensorFlow Lite Micro runs only a file's first subgraph, so entries cannot share a file."""
    try:
        image = Image.of(manifest, files, as_operations("tflite"), MicroSteps, rings=False)
    except NoKernelError as error:
        raise UnsupportedError(f"The format 'tflite' cannot hold {error}. Use the format \"c\".") from None
    written = {}
    for view, (name, entry) in zip(manifest.views.values(), image.entries.items(), strict=True):
        file, layout = f"{name or 'model'}_vela.tflite", lay_out(entry)
        written[file] = _File(entry, layout, image.fast_arena_size).finish()
        warn_of_sram(file, manifest, image, layout.size)
        warn_of_whole_state(file, view, entry, layout.size)
        most = max(len(entry.inputs), len(entry.outputs))
        if most > _LINUX_MOST_TENSORS and image.settings.device.family != "u55":
            warnings.warn(
                f"{file} has {most} inputs or outputs, and Arm's Linux driver for Ethos-U takes {_LINUX_MOST_TENSORS}. "
                "For that driver, stack some of them into one tensor. Bare-metal firmware has no such limit.",
                stacklevel=2,
            )
    return written


class _File:
    def __init__(self, entry: Entry, layout: Layout, fast_arena_size: int) -> None:
        self._entry, self._layout, self._fast_arena_size = entry, layout, fast_arena_size
        self._file = Writer(4096)
        self._tensors: list[int] = []
        self._offsets: list[int] = []
        self._operators: list[int] = []
        self._buffers: dict[bytes, int] = {b"": 0}
        self._codes: dict[str, int] = {}
        self._indices: dict[Hashable, int] = {}

    def finish(self) -> bytes:
        file, entry = self._file, self._entry
        inputs = [self._index(x) for x in entry.inputs]
        for operation in self._layout.operations:
            self._stream(operation) if operation.kind == "Stream" else self._builtin(operation)
        outputs = [self._index(x, named=True) for x in entry.outputs]
        graph = _table(
            file,
            SubGraph,
            Tensors=file.vector(self._tensors),
            Inputs=file.integers(inputs),
            Outputs=file.integers(outputs),
            Operators=file.vector(self._operators),
            Name=file.CreateString("main"),
        )
        # Its version, the subgraphs, and each tensor's offset.
        plan = np.array([0, 1, len(self._offsets), *self._offsets], "<i4").tobytes()
        buffers = [_buffer(file, data) if data else _table(file, Buffer) for data in (*self._buffers, plan)]
        metadata = _table(file, Metadata, Name=file.CreateString("OfflineMemoryAllocation"), Buffer=len(buffers) - 1)
        needed = self._layout.size + self._fast_arena_size
        names = ", ".join("ETHOSU" if code == "CUSTOM" else code for code in self._codes)
        description = f"Vela Optimised. Its tensors take {needed} bytes of the tensor arena. Its operators: {names}."
        model = _table(
            file,
            Model,
            Version=_SCHEMA_VERSION,
            OperatorCodes=file.vector([_operator_code(file, code) for code in self._codes]),
            Subgraphs=file.vector([graph]),
            Description=file.CreateString(description),
            Buffers=file.vector(buffers),
            Metadata=file.vector([metadata]),
        )
        return file.finish(model, b"TFL3")

    def _stream(self, operation: Operation) -> None:
        """After the command stream come regions 0, 1 and 2. With no fast arena, the arena stands in for it."""
        program, size = operation.attributes["program"], self._layout.size
        constants = {"ethos_u_command_stream": program.commands, "read_only": program.weights or bytes(_ALIGNMENT)}
        regions = [
            self._index(Tensor((len(data),), _BYTE, name=name, data=np.frombuffer(data, _BYTE)))
            for name, data in constants.items()
        ]
        arena = self._arena("scratch", 0, size)
        regions += [arena, self._arena("scratch_fast", size, self._fast_arena_size) if self._fast_arena_size else arena]
        inputs = [self._index(x.root) for x in operation.inputs]  # The operator reads only their addresses.
        options = self._file.CreateByteVector(bytes(flexbuffers.Dumps(_ETHOS_U)))
        self._operator("CUSTOM", [*regions, *inputs], [*map(self._index, operation.outputs)], CustomOptions=options)

    def _builtin(self, operation: Operation) -> None:
        inputs, outputs = ([self._index(x) for x in side] for side in (operation.inputs, operation.outputs))
        if operation.kind == "Copy":
            return self._reshape(inputs[0], outputs[0], operation.outputs[0])
        code, options = BUILTINS[operation.kind]
        if operation.kind == "Transpose":
            inputs.append(self._integers(operation.attributes["order"]))
        fields = {}
        if options:
            module = import_module(f"ethosu.vela.tflite.{options}")
            values = {"Axis": operation.attributes.get("axis"), "OutputType": TensorType.INT32}
            table = _table(self._file, module, **{key: x for key, x in values.items() if hasattr(module, f"Add{key}")})
            fields = {"BuiltinOptionsType": getattr(BuiltinOptions, options), "BuiltinOptions": table}
        return self._operator(code, inputs, outputs, **fields)

    def _reshape(self, source: int, target: int, like: Tensor) -> None:
        """It copies, unless both are planned at one offset."""
        self._operator("RESHAPE", [source, self._integers(like.shape)], [target])

    def _operator(self, code: str, inputs: Sequence[int], outputs: Sequence[int], **fields: Any) -> None:
        file, index = self._file, self._codes.setdefault(code, len(self._codes))
        edges = {"Inputs": file.integers(inputs), "Outputs": file.integers(outputs)}
        self._operators.append(_table(file, Operator, OpcodeIndex=index, **edges, **fields))

    def _integers(self, values: Sequence[int]) -> int:
        return self._index(Tensor((len(values),), INT32, data=np.array(values, INT32)))

    def _arena(self, name: str, offset: int, size: int) -> int:
        if name not in self._indices:
            self._indices[name] = self._add(Tensor((size,), _BYTE, name=name), offset)
        return self._indices[name]

    def _index(self, x: Tensor, *, named: bool = False) -> int:
        """A view of another type has no operator, since there is none that reinterprets: the plan alone joins them."""
        data, root = None if x.data is None else x.data.tobytes(), x.root
        name = x.name if named and x.name != root.name else None
        key = root if data is None else data, x.shape, x.dtype, x.scale, x.zero_point, name
        if key not in self._indices:
            buffer = 0 if data is None else self._buffers.setdefault(data, len(self._buffers))
            self._indices[key] = self._add(x, self._layout.offset(x) if data is None else _CONSTANT, buffer, named)
            if x is not root and x.dtype == root.dtype:
                self._reshape(self._index(root), self._indices[key], x)
        return self._indices[key]

    def _add(self, x: Tensor, offset: int, buffer: int = 0, named: bool = False) -> int:
        file, name = self._file, x.name if x.name and (named or x.base is None) else f"tensor_{len(self._tensors)}"
        fields = {"Shape": file.integers(x.shape), "Name": file.CreateString(name), "Buffer": buffer, "HasRank": True}
        if x.scale is not None:
            scale = file.CreateNumpyVector(np.array([x.scale], "<f4"))
            zero_point = file.CreateNumpyVector(np.array([x.zero_point], "<i8"))
            fields["Quantization"] = _table(file, QuantizationParameters, Scale=scale, ZeroPoint=zero_point)
        self._tensors.append(_table(file, TensorTable, Type=getattr(TensorType, x.dtype.name.upper()), **fields))
        self._offsets.append(offset)
        return len(self._tensors) - 1


def _operator_code(file: Writer, name: str) -> int:
    code, custom = (
        getattr(BuiltinOperator, name),
        {"CustomCode": file.CreateString("ethos-u")} if name == "CUSTOM" else {},
    )
    return _table(file, OperatorCode, DeprecatedBuiltinCode=code, BuiltinCode=code, **custom)


def _buffer(file: Writer, data: bytes) -> int:
    file.Prep(_ALIGNMENT, len(data))
    return _table(file, Buffer, Data=file.CreateByteVector(data))


def _table(file: Writer, kind: ModuleType, **fields: Any) -> int:
    """`kind` is a module that was generated from the schema."""
    kind.Start(file)
    for name, value in fields.items():
        getattr(kind, f"Add{name}")(file, value)
    return int(kind.End(file))
