"""The interpreter against Arm's reference model, and against faults planted in a right stream."""

import struct
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from ethosu import mlw_codec

from requant.errors import DataError
from requant.options import Options
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.ethos_u.stream import Interpreter, StreamError, StreamProgram
from requant.targets.ethos_u.stream.codec import decode_standard
from requant.targets.ethos_u.stream.commands import Commands, Opcode, Registers
from requant.targets.ethos_u.stream_check import check_stream, probe_inputs
from requant.targets.ethos_u.vela import run_vela
from requant.targets.ethos_u.vela_settings import Settings
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I8, I16, I32
from requant.targets.tosa.serialize import serialize
from tests.support.integer_graphs import Net, assert_same, one_by_one, samples
from tests.support.reference_model import run_reference

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def network(dtype):
    """Every order of weights: few and many channels, depthwise, a large kernel, strides and dilation."""
    net = Net()
    x = net.conv(net.tensor("x", (1, 13, 13, 3), dtype), 24, stride=2)
    x = net.sum(x, net.table(net.conv(net.conv(net.conv(x, 24, kernel=5, depthwise=True), 136, 1), 24, dilation=2)))
    return net.finish({"y": net.conv(net.add(tosa.MaxPool2d((3, 3), (2, 2)), x), 5, kernel=9), "features": x})


def program_of(graph, target, **changes):
    settings = Settings.of(DEVICES[target], Options(target=target, memory_mode="Shared_Sram"))
    npz = run_vela(serialize(graph), replace(settings, **changes)).npz
    return StreamProgram.from_npz(npz, {name: x.type for name, x in {**graph.inputs, **graph.outputs}.items()})


@cache
def built(target, dtype=I8):
    graph = network(dtype)
    return graph, program_of(graph, target)


def operations(program):
    """Each with the byte at which it lies in `program.commands`, and its registers."""
    commands = Commands(program.commands)
    registers = Registers(commands.hardware)
    found = [(offset, code, dict(registers)) for offset, code, _ in commands.operations(registers)]
    header = len(program.commands) - 4 * len(commands.words)
    return [(header + offset, code, values) for offset, code, values in found]


def with_word(program, at, word):
    return replace(program, commands=program.commands[:at] + struct.pack("<I", word) + program.commands[at + 4 :])


def assert_as_the_reference_model(graph, program, inputs):
    expected = run_reference(serialize(graph), one_by_one(inputs))
    assert_same(Interpreter(program)(inputs), {name: np.stack([x[name] for x in expected]) for name in graph.outputs})


def check(graph, program):
    check_stream(graph, program, probe_inputs(graph, ()))


@pytest.mark.parametrize("dtype", [I8, I16])
@pytest.mark.parametrize("target", DEVICES)
def test_every_chip_gives_the_reference_models_integers(target, dtype):
    graph, program = built(target, dtype)
    assert_as_the_reference_model(graph, program, samples(graph, 2))


@pytest.mark.parametrize("target", [U55, U85])
def test_a_cascade_rolls_its_buffers(target):
    net = Net()
    graph = net.finish({"y": net.conv(net.conv(net.conv(net.tensor("x", (1, 48, 48, 4)), 32), 32), 4)})
    program = program_of(graph, target, optimise="Size")
    assert any(registers.get("IFM_BASE2") for *_, registers in operations(program))
    assert_as_the_reference_model(graph, program, samples(graph, 1))


