"""An ExecuTorch program with a method for each entry, which calls the Ethos-U delegate for each command stream."""

from __future__ import annotations

import logging
import struct
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from requant.errors import Error, UnsupportedError
from requant.manifest import Manifest
from requant.targets.ethos_u.deploy.arena import stream_arena_size, warn_of_sram, warn_of_whole_state
from requant.targets.ethos_u.deploy.image import Entry, Image, as_operations, slots_of
from requant.targets.ethos_u.deploy.steps import Operation, Tensor
from requant.targets.ethos_u.stream.memory import ARENA
from requant.targets.ethos_u.stream.program import Placement
from requant.targets.ethos_u.vela import whole_lines

_BLOCK_ALIGNMENT = 16
_ELEMENTWISE: dict[str, Callable[..., torch.Tensor]] = {
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Max": torch.maximum,
    "Min": torch.minimum,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    "Where": torch.where,
    "Copy": torch.clone,
}


def write(manifest: Manifest, files: Mapping[str, bytes]) -> dict[str, bytes]:
    image = Image.of(manifest, files, as_operations("pte"), rings=False)
    operations = (operation for entry in image.entries.values() for operation in entry.operations)
    if unsigned := [x.name for operation in operations for x in operation.inputs if x.dtype == np.uint16]:
        raise UnsupportedError(
            f"The format 'pte' cannot hold the input {unsigned[0]}: ExecuTorch's Ethos-U backend takes no uint16. "
            'Pin it to int16 with inputs=, or use the format "c" or "tflite".'
        )
    # ExecuTorch and its imports warn of deprecated calls and absent GPU libraries, none of which concern the user.
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            data, planned = _program(image)
    finally:
        logging.disable(level)
    for view, (name, entry) in zip(manifest.views.values(), image.entries.items(), strict=True):
        file = "model.pte" if name is None else f"model.pte's method {name}"
        needed = planned[name or "forward"] + stream_arena_size(entry)  # The delegate copies into an arena of its own.
        warn_of_sram(file, manifest, image, needed)
        warn_of_whole_state(file, view, entry, needed)
    return {"model.pte": data}


def _payload(operation: Operation) -> bytes:
    """The blocks that the delegate's runtime reads: a 16-byte name, a length, 12 zero bytes, and padded data."""
    program, (inputs, outputs) = operation.attributes["program"], slots_of(operation)
    blocks = {
        "vela_bin_stream": b"",
        "cmd_data": program.commands,
        "weight_data": program.weights,
        "scratch_size": struct.pack("<I", whole_lines(program.arena_size)),
        "inputs": _places(inputs),
        "outputs": _places(outputs),
        "vela_end_stream": b"",
    }
    return b"".join(
        struct.pack("<16sI12x", name.encode(), len(data)) + data + bytes(-len(data) % _BLOCK_ALIGNMENT)
        for name, data in blocks.items()
    )


def _places(slots: Sequence[Placement]) -> bytes:
    rows = (struct.pack("<9i", *slot.shape, slot.itemsize, slot.offset, ARENA) for slot in slots)
    return struct.pack("<i", len(slots)) + b"".join(rows)


