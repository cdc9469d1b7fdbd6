"""Compile a TOSA file with Arm's Vela, in a process of its own: it prints freely, and some graphs crash it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import numpy as np

from requant.errors import TooLargeError, ToolError
from requant.ir import Type
from requant.targets.base import Cost, LiveTensor
from requant.targets.ethos_u import vela_process
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.ethos_u.vela_database import ALLOCATION, Constant, Database
from requant.targets.ethos_u.vela_settings import MARGIN, Settings
from requant.targets.tosa.deserialize import boundary, operator_results

# How often a smaller arena is tried before Vela is asked for its smallest schedule.
_ARENA_RETRIES = 5
# In dedicated SRAM an overshoot is Vela's own error; in shared SRAM it passes without a word.
_OVERFLOW = re.compile(r"Failed to allocate tensors. Memory used (\d+)")
CACHE_LINE = 32  # The driver cleans and invalidates whole lines, so an arena is a multiple of this.
_LOG_LINES = 30
_FRAMES = ("Traceback (", '  File "', "    ")
_LOG = "printed.txt"


class SramError(TooLargeError):
    """`peak` has the TOSA tensors at the peak of the smallest schedule that was found."""

    peak: tuple[LiveTensor, ...] = ()


@dataclass(frozen=True)
class VelaResult:
    npz: bytes = field(repr=False)  # Vela's arrays, and `input_name` and `output_name` in the order of the others.
    cost: Cost
    settings: Settings  # Those really used.
    origins: Mapping[int, str] = field(repr=False)  # By its offset in the stream, the TOSA tensor of each operation.
    constants: tuple[Constant, ...] = field(default=(), repr=False)

    @property
    def tools(self) -> dict[str, Any]:
        """For the manifest: enough to run Vela again to the same effect."""
        used = self.settings
        return {
            "vela": version("ethos-u-vela"),
            "accelerator_config": used.device.name,
            "system_config": used.system_config,
            "memory_mode": used.memory_mode,
            "arena_cache_size": used.arena_cache_size,
            "optimise": used.optimise,
            "tensor_allocator": used.tensor_allocator,
            "disabled": list(used.disabled),
            "vela_config": used.config,
        }


def settings_of(tools: Mapping[str, Any]) -> Settings:
    """The inverse of `VelaResult.tools`."""
    same = ("system_config", "memory_mode", "arena_cache_size", "optimise", "tensor_allocator")
    return Settings(
        DEVICES[tools["accelerator_config"]],
        config=tools["vela_config"],
        disabled=tuple(tools["disabled"]),
        **{name: tools[name] for name in same},
    )


def whole_lines(size: int) -> int:
    """The driver invalidates whole regions in the data cache, so a region must share no line with its neighbour."""
    return size + -size % CACHE_LINE


def run_vela(tosa: bytes, settings: Settings, persist: bool = True) -> VelaResult:
    """Vela treats its arena size as an aim, and may overshoot it. So aim lower until the program fits."""
    limit = settings.sram_limit
    if limit is None:
        return _compile(tosa, settings)
    arena = min(limit - (0 if settings.cached else settings.state_bytes), settings.arena_cache_size or limit)
    parts = ""
    reached: list[int] = []
    peaks: dict[int, tuple[LiveTensor, ...]] = {}
    for attempt in count():
        last = attempt > _ARENA_RETRIES or arena <= 0
        aim = replace(settings, arena_cache_size=arena)
        if last:
            aim = replace(settings, arena_cache_size=0, optimise="Size")
        try:
            result = _compile(tosa, aim)
        except ToolError as error:
            if last or not (overflow := _OVERFLOW.search(str(error))):
                raise
            reached.append(int(overflow[1]))
        else:
            reached.append(result.cost.sram_bytes or 0)
            if reached[-1] <= limit:
                return result
            peaks[reached[-1]] = result.cost.peak
            fixed = {"state": 0 if settings.cached else settings.state_bytes, "weights": result.cost.resident_bytes}
            parts = "".join(f", {size:,} of them for its {what}" for what, size in fixed.items() if size)
            last |= sum(fixed.values()) > limit
        if last or not persist:
            break
        # The step doubles each time.
        arena -= max(reached[-1] - limit, limit // MARGIN, 1) << attempt
    least = min((size for size in reached if size > limit), default=limit + 1)
    refusal = SramError(
        f"The program needs {least:,} bytes of SRAM at least{parts}, and max_sram or the memory mode "
        f"{settings.memory_mode} allows {limit:,}. Allow more, use smaller inputs or 8-bit activations, or choose a "
        "memory mode that keeps less in SRAM."
    )
    refusal.peak = peaks.get(least, ())
    raise refusal


def _compile(tosa: bytes, settings: Settings) -> VelaResult:
    inputs, outputs = boundary(tosa)
    with _vela(tosa, settings, "--output-format=raw", "--enable-debug-db", "--verbose-allocation") as folder:
        with np.load(folder / "model_vela.npz") as file:
            arrays = {key: file[key] for key in file if not key.endswith("_quantization")}  # Those are pickles.
        database = Database((folder / "model_debug.xml").read_text(encoding="utf-8"), operator_results(tosa), inputs)
        constants = database.constants((folder / _LOG).read_text(encoding="utf-8"))
        cost = _cost(folder, settings, arrays, database)
    for side, tensors in (("input", inputs), ("output", outputs)):
        _check_boundary(side, tensors, arrays)
        arrays[f"{side}_name"] = np.array(list(tensors), np.str_)
    npz = io.BytesIO()
    np.savez(npz, **arrays)
    return VelaResult(npz.getvalue(), cost, settings, database.origins(), constants)


def _check_boundary(side: str, tensors: Mapping[str, Type], arrays: Mapping[str, Any]) -> None:
    """Vela lists tensors in the file's order without their names, and leaves out any that it optimized away."""
    sizes = [int(np.prod(shape)) for shape in arrays[f"{side}_shape"]]
    found = list(zip(sizes, arrays[f"{side}_elem_size"].tolist(), strict=True))
    wanted = [(type.size, type.dtype.numpy.itemsize) for type in tensors.values()]
    if found != wanted:
        raise ToolError(
            f"Vela's program does not have the {side}s {', '.join(tensors)}: as (elements, bytes each) they are "
            f"{wanted}, and it has {found}. This is a bug in requant or Vela; target='tosa' stops before Vela."
        )


