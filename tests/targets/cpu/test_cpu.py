"""Which kernels onnxruntime chooses, and that they are right."""

import json

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import requant
from requant.targets.cpu import target as cpu
from requant.targets.cpu import writer
from requant.targets.onnx.runtime import open_session
from tests.support import compiling
from tests.support.onnx_programs import Program, normal_samples, samples
from tests.support.small_models import linear, module, normal, seeded, sqnr


def kernels(program):
    """Those of onnxruntime's optimized graph."""
    text = json.dumps(program.manifest)
    return json.JSONDecoder().raw_decode(text.partition('"kernels": ')[2])[0]


def residual():
    def forward(self, x):
        y = functional.max_pool2d(self.stem(x).relu(), 2)
        return self.head((self.branch(y) + y).relu().mean((2, 3)))

    convolutions = seeded(lambda: {"stem": nn.Conv2d(3, 8, 3), "branch": nn.Conv2d(8, 8, 3, padding=1)})
    return module(forward, head=linear(8, 4), **convolutions), normal_samples((1, 3, 10, 10))


def encoder():
    return seeded(lambda: nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)), normal_samples((1, 5, 64))


def test_a_cnn_is_integers_from_end_to_end():
    program = Program(*residual(), "cpu", "a8w8")
    found = kernels(program)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QLinearGlobalAveragePool"], found["QGemm"]) == (
        2,
        1,
        1,
        1,
    )
    assert found["QuantizeLinear"] == found["DequantizeLinear"] == 1
    assert program.scores()[0] > 30


def test_convolutions_get_the_channels_of_the_direct_kernel():
    model = seeded(lambda: nn.Sequential(nn.Conv2d(3, 48, 3), nn.ReLU(), nn.Conv2d(48, 16, 3)))
    model[0].weight.data[:17] = 0
    program = Program(model, normal_samples((1, 3, 9, 9)), "cpu", "a8w8")
    inferred = onnx.shape_inference.infer_shapes(onnx.load_from_string(program.files["model.onnx"]), data_prop=True)
    shapes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in inferred.graph.value_info}
    assert [shapes[conv.input[1]][:2] for conv in program.nodes("Conv")] == [[32, 4], [16, 32]]
    assert kernels(program)["QLinearConv"] == 2
    assert program.scores()[0] > 30


@pytest.mark.parametrize("precision", ["a8w8", "a8w4"])
def test_padded_weights_do_not_saturate(precision):
    model = module(lambda self, x: (self.a(x), self.b(x.flip(3))), a=nn.Conv2d(3, 16, 3), b=nn.Conv2d(3, 16, 2))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 1.0)
    program = Program(model, samples(lambda: (torch.rand(1, 3, 6, 6) * 0.2 + 0.8,)), "cpu", precision)
    assert program.nodes("Pad") and min(program.scores()) > 40


def test_a_transformer_is_float_between_its_linear_layers():
    program = Program(*encoder(), "cpu", "a8w8")
    found = kernels(program)
    assert found["QGemm"] == len(program.nodes("Gemm")) > 0
    assert found["Softmax"] == 1
    assert program.producer(program.nodes("Softmax")[0].input[0]).op_type != "DequantizeLinear"
    assert program.scores()[0] > 30


@pytest.mark.parametrize(("precision", "kernel", "least"), [("dynamic", "MatMul", 35), ("a8w4", "MatMulNBits", 22)])
def test_kernels_that_quantize_their_own_input(precision, kernel, least):
    model, data = encoder()
    program = Program(
        model, None if precision == "dynamic" else data, "cpu", precision, example=data[0], evaluation=data
    )
    found = kernels(program)
    assert "MatMulInteger" not in found and "Gemm" not in found
    assert sum(count for name, count in found.items() if kernel in name) >= 4
    assert program.scores(data=data)[0] > least


def largest_products(precision):
    def forward(self, x):
        return self.convolution(x), self.layer(x), self.tied(x), self.tied(x.flip(3) * 0.9)

    model = module(forward, convolution=nn.Conv2d(16, 16, 1), layer=nn.Linear(16, 16), tied=nn.Linear(16, 8))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 1.0)
    return Program(model, samples(lambda: (torch.rand(1, 16, 2, 16) * 0.2 + 0.8,)), "cpu", precision)


