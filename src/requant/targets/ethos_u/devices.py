"""Every Ethos-U configuration, with the Vela settings that it gets by default."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from requant.targets.tosa.chip import Chip

Family = Literal["u55", "u65", "u85"]

_ONLY_U85 = "gathers", "divides", "wide_matmul", "wide_extremes", "wide_reverse", "bilinear_resize", "long_strides"


@dataclass(frozen=True)
class Device:
    family: Family
    macs: int  # Multiply-accumulates per cycle.
    system_config: str
    memory_mode: str

    @property
    def name(self) -> str:
        """The target's name, which is also Vela's."""
        return f"ethos-{self.family}-{self.macs}"

    @property
    def chip(self) -> Chip:
        chip = Chip(f"Ethos-{self.family.upper()}", self.macs, long_stride_cycles=500, long_dilations=False)
        lacking: dict[str, Any] = dict.fromkeys(_ONLY_U85, False)
        return chip if self.family == "u85" else replace(chip, u55_backend=True, **lacking)


_ALL = (
    *(Device("u55", macs, "Ethos_U55_High_End_Embedded", "Shared_Sram") for macs in (32, 64, 128, 256)),
    *(Device("u65", macs, "Ethos_U65_High_End", "Dedicated_Sram_384KB") for macs in (256, 512)),
    *(Device("u85", macs, "Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB") for macs in (128, 256, 512, 1024, 2048)),
)
DEVICES = {device.name: device for device in _ALL}
