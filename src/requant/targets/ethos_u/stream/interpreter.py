"""Run a command stream one whole operation at a time, on several samples at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from requant.errors import DataError
from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream.commands import Commands, Opcode, Registers, StreamError
from requant.targets.ethos_u.stream.dma import transfer
from requant.targets.ethos_u.stream.elementwise import elementwise
from requant.targets.ethos_u.stream.memory import (
    ARENA,
    BYTE,
    FAST_ARENA,
    INTERNAL,
    WEIGHTS,
    Accesses,
    Memory,
    Region,
    Span,
)
from requant.targets.ethos_u.stream.operation import Operation
from requant.targets.ethos_u.stream.program import Placement, StreamProgram
from requant.targets.ethos_u.stream.weights import WeightReader
from requant.targets.ethos_u.stream.windows import MacArray, resize

_BATCH_BYTES = 1 << 23  # Samples run together until their arenas take this much.


class Interpreter:
    """`watch` sees the accumulators of every convolution, with their bias, and `log` each operation's accesses."""

    def __init__(
        self,
        program: StreamProgram,
        watch: Callable[[Array], None] | None = None,
        log: Callable[[Accesses], None] = lambda _: None,
    ) -> None:
        self.program, self._watch, self._log = program, watch, log
        self._commands, self._weights = Commands(program.commands), WeightReader()

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Every array has an extra leading axis of independent samples. Results are signed, as TOSA's are."""
        count = len(next(iter(inputs.values()))) if inputs else 1
        step = max(_BATCH_BYTES // max(self.program.arena_size, 1), 2)
        batches = [
            self._run({name: x[start : start + step] for name, x in inputs.items()}, min(step, count - start))
            for start in range(0, count, step)
        ]
        return {name: np.concatenate([batch[name] for batch in batches]) for name in self.program.outputs}

    def execute(self, arena: Array, fast_arena: Array | None = None) -> None:
        """Run in place on the caller's own bytes, as the driver does. All of them count as written."""
        regions = [Region(x.view(BYTE).reshape(1, -1)) for x in (arena, fast_arena) if x is not None]
        self._execute(self._memory(regions[0], regions[-1]))

    def _run(self, inputs: Mapping[str, Array], samples: int) -> dict[str, Array]:
        program = self.program
        arena = Region.noise(program.arena_size, samples)
        fast_arena = arena if program.fast_arena_size is None else Region.noise(program.fast_arena_size, samples)
        # The CPU's accesses are checked as the chip's are, but wait for nothing.
        host = self._memory(arena, fast_arena)
        for name, place in program.inputs.items():
            if name not in inputs or inputs[name].size != samples * math.prod(place.shape):
                raise DataError(f"The program needs the input {name!r}, with the shape {list(place.shape)}.")
            try:
                host.write(_span(place), inputs[name].reshape(samples, -1))
            except StreamError as error:
                raise StreamError(f"Where the CPU puts the input {name!r}, {error}.") from None
        self._execute(self._memory(arena, fast_arena))
        outputs = {}
        for name, place in program.outputs.items():
            try:
                outputs[name] = host.read(_span(place)).reshape(samples, *place.shape)
            except StreamError as error:
                raise StreamError(f"Where the CPU takes the output {name!r}, {error}.") from None
        return outputs

    def _memory(self, arena: Region, fast_arena: Region) -> Memory:
        hardware = self._commands.hardware
        weights = Region(np.frombuffer(self.program.weights, BYTE)[None])
        internal = Region.noise(hardware.internal_bytes, len(arena.data))
        return Memory({WEIGHTS: weights, ARENA: arena, FAST_ARENA: fast_arena, INTERNAL: internal}, hardware)

    def _execute(self, memory: Memory) -> None:
        registers, array = Registers(self._commands.hardware), MacArray(self._weights, self._watch)
        kernels: dict[Opcode, Callable[[Operation, int], None]] = {
            Opcode.CONV: array.convolve,
            Opcode.DEPTHWISE: array.convolve_depthwise,
            Opcode.POOL: array.pool,
            Opcode.ELEMENTWISE: elementwise,
            Opcode.RESIZE: resize,
        }
        chained: dict[int, Array] = {}
        for offset, code, parameter in self._commands.operations(registers):
            try:
                if code in kernels:
                    operation = Operation(registers, memory, chained)
                    kernels[code](operation, parameter)
                    operation.check_overlap(in_place=code is Opcode.ELEMENTWISE or _copies(code, registers))
                    if not operation.ofm.is_chained:  # A chain is one operation to the waits.
                        self._log(memory.current)
                        memory.start_kernel()
                        chained.clear()
                elif code is Opcode.DMA_START:
                    transfer(registers, memory)
                    self._log(memory.current)
                    memory.start_transfer()
                else:
                    memory.wait(kernels=code is Opcode.KERNEL_WAIT, outstanding=parameter)
            except StreamError as cause:
                error = StreamError(f"The {code.name} at byte {offset:,} of the command stream is wrong: {cause}.")
                error.offset = offset
                raise error from None


def _copies(code: Opcode, registers: Registers) -> bool:
    return code is Opcode.POOL and not (registers["KERNEL_HEIGHT"] or registers["KERNEL_WIDTH"])


def _span(place: Placement) -> Span:
    return Span(ARENA, place.offset, (math.prod(place.shape),), (place.itemsize,), np.dtype(f"<i{place.itemsize}"))
