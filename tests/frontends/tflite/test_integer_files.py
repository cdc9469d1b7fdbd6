"""Files that are quantized throughout compile with no data, keep their integers, and agree with LiteRT."""

import numpy as np
import pytest
import torch

import requant
from requant import ops
from requant.errors import DataError
from requant.ir.evaluate import Interpreter
from requant.simplify import fuse_tables, prune_channels, simplify
from requant.targets.tosa.deserialize import deserialize
from tests.support.tflite_files import File, assert_as_litert, captured, outputs_of, schema

WINDOW = {"strideH": 1, "strideW": 1}


class Scheme:
    """Encodings by the range that they cover."""

    def __init__(self, f, dtype):
        self.f, self.dtype = f, dtype

    def to(self, low, high):
        if self.dtype == "int16":
            return "int16", max(-low, high) / 32768, 0
        scale = (high - low) / 256
        return self.dtype, scale, round(-low / scale) - 128 * (self.dtype == "int8")

    def scale_of(self, x):
        return self.f.graph.tensors[x].quantization.scale[0]

    def parameters(self, x, shape, axis=0, peak=0.3):
        """A weight and its bias. Those of uint8 have a zero point, and less it they do not fit int8."""
        f, count = self.f, shape[axis]
        if self.dtype == "uint8":
            weight, scales = f.codes(shape, peak / 127, "uint8", zero=120), np.array(peak / 127)
        else:
            weight = f.codes(shape, scales := np.linspace(0.5, 1, count) * peak / 127, axis=axis)
        steps = self.scale_of(x) * scales
        return weight, f.constant(
            (f.normal(count) / steps).astype("int64" if self.dtype == "int16" else "int32"), steps
        )

    def conv(self, x, shape, to, **more):
        return self.f.op("CONV_2D", x, *self.parameters(x, shape), to=to, options="Conv2D", **WINDOW | more)


def network(dtype):
    f = File()
    q = Scheme(f, dtype)
    x, wide, relu = f.input((1, 8, 8, 3), *q.to(-1, 1.5)), q.to(-4, 3), q.to(0, 4)
    y = q.conv(
        f.op("PAD", x, [[0, 0], [1, 1], [1, 1], [0, 0]], to=q.to(-1, 1.5)), (8, 3, 3, 3), wide, padding=1, strideW=2
    )
    # At half the step of `wide`, the ADD would be full of ties, which each runtime rounds in its own way.
    y = f.op("MUL", y, f.op("LOGISTIC", y, to=q.to(0, 1)), to=q.to(-0.5, 3.1), options="Mul")
    parameters = q.parameters(y, (1, 3, 3, 8), axis=3)
    z = f.op(
        "DEPTHWISE_CONV_2D",
        y,
        *parameters,
        to=relu,
        options="DepthwiseConv2D",
        depthMultiplier=1,
        fusedActivationFunction=1,
        **WINDOW,
    )
    z = f.out("ADD", y, z, to=wide, options="Add", potScaleInt16=False)
    z = f.op("CONCATENATION", z, q.conv(z, (4, 1, 1, 8), wide), to=wide, options="Concatenation", axis=3)
    z = f.op("MAX_POOL_2D", z, to=wide, options="Pool2D", filterHeight=2, filterWidth=2, strideH=2, strideW=2)
    z = f.op("MEAN", z, [1, 2], to=q.to(-2, 3), options="Reducer")
    z = f.out("FULLY_CONNECTED", z, *q.parameters(z, (5, 12)), to=wide, options="FullyConnected")
    f.out("SOFTMAX", z, to=q.to(0, 1), options="Softmax", beta=0.5)
    return f