@pytest.mark.parametrize("target", [U85, "ethos-u85-1024"])
@pytest.mark.parametrize(
    ("values", "pattern", "form"),
    [(255, [1, 1, 1, 1], 1), (15, [1, 1, 1, 1], 1), (3, [1, 1, 1, 1], 1), (255, [1, 0, 0, 1], 16)],
)
def test_fast_and_sparse_weights(target, values, pattern, form):
    net = Net()
    weights = (net.random.integers(0, values, (64, 1, 1, 256)) - values // 2) * np.tile(pattern, 64)
    operands = net.constant(weights, dtype=I8), net.constant(np.zeros(64), dtype=I32)
    sums = net.add(tosa.Conv2d(), net.tensor("x", (1, 1, 2 if form == 1 else 64, 256)), *operands)
    graph = net.finish({"y": net.add(tosa.Rescale(I8, (2**30,), (33 + values.bit_length(),)), sums)})
    settings = Settings.of(DEVICES[target], Options(target=target, memory_mode="Sram_Only"))
    program = StreamProgram.from_npz(
        run_vela(serialize(graph), settings).npz, {"x": sums.inputs[0].type, "y": sums.type}
    )
    assert any(registers.get("WEIGHT_FORMAT", 0) & form for *_, registers in operations(program))
    assert_as_the_reference_model(graph, program, samples(graph, 2))


def test_a_pool_that_is_cut_into_taps_ignores_its_padding():
    net = Net()
    graph = net.finish({"y": net.add(tosa.MaxPool2d((1, 3), (1, 4), (0, 0, 0, 2)), net.tensor("x", (1, 1, 9, 1)))})
    assert_as_the_reference_model(graph, program_of(graph, U85), {"x": np.arange(9, 0, -1).reshape(1, 1, 1, 9, 1)})


@pytest.mark.parametrize("zeros", [0, 0.5, 0.97])
@pytest.mark.parametrize("spread", [0.6, 5, 40, 400])
def test_weights_decode_as_velas_own_decoder_has_them(zeros, spread):
    random = np.random.default_rng(0)
    weights = (random.normal(0, spread, 70_000).round().clip(-255, 255) * (random.random(70_000) >= zeros)).astype(int)
    stream = mlw_codec.encode(weights.tolist())
    expected = mlw_codec.decode(stream)
    assert decode_standard(np.frombuffer(stream, np.int8), len(expected)).tolist() == expected == weights.tolist()


def test_noise_is_refused_as_weights():
    for seed in range(200):
        with pytest.raises(StreamError, match="needs 5,000 weights"):
            decode_standard(np.random.default_rng(seed).integers(-128, 128, 16 * seed, np.int8), 5000)


@pytest.mark.parametrize("target", [U55, U85])
class TestPlantedFaults:
    @pytest.mark.parametrize(("side", "name"), [("inputs", "x"), ("outputs", "y"), ("outputs", "features")])
    def test_a_moved_offset(self, target, side, name):
        graph, program = built(target)
        places = dict(getattr(program, side))
        places[name] = replace(places[name], offset=places[name].offset + 16)
        with pytest.raises(StreamError):
            check(graph, replace(program, **{side: places}))

    def test_a_short_arena(self, target):
        graph, program = built(target)
        with pytest.raises(StreamError, match="of the arena, which has"):
            check(graph, replace(program, arena_size=program.arena_size - 16))

    def test_each_removed_wait(self, target):
        graph = network(I8)
        program = program_of(graph, target, arena_cache_size=12_000)  # So that buffers are used again.
        waits = [(at, code) for at, code, _ in operations(program) if code in (Opcode.DMA_WAIT, Opcode.KERNEL_WAIT)]
        assert len({code for _, code in waits}) == 2
        for at, _ in waits:
            with pytest.raises(StreamError, match="does not wait"):
                check(graph, with_word(program, at, 303))  # Setting BLOCKDEP does nothing here.

    def test_a_changed_weight_byte(self, target):
        """In a layer whose result is clamped to a constant, so that no output shows it."""
        net = Net()
        graph = net.finish({"y": net.add(tosa.Clamp(5, 5), net.conv(net.tensor("x", (1, 8, 8, 32)), 16))})
        program = program_of(graph, target)
        check(graph, program)
        for at in range(300, len(program.weights) - 300, 97):
            weights = bytearray(program.weights)
            weights[at] ^= 1
            with pytest.raises(StreamError):
                check(graph, replace(program, weights=bytes(weights)))

    @pytest.mark.parametrize(
        ("word", "message"),
        [(4, "unknown command 0x0004"), (0x4100, "unknown command"), (Opcode.ELEMENTWISE | 63 << 16, "unknown mode")],
    )
    def test_an_unknown_command(self, target, word, message):
        graph, program = built(target)
        with pytest.raises(StreamError, match=message):
            check(graph, with_word(program, operations(program)[-1][0], word))

    @pytest.mark.parametrize("end", [0, 4, 18, 200, -4])
    def test_a_stream_that_is_cut_short(self, target, end):
        graph, program = built(target)
        with pytest.raises(StreamError):
            check(graph, replace(program, commands=program.commands[:end]))


def test_a_missing_input_is_named():
    with pytest.raises(DataError, match=r"needs the input 'x', with the shape \[1, 13, 13, 3\]"):
        Interpreter(built(U55)[1])({"x": np.zeros((1, 5), np.int8)})
