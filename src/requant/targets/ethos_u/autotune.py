"""Choose a graph's schedule: by rule, and with more effort by asking Vela about a few others.

Vela's scheduler is erratic, so no rule is always right. Each alternative changes one thing about the best so far.
How many are tried follows from the graph's size and never from a clock, so the same inputs give the same file.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from requant import ops
from requant.errors import TooLargeError, ToolError
from requant.ir import Graph, Node
from requant.ir.graph import owner
from requant.ir.trace import Trace
from requant.targets.base import Cost, LayerCost
from requant.targets.ethos_u.borders import fold_borders
from requant.targets.ethos_u.pixels import join_pixels
from requant.targets.ethos_u.planes import best_run
from requant.targets.ethos_u.proxy_graph import proxy_graph
from requant.targets.ethos_u.schedule import PLAIN, Schedule, lower_scheduled
from requant.targets.ethos_u.tiling import tile_heads, tile_tokens
from requant.targets.ethos_u.vela import VelaResult, run_vela
from requant.targets.ethos_u.vela_settings import Settings
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.lower.convolution import FEW_CHANNELS
from requant.targets.tosa.serialize import serialize

# What autotuning may take, in `_seconds`: this much, or that many compiles of the whole graph if it is more.
_BUDGETS = {"fast": (0, 0), "normal": (7, 1), "thorough": (60, 4)}
_MORE_SRAM = 1.02  # Where no limit is set, a faster schedule may need this much of what the rules' needs.
_TOKENS = 0.55  # The part of the SRAM for a piece of tokens.
_REFUSALS = ToolError, TooLargeError


@dataclass(frozen=True)
class Candidate:
    schedule: Schedule
    integer: Graph
    tosa: bytes = field(repr=False)
    result: VelaResult

    def by_node(self, quantized: Graph) -> tuple[LayerCost, ...]:
        """Vela names a pass by the tensor that it writes. Charge it to the quantized node that it began in."""
        known = {node.name for node in quantized.nodes}
        cycles: Counter[str] = Counter()
        macs: Counter[str] = Counter()
        for layer in self.result.cost.layers:
            name = self._owner(layer.node, known)
            cycles[name] += layer.cycles
            macs[name] += layer.macs
        return tuple(LayerCost(name, cycles[name], macs[name]) for name in cycles)

    def cost(self, quantized: Graph, laid_out: Graph) -> Cost:
        """Vela's, under the names of the quantized nodes."""
        cost, known = self.result.cost, {node.name for node in quantized.nodes}
        flash: Counter[str] = Counter()
        for constant in self.result.constants:
            readers = self.integer.readers[self._tensors[constant.name]] if constant.name in self._tensors else ()
            flash[self._owner(next((x.name for x in readers), constant.first_pass), known)] += constant.bytes
        placed, transposes = {node.name for node in laid_out.nodes}, _boundary_transposes(laid_out)
        return replace(
            cost,
            layers=self.by_node(quantized),
            passes=tuple(replace(x, node=self._owner(x.node, known)) for x in cost.passes),
            peak=tuple(replace(x, node=self._owner(x.node, known)) for x in cost.peak),
            flash_by_node=dict(flash),
            transposing_cycles=sum(x.cycles for x in cost.layers if self._owner(x.node, placed) in transposes),
        )

    @cached_property
    def _tensors(self) -> dict[str, Node]:
        return {node.name: node for node in self.integer.nodes} | dict(self.integer.outputs)

    def _owner(self, tensor: str, known: Container[str]) -> str:
        if (node := self._tensors.get(tensor)) is None:
            return owner(tensor, known)
        while node.op.kind in ("CLAMP", "RESHAPE") and node.inputs[0].inputs:
            node = node.inputs[0]
        return owner(node.name, known)


def _boundary_transposes(laid_out: Graph) -> set[str]:
    """Those that turn an NCHW input into NHWC, or an output back."""
    permutes = ((x, tuple(x.op.order)) for x in laid_out.operations if isinstance(x.op, ops.Permute))
    return {
        x.name
        for x, order in permutes
        if (order == (0, 2, 3, 1) and not x.inputs[0].inputs) or (order == (0, 3, 1, 2) and x in laid_out.results)
    }


def fastest(laid_out: Graph, chip: Chip, settings: Settings, effort: str, trace: Trace | None = None) -> Candidate:
    rules = _rules(laid_out, settings)
    least, compiles = _BUDGETS[effort]
    budget = max(least, compiles * _seconds(laid_out))
    changes = _changes(laid_out, settings, rules) if budget else []
    whole, best = _Tuner(laid_out, chip, settings, trace), rules
    if changes and len(changes) * _seconds(laid_out) <= budget:
        best = whole.search(rules, changes)
    elif changes:
        short, repeats = proxy_graph(laid_out)
        shortened = len(short.operations) < len(laid_out.operations)
        if (count := int(budget / _seconds(short)) - shortened) > 0:
            best = (_Tuner(short, chip, settings, None, repeats) if shortened else whole).search(rules, changes[:count])
    for schedule in (best, rules):
        with suppress(*_REFUSALS):
            return _rescheduled(whole.run(schedule)) if effort == "thorough" else whole.run(schedule)
    return whole.run(PLAIN)


