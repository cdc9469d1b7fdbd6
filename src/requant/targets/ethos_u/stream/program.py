"""What is flashed, and where its tensors lie."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from requant.ir import Type
from requant.numerics.encoding import Array


@dataclass(frozen=True)
class Placement:
    """A dense tensor in the arena."""

    offset: int
    shape: tuple[int, ...]
    itemsize: int


@dataclass(frozen=True)
class StreamProgram:
    commands: bytes = field(repr=False)  # With the driver's header.
    weights: bytes = field(repr=False)
    arena_size: int
    fast_arena_size: int | None  # None where the fast arena is the arena itself.
    inputs: Mapping[str, Placement] = field(default_factory=dict)
    outputs: Mapping[str, Placement] = field(default_factory=dict)

    @classmethod
    def from_npz(cls, npz: bytes, types: Mapping[str, Type] | None = None) -> StreamProgram:
        """From a saved `model_vela.npz`. Vela's shapes have six axes; `types` gives the TOSA file's own."""
        with np.load(io.BytesIO(npz)) as file:
            vela: dict[str, Array] = dict(file)

        def placements(side: str) -> dict[str, Placement]:
            columns = (vela[f"{side}_{key}"].tolist() for key in ("name", "offset", "shape", "elem_size"))
            return {
                name: Placement(offset, types[name].shape if types else tuple(shape), itemsize)
                for name, offset, shape, itemsize in zip(*columns, strict=True)
            }

        sizes = int(vela["scratch_size"]), int(vela["scratch_fast_size"])
        blobs = vela["cmd_data"].tobytes(), vela["weight_data"].tobytes()
        return cls(*blobs, *sizes, placements("input"), placements("output"))
