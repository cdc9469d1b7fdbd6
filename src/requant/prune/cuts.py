"""What is cut from each layer, as a recipe keeps it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Literal, TypeAlias

from pydantic import BaseModel, Field, PositiveInt

from requant.ir import Graph, Node
from requant.ops import Conv, Linear
from requant.ops.spatial import Pair
from requant.simplify.support.channels import is_free_layer

_MOST_INPUTS = 6144  # Of one output. A refit holds and factors their covariance.
TWO_OF_FOUR: Literal["2:4"] = "2:4"


class Form(BaseModel, frozen=True, extra="forbid"):
    """Of a layer's weights. With neither field they are dense."""

    zeros: Literal["2:4", "50%", "75%"] | None = None
    rank: PositiveInt | None = None

    @property
    def density(self) -> float:
        return {None: 1.0, "75%": 0.25}.get(self.zeros, 0.5)


DENSE = Form()


class Cut(Form, frozen=True):
    removed: str = Field(default="", pattern=r"^(\d{1,7}(-\d{1,7})?(,\d{1,7}(-\d{1,7})?)*)?$")  # Output channels.
    stride: tuple[PositiveInt, PositiveInt] | None = None

    @property
    def form(self) -> Form:
        return Form(zeros=self.zeros, rank=self.rank)

    @property
    def channels(self) -> list[int]:
        ends = (run.split("-") for run in self.removed.split(",") if run)
        return [index for run in ends for index in range(int(run[0]), int(run[-1]) + 1)]


class LayerCut(Form, frozen=True):
    """For the report. Each pair is the figure before and after, where that changed."""

    node: str
    module: str = ""
    inputs: Pair | None = None  # Channels.
    outputs: Pair | None = None
    heads: Pair | None = None
    stride: tuple[Pair, Pair] | None = None


# By the name of a layer's node.
Cuts: TypeAlias = Mapping[str, Cut]


def as_ranges(indices: Iterable[int]) -> str:
    """Such as "0-3,7"."""
    runs = ([index for _, index in run] for _, run in groupby(enumerate(sorted(indices)), lambda x: x[1] - x[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def refittable(graph: Graph) -> list[Node]:
    """The convolutions and linear layers that have their weights to themselves."""
    layers = (node for node in graph.operations if isinstance(node.op, Conv | Linear) and is_free_layer(node))
    return [x for x in layers if graph.uses(x.inputs[1]) == 1 and x.inputs[1].data[0].size <= _MOST_INPUTS]


def is_dense(layer: Node) -> bool:
    """Whether every output channel weighs every input channel."""
    return isinstance(layer.op, Linear) or (isinstance(layer.op, Conv) and layer.op.groups == 1)
