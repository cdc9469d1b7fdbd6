"""What every format holds: for each entry, Vela's streams and the host parts, joined by the manifest's names."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from zipfile import BadZipFile

import numpy as np
from google.protobuf.message import DecodeError
from safetensors import SafetensorError
from safetensors.numpy import load

from requant.errors import DataError, UnsupportedError
from requant.manifest import DelayLine, GraphFile, Joined, Manifest, Port, State
from requant.numerics.encoding import Array
from requant.targets.ethos_u.deploy.host import read_host
from requant.targets.ethos_u.deploy.steps import NoKernelError, Operation, Steps, Tensor
from requant.targets.ethos_u.deploy.whole_state import frames_read, shifted
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.ethos_u.stream import StreamProgram
from requant.targets.ethos_u.stream.memory import ARENA, FAST_ARENA, WEIGHTS
from requant.targets.ethos_u.stream.program import Placement
from requant.targets.ethos_u.vela import settings_of, whole_lines
from requant.targets.ethos_u.vela_settings import Settings

# Adds a host part's operations, and gives its outputs.
HostReader = Callable[[Steps, GraphFile, Mapping[str, bytes], Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Buffer:
    """State, as one entry reads and writes it. Every entry has it in the same form."""

    name: str
    input: Tensor | None
    output: Tensor | None
    initial: Array
    line: DelayLine | None = None  # It is a ring, and its tensors are the frames that are read and the new ones.


@dataclass(frozen=True)
class Entry:
    """Inputs and outputs are in the manifest's order, then the taps, with those of `buffers` last.

    The model keeps `buffers` to itself. The caller passes the state in `feedback`. A command stream is an operation
    of the kind "Stream", whose attributes are its `graph` and its `program`.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    buffers: tuple[Buffer, ...]
    feedback: tuple[Buffer, ...]
    operations: tuple[Operation, ...]
    # The inputs of one call, with the buffers as they start.
    first_call: Mapping[Tensor, Array] = field(repr=False)
    # Of each part that interleaves: its axis, and its indices there.
    places: Mapping[str | None, tuple[int, list[int]]]


@dataclass(frozen=True)
class Image:
    settings: Settings
    entries: Mapping[str | None, Entry]  # A program that names no entries has the one entry None.
    streams: Mapping[str, StreamProgram]  # By the TOSA file's name.

    @property
    def fast_arena_size(self) -> int:
        return whole_lines(max((stream.fast_arena_size or 0 for stream in self.streams.values()), default=0))

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        files: Mapping[str, bytes],
        host: HostReader,
        steps: type[Steps] = Steps,
        *,
        rings: bool = True,
    ) -> Image:
        """With `rings` each delay line is a buffer, whoever passes its state. Without, operations shift the whole."""
        try:
            streams = {graph.file: _stream(graph, files) for graph in manifest.graphs if graph.device == "npu"}
            views, examples = manifest.views, load(files["example.safetensors"])
            # A buffer is kept as the first entry that reads it has it.
            kept = {x.input: x for view in reversed(views.values()) for x in view.state if x.name == x.input}
            entries: dict[str | None, Entry] = {}
            for name, view in views.items():
                keys = {x.name: manifest.tagged(x.name, name) for x in view.tensors if x.name}
                walk = _Walk(steps(), host, streams, files)
                example = {input: examples[key] for input, key in keys.items()}
                entries[name if manifest.entries else None] = walk.entry(view, kept, example, rings)
            # A program that runs wholly on the host has no settings of Vela's, and needs none.
            settings = settings_of(manifest.tools) if streams else _default_settings(manifest.target)
            return cls(settings, entries, streams)
        except (KeyError, ValueError, BadZipFile, SafetensorError, DecodeError) as error:
            raise DataError(f"The manifest does not match the files ({error!r}). Compile again.") from error


