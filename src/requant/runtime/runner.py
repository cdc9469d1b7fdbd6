"""Run the graphs of a manifest in order, joined by tensor name, on the files' own tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from requant.errors import Error
from requant.ir.graph import MAIN
from requant.manifest import GraphFile, Manifest, Port, State
from requant.numerics.encoding import Array
from requant.runtime.convert import between
from requant.targets.base import Engine
from requant.targets.registry import find_target, host_target


class Runner:
    """Holds the buffers between calls. A file is opened when it first runs."""

    def __init__(self, manifest: Manifest, files: Mapping[str, bytes]) -> None:
        self.manifest = manifest
        self.files = files
        self.target = find_target(manifest.target)
        self._engines: dict[tuple[str, str], Engine] = {}
        # Those that have been written since the last reset, each as the file that wrote it holds it.
        self._buffers: dict[str, tuple[Port, Array]] = {}

    @property
    def views(self) -> dict[str, Runner]:
        """A runner for each entry. They share the engines and the buffers."""
        return {name: self._view(manifest) for name, manifest in self.manifest.views.items()}

    def _view(self, manifest: Manifest) -> Runner:
        view = copy.copy(self)
        view.manifest, view._engines = manifest, self._engines
        return view

    def reset(self) -> None:
        self._buffers.clear()

    def from_reset(self) -> Runner:
        """A runner with buffers of its own, on the same engines."""
        other = Runner(self.manifest, self.files)
        other._engines = self._engines
        return other

    def __call__(
        self, inputs: Mapping[str, Array], samples: int = 1, engine: str | None = None
    ) -> dict[str | None, Array]:
        """Every graph's outputs, by name. Arrays have a leading axis of `samples`: 1, if there are buffers."""
        manifest = self.manifest
        ports: dict[str | None, Port] = {port.name: port for port in (*manifest.state, *manifest.tensors)}
        values: dict[str | None, Array] = {}
        for state in manifest.buffers:
            ports[state.input], values[state.input] = self._buffers.get(state.input) or (state, state.start()[None])
        values.update(inputs.items())
        delayed = [(x, between(ports[x.input], x, values[x.input])) for x in manifest.state if x.lines]
        for state, whole in delayed:
            for line in (line for line in state.lines if line.reads):
                values[line.input] = whole.reshape(len(whole), -1).take(
                    state.places(line).take(line.reads, line.axis), 1
                )
                ports[line.input] = state.reader(line)
        for graph in manifest.graphs:
            if graph.entry == MAIN:
                feed = {str(port.name): between(ports[port.name], port, values[port.name]) for port in graph.inputs}
                outputs = self._open(graph, engine)(feed)
                for port in graph.outputs:
                    output = outputs[str(port.name)]
                    if port.dtype.startswith("uint"):  # TOSA's types have no sign.
                        output = output.view(port.dtype)
                    # A graph that reads nothing gives one sample for them all.
                    ports[port.name], values[port.name] = port, output if feed else output.repeat(samples, 0)
        for state, whole in delayed:
            if state.output is not None:
                ports[state.output], values[state.output] = state, _shifted(state, whole, ports, values)
        for state in manifest.buffers:
            if state.output is not None:
                self._buffers[state.input] = ports[state.output], values[state.output].copy()
        return values

    def _open(self, graph: GraphFile, engine: str | None) -> Engine:
        target, file, engines = self.target, graph.file, self.target.engines
        engine = next(iter(engines)) if engine is None else engine
        if engine not in engines:
            raise Error(f"{self.target.name} has no engine {engine!r}. Choose among: {', '.join(engines)}.")
        if graph.device == "host":
            target = host_target()
            engine = next(iter(target.engines))
        if (file, engine) not in self._engines:
            self._engines[file, engine] = target.open(file, self.files, engine)
        return self._engines[file, engine]

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens its own engines, which may hold a vendor's handles."""
        return {**self.__dict__, "_engines": {}}


def _shifted(state: State, whole: Array, ports: Mapping[str | None, Port], values: Mapping[str | None, Array]) -> Array:
    """The next state: each delay line without its oldest frames, and with the new ones."""
    flat = whole.reshape(len(whole), -1).copy()
    for line in (line for line in state.lines if line.writes):
        new = between(ports[line.output], state.writer(line), values[line.output])
        places = state.places(line)
        kept = flat.take(places.take(range(line.writes, line.frames), line.axis), 1)
        flat[:, places] = np.concatenate([kept, new], 1 + line.axis)
    return flat.reshape(whole.shape)
