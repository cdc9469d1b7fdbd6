"""What every target provides, and what it hands back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from requant.errors import Error
from requant.ir import Graph, Node
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.manifest import Manifest
from requant.numerics.encoding import Array
from requant.options import Options
from requant.precision import DYNAMIC, Precision
from requant.quantize.scheme import Scheme


@dataclass(frozen=True)
class BuiltPort:
    """An input or output as the file holds it: the model's tensor, permuted by `permutation`."""

    dtype: str
    scale: float | None = None
    zero_point: int | None = None
    permutation: tuple[int, ...] | None = None


@dataclass(frozen=True)
class LayerCost:
    node: str  # The name of a node of the quantized graph.
    cycles: int
    macs: int = 0


Limit = Literal["MACs", "output unit", "weight decoder", "SRAM", "DRAM", "flash"]


@dataclass(frozen=True)
class Pass:
    """One operation of the NPU, with the working memory that is live while it runs."""

    node: str
    cycles: int
    waits_for: Limit
    sram_bytes: int
    dram_bytes: int


@dataclass(frozen=True)
class LiveTensor:
    node: str  # Empty for a buffer of weights.
    bytes: int
    rolling: bool = False  # Only the rows that the next layer still needs are kept.


def tensor_titles(tensors: Iterable[LiveTensor], graph: Graph) -> dict[str, int]:
    """Their bytes by what the user knows them as, the largest first."""
    nodes, sizes = {node.name: node for node in graph.nodes}, Counter[str]()
    for tensor in tensors:
        if (node := nodes.get(tensor.node)) is None:
            title = "the compiler's own tensors" if tensor.node else "buffered weights"
        else:
            title = f"{node.op.kind} in {node.source}" if node.inputs else f"the input {node.name}"
        sizes["rows of " * tensor.rolling + title] += tensor.bytes
    return dict(sizes.most_common())


def peak_sentence(tensors: Iterable[LiveTensor], graph: Graph, most: int = 5) -> str:
    """For a refusal, with a space before it."""
    sizes = list(tensor_titles(tensors, graph).items())
    parts = [f"{size:,} bytes for {title}" for title, size in sizes[:most]]
    parts += [f"{sum(size for _, size in sizes[most:]):,} for others"] if sizes[most:] else []
    return f" At its peak it holds {'; '.join(parts)}." if parts else ""


@dataclass(frozen=True)
class Cost:
    """A vendor compiler's estimates for one call. What it does not give is None."""

    cycles: int | None = None
    milliseconds: float | None = None
    sram_bytes: int | None = None  # All that lies there during a call.
    resident_bytes: int = 0  # Of those, the weights and commands, which stay there while other parts run.
    dram_bytes: int | None = None  # Working memory outside SRAM.
    flash_bytes: int | None = None  # Weights and commands, wherever they are kept.
    macs_per_cycle: int | None = None
    layers: tuple[LayerCost, ...] = ()
    passes: tuple[Pass, ...] = ()  # In the order in which they run.
    peak: tuple[LiveTensor, ...] = ()  # What the working memory in SRAM holds when it is fullest.
    flash_by_node: Mapping[str, int] = field(default_factory=dict)  # Without the commands.
    transposing_cycles: int = 0  # Spent on the order of axes of the images that enter and leave.
    figures: Mapping[str, int] = field(default_factory=dict)  # Others, under the vendor's names.


def peak_sram(costs: Iterable[Cost]) -> int | None:
    """Of parts that run one after another."""
    known = [(x.sram_bytes - x.resident_bytes, x.resident_bytes) for x in costs if x.sram_bytes is not None]
    return max(working for working, _ in known) + sum(resident for _, resident in known) if known else None


@dataclass(frozen=True)
class StreamCheck:
    """How what is flashed was compared with the simulator, and found to give the same integers."""

    inputs: int
    with_sample: bool
    rebuilt: tuple[str, ...]  # The operators that the vendor's compiler first got wrong.

    @classmethod
    def of(cls, parts: Iterable[Built]) -> StreamCheck | None:
        """What holds for all that were checked."""
        if not (checks := [built.check for built in parts if built.check]):
            return None
        rebuilt = dict.fromkeys(place for check in checks for place in check.rebuilt)
        return cls(min(x.inputs for x in checks), all(x.with_sample for x in checks), tuple(rebuilt))

    def __str__(self) -> str:
        inputs = "a sample and random codes" if self.with_sample else "random codes"
        again = f"; Vela miscompiled {', '.join(self.rebuilt)}, so that was built again" if self.rebuilt else ""
        return f"gives the simulator's outputs and accumulators on {self.inputs} inputs, {inputs}{again}"


@dataclass(frozen=True)
class Built:
    """One part of a program, compiled."""

    file: str  # The .tosa or .onnx file, one of `files`.
    files: Mapping[str, bytes] = field(repr=False)
    inputs: Mapping[str, BuiltPort]  # For every input of the graph.
    outputs: Mapping[str, BuiltPort]
    unread: frozenset[str] = frozenset()  # The inputs that the file leaves out.
    operators: Mapping[str, int] = field(default_factory=dict)  # How many of each kind the file holds.
    cost: Cost = Cost()
    tools: Mapping[str, Any] = field(default_factory=dict)  # Versions and settings, as JSON.
    notes: tuple[str, ...] = ()  # What the report must tell the user.
    check: StreamCheck | None = None


