"""Models that arrive quantized keep their integers and scales."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.nn import functional

from requant import ops
from requant.frontends.torch import capture
from tests.support.capturing import assert_matches, check, operators
from tests.support.small_models import module

QUANTIZED = torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pair(x, scale, zero_point, form=INT8):
    codes = QUANTIZED.quantize_per_tensor(x, scale, zero_point, *form)
    return QUANTIZED.dequantize_per_tensor(codes, scale, zero_point, *form)


def test_a_pair_is_one_pin_and_a_repeated_pair_vanishes():
    def forward(self, x):
        y = pair(pair(x, 0.1, 3), 0.1, 3)
        return pair(y, self.scale, self.zero, (0, 255, torch.uint8)), pair(x * 9, 1.0, 0)

    graph = check(module(forward, scale=torch.tensor(0.25), zero=torch.tensor(100)), torch.randn(20)).graph
    assert [node.op.kind for node in operators(graph)] == ["Pin", "Pin", "Scale", "Pin"]
    pins = [str(node.op.encoding) for node in operators(graph, ops.Pin)]
    assert pins == ["i8 scale=0.1 zero=3", "u8 scale=0.25 zero=100", "i8 scale=1 zero=0"]


def test_codes_at_the_boundary_and_activations_with_several_scales():
    def forward(self, x, codes):
        rows = self.scales, self.zeros, 0, *INT8
        return (
            QUANTIZED.quantize_per_tensor(x, 0.01, 5, *INT8),
            QUANTIZED.dequantize_per_tensor(codes, 0.5, 1, *INT8),
            QUANTIZED.dequantize_per_channel(QUANTIZED.quantize_per_channel(x, *rows), *rows),
            torch.fake_quantize_per_tensor_affine(x, 0.125, 0, -8, 7),
        )

    model = module(forward, scales=torch.tensor([0.01, 0.25]), zeros=torch.tensor([0, 9]))
    check(model, torch.randn(2, 9), torch.randint(-128, 128, (4,), dtype=torch.int8))


@pytest.mark.parametrize(
    ("shape", "axis", "use", "size"),
    [
        ((5, 4), 0, functional.linear, (2, 4)),
        ((4, 5), 1, torch.matmul, (2, 4)),
        ((5, 4), 0, lambda x, w: torch.addmm(torch.ones(5), x, w.t()), (2, 4)),
        ((5, 4, 3), 0, functional.conv1d, (1, 4, 6)),
        ((5, 4, 2, 2, 2), 0, functional.conv3d, (1, 4, 3, 3, 3)),
        ((4, 5, 3, 3), 1, lambda x, w: functional.conv_transpose2d(x, w, stride=2), (1, 4, 3, 3)),
    ],
)
def test_a_weight_reaches_its_layer_with_its_integers(shape, axis, use, size):
    def forward(self, x):
        weight = QUANTIZED.dequantize_per_channel(self.codes, self.scales, None, axis, -127, 127, torch.int8)
        return use(x, weight), weight

    model = module(forward, codes=torch.randint(-127, 128, shape, dtype=torch.int8), scales=torch.rand(5) / 99)
    graph = check(model, torch.randn(size)).graph
    weight = operators(graph, ops.Linear | ops.Conv)[0].inputs[1]
    assert weight.encoding.axis == 0
    np.testing.assert_array_equal(weight.encoding.scales[:5], model.scales)
    assert sorted(weight.data[weight.data != 0]) == sorted(model.codes[model.codes != 0].tolist())
    np.testing.assert_array_equal(graph.outputs["output_1"].data, model.codes)


def test_scales_for_blocks():
    def forward(self, x):
        weight = QUANTIZED.dequantize_per_channel_group(
            self.codes, self.scales, None, -8, 7, torch.int8, 4, torch.float32
        )
        return x @ weight.t()

    model = module(forward, codes=torch.randint(-8, 8, (3, 8), dtype=torch.int8), scales=torch.rand(3, 2))
    weight = operators(check(model, torch.randn(2, 8)).graph)[0].inputs[1]
    assert (weight.encoding.bits, weight.encoding.axis, weight.encoding.block) == (4, 1, 4)
    np.testing.assert_array_equal(weight.data, model.codes)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("exported", [False, True])
def test_torchao_weight_only(bits, exported):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 6)).eval()
    config = ao.Int8WeightOnlyConfig() if bits == 8 else ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
    ao.quantize_(model, config)
    args = (torch.randn(2, 64),)
    captured = capture(torch.export.export(model, args) if exported else model, args, {})
    assert_matches(captured, model(*args), args)
    (layer,) = operators(captured.graph, ops.Linear)
    weight = layer.inputs[1]
    assert (weight.encoding.bits, weight.encoding.block) == (bits, None if bits == 8 else 32)
    np.testing.assert_array_equal(weight.data, model[0].weight.qdata)
    np.testing.assert_array_equal(weight.encoding.scales.ravel(), model[0].weight.scale.flatten())


def test_a_pt2e_model():
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    x = torch.randn(2, 2, 4, 4)
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = pt2e.prepare_pt2e(torch.export.export(model.eval(), (x,)).module(), quantizer)
    prepared(x)
    converted = pt2e.convert_pt2e(prepared)
    captured = check(converted, x)
    torch.testing.assert_close(captured.reference()(x), converted(x))
    layers = operators(captured.graph, ops.Conv | ops.Linear)
    assert [(type(layer.inputs[0].op), layer.inputs[1].encoding.axis) for layer in layers] == [(ops.Pin, 0)] * 2