def session_scores(program, level="ORT_ENABLE_ALL", config=None, against=None):
    """Each output's SQNR in a session that a user opens."""
    (x,) = program.data[0]
    results = open_session("model.onnx", program.files, level, config or {}).run(None, {"x": x.numpy()})
    expected = tree_leaves((against or program.model)(x))
    return [sqnr(exact.detach(), torch.from_numpy(y)) for exact, y in zip(expected, results, strict=True)]


@pytest.mark.parametrize("precision", ["a8w8", "dynamic"])
def test_the_largest_products_do_not_saturate_in_any_session(precision):
    program = largest_products(precision)
    onnx.checker.check_model(program.files["model.onnx"], full_check=True)
    assert min(program.scores()) > 40 and "If" not in kernels(program)
    for level in ("ORT_ENABLE_ALL", "ORT_ENABLE_BASIC", "ORT_DISABLE_ALL"):
        assert min(session_scores(program, level)) > 40


@pytest.mark.parametrize("precision", ["a8w8", "dynamic"])
def test_both_kinds_of_processor_get_the_same_integer_kernels_and_results(precision, monkeypatch):
    programs = []
    for exact in (True, False):
        monkeypatch.setattr(writer, "_signed_kernels_are_exact", lambda w, exact=exact: w.constant(exact))
        programs.append(largest_products(precision))
    signed, unsigned = programs
    assert kernels(signed) == kernels(unsigned)
    assert min(session_scores(signed, config={"session.x64quantprecision": "1"}, against=unsigned.compiled)) > 100


@pytest.mark.parametrize("rows", [1, 5])
def test_8_bit_blocks_do_not_saturate(rows):
    ao = pytest.importorskip("torchao.quantization")
    model = module(lambda self, x: self.layer(x), layer=nn.Linear(128, 16))
    nn.init.constant_(model.layer.weight, 1.0)
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int8, ao.PerGroup(32)))
    program = Program(model, samples(lambda: (torch.rand(rows, 128) * 0.1 + 0.9,)), "cpu", "a8w8")
    assert program.nodes("MatMulNBits") and session_scores(program)[0] > 40


def test_a_file_of_the_first_release_gets_its_session_options(monkeypatch):
    monkeypatch.setattr("requant.targets.cpu.writer.CpuWriter.description", None)
    monkeypatch.setattr(writer, "_LARGEST_SAFE_WEIGHT", 128)
    program = largest_products("a8w8")
    assert cpu.NO_OPTIONS.encode() not in program.files["model.onnx"] and not program.nodes("If")
    assert min(program.scores()) > 40


@pytest.mark.parametrize(("precision", "shape"), [("a16w8", (4, 64)), ("a16w8", (2, 3, 64)), ("a16w4", (4, 24))])
def test_16_bit_activations_keep_their_bits(precision, shape):
    model = module(lambda self, x: self.b(self.a(x).relu()), a=linear(shape[-1], 24), b=linear(24, 32))
    program = Program(model, normal_samples(shape), "cpu", precision)
    assert session_scores(program, "ORT_DISABLE_ALL", against=program.compiled)[0] > 75


def test_a_conversion_keeps_both_encodings():
    def forward(self, x):
        y = self.a(x)
        return self.b(y), self.c(torch.cat([y, self.wide(x)], 1)), self.d(y.relu())

    sizes = {"a": 4, "b": 4, "c": 8, "d": 4, "wide": 4}
    layers = seeded(lambda: {name: nn.Conv2d(size, 4, 1) for name, size in sizes.items()})
    layers["wide"].weight.data *= 8
    program = Program(module(forward, **layers), normal_samples((1, 4, 5, 5)), "cpu", "a8w8")
    assert program.nodes("Sum")
    kept = {"session.disable_double_qdq_remover": "1"}
    assert min(session_scores(program, config=kept, against=program.compiled)) > 100


def test_an_rms_norm_is_standard_onnx_and_one_kernel():
    model = module(lambda self, x: self.norm(self.layer(x)), layer=linear(16, 16), norm=nn.RMSNorm(16, 0.1))
    program = Program(model, normal_samples((1, 5, 16)), "cpu", "a8w8")
    file = onnx.load_from_string(program.files["model.onnx"])
    onnx.checker.check_model(file, full_check=True)
    assert (file.ir_version, [(x.domain, x.version) for x in file.opset_import]) == (10, [("", 21)])
    assert kernels(program)["SimplifiedLayerNormalization"] == 1 and program.scores()[0] > 35


