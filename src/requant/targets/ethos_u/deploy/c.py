"""model.h and model.c: the program for bare metal, calling Arm's core driver."""

from __future__ import annotations

import re
import string
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from requant.errors import Error
from requant.manifest import GraphFile, Manifest
from requant.numerics.encoding import Array
from requant.targets.ethos_u.deploy.arena import Layout, lay_out, warn_of_sram
from requant.targets.ethos_u.deploy.c_state import StateMemory
from requant.targets.ethos_u.deploy.c_statements import TYPES, float_literal, statements
from requant.targets.ethos_u.deploy.expected import Expected, simulate
from requant.targets.ethos_u.deploy.host import read_host
from requant.targets.ethos_u.deploy.image import Entry, Image, as_callback
from requant.targets.ethos_u.deploy.steps import NoKernelError, Operation, Steps, Tensor
from requant.targets.ethos_u.deploy.weight_pool import WeightPool
from requant.targets.ethos_u.vela import CACHE_LINE, whole_lines
from requant.targets.ethos_u.vela_settings import Ini, Settings

# Headers that the C files include, which one of the same name would hide, and the driver's own prefix.
_TAKEN = ("math", "stddef", "stdint", "stdbool", "string", "ethosu", "ethosu_driver", "ethosu_types")
_PLAIN = frozenset((string.ascii_letters + string.digits + "_.-[] ").encode())
_BYTES_PER_LINE = 24
_MOST_AXES = 6  # Of a tensor that the header describes.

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


class _Pool:
    """Constants end to end, each once."""

    def __init__(self, alignment: int) -> None:
        self.data, self._alignment = bytearray(), alignment
        self._offsets: dict[bytes, int] = {}

    def offset(self, data: bytes) -> int:
        if data not in self._offsets:
            self.data += bytes(-len(self.data) % self._alignment)
            self._offsets[data] = len(self.data)
            self.data += data
        return self._offsets[data]


@dataclass(frozen=True)
class _Function:
    """What the templates need of one entry."""

    prefix: str
    entry: Entry
    layout: Layout
    sides: Mapping[str, list[Tensor]]  # What the caller fills and reads.
    frames: list[Tensor]  # The new frames of the delay lines.
    feedback: Mapping[str, tuple[int, list[int]]]  # For an input: the output that feeds it, and its starting values.
    callbacks: Mapping[str, Operation]
    body: list[str]
    # In the order in which the self-test takes them: each callback's inputs and outputs, then the outputs.
    stored: bytes
    stored_state: bytes  # Then the new frames, and the other buffers.


class _Source:
    """The constants and state that all entries share."""

    def __init__(self, image: Image, expected: Mapping[str | None, Expected], name: str) -> None:
        self.name = name
        self.commands, self.weights, self.tables = _Pool(CACHE_LINE), WeightPool(), _Pool(8)
        # Only entries have weights in common.
        samples = {file: x for each in expected.values() if len(expected) > 1 for file, (x, _) in each.graphs.items()}
        self.streams = {file: self.weights.add(x, samples.get(file)) for file, x in image.streams.items()}
        self.state = StateMemory(x for entry in image.entries.values() for x in entry.buffers)

    def function(self, prefix: str, entry: Entry, expected: Expected) -> _Function:
        layout, hidden = lay_out(entry), {x for buffer in entry.buffers for x in (buffer.input, buffer.output)}
        inputs, outputs = ([x for x in side if x not in hidden] for side in (entry.inputs, entry.outputs))
        callbacks = {
            f"{prefix}_host_{index}": x for index, x in enumerate(x for x in layout.operations if x.kind == "Callback")
        }
        for x in (*inputs, *outputs, *(x for call in callbacks.values() for x in (*call.inputs, *call.outputs))):
            if x.dtype.name not in TYPES or len(x.shape) > _MOST_AXES:
                raise Error(
                    f"The format 'c' cannot hold {x.name}, which is {x.dtype}{list(x.shape)}. "
                    f"Give it at most {_MOST_AXES} axes, and one of the types {', '.join(TYPES)}."
                )
        passed = (side for x in callbacks.values() for side in expected.graphs[x.attributes["graph"].file])
        stored = [
            *(array for side in passed for array in side.values()),
            *(expected.outputs[x.name] for x in outputs),
        ]
        frames = [x.output for x in entry.buffers if x.output and x.line]
        plain = {x.name: expected.outputs[x.output.name] for x in entry.buffers if x.output and not x.line}
        state = _join([*(expected.outputs[x.name] for x in frames), *(self.state.plain | plain).values()])
        feedback = {
            x.input.name: (outputs.index(x.output), np.unique(x.initial).tolist())
            for x in entry.feedback
            if x.input and x.output
        }
        body = [
            *self.state.loads(entry.buffers, layout),
            *(line for operation in layout.operations for line in self._lines(operation, layout, callbacks)),
            *self.state.stores(entry.buffers, layout),
        ]
        sides = {"input": inputs, "output": outputs}
        return _Function(prefix, entry, layout, sides, frames, feedback, callbacks, body, _join(stored), state)

    def _lines(self, operation: Operation, layout: Layout, callbacks: Mapping[str, Operation]) -> list[str]:
        name, upper = self.name, self.name.upper()

        def address(x: Tensor) -> str:
            return (
                f"arena + {layout.offset(x)}u"
                if x.data is None
                else f"tables + {self.tables.offset(x.data.tobytes())}u"
            )

        if operation.kind == "Stream":
            placed = self.streams[operation.attributes["graph"].file]
            commands = f"{name}_commands + {self.commands.offset(placed.commands)}u, {len(placed.commands)}"
            weights = f"{name}_weights + {placed.offset}u, {placed.size}u"
            call = f"run_stream(driver, memory, {commands}, {weights})"
        elif operation.kind == "Callback":
            (function,) = (key for key, value in callbacks.items() if value is operation)
            call = f"run_callback({function}, memory, {function}_inputs, {function}_outputs, stored)"
        else:
            return statements(operation, address, f"{upper}_BAD_INPUT")
        file = operation.attributes["graph"].file
        return [f"status = {call}; /* {file} */", f"if (status != {upper}_OK) {{", "    return status;", "}"]