def assert_compiles_as_litert(f, folder, target, least=30, count=6):
    """In dB, about each output's zero point."""
    path, samples = f.save(folder), f.samples(count)
    compiled, model = requant.compile(path, None, target, effort="fast"), captured(path)
    assert model.reference_name == "the file on LiteRT", model.reference_name
    assert not [note for note in compiled.report.notes if "cannot hold" in note]
    pairs = zip(outputs_of(compiled, samples), outputs_of(model.reference(), samples), strict=True)
    for leaf, (actual, expected) in zip(model.signature.outputs, pairs, strict=True):
        assert actual.dtype == expected.dtype
        signal, noise = leaf.real(expected).square().sum(), (leaf.real(actual) - leaf.real(expected)).square().sum()
        assert 10 * torch.log10(signal / noise) >= least, model.graph.outputs[leaf.name].inputs[0].source
    return compiled


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        ("uint8", "ethos-u55-128"),
        ("int8", "ethos-u85-256"),
        ("int16", "ethos-u55-128"),
        ("uint8", "cpu"),
        ("int8", "htp-sm8650"),
    ],
)
def test_each_scheme_compiles_with_no_data_and_loads_again(dtype, target, tmp_path):
    f, formats = network(dtype), ["c", "tflite"] if "ethos" in target else []
    compiled = assert_compiles_as_litert(f, tmp_path, target, count=3)
    compiled.save(tmp_path / "out", formats=formats)
    (sample,) = f.samples(1)
    torch.testing.assert_close(requant.load(tmp_path / "out")(*sample), compiled(*sample), rtol=0, atol=0)
    if formats:
        saved = tmp_path / "out" / "model_vela.tflite"
        assert edges(schema.ModelT.InitFromPackedBuf(saved.read_bytes())) == edges(f.model)
        zero_point = edges(f.model)[0][2]
        assert f"MODEL_INPUT_0_ZERO_POINT ({zero_point})" in (tmp_path / "out" / "model.h").read_text()
        with pytest.raises(DataError, match="Vela has already compiled"):
            requant.compile(saved, None, target)


def edges(model):
    """What firmware reads of each input and output."""
    graph = model.subgraphs[0]
    tensors = (graph.tensors[index] for index in (*graph.inputs, *graph.outputs))
    return [(x.type, np.float32(x.quantization.scale[0]), x.quantization.zeroPoint[0]) for x in tensors]


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint8"])
def test_the_program_has_the_files_weights_and_scales(dtype, tmp_path):
    f = File()
    q = Scheme(f, dtype)
    y = q.conv(f.input((1, 4, 4, 16), *q.to(-1, 2)), (16, 3, 3, 16), q.to(-9, 7))
    f.graph.outputs.append(q.conv(y, (4, 1, 1, 16), q.to(-6, 8)))
    requant.compile(f.save(tmp_path), None, "tosa", effort="fast").save(tmp_path / "out")
    program = deserialize((tmp_path / "out" / "model.tosa").read_bytes())
    layers = [node for node in program.operations if node.op.kind == "CONV2D"]
    for layer, operator in zip(layers, f.graph.operators, strict=True):
        x, weight, bias, result = (f.graph.tensors[index] for index in (*operator.inputs, *operator.outputs))
        codes = f.model.buffers[weight.buffer].data.view("uint8" if dtype == "uint8" else "int8").astype(int)
        kept = layer.inputs[1].data.ravel().astype(int) - layer.op.weight_zp
        np.testing.assert_array_equal(kept, codes - weight.quantization.zeroPoint[0])
        biases = f.model.buffers[bias.buffer].data.view("int64" if dtype == "int16" else "int32")
        np.testing.assert_array_equal(layer.inputs[2].data, biases)
        (rescale,) = program.readers[layer]
        ratios = np.array(weight.quantization.scale) * x.quantization.scale / result.quantization.scale
        # Beside a 48-bit accumulator, a multiplier has 15 bits.
        np.testing.assert_allclose(
            rescale.op.multipliers / 2.0 ** np.array(rescale.op.shifts),
            np.resize(ratios, len(rescale.op.shifts)),
            rtol=2**-14 if dtype == "int16" else 1e-6,
        )


def test_rewrites_pass_the_pins_and_change_no_code(tmp_path):
    given = captured(network("int8").save(tmp_path)).graph
    graph = fuse_tables(simplify(given))
    kinds = [node.op.kind for node in graph.operations]
    assert kinds.count("Table") == 1 and not {"Pad", "Mul"} & set(kinds)
    feed = {name: torch.rand(node.shape, generator=torch.manual_seed(0)) for name, node in given.inputs.items()}
    torch.testing.assert_close(Interpreter(graph)(feed), Interpreter(given)(feed), rtol=0, atol=0)


