"""model.h and model.c: the program for bare metal, calling Arm's core driver."""

from __future__ import annotations

import re
import string

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from requant.errors import Error
from requant.targets.ethos_u.deploy.image import Image
from requant.targets.ethos_u.vela import whole_lines
from requant.targets.ethos_u.vela_settings import Ini, Settings
from requant.targets.tosa.deserialize import deserialize
from requant.targets.tosa.simulate import Simulator

# Headers that the C files include, which one of the same name would hide, and the driver's own prefix.
_TAKEN = ("math", "stddef", "stdint", "stdbool", "string", "ethosu", "ethosu_driver", "ethosu_types")
_PLAIN = frozenset((string.ascii_letters + string.digits + "_.-[] ").encode())
_BYTES_PER_LINE = 24

# The driver's values 0 and 1 choose the SRAM port, and 2 and 3 the external one.
_VALUES = {"Axi0": 0, "Axi1": 3}
_AREAS = {
    "NPU_QCONFIG": "const_mem_area",
    "NPU_REGIONCFG_0": "const_mem_area",
    "NPU_REGIONCFG_1": "arena_mem_area",
    "NPU_REGIONCFG_2": "cache_mem_area",
}


def check_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name)):
        raise Error(
            f"name={name!r} cannot begin a C identifier. "
            "Give up to 64 ASCII letters, digits and underscores, with a letter first."
        )
    if name.lower() in _TAKEN:
        raise Error(f"name={name!r} would clash with the C library or the Ethos-U driver. Choose another.")


def write(image: Image, name: str) -> dict[str, bytes]:
    check_name(name)
    sample = image.first_call
    expected = Simulator(deserialize(image.tosa))({key: array[None] for key, array in sample.items()})
    hidden_inputs, hidden_outputs = {each.input for each in image.buffers}, {each.output for each in image.buffers}
    inputs = [tensor for tensor in image.inputs if tensor not in hidden_inputs]
    outputs = [tensor for tensor in image.outputs if tensor not in hidden_outputs]
    values = {
        "name": name,
        "NAME": name.upper(),
        "image": image,
        "driver": driver_settings(image.settings),
        "feedback": {
            each.input.name: (outputs.index(each.output), np.unique(each.initial).astype(int).tolist())
            for each in image.feedback
        },
        "sides": {"input": inputs, "output": outputs},
        "initial_state": b"".join(each.initial.tobytes() for each in image.buffers),
        "test_inputs": b"".join(sample[tensor.name].astype(tensor.dtype).tobytes() for tensor in inputs),
        "test_outputs": b"".join(expected[tensor.name].tobytes() for tensor in outputs),
        "test_state": b"".join(expected[each.output.name].tobytes() for each in image.buffers),
    }
    templates = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"c_bytes": _bytes, "c_string": _string, "c_scale": _scale, "whole_lines": whole_lines}
    return {f"{name}.{end}": templates.get_template(f"model.{end}.jinja").render(values).encode() for end in "hc"}


def driver_settings(settings: Settings) -> dict[str, int]:
    """The macros that Arm's core driver must be built with, for the memory mode that Vela compiled for."""
    keys = Ini(text=settings.config).section("Memory_Mode", settings.memory_mode, "memory_mode")
    return {macro: _VALUES[keys.get(area, "Axi0")] for macro, area in _AREAS.items()}


def _bytes(data: bytes) -> str:
    """An initializer's lines. C has no empty array, so no bytes become one."""
    data, literals = data or b"\0", [f"{byte}," for byte in range(256)]
    lines = (data[start : start + _BYTES_PER_LINE] for start in range(0, len(data), _BYTES_PER_LINE))
    return "\n".join("    " + "".join(map(literals.__getitem__, line)) for line in lines)


def _string(text: str) -> str:
    """Names appear nowhere but in literals. An octal escape ends after three digits, whatever follows."""
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text.encode()) + '"'


def _scale(scale: float | None) -> str:
    """Nine digits name a float32 exactly."""
    return f"{np.float32(1 if scale is None else scale):.8e}f"