def _host_part(steps: Steps, graph: GraphFile, files: Mapping[str, bytes], inputs: Sequence[Tensor]) -> list[Tensor]:
    """As C if every operator in it can be, and otherwise as a callback."""
    own = Steps()
    with suppress(NoKernelError):
        outputs = read_host(own, graph, files, inputs)
        if all(x.dtype.name in TYPES for step in own.operations for x in (*step.inputs, *step.outputs)):
            steps.operations += own.operations
            return outputs
    return as_callback(steps, graph, files, inputs)


def write(manifest: Manifest, files: Mapping[str, bytes], name: str) -> dict[str, bytes]:
    check_name(name)
    image, simulated = Image.of(manifest, files, _host_part), Image.of(manifest, files, as_callback)
    expected = {key: simulate(entry, files) for key, entry in simulated.entries.items()}
    source = _Source(image, expected, name)
    functions = [
        source.function(name if key is None else f"{name}_{key}", entry, expected[key])
        for key, entry in image.entries.items()
    ]
    arena_size = max(function.layout.size for function in functions)
    warn_of_sram(f"{name}.c", manifest, image, arena_size + source.state.size)
    values = {
        "name": name,
        "NAME": name.upper(),
        "image": image,
        "driver": driver_settings(image.settings),
        "types": TYPES,
        "source": source,
        "functions": functions,
        "stored_inputs": _join(each.entry.first_call[x] for each in functions for x in each.sides["input"]),
        "arena_size": arena_size,
        "state": source.state,
    }
    templates = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"c_bytes": _bytes, "c_string": _string, "c_float": float_literal, "whole_lines": whole_lines}
    return {f"{name}.{end}": templates.get_template(f"model.{end}.jinja").render(values).encode() for end in "hc"}


def driver_settings(settings: Settings) -> dict[str, int]:
    """The macros that Arm's core driver must be built with, for the memory mode that Vela compiled for."""
    keys = Ini(text=settings.config).section("Memory_Mode", settings.memory_mode, "memory_mode")
    return {macro: _VALUES[keys.get(area, "Axi0")] for macro, area in _AREAS.items()}


def _join(arrays: Iterable[Array]) -> bytes:
    return b"".join(array.tobytes() for array in arrays)


def _bytes(data: bytes) -> str:
    """An initializer's lines. C has no empty array, so no bytes become one."""
    data, literals = data or b"\0", [f"{byte}," for byte in range(256)]
    lines = (data[start : start + _BYTES_PER_LINE] for start in range(0, len(data), _BYTES_PER_LINE))
    return "\n".join("    " + "".join(map(literals.__getitem__, line)) for line in lines)


def _string(text: str) -> str:
    """Names appear nowhere but in literals. An octal escape ends after three digits, whatever follows."""
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text.encode()) + '"'