@contextmanager
def _scratch() -> Iterator[Path]:
    try:
        with TemporaryDirectory(prefix="requant-") as folder:
            yield Path(folder)
    except OSError as error:
        raise ToolError(
            f"Cannot run Vela in {gettempdir()}: {error.strerror}. Set TMPDIR to a folder with more room."
        ) from error


@contextmanager
def _vela(tosa: bytes, settings: Settings, *flags: str) -> Iterator[Path]:
    """The folder that Vela wrote to, with what it printed."""
    with _scratch() as folder:
        (folder / "model.tosa").write_bytes(tosa)
        if settings.config is not None:
            (folder / "own.ini").write_text(settings.config, encoding="utf-8")
        arguments = [
            str(folder / "model.tosa"),
            f"--output-dir={folder}",
            f"--config={'Arm/vela.ini' if settings.config is None else folder / 'own.ini'}",
            f"--accelerator-config={settings.device.name}",
            f"--system-config={settings.system_config}",
            f"--memory-mode={settings.memory_mode}",
            f"--optimise={settings.optimise}",
            f"--tensor-allocator={settings.tensor_allocator}",
            *([] if settings.arena_cache_size is None else [f"--arena-cache-size={settings.arena_cache_size}"]),
            *(f"--disable-{feature}" for feature in settings.disabled),
            *flags,
        ]
        status, log = vela_process.run(arguments, folder)
        if status:
            # The frames of Vela's own traceback tell the user nothing.
            lines = ALLOCATION.sub("", log).splitlines()
            lines = [line for line in lines if line.strip() and not line.startswith(_FRAMES)]
            how = f"crashed (signal {-status})" if status < 0 else "failed"
            raise ToolError(f"Vela {how} for {settings.device.name}. Its log ends:\n" + "\n".join(lines[-_LOG_LINES:]))
        (folder / _LOG).write_text(log, encoding="utf-8")
        yield folder


def _cost(folder: Path, settings: Settings, arrays: Mapping[str, Any], database: Database) -> Cost:
    (file,) = folder.glob("model_summary_*.csv")
    (summary,) = csv.DictReader(filter(None, file.read_text(encoding="utf-8").splitlines()))
    sram, arena = round(1024 * float(summary["sram_memory_used"])), int(arrays["scratch_size"])
    flash = arrays["weight_data"].nbytes + arrays["cmd_data"].nbytes
    in_dram = summary["feature_map_storage_area"] == "DRAM"
    resident = flash if settings.weights_in_sram else 0
    weights_area = re.sub("[ -]", "_", summary["weights_storage_area"].lower())
    # Vela's memories run at a share of the NPU's clock, so another clock changes no cycle.
    cycles, own_hertz = int(float(summary["cycles_total"])), float(summary["core_clock"])
    hertz = 1e6 * settings.clock_mhz if settings.clock_mhz else own_hertz
    return Cost(
        cycles=cycles,
        milliseconds=1000 * cycles / hertz,
        sram_bytes=whole_lines(sram) + resident + (0 if in_dram else settings.state_bytes),
        resident_bytes=resident,
        dram_bytes=whole_lines(arena) + settings.state_bytes if in_dram else 0,
        flash_bytes=flash,
        macs_per_cycle=settings.device.macs,
        layers=database.layers(),
        passes=database.passes(),
        peak=database.peak(),
        figures={
            **{name: int(float(summary[name])) for name in ("passes_before_fusing", "passes_after_fusing", "nn_macs")},
            "weight_bytes_per_second": round(2**30 * float(summary[f"{weights_area}_bandwidth"]) * hertz / own_hertz),
        },
    )
