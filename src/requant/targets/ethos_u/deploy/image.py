"""What every container holds: Vela's output, joined by name to the manifest's tensors."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from zipfile import BadZipFile

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from requant.errors import DataError
from requant.manifest import Joined, Manifest, Port
from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream import StreamProgram
from requant.targets.ethos_u.vela import settings_of, whole_lines
from requant.targets.ethos_u.vela_settings import Settings

# The numbers of the base addresses that a command stream refers to.
WEIGHTS_REGION, ARENA_REGION, FAST_ARENA_REGION = 0, 1, 2


@dataclass(frozen=True)
class ArenaTensor:
    """An input or output, in the file's own axis order. It lies in the arena."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: float | None
    zero_point: int | None
    offset: int
    vela_shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


@dataclass(frozen=True)
class Buffer:
    """An output that is an input of the next call."""

    input: ArenaTensor
    output: ArenaTensor
    initial: Array


@dataclass(frozen=True)
class Image:
    """Inputs and outputs are in the manifest's order, then the taps, with those of `buffers` last.

    The model keeps `buffers` to itself. The caller passes the state in `feedback`.
    """

    settings: Settings
    inputs: tuple[ArenaTensor, ...]
    outputs: tuple[ArenaTensor, ...]
    buffers: tuple[Buffer, ...]
    feedback: tuple[Buffer, ...]
    arena_size: int
    fast_arena_size: int
    example: Mapping[str, Array] = field(repr=False)  # One call's inputs, without the buffers.
    tosa: bytes = field(repr=False)
    stream: StreamProgram
    places: Mapping[
        str | None, tuple[int, list[int]]
    ]  # Of each part that interleaves: its axis, and its indices there.

    @property
    def first_call(self) -> dict[str, Array]:
        """The example, with the buffers as they start."""
        return {**self.example, **{each.input.name: each.initial for each in self.buffers}}

    @classmethod
    def of(cls, manifest: Manifest, files: Mapping[str, bytes]) -> Image:
        try:
            return cls._read(manifest, files)
        except (KeyError, ValueError, BadZipFile, SafetensorError) as error:
            raise DataError(f"The manifest does not match Vela's output ({error!r}). Compile again.") from error

    @classmethod
    def _read(cls, manifest: Manifest, files: Mapping[str, bytes]) -> Image:
        file = manifest.graphs[0].file
        npz = files[file.removesuffix(".tosa") + "_vela.npz"]
        vela = dict(np.load(io.BytesIO(npz)))
        regions = [int(vela["weight_region"]), int(vela["scratch_region"])]
        fast_region = int(vela["scratch_fast_region"]) if vela["scratch_fast_size"] else FAST_ARENA_REGION
        if [*regions, fast_region] != [WEIGHTS_REGION, ARENA_REGION, FAST_ARENA_REGION]:
            raise ValueError("its regions have other numbers")

        written = (state.model_copy(update={"name": state.output}) for state in manifest.buffers)
        read_back = (state.model_copy(update={"name": state.input}) for state in manifest.buffers)
        inputs = _tensors("input", [*manifest.tensors, *read_back], vela)
        outputs = _tensors("output", [*manifest.results, *manifest.taps, *written], vela)
        buffers, feedback = (
            tuple(
                Buffer(read, outputs[state.output], np.resize(state.initial, read.shape).astype(read.dtype))
                for state in manifest.state
                if state.kind == kind and (read := inputs.get(state.input))
            )
            for kind in ("buffer", "argument")
        )
        return cls(
            settings_of(manifest.tools),
            tuple(inputs.values()),
            tuple(outputs.values()),
            buffers,
            feedback,
            whole_lines(int(vela["scratch_size"])),
            whole_lines(int(vela["scratch_fast_size"])),
            load(files["example.safetensors"]),
            files[file],
            StreamProgram.from_npz(npz),
            {
                part.name: ((part.permutation or range(len(part.shape))).index(entry.axis), places.tolist())
                for entry in manifest.outputs
                if isinstance(entry, Joined) and entry.order
                for part, places in zip(entry.parts, entry.places, strict=True)
            },
        )


def _tensors(side: str, ports: Iterable[Port], vela: Mapping[str, Array]) -> dict[str, ArenaTensor]:
    positions = {name: position for position, name in enumerate(vela[f"{side}_name"].tolist())}
    tensors = {}
    for port in (port for port in ports if port.name in positions):
        name, shape = str(port.name), tuple(map(int, port.file_shape))
        position = positions[name]
        vela_shape = tuple(vela[f"{side}_shape"][position].tolist())
        offset, size, region = (int(vela[f"{side}_{key}"][position]) for key in ("offset", "elem_size", "region"))
        dtype = np.dtype(port.dtype)
        if (math.prod(shape), dtype.itemsize, region) != (math.prod(vela_shape), size, ARENA_REGION):
            raise ValueError(f"{name} has another size or place")
        tensors[name] = ArenaTensor(name, shape, dtype, port.scale, port.zero_point, offset, vela_shape)
    if missing := positions.keys() - tensors.keys():
        raise ValueError(f"it lacks the {side} {min(missing)}")
    return tensors
