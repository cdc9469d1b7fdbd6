"""The generated C, built for a Cortex-M, and run on the host with the stream's interpreter in the NPU's place."""

import ctypes
import re
import subprocess
import traceback
from ctypes import byref, c_void_p
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from requant.targets.ethos_u.deploy.c import driver_settings
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.ethos_u.vela_settings import Settings
from tests.support.firmware import (
    BAD_MEMORY,
    DRIVER_FAILED,
    OK,
    STRICT,
    WRONG_RESULT,
    Run,
    Tensor,
    aligned,
    run_stream,
    tool,
)
from tests.support.reference_model import run_reference

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    for name, data in saved.export("c").items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(scope="module")
def library(folder):
    sources = [folder / "model.c", HERE / "driver_double.c"]
    subprocess.run([tool("gcc"), *STRICT, "-shared", "-fPIC", *sources, "-lm", "-o", folder / "model.so"], check=True)
    return ctypes.CDLL(str(folder / "model.so"))


class Board:
    def __init__(self, saved, library):
        self.saved, self.library = saved, library
        self.arena, self.fast = aligned(saved.arena_size), aligned(saved.fast_size)
        self.state = np.zeros(96, np.int8)
        self.memory = (c_void_p * 3)(*(part.ctypes.data for part in (self.arena, self.fast, self.state)))
        self.inputs, self.outputs = (
            (Tensor * 3).in_dll(library, "model_inputs"),
            (Tensor * 4).in_dll(library, "model_outputs"),
        )
        self.calls = []

    def view(self, name):
        node = {**self.saved.graph.inputs, **self.saved.graph.outputs}[name]
        return np.ndarray(node.shape, node.dtype.numpy, self.arena, self.saved.offset(name))

    def npu(self):
        return run_stream(*self.calls[-1])

    def call(self, function, npu=None):
        def run(commands, size, addresses, sizes, count):
            self.calls.append((commands, size, addresses[:count], sizes[:count]))
            try:
                return (npu or self.npu)()
            except Exception:  # ctypes would print it, and return anything.
                traceback.print_exc()
                return -1

        driver = Run(run)
        return getattr(self.library, function)(byref(driver), self.memory)


@pytest.fixture
def board(saved, library):
    return Board(saved, library)


@pytest.mark.parametrize("flags", [["-std=c99"], ["-std=c11", "-DMODEL_NO_SELF_TEST"], ["-xc++", "-std=c++17"]])
def test_it_builds_for_a_cortex_m_without_warnings(folder, flags):
    command = [tool("arm-none-eabi-gcc"), "-mcpu=cortex-m55", "-mfloat-abi=hard", *STRICT, *flags]
    subprocess.run([*command, "-c", folder / "model.c", "-o", folder / "model.o"], check=True)


def build(folder, *flags):
    command = [tool("gcc"), *STRICT, "-Wundef", "-fsyntax-only", *(f"-D{flag}" for flag in flags), folder / "model.c"]
    return subprocess.run(command, capture_output=True, text=True).stderr


def test_a_driver_built_for_another_chip_or_port_fails_the_build(saved, folder):
    family, macs = saved.target.upper().split("-")[1:]
    right, wrong = (2, 0) if family == "U85" else (1, 3)
    stock = [f"ETHOS{family}", f"ETHOSU_MACS={macs}", "NPU_QCONFIG=2", "NPU_REGIONCFG_0=3", "NPU_REGIONCFG_2=1"]
    assert not build(folder, *stock, f"NPU_REGIONCFG_1={right}")
    assert "needs NPU_REGIONCFG_1 on the" in build(folder, *stock, f"NPU_REGIONCFG_1={wrong}")
    assert not build(folder, *stock, f"NPU_REGIONCFG_1={wrong}", "MODEL_NO_PORT_CHECK")
    assert "another NPU" in build(folder, "ETHOSU65") and "another NPU" in build(folder, "ETHOSU_MACS=64")
    if family == "U85":
        assert not build(folder, "NPU_REGIONCFG_1=0", "NPU_MEM_ATTR_0=(1<<2)")


@pytest.mark.parametrize(
    ("mode", "config", "values"),
    [
        ("Sram_Only", None, [0, 0, 0, 0]),
        ("Shared_Sram", None, [3, 3, 0, 0]),
        ("Dedicated_Sram_384KB", None, [3, 3, 3, 0]),
        ("B", "[Memory_Mode.A]\narena_mem_area=Axi1\n[Memory_Mode.B]\ninherit=Memory_Mode.A\n", [0, 0, 3, 0]),
    ],
)
def test_the_drivers_settings_follow_the_memory_mode(mode, config, values):
    assert list(driver_settings(Settings(DEVICES["ethos-u85-256"], "", mode, config)).values()) == values


