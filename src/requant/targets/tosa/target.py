"""The `tosa` target, on which the Ethos-U targets build."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from requant.ir import Graph, Node
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.numerics.encoding import Codes, Encoding
from requant.ops.spatial import CHANNELS_LAST
from requant.options import Options
from requant.precision import Precision
from requant.quantize.scheme import Scheme
from requant.targets.base import Built, BuiltPort, DecoderSupport, Engine, Target
from requant.targets.expansions import expand_for_npu, why_not_expanded
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.deserialize import deserialize
from requant.targets.tosa.dialect import MAX_RANK
from requant.targets.tosa.layout import Order, assign_layout
from requant.targets.tosa.legalize import legalize
from requant.targets.tosa.lower import lower, storage
from requant.targets.tosa.lower.emitter import LIMITS, LOWERINGS
from requant.targets.tosa.narrow_heads import merge_narrow_heads
from requant.targets.tosa.picks import pick_by_layer
from requant.targets.tosa.serialize import serialize
from requant.targets.tosa.simulate import Simulator
from requant.targets.tosa.simulate.plain import with_checked_products
from requant.targets.tosa.vela_quirks import guard_outputs, unify_ranks


class TosaScheme(Scheme):
    """int8 with a zero point, symmetric int16, and symmetric int8 weights."""

    absorbs_gains = True

    def activation(self, bits: int, low: float, high: float) -> Encoding:
        return Encoding.covering(Codes.full(bits), low, high, symmetric=bits > 8)

    def bias_codes(self, activation_bits: int) -> Codes:
        # Half of an int32 accumulator. Beside a 48-bit one, the chip stores 40 bits.
        return Codes.symmetric(32, 1 << 30) if activation_bits == 8 else Codes.symmetric(48, 1 << 38)

    def result_bits(self, node: Node, bits: int, wanted: int | None) -> int | None:
        """Every operator ends in a RESCALE, which gives either width at no cost."""
        return wanted or bits


class Tosa(Target):
    name = "tosa"
    precisions: tuple[str, ...] = ("a8w8", "a16w8", "a8w4", "a16w4")
    scheme = TosaScheme()
    engines: Mapping[str, str] = {"simulator": "requant's integer simulator, bit-exact to Arm's TOSA reference model"}
    own_options = frozenset({"channels_last", "shards"})
    # With more tokens, an Ethos-U needs weight buffers, and Vela can hardly pack its SRAM.
    decoder = DecoderSupport(chunk=32)
    lays_out_tensors = tabulates = True
    chip = Chip("TOSA")

    def takes(self, precision: Precision) -> bool:
        """Narrow weights are stored as int8, so any width from 4 to 8 will do."""
        return precision.activations is not None and precision.weights in range(4, 9)

    def legalize(self, graph: Graph) -> Graph:
        return legalize(expand_for_npu(graph, gathers=self.chip.gathers), self.chip)

    def why_unsupported(self, node: Node, precision: Precision) -> str | None:
        if type(node.op) not in LOWERINGS:
            return why_not_expanded(node) or "it has no integer lowering"
        if precision.activations is None:
            return f"{self.chip.name} has no floating point"
        if any(x.rank > MAX_RANK for x in (node, *node.inputs)):
            return f"TOSA's tensors have at most {MAX_RANK} axes"
        limit = LIMITS[type(node.op)]
        return limit(node, precision.activations, self.chip) if limit else None

    def build(self, parts: Sequence[Part], options: Options, trace: Trace) -> list[Built]:
        """Each file holds its own weights."""
        return [self.build_part(part, options, trace) for part in parts]

    def build_part(self, part: Part, options: Options, trace: Trace) -> Built:
        laid_out = trace.run(assign_layout, part.graph, boundary_orders(part))
        integer = to_tosa(laid_out, self.chip, trace)
        return built_file(part, integer, serialize(integer))

    def open(self, file: str, files: Mapping[str, bytes], engine: str) -> Engine:
        return Simulator(with_checked_products(deserialize(files[file])))


def to_tosa(laid_out: Graph, chip: Chip, trace: Trace, columns: int = 0) -> Graph:
    integer = trace.run(merge_narrow_heads, trace.run(lower, trace.run(pick_by_layer, laid_out), chip, columns))
    return trace.run(unify_ranks, trace.run(guard_outputs, integer, chip))


def built_file(part: Part, integer: Graph, tosa: bytes) -> Built:
    orders, file = boundary_orders(part), f"{part.name}.tosa"

    def ports(tensors: Mapping[str, Node]) -> dict[str, BuiltPort]:
        return {name: _port(node, orders.get(name)) for name, node in tensors.items()}

    return Built(
        file,
        {file: tosa},
        ports(part.graph.inputs),
        ports(part.graph.outputs),
        unread=frozenset(name for name, node in integer.inputs.items() if not integer.uses(node)),
        operators=dict(sorted(Counter(node.op.kind for node in integer.operations).items())),
    )


def boundary_orders(part: Part) -> dict[str, Order]:
    return dict.fromkeys(part.channels_last, CHANNELS_LAST)


def _port(node: Node, order: Order | None) -> BuiltPort:
    if node.type.encoding is None:
        return BuiltPort(storage(node.type).numpy.name, permutation=order)
    return BuiltPort(node.encoding.codes.dtype.name, node.encoding.scale, node.encoding.zero_point, order)


TARGETS = [Tosa()]
