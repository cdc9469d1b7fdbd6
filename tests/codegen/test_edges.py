import json
import math

import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao.quantization.fx._decomposed import quantized_decomposed_lib  # noqa: F401

import requant
from tests.support.compiling import assert_close_when_compiled
from tests.support.small_models import module, normal, sqnr

IMAGE = (1, 3, 5, 6)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def manifest_of(compiled, folder):
    compiled.save(folder)
    return json.loads((folder / "manifest.json").read_text())


@pytest.mark.parametrize("target", ["cpu", "htp-v73"])
def test_an_onnx_file_takes_and_returns_nhwc(target, tmp_path):
    model = module(lambda m, x: (m.conv(x), x.mean((2, 3))), conv=nn.Conv2d(3, 4, 1))
    compiled = assert_close_when_compiled(model, normal(IMAGE), 25, target, channels_last=True)
    manifest = manifest_of(compiled, tmp_path)
    assert [x["permutation"] for x in manifest["inputs"] + manifest["outputs"]] == [[0, 2, 3, 1], [0, 2, 3, 1], None]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    x = torch.randn(IMAGE)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    found, _ = session.run(None, {"x": x.permute(0, 2, 3, 1).contiguous().numpy()})
    assert sqnr(model(x)[0].detach().permute(0, 2, 3, 1), torch.from_numpy(found)) > 25


@pytest.mark.parametrize(
    ("penalty", "mask_of"),
    [
        (lambda mask: mask, lambda keep: torch.zeros(keep.shape).masked_fill(~keep, -math.inf)),
        (lambda mask: (1 - mask) * -10000.0, torch.Tensor.float),
    ],
)
def test_quantized_io_leaves_a_float_mask_as_it_is(penalty, mask_of, tmp_path):
    model = module(lambda m, x, mask: (m.scores(x) + penalty(mask)[:, None]).softmax(-1), scores=nn.Linear(8, 6))

    def draw():
        return torch.randn(2, 6, 8), mask_of(torch.arange(6) < torch.randint(2, 7, (2, 1)))

    compiled = assert_close_when_compiled(model, draw, 30, "cpu", quantized_io=True)
    assert [x["dtype"] for x in manifest_of(compiled, tmp_path)["inputs"]] == ["uint8", "float32"]


@pytest.mark.parametrize("target", ["tosa", "cpu"])
@pytest.mark.parametrize("codes", [(0, -7, 7, torch.int8), (60, 0, 127, torch.uint8)])
def test_an_input_pinned_to_a_narrow_range_saturates_there(target, codes):
    def forward(m, x):
        library = torch.ops.quantized_decomposed
        return library.dequantize_per_tensor(library.quantize_per_tensor(x, 0.02, *codes), 0.02, *codes)

    assert_close_when_compiled(
        module(forward),
        normal((4, 8)),
        100,
        target,
        calibration=4,
        **({"quantized_io": True} if target == "cpu" else {}),
    )


@pytest.mark.parametrize("activation", [torch.sigmoid, torch.clone])
def test_boxes_scaled_by_a_constant_leave_the_scores_their_own_range(activation):
    gain = torch.tensor([640.0, 480, 640, 480, 1, 1, 1]).view(1, 7, 1, 1)
    model = module(lambda m, x: (activation(m.head(x)) * m.gain).flatten(2).mT, head=nn.Conv2d(3, 7, 1), gain=gain)
    compiled = assert_close_when_compiled(model, normal(IMAGE), 30)
    x = torch.randn(IMAGE)
    assert sqnr(model(x)[..., 4:].detach(), compiled(x)[..., 4:]) > 30


def test_an_output_with_no_elements_is_refused():
    with pytest.raises(requant.Error, match=r"output_0 has the shape \[0, 8\]"):
        requant.compile(module(lambda m, x: (x[:0], x * 2)), [torch.randn(2, 8)], "tosa")


def test_an_index_out_of_range_in_a_sample_is_refused():
    samples = [torch.tensor([[1, 2]]), torch.tensor([[1, 12]])]
    with pytest.raises(requant.Error, match=r"Gather in module 0.*out of range"):
        requant.compile(nn.Sequential(nn.Embedding(10, 4)).eval(), samples, "tosa", effort="fast")


def test_integers_past_32_bits_are_refused_on_an_npu_only():
    model = module(lambda m, ids: ids * 1_000_003 % 50)
    with pytest.raises(requant.Error, match=r"Mul in .* reaches 30,000,090,000"):
        requant.compile(model, [torch.tensor([[1, 30_000]])], "tosa")
    assert_close_when_compiled(model, lambda: (torch.randint(30_000, (1, 8)),), 0, "cpu", calibration=2)


@pytest.mark.parametrize("scales", [(0.02, 0.5), (0.5, 0.02)])
def test_two_pinned_encodings_in_a_row_both_hold_on_a_cpu(scales):
    def forward(m, x):
        library = torch.ops.quantized_decomposed
        for scale in scales:
            encoding = scale, 0, -128, 127, torch.int8
            x = library.dequantize_per_tensor(library.quantize_per_tensor(x, *encoding), *encoding)
        return x

    assert_close_when_compiled(module(forward), normal((4, 8)), 100, "cpu", calibration=4)