def test_the_header_says_which_output_feeds_a_state_argument(saved):
    passed = saved.described["state"][0] | {"kind": "argument", "initial": 3}
    changes = {"inputs": saved.ports("input"), "outputs": saved.ports("output"), "state": [passed]}
    files = {"example.safetensors": safetensors.numpy.save(saved.example | {"memory": saved.initial})}
    header = saved.export("c", files=files, **changes)["model.h"].decode()
    assert re.findall(r"#define MODEL_(\w+(?:FED_BY_OUTPUT|INITIAL) .*)", header) == [
        "INPUT_2_FED_BY_OUTPUT 3",
        "INPUT_2_INITIAL (3)",
    ]
    assert '#define MODEL_OUTPUT_3_NAME "next"' in header


def test_programs_of_two_names_link_into_one_firmware(saved, folder, tmp_path):
    for name in ("wake", "test"):
        for file, data in saved.export("c", name).items():
            assert b"model_" not in data and b"MODEL_" not in data
            (tmp_path / file).write_bytes(data)
    (tmp_path / "main.c").write_text(
        '#include "wake.h"\n#include "test.h"\n#include "model.h"\n'
        "int main(void) { return wake_reset(0) != WAKE_BAD_MEMORY || test_reset(0) != TEST_BAD_MEMORY; }\n"
    )
    sources = [*tmp_path.glob("*.c"), folder / "model.c", HERE / "driver_double.c"]
    subprocess.run([tool("gcc"), *STRICT, "-O0", f"-I{folder}", *sources, "-lm", "-o", tmp_path / "main"], check=True)
    subprocess.run([tmp_path / "main"], check=True)


def test_the_tables_hold_the_manifests_tensors(saved, board):
    for table, ports in ((board.inputs, saved.inputs), (board.outputs, saved.outputs)):
        assert table[-1].name is None
        for tensor, port in zip(table[:-1], ports, strict=True):
            name = port["name"]
            assert (tensor.name.decode(), tensor.shape[: tensor.rank]) == (name, saved.file_shape(name))
            assert (tensor.offset, tensor.size) == (saved.offset(name), board.view(name).nbytes)
            assert (tensor.scale, tensor.zero_point) == (np.float32(port["scale"]), port["zero_point"])


def test_the_driver_gets_velas_program_and_the_callers_memory(saved, board):
    assert board.call("model_self_test") == OK
    ((commands, size, addresses, sizes),) = board.calls
    assert ctypes.string_at(commands, size) == saved.vela["cmd_data"].tobytes()
    assert ctypes.string_at(addresses[0], sizes[0]) == saved.vela["weight_data"].tobytes()
    assert sizes[1:] == [board.arena.size, board.fast.size]
    assert addresses[1:] == [board.arena.ctypes.data, (board.fast if board.fast.size else board.arena).ctypes.data]
    assert not any(address % 16 for address in (commands, *addresses))


def test_the_self_test_can_fail(saved, board):
    assert board.call("model_self_test") == OK
    assert board.call("model_self_test", npu=lambda: 0) == WRONG_RESULT
    assert board.call("model_self_test", npu=lambda: -1) == DRIVER_FAILED
    for name in saved.graph.outputs:

        def one_bit_off(name=name):
            board.npu()
            board.view(name).flat[-1] ^= 1
            return 0

        assert board.call("model_self_test", npu=one_bit_off) == WRONG_RESULT
    board.memory[0] += 4
    assert board.call("model_self_test") == board.call("model_invoke") == BAD_MEMORY


def test_state_carries_over_until_it_is_reset(saved, board):
    for _ in range(2):
        assert board.library.model_reset(board.memory) == OK
        memory = saved.initial
        for _ in range(3):
            for name, array in saved.example.items():
                board.view(name)[:] = array
            assert board.call("model_invoke") == OK
            (expected,) = run_reference(saved.files["model.tosa"], [saved.example | {"memory": memory}])
            np.testing.assert_array_equal(board.view("boxes"), expected["boxes"])
            memory = expected["next"]


def test_quantize_and_dequantize_follow_the_manifests_rule(saved, board):
    for tensor, port in zip(board.inputs[:-1], saved.inputs, strict=True):
        scale, limits = np.float32(port["scale"]), np.iinfo(port["dtype"])
        real = np.resize(
            np.array([0.5, 1.5, -2.5, 1e30, -np.inf, *np.arange(-160, 160, 4.9)], np.float32), tensor.elements
        )
        real *= scale
        board.library.model_quantize(board.memory, byref(tensor), c_void_p(real.ctypes.data))
        codes = np.clip(np.rint(real / scale) + port["zero_point"], limits.min, limits.max)
        np.testing.assert_array_equal(board.view(port["name"]).ravel(), codes)
        board.library.model_dequantize(board.memory, byref(tensor), c_void_p(real.ctypes.data))
        np.testing.assert_array_equal(real, scale * (codes - port["zero_point"]))


def test_the_header_says_where_interleaved_parts_belong(folder):
    header = (folder / "model.h").read_text()
    assert re.findall(r"#define MODEL_OUTPUT_(\d)_(AXIS|PLACES) (.*)", header) == [
        ("0", "AXIS", "3"),
        ("0", "PLACES", "{ 1, 3 }"),
        ("1", "AXIS", "3"),
        ("1", "PLACES", "{ 0, 2, 4 }"),
    ]
