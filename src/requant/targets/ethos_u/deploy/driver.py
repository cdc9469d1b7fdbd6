"""The settings that Arm's core driver must be built with, for the memory mode that Vela compiled for."""

from __future__ import annotations

import configparser
from importlib.resources import files

from requant.targets.ethos_u.vela import Settings

# The driver's values 0 and 1 choose the SRAM port, and 2 and 3 the external one.
_VALUES = {"Axi0": 0, "Axi1": 3}
_AREAS = {
    "NPU_QCONFIG": "const_mem_area",
    "NPU_REGIONCFG_0": "const_mem_area",
    "NPU_REGIONCFG_1": "arena_mem_area",
    "NPU_REGIONCFG_2": "cache_mem_area",
}


def driver_settings(settings: Settings) -> dict[str, int]:
    """By the name of the driver's macro."""
    ini = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    ini.read_string(settings.config or (files("ethosu") / "config_files/Arm/vela.ini").read_text(encoding="utf-8"))
    keys = {"inherit": f"Memory_Mode.{settings.memory_mode}"}
    while (parent := keys.pop("inherit", None)) in ini:
        keys = {**ini[str(parent)], **keys}
        ini.remove_section(str(parent))  # A loop of sections ends.
    return {macro: _VALUES[keys.get(area, "Axi0")] for macro, area in _AREAS.items()}
