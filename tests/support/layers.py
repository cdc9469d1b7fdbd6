"""Quantized graphs of one layer, made without calibration, and the integers that their lowerings give."""

import numpy as np

from requant import ops
from requant.ir import Builder, Stage, Type
from requant.numerics.encoding import Codes, Encoding
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.ethos_u.stream import StreamProgram
from requant.targets.ethos_u.stream_check import check_stream, probe_inputs
from requant.targets.ethos_u.vela import run_vela
from requant.targets.ethos_u.vela_settings import Settings
from requant.targets.tosa.dialect import I8
from requant.targets.tosa.lower.emitter import Emitter
from requant.targets.tosa.serialize import serialize
from requant.targets.tosa.simulate import Simulator
from tests.support.integer_graphs import assert_same

U55, U85 = DEVICES["ethos-u55-128"], DEVICES["ethos-u85-256"]


def convolution(shape, outputs, window, groups=1, bits=8, zero_point=-9):
    """On NHWC, with random weights."""
    random, builder = np.random.default_rng(0), Builder(Stage.QUANTIZED)
    given = Encoding.per_tensor(Codes.full(bits), 1.0, zero_point if bits == 8 else 0)
    codes = random.integers(-127, 128, (outputs, shape[3] // groups, *window.kernel))
    steps = random.uniform(0.5, 1, outputs).astype(np.float32)
    weight = builder.constant(codes, Encoding.per_axis(Codes.symmetric(8), steps, 0))
    offsets = Encoding.per_axis(Codes.symmetric(32 if bits == 8 else 48), steps, 0)
    bias = builder.constant(random.integers(-999, 999, outputs), offsets)
    result = Encoding.per_tensor(Codes.full(bits), 100 * codes[0].size ** 0.5)
    x = builder.input("x", Type(shape, encoding=given))
    y = builder.add(ops.Conv(window, groups, channels_last=True), x, weight, bias, encoding=result)
    return builder.finish({"y": y})


def graph_of(device, shape, function, dtype=I8):
    """TOSA with one input and one output."""
    emit = Emitter(device.chip)
    return emit.finish({"y": function(emit, emit.input("x", Type(shape, dtype)))})


def assert_same_results(first, second):
    """Of two TOSA graphs, on random codes."""
    random = np.random.default_rng(1)
    feed = {
        name: random.integers(*x.dtype.bounds, (1, *x.shape), endpoint=True).astype(x.dtype.numpy)
        for name, x in first.inputs.items()
    }
    assert_same(Simulator(first, plain=True)(feed), Simulator(second, plain=True)(feed))


def checked_cycles(integer, device, memory_mode="Shared_Sram"):
    """Vela's estimate, for a stream that gives the simulator's integers."""
    result = run_vela(serialize(integer), Settings(device, device.system_config, memory_mode))
    check_stream(integer, StreamProgram.from_npz(result.npz), probe_inputs(integer, ()))
    return result.cost.cycles