class Engine(Protocol):
    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run one file on its own tensors. Every array has an extra leading axis of independent samples."""


@dataclass(frozen=True)
class CheckEngine:
    """The vendor's own engine, on which a built program is tried. It is too slow to be the default."""

    name: str  # Among the target's `engines`.
    title: str  # As a message names it.
    installed: Callable[[], bool]


@dataclass(frozen=True)
class DecoderSupport:
    """How a target runs a language model."""

    precisions: tuple[str, ...] = ("a16w8", "a16w4", "a8w8", "a8w4")  # The first is the default.
    chunk: int = 64  # The most tokens that prefill takes at once.
    cache_bits: tuple[int, ...] = (8, 16)  # None wider than the activations. Empty if the cache is float.
    kept_share: float = 0.2  # Of the weights that would have 4 bits, the share that keeps 8.
    keeps_head: bool = True  # The head keeps 8 bits, outside that share.
    block: int | None = None  # If given, only linear layers whose width is a multiple of it run in integers.


class Target(ABC):
    """Code outside `targets` reads these facts, and never asks which target it has."""

    name: str
    precisions: tuple[str, ...]
    scheme: Scheme
    engines: Mapping[str, str]  # Each engine's name and how the report describes it. The first is the default.
    own_options: frozenset[str]  # Which of the target-specific options it takes.
    defaults: Mapping[str, str] = {}  # Of those options, as `requant targets` lists them.
    decoder = DecoderSupport()
    check_engine: CheckEngine | None = None
    formats: tuple[str, ...] = ()  # The firmware containers that `export` writes.

    is_host = False  # It is what `fallback="host"` falls back to.
    estimates_cycles = False  # A build's `Cost` has cycles for each layer, and the SRAM.
    compresses_weights = False  # Weights with more zeros take less flash, and less time to fetch.
    skips_two_of_four = False  # It can be faster where two of each four consecutive input channels weigh nothing.
    checks_builds = False  # It runs what it builds, and wants each part's sample for that.
    keeps_delay_lines = False  # Its runtime shifts history, so that the files need not.
    lays_out_tensors = False  # It chooses every tensor's order of axes, so it makes the boundary's channels-last too.
    float_boundary = False  # Its files can take and give floats. Otherwise every encoded tensor crosses as integers.
    free_axes = False  # It takes `dynamic_shapes`.
    tabulates = False  # Every function of one tensor becomes a TOSA table, which the report plots.
    integer_bits = 32  # In which it works on int64 tensors.
    macs_per_cycle: int | None = None  # The chip's size, by which a sweep finds the smallest.
    channel_multiple = 1  # A convolution is slower if its channels are no multiple of this.

    def takes(self, precision: Precision) -> bool:
        return str(precision) in self.precisions

    @property
    def has_floats(self) -> bool:
        """Whether values may stay in float between its integer layers."""
        return self.takes(DYNAMIC)

    def check(self, options: Options) -> None:  # noqa: B027
        """Refuse bad settings, before any long work."""

    def reusing_tools(self) -> AbstractContextManager[None]:
        """Many builds follow within this, so the vendor's compiler may stay loaded."""
        return nullcontext()

    def drops_unread_rows(self, options: Options) -> bool:
        return True

    def decoder_scheme(self, cache_bits: int | None) -> Scheme:
        """The scheme for a language model whose cache has this width."""
        return self.scheme

    def check_formats(self, formats: Iterable[str], name: str | None, pinned: Mapping[str, str | None]) -> None:  # noqa: B027
        """Refuse, before any long work, what `export` would. `pinned` has the dtypes that `inputs=` names."""

    def export(self, format: str, manifest: Manifest, files: Mapping[str, bytes], name: str) -> dict[str, bytes]:
        """The files of one of `formats`, from those of a saved folder. `name` is that of the C files."""
        raise Error(
            f"The format {format!r} holds an Ethos-U command stream, and this program is for {self.name}. "
            "Compile it for an Ethos-U target, or save it with no formats."
        )

    @abstractmethod
    def legalize(self, graph: Graph) -> Graph:
        """Rewrite a float graph into what the chip takes. It runs before calibration, and is idempotent."""

    @abstractmethod
    def why_unsupported(self, node: Node, precision: Precision) -> str | None:
        """Why an operation of a legalized graph cannot run here, if it cannot."""

    @abstractmethod
    def build(self, parts: Sequence[Part], options: Options, trace: Trace) -> list[Built]:
        """Compile quantized graphs. Several share their weights, as the entries of one shard do."""

    @abstractmethod
    def open(self, file: str, files: Mapping[str, bytes], engine: str) -> Engine:
        """Make a built file ready to run."""
