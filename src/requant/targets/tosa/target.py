"""The `tosa` target, and the Ethos-U targets that pass its file to Vela."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from requant.ir import Graph, Node
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.numerics.encoding import Array
from requant.ops.spatial import CHANNELS_LAST
from requant.options import Options
from requant.precision import Precision
from requant.progress import step
from requant.targets.base import Built, DecoderSupport, Engine, Port, Target
from requant.targets.ethos_u.autotune import fastest, spell
from requant.targets.ethos_u.devices import DEVICES, Device
from requant.targets.ethos_u.stream import Interpreter, StreamProgram
from requant.targets.ethos_u.stream_repair import verified
from requant.targets.ethos_u.vela import Settings
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.deserialize import boundary, deserialize
from requant.targets.tosa.dialect import MAX_RANK
from requant.targets.tosa.layout import Order, assign_layout
from requant.targets.tosa.legalize import legalize
from requant.targets.tosa.lower import storage
from requant.targets.tosa.lower.registry import LOWERINGS
from requant.targets.tosa.scheme import TosaScheme
from requant.targets.tosa.serialize import serialize
from requant.targets.tosa.simulate import Simulator
from requant.targets.tosa.simulate.plain import with_checked_products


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
        return legalize(graph, self.chip)

    def why_unsupported(self, node: Node, precision: Precision) -> str | None:
        lowering = LOWERINGS.get(type(node.op))
        if lowering is None:
            return "it has no integer lowering"
        if precision.activations is None:
            return f"{self.chip.name} has no floating point"
        if any(x.rank > MAX_RANK for x in (node, *node.inputs)):
            return f"TOSA's tensors have at most {MAX_RANK} axes"
        return lowering.limit(node, precision.activations, self.chip) if lowering.limit else None

    def build(self, parts: Sequence[Part], options: Options, trace: Trace) -> list[Built]:
        """Each file holds its own weights."""
        return [self.build_part(part, options, trace) for part in parts]

    def build_part(self, part: Part, options: Options, trace: Trace) -> Built:
        laid_out = trace("layout", assign_layout(part.graph, _boundary(part)))
        integer = trace("lower", spell(laid_out, self.chip))
        return _built(part, integer, serialize(integer))

    def open(self, file: str, files: Mapping[str, bytes], engine: str) -> Engine:
        return Simulator(with_checked_products(deserialize(files[file])))


class EthosU(Tosa):
    own_options = Tosa.own_options | {"system_config", "memory_mode", "vela_config", "max_sram", "max_flash"}
    engines: Mapping[str, str] = {**Tosa.engines, "stream": "requant's interpreter of Vela's command stream"}
    formats = ("pte", "tflite", "c")
    estimates_cycles = checks_builds = True

    def __init__(self, device: Device) -> None:
        self.device, self.name = device, device.name
        self.defaults = {"system_config": device.system_config, "memory_mode": device.memory_mode}
        self.chip = Chip(f"Ethos-{device.family.upper()}", limited=device.family != "u85", macs=device.macs, vela=True)

    def check(self, options: Options) -> None:
        Settings.of(self.device, options)

    def drops_unread_rows(self, options: Options) -> bool:
        """Not where the SRAM is a cache: beside one-row layers, Vela's allocator can search for minutes and fail."""
        return not Settings.of(self.device, options).cached

    def build_part(self, part: Part, options: Options, trace: Trace) -> Built:
        laid_out = trace("layout", assign_layout(part.graph, _boundary(part)))
        with step("Compiling with Vela"):
            settings = replace(Settings.of(self.device, options).suited_to(laid_out), state_bytes=part.state_bytes)
            best = fastest(laid_out, self.chip, settings, options.effort)
        check = None
        if not part.draft:
            with step("Checking the command stream"):
                best, check = verified(best, laid_out, self.chip, _codes(part))
        built, result = _built(part, trace("lower", best.integer), best.tosa), best.result
        return replace(
            built,
            files={**built.files, f"{part.name}_vela.npz": result.npz},
            cost=replace(result.cost, layers=best.by_node(part.graph)),
            tools={**result.tools, "tactics": asdict(best.tactics)},
            check=check,
        )

    def open(self, file: str, files: Mapping[str, bytes], engine: str) -> Engine:
        if engine != "stream":
            return super().open(file, files, engine)
        inputs, outputs = boundary(files[file])
        return Interpreter(StreamProgram.from_npz(files[f"{file.removesuffix('.tosa')}_vela.npz"], inputs | outputs))


def _codes(part: Part) -> dict[str, Array] | None:
    """The part's sample as its file takes it."""
    if part.sample is None:
        return None
    orders, codes = _boundary(part), {}
    for name, node in part.graph.inputs.items():
        values = node.encoding.quantize(part.sample[name]) if node.type.encoding else part.sample[name]
        codes[name] = values.transpose(orders.get(name, range(node.rank)))
    return codes


def _built(part: Part, integer: Graph, tosa: bytes) -> Built:
    orders, file = _boundary(part), f"{part.name}.tosa"

    def ports(tensors: Mapping[str, Node]) -> dict[str, Port]:
        return {name: _port(node, orders.get(name)) for name, node in tensors.items()}

    return Built(
        file,
        {file: tosa},
        ports(part.graph.inputs),
        ports(part.graph.outputs),
        unread=frozenset(name for name, node in integer.inputs.items() if not integer.uses(node)),
        operators=dict(sorted(Counter(node.op.kind for node in integer.operations).items())),
    )


def _boundary(part: Part) -> dict[str, Order]:
    return dict.fromkeys(part.channels_last, CHANNELS_LAST)


def _port(node: Node, order: Order | None) -> Port:
    if node.type.encoding is None:
        return Port(storage(node.type).numpy.name, permutation=order)
    return Port(node.encoding.codes.dtype.name, node.encoding.scale, node.encoding.zero_point, order)


TARGETS = [Tosa(), *map(EthosU, DEVICES.values())]
