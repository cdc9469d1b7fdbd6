"""Run each firmware format on the host, with the interpreter of the command stream in the NPU's place.

Each runner maps an entry's name and its inputs, in order, to its outputs.
"""

import ctypes
import shutil
import subprocess
import traceback
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int32, c_size_t, c_uint64, c_void_p
from itertools import count, groupby, takewhile
from pathlib import Path

import flatbuffers
import numpy as np
import pytest

from requant.targets.ethos_u.stream import Interpreter, StreamProgram

DRIVER = Path(__file__).parents[1] / "targets/ethos_u/deploy"
STRICT = ["-O2", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror", f"-I{DRIVER}"]
OK, BAD_MEMORY, DRIVER_FAILED, WRONG_RESULT, BAD_INPUT, CALLBACK_FAILED = range(6)
TYPES = "bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "float32"
Run = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_uint64), POINTER(c_size_t), c_int)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        *((name, c_size_t) for name in ("offset", "size", "elements")),
        ("scale", c_float),
        ("zero_point", c_int32),
        ("rank", c_size_t),
        ("shape", c_size_t * 6),
    )


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def aligned(size):
    block = np.full(size + 32, 0x55, np.uint8)
    return block[-block.ctypes.data % 32 :][:size]


def run_stream(commands, size, addresses, sizes):
    """It knows only what the driver was given."""
    weights, *arenas = (
        np.frombuffer((ctypes.c_int8 * n).from_address(address), np.int8)
        for address, n in zip(addresses, sizes, strict=True)
    )
    Interpreter(StreamProgram(ctypes.string_at(commands, size), weights.tobytes(), *sizes[1:])).execute(*arenas)
    return 0


@Run
def _driver(commands, size, addresses, sizes, regions):
    try:
        assert not any(address % 16 for address in (commands, *addresses[:regions]))
        return run_stream(commands, size, addresses[:regions], sizes[:regions])
    except Exception:  # ctypes would print it, and return anything.
        traceback.print_exc()
        return -1


class BareMetal:
    """`own` is the firmware's own C, such as its callbacks. `flags` go to the compiler."""

    def __init__(self, folder, build, own="", flags=()):
        sizes = "const size_t sizes[] = {MODEL_ARENA_SIZE, MODEL_FAST_ARENA_SIZE, MODEL_STATE_SIZE};"
        (build / "own.c").write_text(f'#include "model.h"\n{sizes}\n{own}')
        sources = [folder / "model.c", build / "own.c", DRIVER / "driver_double.c"]
        command = [
            tool("gcc"),
            *STRICT,
            *flags,
            f"-I{folder}",
            "-shared",
            "-fPIC",
            *sources,
            "-lm",
            "-o",
            build / "model.so",
        ]
        subprocess.run(command, check=True)
        self.library = ctypes.CDLL(str(build / "model.so"))
        self.arena, *_ = self._parts = [aligned(size) for size in (c_size_t * 3).in_dll(self.library, "sizes")]
        self.memory = (c_void_p * 3)(*(part.ctypes.data for part in self._parts))
        assert self.library.model_reset(self.memory) == OK

    def tensors(self, symbol):
        table = ctypes.pointer(Tensor.in_dll(self.library, symbol))
        listed = takewhile(lambda x: x.name is not None, map(table.__getitem__, count()))
        return [np.ndarray(x.shape[: x.rank], TYPES[x.type], self.arena, x.offset) for x in listed]

    def call(self, function):
        return getattr(self.library, function)(byref(_driver), self.memory)

    def status(self, entry, inputs):
        self.arena[:] = 0x55
        for tensor, array in zip(self.tensors(f"{_prefix(entry)}_inputs"), inputs, strict=True):
            tensor[...] = array
        return self.call(f"{_prefix(entry)}_invoke")

    def __call__(self, entry, inputs):
        assert self.status(entry, inputs) == OK
        return [x.copy() for x in self.tensors(f"{_prefix(entry)}_outputs")]


def _prefix(entry):
    return "model" if entry is None else f"model_{entry}"


class Micro:
    """TensorFlow Lite Micro's own interpreter runs each stretch of operators between two Ethos-U operators."""

    def __init__(self, folder):
        self.folder = folder
        self.runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
        self.schema = pytest.importorskip("tflite_micro.tensorflow.lite.micro.python.schema_py_generated")

    def __call__(self, entry, inputs):
        model = self.schema.ModelT.InitFromPackedBuf((self.folder / f"{entry or 'model'}_vela.tflite").read_bytes())
        (graph,), types = model.subgraphs, {code: name for name, code in vars(self.schema.TensorType).items()}
        plan = model.buffers[model.metadata[0].buffer].data.view("<i4")[3:]
        arena = aligned(int(model.description.split()[5]))

        def view(index):
            tensor, data = graph.tensors[index], model.buffers[graph.tensors[index].buffer].data
            place = (arena, plan[index]) if data is None else (data, 0)
            return np.ndarray(tuple(tensor.shape), types[tensor.type].lower(), *place)

        for index, array in zip(graph.inputs, inputs, strict=True):
            view(index)[...] = array
        # One more tensor, over the whole arena, carries it in and out.
        outputs, whole = graph.outputs, self.schema.TensorT()
        whole.shape, whole.type = [arena.size], self.schema.TensorType.UINT8
        graph.inputs = graph.outputs = [len(graph.tensors)]
        graph.tensors.append(whole)
        model.buffers[model.metadata[0].buffer].data = np.int32([0, 1, len(plan) + 1, *plan, 0]).view(np.uint8)
        for on_npu, operators in groupby(graph.operators, lambda x: model.operatorCodes[x.opcodeIndex].customCode):
            graph.operators = list(operators)
            for commands, weights, *arenas in (map(view, x.inputs[:4]) for x in graph.operators if on_npu):
                Interpreter(StreamProgram(commands.tobytes(), weights.tobytes(), 0, 0)).execute(*arenas)
            if not on_npu:
                builder = flatbuffers.Builder()
                builder.Finish(model.Pack(builder), b"TFL3")
                interpreter = self.runtime.Interpreter.from_bytes(bytes(builder.Output()), arena_size=1 << 20)
                interpreter.set_input(arena, 0)
                interpreter.invoke()
                arena[:] = interpreter.get_output(0)
        return [view(index).copy() for index in outputs]


class CountingCopies(BareMetal):
    """`copied` is how many bytes the last call gave to memcpy."""

    def __init__(self, folder, build):
        own = """#include <string.h>
        size_t copied;
        void *counted(void *to, const void *from, size_t size) { copied += size; return memmove(to, from, size); }
        """
        super().__init__(folder, build, own, ["-Dmemcpy=counted", "-U_FORTIFY_SOURCE"])

    def call(self, function):
        counter = c_size_t.in_dll(self.library, "copied")
        counter.value = 0
        status = super().call(function)
        self.copied = counter.value
        return status