def _rules(graph: Graph, settings: Settings) -> Schedule:
    run_bytes = best_run(settings.device.chip, in_dram=settings.cached)
    # Vela neither cascades through the layers that replace a border, nor keeps their input in a cache.
    unlimited = not (settings.cached or settings.sram_limit)
    always = Schedule(columns=1, run_bytes=run_bytes, exchanges=True, borders=unlimited, elementwise=True)
    if not (settings.cached and (sram := settings.arena_cache_size)):
        return replace(always, copies=not settings.cached)  # A MAXIMUM writes to DRAM in short bursts.
    # Each piece of tokens reads the weights again. Two pay at 16 bits, where the arithmetic takes twice as long.
    most = int(_TOKENS * sram)
    inputs = [node.inputs[0] for node in graph.operations if isinstance(node.op, ops.Linear)]
    large = [x for x in inputs if x.type.bytes > most]
    halved = large and all(x.encoding.bits == 16 and x.type.bytes <= 2 * most for x in large)
    return replace(always, token_bytes=most if halved else None, staging_bytes=sram)


def _seconds(graph: Graph) -> float:
    """Roughly what Vela takes. Most of it goes into compressing weights."""
    weights = sum(node.inputs[1].type.size for node in graph.operations if isinstance(node.op, ops.Conv | ops.Linear))
    return float(0.5 + weights / 4e6 + len(graph.operations) / 100)


def _changes(graph: Graph, settings: Settings, rules: Schedule) -> list[dict[str, int | None]]:
    """Those that may alter this graph, the likeliest gains first."""
    changes: list[dict[str, int | None]] = []
    if sram := settings.arena_cache_size:
        if tile_tokens(graph, int(_TOKENS * sram)) is not graph:
            changes.append({"token_bytes": None if rules.token_bytes else int(_TOKENS * sram)})
        if tile_heads(graph, sram // 8) is not graph:
            changes.append({"head_bytes": sram // 8})
    layers = [node for node in graph.operations if isinstance(node.op, ops.Conv | ops.Linear)]
    if layers and settings.cached and sram:
        changes += [{"staging_bytes": sram * 3 // 4}, {"staging_bytes": None}]
    if any(node.inputs[0].shape[-1] <= FEW_CHANNELS for node in layers):
        changes += [{"columns": 4}, {"columns": 0}]
    if not settings.device.chip.u55_backend and join_pixels(graph) is not graph:
        changes.append({"pixels": True})
    if fold_borders(graph) is not graph:
        changes.append({"borders": not rules.borders})
    return changes


class _Tuner:
    """One graph's candidates. Schedules that give the same file share a run of Vela."""

    def __init__(
        self, graph: Graph, chip: Chip, settings: Settings, trace: Trace | None, repeats: Mapping[str, int] = {}
    ) -> None:
        self._graph, self._chip, self._settings, self._trace, self._repeats = graph, chip, settings, trace, repeats
        self._files: dict[Schedule, tuple[Graph, bytes]] = {}
        self._results: dict[bytes, VelaResult | ToolError | TooLargeError] = {}

    def run(self, schedule: Schedule, persist: bool = True) -> Candidate:
        """Unless `persist`, a file that overflows the SRAM is dropped at once: Vela is slowest when it fails."""
        if schedule not in self._files:
            integer = lower_scheduled(self._graph, self._chip, schedule, self._trace)
            self._files[schedule] = integer, serialize(integer)
        integer, tosa = self._files[schedule]
        if tosa not in self._results:
            try:
                self._results[tosa] = run_vela(tosa, self._settings, persist)
            except _REFUSALS as refusal:
                if not persist:
                    raise
                self._results[tosa] = refusal
        if isinstance(result := self._results[tosa], Exception):
            raise result
        return Candidate(schedule, integer, tosa, result)

    def search(self, start: Schedule, changes: list[dict[str, int | None]]) -> Schedule:
        best, (fewest, sram) = start, self._figures(start)
        allowed = self._settings.sram_limit or _MORE_SRAM * sram
        for change in changes:
            schedule = replace(best, **change)  # type: ignore[arg-type]
            cycles, sram = self._figures(schedule, persist=not self._settings.cached)
            if cycles < fewest and sram <= allowed:
                best, fewest = schedule, cycles
        return best

    def _figures(self, schedule: Schedule, persist: bool = True) -> tuple[float, float]:
        """Cycles, with repeated layers counted as often as they stand in the whole, and bytes of SRAM."""
        try:
            candidate = self.run(schedule, persist)
        except _REFUSALS:
            return math.inf, math.inf
        again = sum(layer.cycles * (self._repeats.get(layer.node, 1) - 1) for layer in candidate.by_node(self._graph))
        return (candidate.result.cost.cycles or 0) + again, candidate.result.cost.sram_bytes or 0


def _rescheduled(candidate: Candidate) -> Candidate:
    """The same file under whichever of Vela's scheduling options is fastest, in no more SRAM."""
    start = candidate.result
    for feature in ("cascading", "buffering"):
        with suppress(*_REFUSALS):
            result = run_vela(candidate.tosa, replace(start.settings, disabled=(feature,)))
            fits = (result.cost.sram_bytes or 0) <= (start.settings.sram_limit or start.cost.sram_bytes or 0)
            if fits and (result.cost.cycles or 0) < (candidate.result.cost.cycles or 0):
                candidate = replace(candidate, result=result)
    return candidate