def test_dead_channels_leave_an_integer_file(tmp_path):
    f = File()
    q = Scheme(f, "int8")
    y = q.conv(f.input((1, 5, 5, 3), *q.to(-1, 1)), (8, 3, 3, 3), q.to(0, 3), fusedActivationFunction=1)
    f.graph.outputs.append(q.conv(y, (4, 1, 1, 8), q.to(-2, 2)))
    weight = f.graph.tensors[f.graph.operators[0].inputs[1]]
    codes = f.model.buffers[weight.buffer].data.view(np.int8).reshape(8, 3, 3, 3).copy()
    codes[1] = 0
    f.model.buffers[weight.buffer].data = codes.view(np.uint8).ravel()
    # A converter gives a channel of tiny weights a tiny scale, and all the codes.
    bias = f.graph.tensors[f.graph.operators[0].inputs[2]]
    weight.quantization.scale[5] *= 1e-5
    bias.quantization.scale[5] *= 1e-5
    biases = f.model.buffers[bias.buffer].data.view(np.int32).copy()
    biases[5] = 1 << 30
    f.model.buffers[bias.buffer].data = biases.view(np.uint8)

    graph = prune_channels(simplify(captured(f.save(tmp_path)).graph))
    kept = next(node for node in graph.operations if isinstance(node.op, ops.Conv)).inputs[1]
    live = [0, 2, 3, 4, 6, 7]
    np.testing.assert_array_equal(kept.data, codes[live].transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(kept.encoding.scales, np.float32(weight.quantization.scale)[live])
    assert_compiles_as_litert(f, tmp_path, "tosa", least=45)


@pytest.mark.parametrize("target", ["tosa", "cpu"])
def test_tensors_within_one_operator_need_no_data(target, tmp_path):
    f = File()
    q = Scheme(f, "int8")
    given = q.to(-1, 2)
    x, y = f.input((1, 12, 12, 4), *given), f.input((1, 1, 12, 4), *q.to(-2, 1))
    f.out("SQUARED_DIFFERENCE", x, y, to=q.to(0, 16))
    f.out("PRELU", x, f.codes((1, 1, 4), 0.02), to=q.to(-2, 2))
    f.out("L2_NORMALIZATION", x, to=q.to(-1, 1), options="L2Norm")
    f.out("RESIZE_BILINEAR", x, [17, 9], to=given, options="ResizeBilinear")
    f.out("AVERAGE_POOL_2D", x, to=given, options="Pool2D", filterHeight=4, filterWidth=4, strideH=4, strideW=4)
    f.out("AVERAGE_POOL_2D", x, to=given, options="Pool2D", filterHeight=9, filterWidth=9, **WINDOW)
    f.out(
        "TRANSPOSE_CONV",
        [1, 24, 24, 2],
        *np.insert(q.parameters(x, (2, 3, 3, 4)), 1, x).tolist(),
        to=q.to(-3, 3),
        options="TransposeConv",
        strideH=2,
        strideW=2,
    )
    f.out("BATCH_MATMUL", x, y, to=q.to(-12, 8), options="BatchMatMul", adjY=True)
    f.out("QUANTIZE", f.op("COS", f.op("DEQUANTIZE", x)), to=q.to(-1, 1))
    f.out("SOFTMAX", f.op("DEQUANTIZE", x), options="Softmax", beta=1.0)
    f.out("RESHAPE", x, [-1], to=q.to(-5, 1))  # Its codes stay, and mean something else.
    tall = f.op("RESHAPE", x, [1, 144, 1, 4], to=given)
    f.graph.outputs.append(q.conv(tall, (3, 70, 1, 4), q.to(-12, 12), padding=1))
    assert_compiles_as_litert(f, tmp_path, target, count=2)


def test_a_float_network_after_an_integer_input_asks_for_data(tmp_path):
    f = File()
    x = f.op("DEQUANTIZE", f.input((1, 400), "int8", 0.01))
    for _ in range(4):
        x = f.op(
            "FULLY_CONNECTED",
            x,
            f.normal(400, 400, deviation=0.05),
            None,
            options="FullyConnected",
            fusedActivationFunction=1,
        )
    f.graph.outputs.append(x)
    with pytest.raises(DataError, match="Pass calibration data"):
        requant.compile(f.save(tmp_path), None, "tosa")


def lstm(coupled, extras):
    f = File()
    x, size = f.input((1, 3, 8), "int8", 0.01, 5), 6 if extras else 16
    hidden = "int8", 0.006, -3

    def gates(make, count=4):
        return [None if coupled and not gate else make() for gate in range(count)]

    def bias(count, step):
        return f.constant((f.normal(count) / step).astype(np.int32), step)

    gain_step = 2e-4
    operands = [
        *gates(lambda: f.codes((16, 8), 0.01)),
        *gates(lambda: f.codes((16, size), 0.008)),
        *(gates(lambda: f.codes((16,), 3e-5, "int16", peak=30000), 3) if extras else [None] * 3),
        *gates(lambda: bias(16, gain_step / 1024 if extras else 1e-4)),
        *([f.codes((size, 16), 0.003), bias(size, 0.003 * 0.008)] if extras else [None] * 2),
        f.tensor((1, size), *hidden, variable=True),
        f.tensor((1, 16), "int16", 2.0**-11, variable=True),
        *(gates(lambda: f.codes((16,), gain_step, "int16", peak=8000)) if extras else [None] * 4),
    ]
    inner = [
        *(f.tensor((0,), "int16", 4e-4) for _ in range(4)),
        f.tensor((0,), *(("int8", 0.008, 0) if extras else hidden)),
    ]
    options = {"options": "UnidirectionalSequenceLSTM", "fusedActivationFunction": 4, "cellClip": 10.0}
    f.out("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *operands, to=hidden, intermediates=inner, **options)
    return f


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("extras", [False, True])
def test_the_integer_lstm(coupled, extras, tmp_path):
    f = lstm(coupled, extras)
    # LiteRT's integer layer norm lies 31 dB from the float one.
    assert_as_litert(f, tmp_path, count=3, steps=6 if extras else 2)
    if coupled == extras:
        assert_resets(assert_compiles_as_litert(f, tmp_path, "tosa"), *f.samples(1))


def assert_resets(program, sample):
    program.reset()
    first, second = outputs_of(program, [sample, sample])[0]
    program.reset()
    assert torch.equal(outputs_of(program, [sample])[0][0], first) and not torch.equal(first, second)


def test_state_in_variables_stays_on_the_npu(tmp_path):
    f = File()
    q = Scheme(f, "int8")
    given = q.to(-1, 1)
    x = f.input((1, 2, 1, 8), *given)

    def handle():
        return f.op("VAR_HANDLE", to=("resource",), options="VarHandle", sharedName="stream/states")

    f.op("CALL_ONCE", count=0, options="CallOnce", initSubgraphIndex=1)
    past = f.op("READ_VARIABLE", variable := handle(), to=given, shape=(1, 3, 1, 8))
    frames = f.op("CONCATENATION", past, x, to=given, options="Concatenation", axis=1)
    f.op("ASSIGN_VARIABLE", variable, f.op("SLICE", frames, [0, 2, 0, 0], [1, 3, 1, 8], to=given), count=0)
    y = f.op("RESHAPE", q.conv(frames, (16, 5, 1, 8), q.to(-3, 3), padding=1), [1, 16], to=q.to(-3, 3))
    f.out("QUANTIZE", f.op("LOGISTIC", y, to=q.to(0, 1)), to=("uint8", 1 / 256, 0))
    memory = f.tensor((1, 24), "int16", 0.001, variable=True)
    weights = f.codes((6, 16), 0.003), f.codes((6, 4), 0.004, "int16"), f.constant(np.int32([90000, -500, 0]), 4e-6)
    f.out("SVDF", y, *weights, memory, to=q.to(-4, 4), options="SVDF", rank=2, fusedActivationFunction=1)
    f.subgraph()
    f.op("ASSIGN_VARIABLE", handle(), f.codes((1, 3, 1, 8), given[1], zero=given[2]), count=0)

    compiled = assert_compiles_as_litert(f, tmp_path, "ethos-u55-128")
    assert [graph.device for graph in compiled.runner.manifest.graphs] == ["npu"]
    compiled.save(tmp_path / "out", formats=["c", "tflite"])
    for program in (compiled, requant.load(tmp_path / "out")):
        assert_resets(program, *f.samples(1))