def _zeros(tensors: Sequence[Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(np.zeros(each.shape, each.dtype)) for each in tensors)


class _Signature(torch.nn.Module):
    """Tells ExecuTorch the shapes and types of the delegate's results. It is not saved."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.results = [(each.shape, each.dtype) for each in _zeros(outputs)]

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(torch.full(shape, 0, dtype=dtype) for shape, dtype in self.results)


class _Method(torch.nn.Module):
    def __init__(self, entry: Entry, delegate: Callable[[Operation], torch.nn.Module]) -> None:
        super().__init__()
        self.entry = entry
        self.delegates = torch.nn.ModuleList(delegate(x) for x in entry.operations if x.kind == "Stream")
        constants = {x: x.data for operation in entry.operations for x in operation.inputs if x.data is not None}
        self.constants = {x: f"constant_{index}" for index, x in enumerate(constants)}
        for x, data in constants.items():
            self.register_buffer(self.constants[x], torch.from_numpy(data.copy()))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = dict(zip(self.entry.inputs, inputs, strict=True))
        values |= {x: getattr(self, name) for x, name in self.constants.items()}

        def read(x: Tensor) -> torch.Tensor:
            return values[x.root] if x.shape == x.root.shape else values[x.root].reshape(x.shape)

        delegates = iter(self.delegates)
        for operation in self.entry.operations:
            operands = [read(x) for x in operation.inputs]
            results = next(delegates)(*operands) if operation.kind == "Stream" else _compute(operation, operands)
            values |= zip(operation.outputs, [results] if torch.is_tensor(results) else results, strict=True)
        return tuple(map(read, self.entry.outputs))


def _compute(operation: Operation, operands: list[torch.Tensor]) -> Any:
    """With operators that ExecuTorch's portable kernels have."""
    x, source, (result,), attributes = operands[0], operation.inputs[0], operation.outputs, operation.attributes
    axis, dtype = attributes.get("axis", 0), getattr(torch, result.dtype.name)
    match operation.kind:
        case "Transpose":
            return x.permute(attributes["order"]).contiguous()
        case "Concat":
            return torch.cat(operands, axis)
        case "Gather":
            return x.index_select(axis, operands[1].flatten()).reshape(result.shape)
        case "GatherElements":
            return x.gather(axis, operands[1].long())
        case "TopK":
            return _top_indices(x, result.shape[axis], axis, attributes["largest"])
        case "Cast":
            return x.to(dtype)
        case "Dequantize":
            return (x.float() - (source.zero_point or 0)) * (source.scale or 1)
        case "Quantize":
            limits = torch.iinfo(dtype)
            return (
                ((x / (result.scale or 1)).round() + (result.zero_point or 0)).clamp(limits.min, limits.max).to(dtype)
            )
    return _ELEMENTWISE[operation.kind](*operands)


def _top_indices(x: torch.Tensor, count: int, axis: int, largest: bool) -> torch.Tensor:
    """The kernel leaves the order of equal elements open, so it is given distinct keys: a rank, and then the index."""
    if x.is_floating_point() or x.element_size() > 4:
        best, each = x.topk(count, axis, largest).values.unsqueeze(axis), x.unsqueeze(axis + 1)
        ranks = (best > each if largest else best < each).sum(axis + 1)
    else:
        ranks = -x.long() if largest else x.long()
    places = torch.arange(size := x.shape[axis]).reshape(-1, *(1,) * (x.ndim - 1 - axis))
    return (ranks * size + places).topk(count, axis, largest=False).indices


def _program(image: Image) -> tuple[bytes, dict[str, int]]:
    """The file, and the bytes of each method's planned memory."""
    try:
        from executorch import exir
        from executorch.exir.backend.compile_spec_schema import CompileSpec
        from executorch.exir.lowered_backend_module import LoweredBackendModule
    except ImportError as error:
        raise Error(
            f"The format 'pte' needs ExecuTorch ({error}). In requant's checkout, run: pip install \".[executorch]\""
        ) from None

    specs = [CompileSpec("output_format", b"vela"), CompileSpec("target", image.settings.device.name.encode())]

    def delegate(operation: Operation) -> Any:
        signature = torch.export.export(_Signature(operation.outputs), _zeros(operation.inputs))
        lowered = exir.to_edge(signature).exported_program()
        return LoweredBackendModule(lowered, "EthosUBackend", _payload(operation), specs)

    methods = {
        name or "forward": torch.export.export(_Method(entry, delegate), _zeros(entry.inputs))
        for name, entry in image.entries.items()
    }
    program = exir.to_edge(methods).to_executorch()
    planned = {plan.name: sum(plan.non_const_buffer_sizes) for plan in program.executorch_program.execution_plan}
    return bytes(program.buffer), planned
