"""The Ethos-U systems on which cycles are compared."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    target: str
    system_config: str
    memory_mode: str
    arena_cache_size: int | None = None

    @property
    def options(self) -> dict[str, str]:
        """The arguments of `requant.compile`."""
        return {"target": self.target, "system_config": self.system_config, "memory_mode": self.memory_mode}

    @property
    def arena_flags(self) -> list[str]:
        return [f"--arena-cache-size={self.arena_cache_size}"] if self.arena_cache_size else []


U55 = Chip("U55", "ethos-u55-128", "Ethos_U55_High_End_Embedded", "Shared_Sram")
U85_TINY = Chip("U85", "ethos-u85-256", "Ethos_U85_SYS_DRAM_Mid", "Shared_Sram")
# Vela can overshoot the mode's own 384 KiB, so the arena is 8 KiB smaller.
U85 = Chip("U85", "ethos-u85-256", "Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB", 385_024)
