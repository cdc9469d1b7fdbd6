"""What Vela is asked for: the chip, its memories, and how to schedule."""

from __future__ import annotations

import configparser
import io
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Literal

from requant.errors import Error
from requant.ir import Graph
from requant.ops import Conv, Linear
from requant.options import Options
from requant.targets.ethos_u.devices import Device

Feature = Literal["buffering", "cascading", "chaining", "fwd", "ifm-reuse"]

# Vela fills a dedicated SRAM to the brim, and fails if its tensors then do not pack. A second run of a large network
# takes seconds, so the first leaves one part in this many free: 8 KiB of 384.
MARGIN = 48

DEDICATED_SRAM = 384 * 1024  # Where neither the memory mode nor max_sram gives its size. Arm's examples have this.

ROWS_AT_ONCE = 32  # A layer with no more rows than this reads its weights only once.
_MANY_WEIGHTS = 1 << 24

_MEMORIES = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
_TRAITS = ("clock_scale", "ports_used", "burst_length", "read_latency", "write_latency", "max_reads", "max_writes")
# Each key of Vela's, with the words that it takes if it takes no number.
_KEYS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("inherit", "core_clock", "arena_cache_size"), ()),
    **{f"{memory}_{trait}": () for memory in _MEMORIES for trait in _TRAITS},
    **dict.fromkeys(("axi0_port", "axi1_port"), _MEMORIES),
    **dict.fromkeys(("const_mem_area", "arena_mem_area", "cache_mem_area"), ("Axi0", "Axi1")),
}


@dataclass(frozen=True)
class Settings:
    device: Device
    system_config: str
    memory_mode: str
    config: str | None = field(default=None, repr=False)  # The text of the user's own file, in place of Arm's.
    sram_limit: int | None = None  # The lesser of max_sram and the memory mode's own size.
    cached: bool = field(default=False, compare=False, kw_only=True)  # The SRAM only caches DRAM.
    weights_in_sram: bool = field(default=False, compare=False, kw_only=True)  # With the commands.
    state_bytes: int = field(default=0, compare=False, kw_only=True)  # Kept between calls, beside the arena.
    clock_mhz: float | None = field(default=None, compare=False, kw_only=True)  # In place of the system's own.

    # These change the schedule, and never the results.
    arena_cache_size: int | None = None  # The SRAM that Vela aims for. By default, the limit.
    optimise: Literal["Performance", "Size"] = "Performance"
    tensor_allocator: Literal["HillClimb", "LinearAlloc"] = "HillClimb"
    disabled: tuple[Feature, ...] = ()

    @classmethod
    def of(cls, device: Device, options: Options) -> Settings:
        """Refuses names that the configuration file lacks, and memories that cannot hold what they are given."""
        ini = Ini(options.vela_config)
        system_config = options.system_config or device.system_config
        memory_mode = options.memory_mode or device.memory_mode
        system = ini.section("System_Config", system_config, "system_config")
        memory = ini.section("Memory_Mode", memory_mode, "memory_mode")
        constants, arena, cache = (
            system.get(f"{memory.get(f'{use}_mem_area', 'Axi0').lower()}_port") for use in ("const", "arena", "cache")
        )
        if arena not in (None, "Sram", "Dram") or cache not in (None, "Sram"):
            raise Error(
                f"memory_mode={memory_mode!r} on system_config={system_config!r} puts working memory in {arena} and "
                f"its cache in {cache}. They need Sram or Dram, and Sram: try memory_mode='Shared_Sram'."
            )
        size = memory.get("arena_cache_size", "0")
        if not size.isdecimal():
            raise Error(f"In {ini.name}, arena_cache_size is {size!r}. Give it as a whole number of bytes.")
        config, cached = ini.text() if options.vela_config else None, arena == "Dram"
        limit = min(filter(None, (int(size), options.max_sram)), default=DEDICATED_SRAM if cached else None)
        aim = limit - limit // MARGIN if limit and cached else limit
        settings = cls(device, system_config, memory_mode, config, limit, aim, cached=cached)
        return replace(settings, weights_in_sram=constants == "Sram", clock_mhz=options.clock_mhz)

    def suited_to(self, graph: Graph) -> Settings:
        """Large layers that read their weights once gain nothing from buffers, for which Vela compresses them twice."""
        layers = [node for node in graph.operations if isinstance(node.op, Conv | Linear)]
        once = all(node.type.size <= ROWS_AT_ONCE * node.inputs[1].shape[0] for node in layers)
        many = sum(node.inputs[1].type.size for node in layers) > _MANY_WEIGHTS
        return replace(self, disabled=("buffering",)) if self.cached and once and many else self


class Ini:
    """A configuration of Vela's: the `text` that a manifest holds, or else the file at `path`, or else Arm's."""

    def __init__(self, path: Path | None = None, text: str | None = None) -> None:
        shipped = files("ethosu") / "config_files"
        # As for Vela, a path such as Arm/vela.ini names a file that it ships.
        file = path if path and path.exists() else shipped / str(path or "Arm/vela.ini")
        self.name = "the manifest's vela_config" if text else str(path or "Vela's Arm/vela.ini")
        self._parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
        self._parser.optionxform = str  # type: ignore[assignment, method-assign]
        try:
            self._parser.read_string(text or file.read_text(encoding="utf-8-sig"), self.name)
        except (OSError, UnicodeError, configparser.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else " ".join(str(error).split())
            raise Error(f"vela_config={self.name!r} cannot be read: {cause}. Give a UTF-8 .ini file.") from None

    def section(self, kind: str, name: str, option: str) -> dict[str, str]:
        """Its keys, with those that it inherits."""
        names = [section.removeprefix(f"{kind}.") for section in self._parser if section.startswith(f"{kind}.")]
        if name not in names:
            nearest = ", ".join(get_close_matches(name, names, n=3, cutoff=0))
            way_out = (
                f"Set {option} to one that is; the nearest: {nearest}." if names else f"Add [{kind}.{name}] to it."
            )
            raise Error(f"{option}={name!r} is not in {self.name}. {way_out}")
        keys: dict[str, str] = {}
        chain = [f"{kind}.{name}"]
        while True:
            self._check_spelling(chain[-1])
            keys = {**self._parser[chain[-1]], **keys}
            if (parent := self._parser[chain[-1]].get("inherit")) is None:
                return keys
            if parent in chain or parent not in self._parser:
                why = "which inherits from it" if parent in chain else "which the file lacks"
                raise Error(f"In {self.name}, [{chain[-1]}] inherits from [{parent}], {why}. Correct that line.")
            chain.append(parent)

    def _check_spelling(self, section: str) -> None:
        """Vela passes over a misspelt key without a word. One that is like none of its own is the user's business."""
        known = {key.lower(): key for key in _KEYS}
        for key, value in self._parser[section].items():
            if key not in _KEYS and (near := get_close_matches(key.lower(), known, n=1, cutoff=0.8)):
                raise Error(f"In {self.name}, [{section}] has {key}, which Vela ignores. Spell it {known[near[0]]}.")
            if (words := _KEYS.get(key)) and value not in words:
                raise Error(f"In {self.name}, [{section}] has {key}={value}. Spell it as one of {', '.join(words)}.")

    def text(self) -> str:
        """As both of Vela's parsers read it alike: no byte-order mark, comments or spaces."""
        text = io.StringIO()
        self._parser.write(text, space_around_delimiters=False)
        return text.getvalue()
