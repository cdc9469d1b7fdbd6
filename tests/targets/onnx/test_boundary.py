"""The edges of the file, and models that arrive quantized, on both targets."""

import numpy as np
import onnx
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.nn import functional

from requant.targets.onnx import model as onnx_model
from tests.support.onnx_programs import HTP, Program, needs_qnn, normal_samples, samples
from tests.support.small_models import linear, module, seeded

QUANTIZED = torch.ops.quantized_decomposed
targets = pytest.mark.parametrize(("target", "engine"), [("cpu", None), pytest.param(HTP, "htp", marks=needs_qnn)])


def crowded_edges():
    def forward(self, x, ignored, ids):
        weight = QUANTIZED.dequantize_per_channel(self.codes, self.scales, None, 0, -127, 127, torch.int8)
        y = functional.linear(x, weight)
        return y, y, y.softmax(-1), x, x.tanh() + x, x, weight, self.table.weight, self.table(ids), ids, torch.arange(3)

    codes = seeded(lambda: torch.randint(-127, 128, (4, 6), dtype=torch.int8))
    model = module(
        forward, codes=codes, scales=torch.linspace(2, 4, 4) / 1000, table=seeded(lambda: nn.Embedding(5, 3))
    )
    return model, samples(lambda: (torch.randn(3, 6), torch.randn(2), torch.randint(5, (2,))))


@targets
def test_one_quantize_after_an_input_and_one_dequantize_before_an_output(target, engine):
    program = Program(*crowded_edges(), target, "a8w8")
    onnx.checker.check_model(program.files["model.onnx"], full_check=True)
    assert [value.name for value in program.graph.input] == ["x", "ids"]
    assert [node.op_type for node in program.graph.node if "x" in node.input] == ["QuantizeLinear"]
    floats = [
        value.name for value in program.graph.output if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    ]
    assert [program.producer(name).op_type for name in floats] == ["DequantizeLinear"] * 9
    assert min(program.scores(engine)) > 30
    assert ("several scales" in program.report) == (target == HTP)
    assert "fp16" not in program.report


@targets
def test_quantized_io(target, engine):
    program = Program(*crowded_edges(), target, "a8w8", quantized_io=True)
    onnx.checker.check_model(program.files["model.onnx"], full_check=True)
    assert [entry["dtype"] for entry in program.manifest["outputs"]] == ["uint8"] * 9 + ["int64"] * 2
    assert [node.op_type for node in program.graph.node if "x" in node.input].count("QuantizeLinear") == 0
    assert "several scales" in program.report
    assert min(program.scores(engine)) > 30


@targets
def test_named_state_crosses_as_integers(target, engine):
    model = module(lambda self, x, h: (self.layer(x) - h, (self.layer(x) + h).tanh()), layer=linear())
    program = Program(model, normal_samples((3, 6), (3, 4)), target, "a16w8", state={"h": 1}, quantized_io=["h"])
    (x, before), (y, after) = program.manifest["inputs"], program.manifest["outputs"]
    assert (x["dtype"], y["dtype"], before["dtype"]) == ("float32", "float32", "uint16")
    assert all(before[key] == after[key] for key in ("dtype", "scale", "zero_point"))
    assert min(program.scores(engine, data=[(program.data[0][0], torch.rand(3, 4) - 0.5)])) > 40


@targets
def test_weights_beyond_the_size_limit_go_to_their_own_file(target, engine, monkeypatch):
    monkeypatch.setattr(onnx_model, "LARGEST_INLINE_BYTES", 1000)
    program = Program(linear(128, 128), normal_samples((3, 128)), target, "a8w8")
    assert len(program.files["model.onnx"]) < 128 * 128 <= len(program.files["model.onnx.data"])
    assert min(program.scores() + program.scores(engine)) > 30


@targets
@pytest.mark.parametrize("low", [-128, -40])
def test_given_integers_and_scales_are_kept(target, engine, low):
    def pair(x, scale, zero_point):
        form = scale, zero_point, low, 127, torch.int8
        return QUANTIZED.dequantize_per_tensor(QUANTIZED.quantize_per_tensor(x, *form), *form)

    def forward(self, x):
        first = QUANTIZED.dequantize_per_channel(self.first, self.scales, None, 0, -127, 127, torch.int8)
        second = QUANTIZED.dequantize_per_tensor(self.second, 0.004, 9, -128, 127, torch.int8)
        y = pair(functional.conv2d(pair(x, 0.03, 5), first, self.bias), 0.025, -20)
        return pair(functional.linear(y.flatten(1), second), 0.035, 0)

    def parts():
        first, second = (torch.randint(-127, 128, shape, dtype=torch.int8) for shape in ((4, 3, 2, 2), (5, 16)))
        return {"first": first, "second": second, "scales": torch.linspace(2, 4, 4) / 1000, "bias": torch.randn(4) / 4}

    model = module(forward, **seeded(parts))
    program = Program(model, normal_samples((2, 3, 3, 3)), target, "a8w8")
    (convolution,), (product,) = program.nodes("Conv"), program.nodes("Gemm")
    codes, scales, _ = program.dequantized(convolution.input[1])
    np.testing.assert_array_equal(codes, model.first)
    np.testing.assert_array_equal(scales, model.scales)
    codes, scale, zero_point = program.dequantized(product.input[1])
    np.testing.assert_array_equal(codes.astype(int) - zero_point, model.second.int() - 9)
    given = {float(program.constant(node.input[1])) for node in program.nodes("QuantizeLinear")} | {float(scale)}
    assert given == set(np.float32([0.03, 0.025, 0.035, 0.004]).tolist())
    assert program.scores(engine)[0] > 28


@targets
def test_given_4_bit_blocks_are_kept_where_the_target_holds_them(target, engine):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(linear(64, 6)).eval()
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    program = Program(model, normal_samples((2, 64)), target, "a16w8")
    assert len(program.nodes("MatMulNBits")) == (target == "cpu")
    assert ("cannot hold weights" in program.report) == (target == HTP)  # Their scales are not whole multiples.
    assert program.scores(engine)[0] > 38
