"""What the HTP accepts and then gets wrong, each with its guard; and the ways in which its tools fail."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnx.reference
import pytest
import torch
from torch import nn

import requant
from requant.errors import ToolError, UnsupportedError
from requant.ops import Pointwise
from requant.targets.htp import qnn
from requant.targets.htp.chips import CHIPS
from requant.targets.htp.writer import HtpWriter
from requant.targets.onnx.runtime import onnxruntime
from tests.support.onnx_programs import HTP, Program, needs_qnn, normal_samples, samples
from tests.support.small_models import linear, module, seeded, sqnr


def wide_layers():
    layers = seeded(lambda: [nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 96), nn.Linear(96, 5)])
    return nn.Sequential(*layers).eval(), normal_samples((2, 4, 6, 6))


@pytest.fixture
def without_the_extra(monkeypatch):
    monkeypatch.setattr(qnn, "installed", lambda: False)


@needs_qnn
@pytest.mark.parametrize(
    ("precision", "storage", "least", "agreement"),
    [("a8w4", "int4", 14, 25), ("a16w4", "int4", 15, 50), ("a16w16", "int16", 70, 65)],
)
def test_weight_widths(precision, storage, least, agreement):
    program = Program(*wide_layers(), HTP, precision)
    assert program.dequantized(program.nodes("Conv")[0].input[1])[0].dtype.name == storage
    assert len(program.nodes("MatMul")) == (2 if storage == "int4" else 0)  # Blocks.
    assert program.scores("htp")[0] > least
    assert program.scores("htp", against=program.compiled)[0] > agreement
    assert "fp16" not in program.report


@needs_qnn
def test_mixed_widths_stay_in_integers():
    def forward(self, x):
        return self.wide(x) + self.narrow(x).tanh(), self.wide(x) @ self.narrow(x).T

    model = module(forward, wide=linear(), narrow=linear(seed=1))
    program = Program(model, normal_samples((5, 6)), HTP, "a16w8", overrides={"narrow": "a8w8"})
    assert {program.dequantized(node.input[0])[2].dtype.name for node in program.nodes("Gemm")} == {"uint8", "uint16"}
    assert min(program.scores("htp")) > 30
    assert "fp16" not in program.report


@needs_qnn
@pytest.mark.parametrize(
    ("layer", "shape"), [(lambda: nn.Linear(8, 64), (16, 8)), (lambda: nn.Conv1d(8, 64, 1), (1, 8, 16))]
)
def test_tanh_after_a_layer_with_16_positions(layer, shape):
    program = Program(nn.Sequential(seeded(layer), nn.Tanh()).eval(), normal_samples(shape), HTP, "a16w8")
    assert program.scores("htp")[0] > 35


@needs_qnn
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(260, 260, 1, groups=260), (1, 260, 3, 5)),
        (lambda: nn.Conv2d(130, 260, 1, stride=2, groups=130), (1, 130, 4, 6)),
        (lambda: nn.Sequential(nn.Softsign(), nn.BatchNorm1d(260)), (1, 260, 7)),
    ],
)
def test_a_gain_for_each_of_many_16_bit_channels(layer, shape):
    model = seeded(layer).eval()
    for parameter in model.parameters():
        nn.init.uniform_(parameter, 0.5, 2, torch.Generator().manual_seed(0))
    program = Program(model, normal_samples(shape), HTP, "a16w8")
    assert len(program.nodes("Conv")) == 1 and min(*program.scores("htp"), *program.scores()) > 50


@needs_qnn
def test_an_8_bit_rms_norm_with_rows_along_several_axes():
    model = module(lambda self, *xs: [self.norm(x) for x in xs], norm=nn.RMSNorm(8))
    assert min(Program(model, normal_samples((1, 16, 4, 8), (16, 4, 8)), HTP, "a8w8").scores("htp")) > 30


@needs_qnn
def test_a_16_bit_gate_on_a_widened_tensor():
    gate = module(lambda self, x: x * x.sigmoid())
    model = module(lambda self, *xs: [self.gate(x + x.flip(1)) for x in xs], gate=gate)
    data = normal_samples((1, 16, 4, 4), (1, 32, 7, 7), (16, 4, 4), (1, 16, 1, 1))
    assert min(Program(model, data, HTP, "a8w8", overrides={"gate": "a16w8"}).scores("htp")) > 30


@needs_qnn
def test_a_16_bit_silu_between_a_norm_and_a_pool():
    model = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.AdaptiveAvgPool2d(1)).eval()
    assert Program(model, normal_samples((1, 16, 4, 4)), HTP, "a16w8").scores("htp")[0] > 40


@needs_qnn
def test_a_16_bit_hard_sigmoid_that_meets_a_constant():
    ramp = torch.linspace(0, 1, 14)
    model = module(lambda self, x, y: (self.gate(x) * ramp, self.gate(y) + ramp), gate=nn.Hardsigmoid())
    assert min(Program(model, normal_samples((1, 4, 14, 14), (1, 4, 14, 14)), HTP, "a16w8").scores("htp")) > 40


@needs_qnn
def test_a_compile_warns_where_the_emulator_is_wrong(monkeypatch):
    model, data = module(lambda self, x: x.sigmoid() * 3 + x), normal_samples((3, 6))
    assert requant.compile(model, data, HTP, precision="a16w8").report.warning is None
    real = qnn.HtpEngine.__call__
    monkeypatch.setattr(qnn.HtpEngine, "__call__", lambda *given: {name: 2 * y for name, y in real(*given).items()})
    with pytest.warns(requant.AccuracyWarning, match=r"On Qualcomm's emulator, output has an SQNR of -?0\.0 dB"):
        requant.compile(model, data, HTP, precision="a16w8")


@needs_qnn
def test_a_product_of_rank_5_inputs():
    data = normal_samples((2, 2, 3, 4, 8), (2, 1, 3, 8, 4))
    program = Program(module(lambda self, a, b: a @ b), data, HTP, "a8w8", quantized_io=True)
    assert program.scores("htp")[0] > 30


@needs_qnn
def test_both_factors_of_a_product_keep_16_bits():
    program = Program(
        module(lambda self, a, b: a @ b), normal_samples((4, 32), (32, 4)), HTP, "a16w8", quantized_io=True
    )
    assert program.scores("htp")[0] > 65


@needs_qnn
def test_a_faint_channel_and_a_huge_bias():
    layer = linear(16, 4)
    with torch.no_grad():
        layer.weight[1:3] *= 2.0**-20
        layer.bias[1:3] = torch.tensor([0.0, 3.0])
    program = Program(layer, normal_samples((3, 16)), HTP, "a16w8")
    (_, x_scale, _), (_, scales, _), (_, bias_scales, _) = map(program.dequantized, program.nodes("Gemm")[0].input)
    assert scales.min() >= scales.max() * 2.0**-14
    np.testing.assert_array_equal(bias_scales, x_scale * scales)
    assert program.scores("htp")[0] > 45


@needs_qnn
@pytest.mark.parametrize(("precision", "least"), [("a16w8", 50), ("a8w8", 33)])
def test_softmax_over_long_rows_whose_tail_holds_real_mass(precision, least):
    def draw():
        scores = torch.randn(4, 6625)
        return (scores.scatter(1, torch.randint(6625, (4, 1)), torch.empty(4, 1).uniform_(10, 12)),)

    def forward(self, x):
        masked = x.masked_fill(torch.arange(6625) % 7 == 0, -torch.inf)
        return x.softmax(1), x.T.softmax(0), masked.softmax(1)

    program = Program(module(forward), samples(draw), HTP, precision)
    assert min(program.scores("htp", data=program.data[:1])) > least and "fp16" not in program.report


@needs_qnn
@pytest.mark.parametrize("precision", ["a8w4", "a16w4"])
def test_4_bit_layers_with_one_output(precision):
    layers = seeded(lambda: {"a": nn.Conv2d(2, 1, 1), "b": nn.Conv2d(2, 1, 3), "c": nn.Linear(64, 1)})
    model = module(lambda self, x: (self.a(x), self.b(x), self.c(x.flatten(2))), **layers)
    assert min(Program(model, normal_samples((1, 2, 8, 8)), HTP, precision).scores("htp")) > 25


def test_a_result_that_is_always_zero_has_a_scale(without_the_extra):
    model = module(lambda self, x: (self.layer(x).abs() - 99).relu(), layer=linear())
    program = Program(model, normal_samples((3, 6)), HTP, "a16w8")
    assert all(program.constant(node.input[1]) > 0 for node in program.nodes("QuantizeLinear"))


def test_a_misspelled_chip_is_refused():
    with pytest.raises(requant.Error, match="htp-sm8650"):
        requant.compile(linear(), normal_samples((3, 6)), "htp-sm8650x")


@needs_qnn
@pytest.mark.parametrize("target", ["htp-qcs8550", "htp-v73"])
def test_the_compiler_learns_the_generation_of_a_chip_whose_name_it_does_not_know(target):
    # Taken for a v68, it would refuse these weights.
    assert Program(linear(), normal_samples((3, 6)), target, "a16w16").scores("htp")[0] > 70


@needs_qnn
@pytest.mark.parametrize(
    ("chip", "asked", "generation", "size"),
    [
        ("qcs6690", None, 73, 2),
        ("v73", None, 73, 2),
        ("v73", 8, 73, 8),
        ("sm8950", None, 85, 8),
        ("sm8975", None, 85, 12),
    ],
)
def test_the_compiler_is_told_the_vtcm(chip, asked, generation, size, monkeypatch):
    logs, start = [], qnn._Worker.start
    monkeypatch.setattr(
        qnn._Worker, "start", lambda self, *given: (start(self, *given), logs.append(self.log.read_bytes()))
    )
    program = Program(linear(), normal_samples((3, 6)), f"htp-{chip}", "a16w8", vtcm_mb=asked)
    assert b"min_arch = %d\n" % generation in logs[0] and b"vtcm_size = %d\n" % (size << 20) in logs[0]
    assert f"{size} MB of VTCM" in program.report and program.scores("htp")[0] > 40


def test_a_generation_takes_no_more_vtcm_than_any_of_its_chips():
    for chip in CHIPS.values():
        assert CHIPS.get(f"v{chip.generation}", chip).vtcm_mb <= chip.vtcm_mb


@pytest.mark.parametrize(("target", "message"), [("htp-qcs6690", "2 MB at most"), ("cpu", "no use for vtcm_mb")])
def test_more_vtcm_than_the_chip_has_is_refused(target, message):
    with pytest.raises(requant.Error, match=message):
        requant.compile(linear(), normal_samples((3, 6)), target, vtcm_mb=4)


@needs_qnn
def test_the_files_ask_for_no_newer_runtime_than_they_need():
    model = module(lambda self, x: self.norm(x) + x, norm=nn.RMSNorm(8, 0.5))
    program = Program(model, normal_samples((4, 8)), HTP, "a16w8")
    for name in ("model.onnx", "model_ctx.onnx"):
        file = onnx.load_from_string(program.files[name])
        onnx.checker.check_model(file, full_check=True)
        assert (file.ir_version, {x.domain: x.version for x in file.opset_import}) == (10, {"": 21, "com.microsoft": 1})
    assert min(*program.scores(), *program.scores("htp")) > 60 and "fp16" not in program.report
    version = program.manifest["tools"]["qairt"]
    assert f"v{version}.".encode() in program.files["model_ctx.onnx"] and f"QAIRT {version} or newer" in program.report


def test_an_old_chip_refuses_16_bit_weights():
    with pytest.raises(requant.Error, match="a16w16"):
        requant.compile(linear(), normal_samples((3, 6)), "htp-sm8450", precision="a16w16")


def lower_tanh_as(monkeypatch, kind):
    def write(w, node, op):
        return w.apply(kind, w[node.inputs[0]], to=node.type.encoding)

    monkeypatch.setitem(HtpWriter.lowerings, Pointwise, write)
    return nn.Sequential(linear(), nn.Tanh()).eval()


@needs_qnn
def test_hidden_fp16_is_reported(monkeypatch):
    assert "fp16" in Program(lower_tanh_as(monkeypatch, "Tan"), normal_samples((3, 6)), HTP, "a16w8").report


@needs_qnn
def test_what_the_compiler_refuses_is_named_and_not_run_on_the_cpu(monkeypatch):
    with pytest.raises(UnsupportedError, match="tanh in module 1"):
        Program(lower_tanh_as(monkeypatch, "Erf"), normal_samples((3, 6)), HTP, "a16w8")


@needs_qnn
def test_a_failed_run_is_not_repeated_on_the_cpu():
    program = Program(
        seeded(lambda: nn.Embedding(9, 4)), samples(lambda: (torch.randint(9, (3,)).int(),)), HTP, "a16w8"
    )
    files = {"model.onnx": program.files["model.onnx"]}  # The CPU could run this one, and takes -1 as the last row.
    engine = qnn.HtpEngine("model.onnx", files, CHIPS["sm8650"])
    name = program.graph.input[0].name
    with pytest.raises(ToolError, match="could not run"):
        engine({name: np.array([[0, -1, 2]], np.int32)})
    (rows,) = engine({name: np.array([[0, 8, 2]], np.int32)}).values()
    assert sqnr(program.model.weight[[0, 8, 2]], torch.from_numpy(rows)) > 80


def test_the_default_engine_keeps_16_bit_activations(without_the_extra):
    program = Program(*wide_layers(), HTP, "a16w4")
    reference = onnx.reference.ReferenceEvaluator(program.files["model.onnx"])
    (x,) = program.data[0]
    (expected,) = reference.run(None, {program.graph.input[0].name: x.numpy()})
    assert sqnr(torch.from_numpy(expected), program.compiled(x)) > 70


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_chose(monkeypatch, given, expected):
    monkeypatch.setitem(sys.modules, "onnxruntime", object())
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", given or "")
    if given is None:
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    onnxruntime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == expected


def test_listing_the_targets_does_not_import_onnxruntime():
    script = "import sys, requant.targets.registry as r; r.target_names(); sys.exit('onnxruntime' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_crash_becomes_an_error_with_the_log(monkeypatch, tmp_path):
    worker = tmp_path / "worker.py"
    worker.write_text(
        "import os, sys; print('telemetry', os.environ['ORT_DISABLE_TELEMETRY'], file=sys.stderr); os._exit(139)"
    )
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(qnn, "WORKER", worker)
    monkeypatch.setattr(qnn, "installed", lambda: True)
    with pytest.raises(ToolError, match=r"(?s)crashed, with exit status 139.*telemetry 1"):
        requant.compile(linear(), normal_samples((3, 6)), HTP, precision="a8w8")


def test_without_the_extra_the_onnx_file_is_still_written(without_the_extra):
    program = Program(linear(), normal_samples((3, 6)), HTP, "a16w8")
    assert "model_ctx.onnx" not in program.files
    assert ".[qualcomm]" in program.report
    assert program.scores()[0] > 40
    with pytest.raises(ToolError, match="qualcomm"):
        program.scores("htp")


@needs_qnn
def test_one_partition_with_its_traffic_and_the_same_bytes_each_time():
    first, second = (Program(*wide_layers(), HTP, "a8w8") for _ in range(2))
    assert [node.op_type for node in onnx.load_from_string(first.files["model_ctx.onnx"]).graph.node] == ["EPContext"]
    assert "read_total_bytes" in first.files["report.json"].decode()
    for name in ("model.onnx", "model_ctx.onnx", "model_ctx_qnn.bin"):
        assert first.files[name] == second.files[name]


@needs_qnn
def test_shards_agree_with_the_uncut_program():
    model, data = wide_layers()
    whole, cut = (requant.compile(model, data, HTP, precision="a16w8", effort="fast", shards=n) for n in (1, 2))
    assert torch.equal(cut(*data[0]), whole(*data[0]))
    assert sqnr(whole(*data[0]), cut.run(*data[0], engine="htp")) > 60
