"""Files as onnxruntime's own quantizers write them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import requant
from requant import ops
from requant.frontends.onnx_runtime import onnxruntime
from requant.ir import Role
from tests.support.onnx_files import assert_like_runtime, captured, interpreted, noise, on_runtime, saved

onnxruntime()
from onnxruntime import quantization  # noqa: E402
from onnxruntime.quantization import QuantFormat, QuantType  # noqa: E402

CNN = """(float[1, 3, 8, 8] x) => (float[1, 5] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  b = Relu (a)  c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    d = Conv <group = 8, pads = [1, 1, 1, 1]> (c, w2, b1)  e = Sigmoid (d)  f = Mul (d, e)  g = Add (f, c)
    h = LeakyRelu <alpha = 0.1> (d)  i = Concat <axis = 1> (g, h)  j = AveragePool <kernel_shape = [2, 2]> (i)
    k = GlobalAveragePool (j)  l = Flatten (k)  m = MatMul (l, w3)  y = Gemm <transB = 1> (m, w4, b4)
}"""
WEIGHTS = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 1, 3, 3), "w3": (16, 8), "w4": (5, 8), "b4": (5,)}
FORMS = {
    "Q/DQ int8": {"per_channel": True},
    "Q/DQ uint8": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    "Q/DQ int16": {"activation_type": QuantType.QInt16, "per_channel": True},
    "Q/DQ int4 weights": {"weight_type": QuantType.QInt4, "per_channel": True},
    "QLinear uint8": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8, "per_channel": True},
    "QLinear int8": {"quant_format": QuantFormat.QOperator},
}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, path):
        self.samples = (noise(path, seed) for seed in range(8))

    def get_next(self):
        return next(self.samples, None)


def quantized(folder, form):
    path = saved(folder, CNN, **WEIGHTS)
    quantization.quantize_static(path, folder / "quantized.onnx", Samples(path), **FORMS[form])
    return folder / "quantized.onnx"


def constants(path):
    return {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("form", FORMS)
def test_scales_and_weights_are_kept(form, tmp_path):
    path = quantized(tmp_path, form)
    graph, stored = assert_like_runtime(path, 0.02), constants(path)
    pinned = {np.float32(node.op.encoding.scale) for node in graph.operations if isinstance(node.op, ops.Pin)}
    assert {stored[f"{name}_scale"][()] for name in "xdmy"} <= pinned
    weights = [node.inputs[1] for node in graph.operations if node.op.role is Role.WEIGHTED]
    for name, weight in zip(("w1", "w2", "w3", "w4"), weights, strict=True):
        codes = stored[f"{name}_quantized"].astype(int) - 128 * (form == "Q/DQ uint8")
        np.testing.assert_equal(weight.data, codes.T if name == "w3" else codes)
        np.testing.assert_equal(np.unique(weight.type.encoding.scales), np.unique(stored[f"{name}_scale"]))


@pytest.mark.parametrize(
    ("form", "target"),
    [
        ("Q/DQ int8", "ethos-u55-128"),
        ("QLinear uint8", "ethos-u85-256"),
        ("Q/DQ uint8", "htp-sm8650"),
        ("QLinear int8", "cpu"),
    ],
)
def test_a_quantized_file_compiles_without_calibration(form, target, tmp_path):
    path = quantized(tmp_path, form)
    compiled = requant.compile(path, None, target, effort="fast")
    assert all(graph.device != "host" for graph in compiled.runner.manifest.graphs)
    step = constants(path)["y_scale"]
    for sample in (noise(path, seed) for seed in range(20, 24)):
        np.testing.assert_allclose(compiled(sample), on_runtime(path, sample)[0], rtol=0, atol=3.01 * step)


def test_integer_inputs_and_outputs_stay_the_files_own(tmp_path):
    text = "(uint8[2, 8] x) => (uint8[2, 4] y) { y = QLinearMatMul (x, xs, xz, w, ws, wz, ys, yz) }"
    codes = np.random.default_rng(0).integers(-127, 128, (8, 4), np.int8)
    constants = {"xs": 0.02, "xz": np.uint8(120), "ws": 0.01, "wz": np.int8(0), "ys": 0.06, "yz": np.uint8(131)}
    path = saved(tmp_path, text, w=codes, **constants)
    compiled, x = requant.compile(path, None, "tosa"), np.arange(0, 256, 16, np.uint8).reshape(2, 8)
    assert (y := compiled(x).numpy()).dtype == np.uint8
    assert np.abs(y.astype(int) - on_runtime(path, {"x": x})[0]).max() <= 1


@pytest.mark.parametrize("fused", [False, True])
def test_a_dynamically_quantized_file_keeps_its_weights(fused, tmp_path):
    text = """(float[4, 1, 8] x) => (float[] y) {
        a = MatMul (x, w)  b = Add (a, bias)  y = LSTM <hidden_size = 4> (b, gates, recurrence)
    }"""
    source, path = (
        saved(tmp_path, text, w=(8, 6), bias=(6,), gates=(1, 16, 6), recurrence=(1, 16, 4)),
        tmp_path / "q.onnx",
    )
    quantization.quantize_dynamic(source, path, per_channel=True)
    if fused:
        options = onnxruntime().SessionOptions()
        options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        onnxruntime().InferenceSession(path, options)
        path = tmp_path / "fused.onnx"
        assert "DynamicQuantizeMatMul" in {node.op_type for node in onnx.load(path).graph.node}
    with pytest.warns(UserWarning, match="scales at run time"):
        capture = captured(path, sample := noise(path))
    assert all(node.inputs[1].type.encoding for node in capture.graph.operations if isinstance(node.op, ops.Linear))
    np.testing.assert_allclose(interpreted(capture, sample)[0], on_runtime(source, sample)[0], atol=0.02)
