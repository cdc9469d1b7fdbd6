"""A program: the graphs that run, and how the model's arguments and results map onto their tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec

from requant.ir.graph import MAIN, Graph
from requant.numerics.encoding import Array, Encoding

FLOAT_MODEL = "the float model"  # What a program is measured against, unless a file has a runtime of its own.


@dataclass(frozen=True)
class Leaf:
    """One leaf of the model's arguments or result."""

    name: str | None  # The graph's input or output; None for a leaf that is no tensor.
    dtype: str = ""  # The model's own, as torch names it: "float16".
    value: bool | int | float | str | None = None  # What a leaf that is no tensor was fixed to.
    encoding: Encoding | None = None  # Where the model's own tensor holds codes. The graph has their real numbers.

    def real(self, own: Tensor) -> Tensor:
        """The model's own tensor, as the graph has it."""
        if self.encoding:
            return torch.from_numpy(self.encoding.dequantize(own.numpy()))
        return own.long() if own.dtype in (torch.uint32, torch.uint64) else own

    def own(self, real: Tensor) -> Tensor:
        """The graph's tensor, as the model has it."""
        own = torch.from_numpy(self.encoding.quantize(real.numpy())) if self.encoding else real
        return own.to(getattr(torch, self.dtype))


@dataclass(frozen=True)
class Signature:
    """Leaves in pytree order. `input_tree` is that of `(args, kwargs)`."""

    inputs: tuple[Leaf, ...]
    outputs: tuple[Leaf, ...]
    input_tree: TreeSpec
    output_tree: TreeSpec
    parameters: tuple[str, ...]  # The name under which each positional argument may be passed too.


@dataclass(frozen=True)
class Part:
    """One graph of a program. It reads the program's inputs and earlier parts' outputs, by name.

    Parts share constants by holding the same arrays, and a tensor has one encoding in all of them.
    """

    name: str  # The stem of its files.
    graph: Graph
    device: Literal["npu", "host"] = "npu"
    entry: str = MAIN  # Parts of one entry run in order; a call runs one entry.
    shard: str = ""  # The suffix of the files that it shares with the parts that are built with it.
    channels_last: frozenset[str] = frozenset()  # The inputs and outputs that the file holds as NHWC.
    integers: frozenset[str] = frozenset()  # Those that it holds as their codes, where a target has the choice.
    state_bytes: int = 0  # The whole program's buffers, which keep their memory while this part runs.
    sample: Mapping[str, Array] | None = field(default=None, repr=False)  # One call's inputs, as real numbers.
    draft: bool = False  # It is built for its costs alone, and is never run or saved.
