"""Check a build's command stream, and where Vela got an operator wrong, build again with a safer lowering of it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from requant.errors import TooLargeError, ToolError
from requant.ir import Builder, Graph
from requant.ir.graph import owner
from requant.numerics.encoding import Array
from requant.ops import Reshape, Slice
from requant.targets.base import StreamCheck
from requant.targets.ethos_u.autotune import Candidate
from requant.targets.ethos_u.schedule import Schedule, lower_scheduled
from requant.targets.ethos_u.stream import StreamError, StreamProgram
from requant.targets.ethos_u.stream_check import check_stream, probe_inputs
from requant.targets.ethos_u.vela import run_vela
from requant.targets.ethos_u.vela_settings import Feature, Settings
from requant.targets.tosa.chip import Chip
from requant.targets.tosa.deserialize import deserialize
from requant.targets.tosa.serialize import serialize

_FEATURES: tuple[Feature, ...] = ("chaining", "ifm-reuse", "buffering", "cascading")


def verified(
    candidate: Candidate, laid_out: Graph, chip: Chip, sample: Mapping[str, Array] | None
) -> tuple[Candidate, StreamCheck]:
    """A build whose stream gives the simulator's integers: `candidate`, if it does. `sample` is the file's codes."""
    checker, rebuilt = _Checker(laid_out, chip, sample), []
    fault = checker.first_fault(candidate, start=0)
    while fault:
        node = laid_out.operations[fault.index]
        for schedule, settings in _safer(candidate, laid_out, fault.index):
            with suppress(ToolError, TooLargeError):
                safer = checker.build(laid_out, schedule, settings)
                later = checker.first_fault(safer, start=fault.index)
                if later is None or later.index > fault.index:
                    break
        else:
            raise ToolError(
                f"Vela miscompiles {node.op.kind} in {node.source} for {candidate.result.settings.device.name}, in "
                f"every lowering that was tried. {fault.error} Nothing was saved. Write that layer with other "
                "operators or sizes, or try another precision or memory mode, and report this."
            )
        candidate, fault = safer, later
        rebuilt.append(f"{node.op.kind} in {node.source}")
    return candidate, StreamCheck(checker.compared, sample is not None, tuple(dict.fromkeys(rebuilt)))


def _safer(candidate: Candidate, laid_out: Graph, index: int) -> Iterator[tuple[Schedule, Settings]]:
    """Isolate the operator, do without one of Vela's optimizations, isolate its neighbours too, and do all of it."""
    schedule, settings, node = candidate.schedule, candidate.result.settings, laid_out.operations[index]
    yield replace(schedule, isolated=(*schedule.isolated, node.name)), settings
    for feature in _FEATURES:
        if feature not in settings.disabled:
            yield schedule, replace(settings, disabled=(*settings.disabled, feature))
    readers = list(laid_out.readers[node])
    for reader in readers:  # Vela sees through a reshape.
        readers += laid_out.readers[reader] if isinstance(reader.op, Reshape) else []
    # It moves the slices of a tensor into their readers, and a fault in one can overwrite another.
    slices = [other for x in node.inputs if isinstance(x.op, Slice) for other in laid_out.readers[x.inputs[0]]]
    near = dict.fromkeys(x.name for x in (*node.inputs, *slices, node, *readers) if x.inputs)
    wider = replace(schedule, isolated=(*schedule.isolated, *near))
    yield wider, settings
    yield wider, replace(settings, disabled=_FEATURES)


@dataclass(frozen=True)
class _Fault:
    index: int  # Among the graph's operations.
    error: StreamError


class _Checker:
    def __init__(self, laid_out: Graph, chip: Chip, sample: Mapping[str, Array] | None) -> None:
        self._graph, self._chip, self._sample = laid_out, chip, sample
        self._plain = {name for name, node in laid_out.inputs.items() if not node.is_real}
        self.compared = 0  # On how many inputs the last right stream was.

    def build(self, graph: Graph, schedule: Schedule, settings: Settings) -> Candidate:
        integer = lower_scheduled(graph, self._chip, schedule)
        tosa = serialize(integer)
        return Candidate(schedule, integer, tosa, run_vela(tosa, settings))

    def first_fault(self, candidate: Candidate, start: int) -> _Fault | None:
        """The operations before `start` are taken to be right."""
        if (error := self._error(candidate)) is None:
            return None
        indices = {node.name: index for index, node in enumerate(self._graph.operations)}
        if error.offset is not None and error.offset in candidate.result.origins:
            tensor = candidate.result.origins[error.offset]
            name = candidate.integer.outputs[tensor].name if tensor in candidate.integer.outputs else tensor
            if (name := owner(name, indices)) in indices:
                return _Fault(indices[name], error)

        def wrong_through(index: int) -> bool:
            with suppress(ToolError, TooLargeError):
                prefix = self.build(_through(self._graph, index), candidate.schedule, candidate.result.settings)
                return self._error(prefix) is not None
            return False

        if not indices:
            raise error
        if start and wrong_through(start):
            return _Fault(start, error)
        return _Fault(bisect_left(range(len(indices) - 1), True, start, key=wrong_through), error)

    def _error(self, candidate: Candidate) -> StreamError | None:
        graph = deserialize(candidate.tosa)
        inputs = probe_inputs(graph, self._plain, self._sample)
        try:
            self.compared = check_stream(graph, StreamProgram.from_npz(candidate.result.npz), inputs)
        except StreamError as error:
            return error
        return None


def _through(graph: Graph, index: int) -> Graph:
    """The operations up to `index`, with all that they hand on as outputs."""
    done = set(graph.operations[: index + 1])
    handed_on = [
        x for x in graph.operations[: index + 1] if x in graph.results or not done.issuperset(graph.readers[x])
    ]
    builder = Builder(graph.stage)
    made = builder.replay(graph, builder.copy)
    return builder.finish({f"{node.name} so far": made[node] for node in handed_on})
