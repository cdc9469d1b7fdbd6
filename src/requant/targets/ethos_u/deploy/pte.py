"""An ExecuTorch program whose `forward` is one call of the Ethos-U delegate, on the file's own integers."""

from __future__ import annotations

import logging
import struct
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from requant.errors import Error
from requant.targets.ethos_u.deploy.image import ARENA_REGION, ArenaTensor, Image

_BLOCK_ALIGNMENT = 16


def write(image: Image) -> dict[str, bytes]:
    if unsigned := [tensor.name for tensor in image.inputs if tensor.dtype == np.uint16]:
        raise Error(
            f"The format 'pte' cannot hold the input {unsigned[0]}: ExecuTorch's Ethos-U backend takes no uint16. "
            'Pin it to int16 with inputs=, or use the format "c" or "tflite".'
        )
    # ExecuTorch and its imports warn of deprecated calls and absent GPU libraries, none of which concern the user.
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            return {"model.pte": _program(image)}
    finally:
        logging.disable(level)


def _payload(image: Image) -> bytes:
    """The blocks that the delegate's runtime reads: a 16-byte name, a length, 12 zero bytes, and padded data."""
    blocks = {
        "vela_bin_stream": b"",
        "cmd_data": image.stream.commands,
        "weight_data": image.stream.weights,
        "scratch_size": struct.pack("<I", image.arena_size),
        "inputs": _places(image.inputs),
        "outputs": _places(image.outputs),
        "vela_end_stream": b"",
    }
    return b"".join(
        struct.pack("<16sI12x", name.encode(), len(data)) + data + bytes(-len(data) % _BLOCK_ALIGNMENT)
        for name, data in blocks.items()
    )


def _places(tensors: Sequence[ArenaTensor]) -> bytes:
    rows = (struct.pack("<9i", *each.vela_shape, each.dtype.itemsize, each.offset, ARENA_REGION) for each in tensors)
    return struct.pack("<i", len(tensors)) + b"".join(rows)


def _zeros(tensors: Sequence[ArenaTensor]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(np.zeros(each.shape, each.dtype)) for each in tensors)


class _Signature(torch.nn.Module):
    """Tells ExecuTorch the shapes and types of the delegate's results. It is not saved."""

    def __init__(self, outputs: Sequence[ArenaTensor]) -> None:
        super().__init__()
        self.results = [(each.shape, each.dtype) for each in _zeros(outputs)]

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(torch.full(shape, 0, dtype=dtype) for shape, dtype in self.results)


class _Caller(torch.nn.Module):
    def __init__(self, delegate: torch.nn.Module) -> None:
        super().__init__()
        self.delegate = delegate

    def forward(self, *inputs: torch.Tensor) -> object:
        return self.delegate(*inputs)


def _program(image: Image) -> bytes:
    try:
        from executorch import exir
        from executorch.exir.backend.compile_spec_schema import CompileSpec
        from executorch.exir.lowered_backend_module import LoweredBackendModule
    except ImportError as error:
        raise Error(
            f"The format 'pte' needs ExecuTorch ({error}). In requant's checkout, run: pip install \".[executorch]\""
        ) from None

    inputs = _zeros(image.inputs)
    signature = exir.to_edge(torch.export.export(_Signature(image.outputs), inputs)).exported_program()
    specs = [CompileSpec("output_format", b"vela"), CompileSpec("target", image.settings.device.name.encode())]
    delegate = LoweredBackendModule(signature, "EthosUBackend", _payload(image), specs)
    return bytes(exir.to_edge(torch.export.export(_Caller(delegate), inputs)).to_executorch().buffer)
