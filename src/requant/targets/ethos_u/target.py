"""The Ethos-U targets, which pass a TOSA file to Vela and check what comes back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, replace

from requant.errors import TooLargeError
from requant.ir import Graph
from requant.ir.graph import owner
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.manifest import Manifest
from requant.numerics.encoding import Array
from requant.options import Options
from requant.progress import step
from requant.targets.base import Built, Engine, peak_sentence
from requant.targets.ethos_u import deploy, vela_process
from requant.targets.ethos_u.autotune import fastest
from requant.targets.ethos_u.devices import DEVICES, Device
from requant.targets.ethos_u.stream import Interpreter, StreamProgram
from requant.targets.ethos_u.stream_repair import verified
from requant.targets.ethos_u.vela import SramError
from requant.targets.ethos_u.vela_settings import Settings
from requant.targets.tosa.deserialize import boundary
from requant.targets.tosa.layout import assign_layout
from requant.targets.tosa.target import Tosa, boundary_orders, built_file


class EthosU(Tosa):
    own_options = Tosa.own_options | {
        *("system_config", "memory_mode", "vela_config", "clock_mhz"),
        *("max_sram", "max_flash", "max_cycles", "max_milliseconds"),
    }
    engines: Mapping[str, str] = {**Tosa.engines, "stream": "requant's interpreter of Vela's command stream"}
    formats = ("pte", "tflite", "c")
    estimates_cycles = compresses_weights = checks_builds = keeps_delay_lines = True

    def __init__(self, device: Device) -> None:
        self.device, self.name, self.chip = device, device.name, device.chip
        self.macs_per_cycle = device.macs
        self.skips_two_of_four = device.family == "u85"
        self.defaults = {"system_config": device.system_config, "memory_mode": device.memory_mode}

    def check(self, options: Options) -> None:
        Settings.of(self.device, options)

    def reusing_tools(self) -> AbstractContextManager[None]:
        return vela_process.one_import()

    def drops_unread_rows(self, options: Options) -> bool:
        """Not where the SRAM is a cache.

        A last block of one row is not tiled, so the tiles before it are joined in SRAM, beside their largest tensor.
        Vela budgets live bytes and not their packing, and its allocator then fails only after 99,999 tries.
        """
        return not Settings.of(self.device, options).cached

    def build_part(self, part: Part, options: Options, trace: Trace) -> Built:
        laid_out = trace.run(assign_layout, part.graph, boundary_orders(part))
        with step("Compiling with Vela"):
            settings = replace(Settings.of(self.device, options).suited_to(laid_out), state_bytes=part.state_bytes)
            try:
                best = fastest(laid_out, self.chip, settings, options.effort, trace)
            except SramError as refusal:
                raise TooLargeError(f"{refusal}{_peak(refusal, part.graph)}") from None
        check = None
        if not part.draft:
            with step("Checking the command stream"):
                best, check = verified(best, laid_out, self.chip, _codes(part))
        built, result = built_file(part, trace("autotune", best.integer), best.tosa), best.result
        limit = {"max_sram": options.max_sram} if options.max_sram else {}  # For the formats, which plan one arena.
        return replace(
            built,
            files={**built.files, f"{part.name}_vela.npz": result.npz},
            cost=best.cost(part.graph, laid_out),
            tools={**result.tools, "tactics": asdict(best.schedule), **limit},
            check=check,
        )

    def check_formats(self, formats: Iterable[str], name: str | None, pinned: Mapping[str, str | None]) -> None:
        deploy.check(formats, name, pinned)

    def export(self, format: str, manifest: Manifest, files: Mapping[str, bytes], name: str) -> dict[str, bytes]:
        return deploy.export(format, manifest, files, name)

    def open(self, file: str, files: Mapping[str, bytes], engine: str) -> Engine:
        if engine != "stream":
            return super().open(file, files, engine)
        inputs, outputs = boundary(files[file])
        return Interpreter(StreamProgram.from_npz(files[f"{file.removesuffix('.tosa')}_vela.npz"], inputs | outputs))


def _peak(refusal: SramError, graph: Graph) -> str:
    known = {node.name: node.name for node in graph.nodes} | {name: x.name for name, x in graph.outputs.items()}
    return peak_sentence((replace(x, node=known.get(owner(x.node, known), x.node)) for x in refusal.peak), graph)


def _codes(part: Part) -> dict[str, Array] | None:
    """The part's sample as its file takes it."""
    if part.sample is None:
        return None
    orders, codes = boundary_orders(part), {}
    for name, node in part.graph.inputs.items():
        values = node.encoding.quantize(part.sample[name]) if node.type.encoding else part.sample[name]
        codes[name] = values.transpose(orders.get(name, range(node.rank)))
    return codes


TARGETS = [EthosU(device) for device in DEVICES.values()]