class _Walk:
    """Follows an entry's graphs as the runtime does, and converts a tensor where two files hold it differently."""

    def __init__(
        self, steps: Steps, host: HostReader, streams: Mapping[str, StreamProgram], files: Mapping[str, bytes]
    ) -> None:
        self._steps, self._host, self._streams, self._files = steps, host, streams, files
        self._known: dict[str | None, tuple[Port, Tensor]] = {}

    def entry(self, view: Manifest, kept: Mapping[str, State], example: Mapping[str, Array], rings: bool) -> Entry:
        delayed = [state for state in view.state if state.lines]
        in_rings, passed = (delayed, []) if rings else ([], delayed)
        lines = [(state, line) for state in in_rings for line in state.lines]
        read = {port.name for graph in view.graphs for port in graph.inputs} | {state.input for state in passed}
        given = [*view.tensors, *(kept[x.input] for x in view.buffers if x.input in kept)]
        given += [state.reader(line) for state, line in lines]
        inputs = {port.name: self._define(port, self._steps.tensor(port)) for port in given if port.name in read}
        for state in passed:
            self._take_frames(state)
        for graph in view.graphs:
            self._run(graph)
        for state in (x for x in passed if x.output is not None):
            self._shift(state)
        absent = {None, *(state.output for state in in_rings)}
        outputs = {x.name: self._output(x, x.name) for x in (*view.results, *view.taps) if x.name not in absent}
        for state in (x for x in view.buffers if x.output not in absent):
            form = kept.get(state.input) or self._known[state.output][0]
            outputs[state.output] = self._output(form, state.output)
        outputs |= {line.output: self._output(state.writer(line), line.output) for state, line in lines if line.writes}
        buffers, feedback = (
            tuple(
                Buffer(x.input, inputs.get(x.input), outputs.get(x.output), self._initial(kept[x.input]))
                for x in view.state
                if x.kind == kind and x.input in kept and x not in in_rings
            )
            for kind in ("buffer", "argument")
        )
        values = {**example, **{x.name: x.initial for x in buffers}}
        for state in in_rings:
            for index, line in enumerate(state.lines):
                start = self._initial(state).take(state.places(line))
                ends = inputs.get(line.input), outputs.get(line.output)
                buffers += (Buffer(f"{state.input}@{index}", *ends, start, line),)
                values |= {line.input: start.take(line.reads, line.axis)} if line.input else {}
        first_call = {x: values[x.name].astype(x.dtype).reshape(x.shape) for x in inputs.values()}
        operations = _needed(self._steps.operations, outputs.values())
        return Entry(
            (*inputs.values(),), (*outputs.values(),), buffers, feedback, operations, first_call, _places(view)
        )

    def _take_frames(self, state: State) -> None:
        for line in (line for line in state.lines if line.reads):
            self._define(state.reader(line), frames_read(self._steps, state, self._read(state, state.input), line))

    def _shift(self, state: State) -> None:
        new = {line: self._read(state.writer(line), line.output) for line in state.lines if line.writes}
        self._known[state.output] = state, shifted(self._steps, state, self._read(state, state.input), new)

    def _define(self, port: Port, tensor: Tensor) -> Tensor:
        self._known[port.name] = port, tensor
        return tensor

    def _read(self, port: Port, name: str | None) -> Tensor:
        source, tensor = self._known[name]
        return self._steps.between(tensor, source, port)

    def _output(self, port: Port, name: str | None) -> Tensor:
        tensor = self._read(port, name)
        return (tensor if tensor.data is None else self._steps.copy(tensor)).view(name=name)

    def _initial(self, state: State) -> Array:
        return state.start().astype(self._steps.storage(state.dtype))

    def _run(self, graph: GraphFile) -> None:
        inputs = tuple(self._read(port, port.name) for port in graph.inputs)
        if graph.device == "host":
            outputs = self._host(self._steps, graph, self._files, inputs)
        else:
            outputs = tuple(map(self._steps.tensor, graph.outputs))
            attributes = {"graph": graph, "program": self._streams[graph.file]}
            self._steps.operations.append(Operation("Stream", inputs, outputs, attributes))
        for port, tensor in zip(graph.outputs, outputs, strict=True):
            self._define(port, tensor)


def as_callback(steps: Steps, graph: GraphFile, files: Mapping[str, bytes], inputs: Sequence[Tensor]) -> list[Tensor]:
    """A host part as one operation."""
    named = (x if x.data is None else steps.copy(x) for x in inputs)
    inputs = tuple(x.view(name=port.name) for x, port in zip(named, graph.inputs, strict=True))
    outputs = tuple(map(steps.tensor, graph.outputs))
    steps.operations.append(Operation("Callback", inputs, outputs, {"graph": graph}))
    return list(outputs)


def as_operations(format: str) -> HostReader:
    """For a format that has no callbacks."""

    def read(steps: Steps, graph: GraphFile, files: Mapping[str, bytes], inputs: Sequence[Tensor]) -> list[Tensor]:
        try:
            return read_host(steps, graph, files, inputs)
        except NoKernelError as error:
            places = ", ".join(dict.fromkeys(graph.sources.values()))
            raise UnsupportedError(
                f"The format {format!r} cannot hold {error}, which the host runs in {graph.file}"
                f'{f" ({places})" if places else ""}. Use the format "c", which declares a callback for that part.'
            ) from None

    return read


def slots_of(operation: Operation) -> tuple[list[Placement], list[Placement]]:
    """Where a command stream has each of its inputs, and each of its outputs."""
    graph, program = operation.attributes["graph"], operation.attributes["program"]
    return [program.inputs[x.name] for x in graph.inputs], [program.outputs[x.name] for x in graph.outputs]


def _default_settings(target: str) -> Settings:
    device = DEVICES[target]
    return Settings(device, device.system_config, device.memory_mode)


def _needed(operations: Sequence[Operation], outputs: Iterable[Tensor]) -> tuple[Operation, ...]:
    wanted, kept = {x.root for x in outputs}, []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            wanted.update(x.root for x in operation.inputs)
            kept.append(operation)
    return tuple(reversed(kept))


def _places(view: Manifest) -> dict[str | None, tuple[int, list[int]]]:
    return {
        part.name: ((part.permutation or range(len(part.shape))).index(output.axis), places.tolist())
        for output in view.outputs
        if isinstance(output, Joined) and output.order
        for part, places in zip(output.parts, output.places, strict=True)
    }


def _stream(graph: GraphFile, files: Mapping[str, bytes]) -> StreamProgram:
    npz = files[graph.file.removesuffix(".tosa") + "_vela.npz"]
    vela, program = dict(np.load(io.BytesIO(npz))), StreamProgram.from_npz(npz)
    regions = {"weight": WEIGHTS, "scratch": ARENA, "input": ARENA, "output": ARENA}
    regions |= {"scratch_fast": FAST_ARENA} if program.fast_arena_size else {}
    if any((vela[f"{key}_region"] != number).any() for key, number in regions.items()):
        raise ValueError("its regions have other numbers")
    for side, ports, slots in ("input", graph.inputs, program.inputs), ("output", graph.outputs, program.outputs):
        if missing := slots.keys() - {port.name for port in ports}:
            raise ValueError(f"it lacks the {side} {min(missing)}")
        for tensor in map(Steps().tensor, ports):
            slot = slots[tensor.name]
            if (tensor.count, tensor.dtype.itemsize) != (math.prod(slot.shape), slot.itemsize):
                raise ValueError(f"{tensor.name} has another size")
    return program
