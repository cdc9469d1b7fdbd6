"""The `tosa` target, and the Ethos-U targets that pass its file to Vela."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from requant.ir import Graph, Node
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.ops.spatial import CHANNELS_LAST
from requant.options import Options, chosen
from requant.precision import Precision
from requant.progress import step
from requant.targets.base import Built, Engine, LayerCost, Port, Target
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.deserialize import deserialize
from requant.targets.tosa.devices import DEVICES, Device
from requant.targets.tosa.dialect import MAX_RANK
from requant.targets.tosa.layout import Order, assign_layout
from requant.targets.tosa.lower import lower, storage
from requant.targets.tosa.lower.registry import LOWERINGS
from requant.targets.tosa.prepare import prepare
from requant.targets.tosa.scheme import TosaScheme
from requant.targets.tosa.serialize import serialize
from requant.targets.tosa.simulate import Simulator
from requant.targets.tosa.vela import Settings, run_vela
from requant.targets.tosa.vela_quirks import guard_outputs, unify_ranks


class Tosa(Target):
    name = "tosa"
    precisions: tuple[str, ...] = ("a8w8", "a16w8", "a8w4", "a16w4")
    scheme = TosaScheme()
    engines: Mapping[str, str] = {"simulator": "requant's integer simulator, bit-exact to Arm's TOSA reference model"}
    own_options = frozenset({"channels_last", "shards"})
    chip = Chip("TOSA")

    def takes(self, precision: Precision) -> bool:
        """Narrow weights are stored as int8, so any width from 4 to 8 will do."""
        return precision.activations is not None and precision.weights in range(4, 9)

    def prepare(self, graph: Graph) -> Graph:
        return prepare(graph, self.chip)

    def objection(self, node: Node, precision: Precision) -> str | None:
        lowering = LOWERINGS.get(type(node.op))
        if lowering is None:
            return "it has no integer lowering"
        if precision.activations is None:
            return f"{self.chip.name} has no floating point"
        if any(x.rank > MAX_RANK for x in (node, *node.inputs)):
            return f"TOSA's tensors have at most {MAX_RANK} axes"
        return lowering.limit(node, precision.activations, self.chip) if lowering.limit else None

    def build(self, part: Part, options: Options, trace: Trace) -> Built:
        return self._write(part, options, trace)[0]

    def open(self, file: str, files: Mapping[str, bytes], engine: str) -> Engine:
        return Simulator(deserialize(files[file]))

    def _write(self, part: Part, options: Options, trace: Trace) -> tuple[Built, Graph]:
        graph, boundary = part.graph, _boundary(part.graph, options)
        laid_out = trace("layout", assign_layout(graph, boundary))
        integer = trace("lower", unify_ranks(guard_outputs(lower(laid_out, self.chip), self.chip)))

        def ports(tensors: Mapping[str, Node]) -> dict[str, Port]:
            return {name: _port(node, boundary.get(name)) for name, node in tensors.items()}

        file = f"{part.name}.tosa"
        return Built(
            file,
            {file: serialize(integer)},
            ports(graph.inputs),
            ports(graph.outputs),
            unread=frozenset(name for name, node in integer.inputs.items() if not integer.uses(node)),
            operators=dict(sorted(Counter(node.op.kind for node in integer.operations).items())),
        ), integer


class EthosU(Tosa):
    own_options = Tosa.own_options | {"system_config", "memory_mode", "vela_config", "max_sram", "max_flash"}

    def __init__(self, device: Device) -> None:
        self.device, self.name = device, device.name
        self.chip = Chip(f"Ethos-{device.family.upper()}", limited=device.family != "u85")

    def check(self, options: Options) -> None:
        Settings.of(self.device, options)

    def build(self, part: Part, options: Options, trace: Trace) -> Built:
        built, integer = self._write(part, options, trace)
        with step("Compiling with Vela"):
            result = run_vela(built.files[built.file], Settings.of(self.device, options))
        cost = replace(result.cost, layers=_by_node(result.cost.layers, part.graph, integer))
        return replace(built, files={**built.files, f"{part.name}_vela.npz": result.npz}, cost=cost, tools=result.tools)


def _boundary(graph: Graph, options: Options) -> dict[str, Order]:
    names = {name for name, node in {**graph.inputs, **graph.outputs}.items() if node.rank == 4}
    return {name: CHANNELS_LAST for name in names if chosen(options.channels_last, name)}


def _port(node: Node, order: Order | None) -> Port:
    if node.type.encoding is None:
        return Port(storage(node.type).numpy.name, permutation=order)
    return Port(node.encoding.codes.dtype.name, node.encoding.scale, node.encoding.zero_point, order)


def _by_node(layers: tuple[LayerCost, ...], quantized: Graph, integer: Graph) -> tuple[LayerCost, ...]:
    """Vela names a pass by the tensor that it writes. Charge it to the quantized node that it began in."""
    known = {node.name for node in quantized.nodes}
    tensors = {node.name: node for node in integer.nodes} | dict(integer.outputs)
    cycles: Counter[str] = Counter()
    macs: Counter[str] = Counter()
    for layer in layers:
        name = layer.node
        if name in tensors:
            node = tensors[name]
            while node.op.kind in ("CLAMP", "RESHAPE") and node.inputs[0].inputs:
                node = node.inputs[0]
            name = node.name
        while name not in known and "." in name:
            name = name.rpartition(".")[0]
        cycles[name] += layer.cycles
        macs[name] += layer.macs
    return tuple(LayerCost(name, cycles[name], macs[name]) for name in cycles)


TARGETS: dict[str, Target] = {"tosa": Tosa(), **{name: EthosU(device) for name, device in DEVICES.items()}}
