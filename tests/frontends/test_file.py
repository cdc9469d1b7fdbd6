"""What every file format shares, on a front end for one quantized layer."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import requant
from requant import ops
from requant.frontends.file import Port, Translation, at_node
from requant.frontends.file_example import file_example
from requant.frontends.file_layout import channels_last_tensors
from requant.frontends.torch import capture
from requant.frontends.value import Value
from requant.numerics.encoding import Codes, Encoding
from tests.support.small_models import module

WEIGHT = np.random.default_rng(0).integers(-127, 128, (5, 8))
NAME_IN, NAME_OUT = "serving/in put:0", "out */ é:0"


@dataclass(frozen=True)
class Layer:
    inputs: tuple
    output: Port
    path: Path = Path("layer.onnx")
    reference_name: str = "the float interpreter"

    def translate(self, builder, inputs):
        at_node(builder, "dense/MatMul", "Gemm")
        weight = builder.constant(WEIGHT, Encoding.per_tensor(Codes.symmetric(8), 0.01))
        y = Value(builder, builder.add(ops.Linear(), inputs[NAME_IN].node, weight, builder.constant(np.zeros(5))))
        return Translation([(self.output, y.apply(ops.Pin(self.output.encoding)))])

    def reference(self):
        return None


def layer(signed):
    def port(name, size, scale, zero_point):
        encoding = Encoding.per_tensor(Codes.full(8, signed), scale, zero_point + 128 * (not signed))
        return Port(name, encoding.codes.dtype.name, (1, size), encoding)

    return Layer((port(NAME_IN, 8, 0.02, -9),), port(NAME_OUT, 5, 0.06, 7))


@pytest.mark.parametrize(
    ("target", "signed"), [("ethos-u55-128", False), ("ethos-u85-256", True), ("cpu", True), ("htp-sm8650", True)]
)
def test_an_integer_file_takes_and_gives_its_own_integers(target, signed, monkeypatch, tmp_path):
    file = layer(signed)
    monkeypatch.setattr("requant.request.read_model_file", lambda *_: file)
    compiled = requant.compile(file.path, None, target)
    assert "against the float interpreter" in str(compiled.report)
    compiled.save(tmp_path, formats=["c", "tflite"] if "ethos" in target else None)

    (given,), gives = (port.encoding for port in file.inputs), file.output.encoding
    codes = np.random.default_rng(1).integers(given.codes.low, given.codes.high, (16, 8)).astype(given.codes.dtype)
    expected = gives.quantize(given.dequantize(codes) @ WEIGHT.T * 0.01)
    loaded = requant.load(tmp_path)
    manifest = loaded.runner.manifest
    assert [(x.name, x.dtype, x.scale, x.zero_point) for x in (*manifest.inputs, *manifest.outputs)] == [
        (port.name, port.dtype, port.encoding.scale, port.encoding.zero_point) for port in (*file.inputs, file.output)
    ]
    for actual in compiled(codes), loaded({NAME_IN: codes}), loaded((codes,)), loaded.run(codes, raw=True):
        assert actual.numpy().dtype == expected.dtype
        assert np.abs(actual.numpy().astype(int) - expected).max() <= 1


def test_a_sample_fixes_free_axes_and_may_leave_state_out():
    ports = Port("x", "float32", (None, 3, None)), Port("h", "float32", (None, 4)), Port("rate", "int64", ())
    file = replace(layer(True), inputs=ports)
    for sample in {"rate": 8000, "x": np.ones((3, 7))}, {"x": torch.ones(1, 3, 7), "rate": np.int64(8000)}:
        x, h, rate = file_example(file, sample, state=["h"]).args
        assert (x.shape, x.dtype, h.tolist(), rate) == ((1, 3, 7), torch.float32, [[0] * 4], 8000)
    for sample, message in (None, "x has free axes"), (torch.ones(1, 3, 7), "lacks h"):
        with pytest.raises(requant.Error, match=message):
            file_example(file, sample)


def test_real_numbers_for_an_integer_input_are_refused_with_its_scale():
    with pytest.raises(requant.Error, match=r"takes int8 there.*0\.02 \* \(integer - -9\)"):
        file_example(layer(True), torch.full((1, 8), 0.5))


def test_cut_at_is_refused_for_pytorch():
    with pytest.raises(requant.Error, match="cut_at is for ONNX and TFLite"):
        requant.compile(torch.nn.ReLU(), [torch.ones(1, 2)], "cpu", cut_at="relu")


@pytest.mark.parametrize("usual", [False, True])
def test_the_windows_say_which_tensors_are_nhwc(usual):
    def forward(m, nhwc, nchw, unknown):
        y = m.conv((nhwc * 2).permute(0, 3, 1, 2)) + m.conv(nchw - 1)
        return {"first": y.sigmoid(), "last": torch.cat([y, -y], 2).permute(0, 2, 3, 1).relu(), "plain": unknown + 1}

    model = module(forward, conv=torch.nn.Conv2d(4, 4, 1))
    graph = capture(model, tuple(torch.rand(3, 1, 4, 4, 4)), {}).graph
    assert channels_last_tensors(graph, usual) == {"nhwc", "last", *["unknown", "plain"] * usual}
