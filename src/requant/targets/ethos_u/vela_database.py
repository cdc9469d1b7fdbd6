"""What Vela records of its schedule: where each pass comes from, what it waits for, and what lies in memory."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from requant.targets.base import LayerCost, Limit, LiveTensor, Pass

_MEMORIES: dict[str, Limit] = {"Sram": "SRAM", "Dram": "DRAM", "OnChipFlash": "flash", "OffChipFlash": "flash"}
# A transpose counts in none of them, and goes through the first.
_UNITS: dict[str, Limit] = {"ao_cycles": "output unit", "mac_cycles": "MACs", "wd_cycles": "weight decoder"}
# A line of --verbose-allocation: the first time step, the address, the size and the name.
ALLOCATION = re.compile(r"^ *(\d+) - +\d+: +(0x\w+) - +0x\w+: +(\d+): +\d+: \w+ *: (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Constant:
    """Encoded weights with their scales, a table, or another operand in flash."""

    name: str  # A TOSA tensor's, unless Vela made it.
    first_pass: str  # Of those that run when it is first read. A cascade has several.
    bytes: int


@dataclass(frozen=True)
class _Buffer:
    first: int  # Time steps. A pass has two, and the passes of a cascade share theirs.
    last: int
    tensor: LiveTensor


class Database:
    """Each pass is named by the TOSA tensor of the operator that it starts with, or that Vela split it from.

    The per-layer file would be simpler to read, but Vela's own tensors are only numbers there.
    """

    def __init__(self, text: str, tensors: list[str], inputs: Iterable[str]) -> None:
        """`tensors` has the result of each TOSA operator."""
        self._text, self._known = text, {*tensors, *inputs}
        self._sources = {x["id"]: tensors[key] for x in self._table("source") if (key := int(x["ext_key"])) >= 0}
        self._rows = [(self._sources.get(row["source_id"], row["name"]), row) for row in self._table("perf")]

    def origins(self) -> dict[int, str]:
        """By its offset in the stream, the TOSA tensor of each operation."""
        optimised = {row["id"]: self._sources.get(row["source_id"]) for row in self._table("optimised")}
        return {
            int(row["offset"]): name for row in self._table("queue") if (name := optimised.get(row["optimised_id"]))
        }

    def layers(self) -> tuple[LayerCost, ...]:
        cycles, macs = Counter[str](), Counter[str]()
        for name, row in self._rows:
            cycles[name] += int(row["op_cycles"])
            macs[name] += int(row["mac_count"])
        return tuple(LayerCost(name, cycles[name], macs[name]) for name in cycles if cycles[name])

    def passes(self) -> tuple[Pass, ...]:
        sram, dram = (_live_bytes(self._buffers(memory)) for memory in ("Sram", "Dram"))
        main, decoder = self._numbers("perf_debug_main"), self._numbers("perf_debug_wd")
        passes = []
        for name, row in self._rows:
            if cycles := int(row["op_cycles"]):
                limit = _limit(row, main.get(row["id"], {}) | decoder.get(row["id"], {}))
                steps = slice(time := self._times[row["id"]], time + 2)
                passes.append(Pass(name, cycles, limit, max(sram[steps], default=0), max(dram[steps], default=0)))
        return tuple(passes)

    def peak(self) -> tuple[LiveTensor, ...]:
        """What lies in SRAM when that is fullest."""
        buffers = self._buffers("Sram")
        live = _live_bytes(buffers)
        time = live.index(max(live))
        return tuple(x.tensor for x in buffers if x.first <= time <= x.last)

    def constants(self, log: str) -> tuple[Constant, ...]:
        """The database lacks them, so they come from what --verbose-allocation prints. Equal ones share an address."""
        lines = ALLOCATION.findall(log.partition("Tensor Allocation for read-only NPU tensors")[2])
        places = {
            at: Constant(name, self._first_at.get(int(time), name), int(size))
            for time, at, size, name in reversed(lines)
        }
        return tuple(reversed(places.values()))

    @cached_property
    def _times(self) -> dict[str, int]:
        return {key: int(row["time_index"]) for key, row in self._numbers("perf_debug").items()}

    @cached_property
    def _first_at(self) -> dict[int, str]:
        return {self._times[row["id"]]: name for name, row in reversed(self._rows)}

    def _buffers(self, memory: str) -> list[_Buffer]:
        """A result that overwrites its operand is listed with it, over the same addresses and time."""
        buffers: dict[tuple[str, int, int], _Buffer] = {}
        for row in (row for row in self._table("tensors") if row["memory"] == memory):
            first, last, usage = int(row["start_time"]), int(row["end_time"]), row["usage"]
            if (name := row["name"]) not in self._known:  # Vela made it, for the pass that writes it.
                name = "" if name.startswith("WB_") else self._first_at.get(first - first % 2, name)
            tensor = LiveTensor(name, int(row["size"], 16), rolling=usage == "OpCascade")
            buffers.setdefault((row["start_address"], first, last), _Buffer(first, last, tensor))
        return list(buffers.values())

    def _body(self, name: str) -> str:
        return self._text.partition(f'<table name="{name}">\n<![CDATA[\n')[2].partition("\n]]>\n</table>")[0]

    def _numbers(self, name: str) -> dict[str, dict[str, str]]:
        """A table without tensors' names, by pass."""
        return {row["id"]: row for row in csv.DictReader(self._body(name).splitlines())}

    def _table(self, name: str) -> Iterator[dict[str, str]]:
        """Vela escapes nothing, and a tensor's name may hold any character. So this is neither XML nor CSV."""
        header, *rows = re.split(r"\n(?=\d+,)", self._body(name))
        columns = header.replace('"', "").split(",")
        for row in rows:
            cells = row.split(",")
            if extra := len(cells) - len(columns):
                named = slice(columns.index("name"), columns.index("name") + extra + 1)
                cells[named] = [",".join(cells[named])]
            yield {column: cell.strip('"') for column, cell in zip(columns, cells, strict=True)}


def _limit(row: Mapping[str, str], units: Mapping[str, str]) -> Limit:
    """The NPU's units and the memories work at once, so a pass takes as long as the slowest of them."""
    accesses = {memory: int(row.get(f"{memory}_ac") or 0) for memory in _MEMORIES}
    if accesses[slowest := max(accesses, key=accesses.__getitem__)] > int(row["npu_cycles"]):
        return _MEMORIES[slowest]
    return _UNITS[max(_UNITS, key=lambda column: int(units.get(column) or 0))]


def _live_bytes(buffers: list[_Buffer]) -> list[int]:
    """At each time step."""
    changes = [0] * (max((x.last for x in buffers), default=0) + 2)
    for buffer in buffers:
        changes[buffer.first] += buffer.tensor.bytes
        changes[buffer.last + 1] -= buffer.tensor.bytes
    return list(accumulate(changes))