def test_a_float_layer_between_integer_ones_stays_float():
    model = seeded(lambda: nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(3))))
    found = kernels(Program(model, normal_samples((1, 4, 9, 9)), "cpu", "a8w8", overrides={"1": "float"}))
    assert (found["QLinearConv"], found["Conv"]) == (2, 1)


def test_a_float_linear_layer_behind_a_reshape_stays_float():
    model = seeded(lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.Linear(5, 5), nn.Conv2d(4, 4, 1)))
    found = kernels(Program(model, normal_samples((1, 4, 5, 5)), "cpu", "a8w8", overrides={"1": "float"}))
    assert (found["QLinearConv"], found["Gemm"]) == (2, 1)


def test_layers_without_an_integer_kernel_are_reported():
    program = Program(*residual(), "cpu", "a16w8")
    assert "no integer kernel for 3 quantized layers" in program.report
    assert program.scores()[0] > 40


def test_rounding_onto_a_pole_or_out_of_a_domain_gives_finite_numbers():
    model = module(lambda self, x: (x.log() * x).sum() + (x / x.flip(0)).mean() + (2 * x - 1).acos())
    data = samples(lambda: (torch.cat([torch.rand(30), torch.tensor([1e-3, 1.0])]),))
    assert Program(model, data, "cpu", "a8w8").compiled(*data[0]).isfinite().all()


def test_a_function_that_needs_a_table_is_refused_without_calibration():
    with pytest.raises(requant.Error, match="erfinv"):
        requant.compile(module(lambda self, x: x.erfinv()), None, "cpu", example=torch.rand(3), precision="dynamic")


@pytest.mark.parametrize("precision", ["a8w8", "dynamic"])
def test_free_batch_and_sequence_axes(precision):
    def forward(self, x, keep):
        y = self.layer(x + self.places(torch.arange(x.shape[1])), src_key_padding_mask=~keep)
        return self.down(y.transpose(1, 2)).flatten(1), y[:, 1:].sum(1) / x.shape[1]

    def draw(batch, length):
        return torch.randn(batch, length, 64), (torch.arange(length) < length - 1).expand(batch, -1)

    parts = seeded(lambda: {"places": nn.Embedding(16, 64), "down": nn.Conv1d(64, 4, 3, 2, 1)})
    free = {0: Dim.AUTO, 1: Dim.AUTO}
    model = module(forward, layer=encoder()[0], **parts)
    program = Program(model, samples(lambda: draw(2, 9)), "cpu", precision, dynamic_shapes=(free, free))
    for shape in ((1, 12), (3, 5)):
        assert min(program.scores(data=[seeded(lambda shape=shape: draw(*shape))])) > 22


def test_one_of_two_free_axes_may_be_empty():
    free = ({0: Dim.AUTO, 1: Dim.AUTO},)
    compiled = requant.compile(linear(8, 4), normal_samples((2, 5, 8)), "cpu", precision="a8w8", dynamic_shapes=free)
    assert compiled(torch.zeros(2, 0, 8)).shape == (2, 0, 4)


@pytest.mark.parametrize(("rows", "peak"), [(1, 127), (4, 63)])
def test_only_a_heavy_linear_layer_gives_up_a_bit(rows, peak):
    graph = compiling.outcome_of(nn.Linear(512, 512), normal((rows, 512)), "cpu").quantized
    (layer,) = (node for node in graph.operations if node.op.kind == "Linear")
    assert layer.inputs[1].data.max() == peak


def test_a_residual_sum_stays_out_of_the_slow_fused_norm():
    model = module(lambda self, x: self.norm(x + self.layer(x)), layer=linear(16, 16), norm=nn.LayerNorm(16))
    nn.init.constant_(model.norm.bias, 0.5)
    found = kernels(Program(model, normal_samples((1, 5, 16)), "cpu", "a8w8"))
    assert found["LayerNormalization"] == 1 and "SkipLayerNormalization" not in found


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU])
def test_a_linear_layer_keeps_its_integer_kernel_before_a_float_activation(activation):
    model = nn.Sequential(linear(16, 16), activation(), linear(16, 4)).eval()
    assert kernels(Program(model, normal_samples((2, 16)), "cpu", "a8w8", overrides={"2": "float"}))["QGemm"] == 1
