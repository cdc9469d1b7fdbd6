"""Write small ONNX files from the standard's text form, and compare their translation with onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import torch
from onnx import numpy_helper

from requant.frontends.file import capture_file
from requant.frontends.file_example import file_example
from requant.frontends.models import read_model_file
from requant.frontends.onnx_runtime import onnxruntime, session_options
from requant.ir.evaluate import Interpreter
from requant.ir.verify import verify
from requant.simplify import simplify


def model_of(text, opset=21, **weights):
    """`text` is a graph without its name, and then any functions. A weight that is a tuple is noise of that shape."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model, random = onnx.parser.parse_model(f"{header} main {text}"), np.random.default_rng(0)
    for name, weight in weights.items():
        array = random.normal(0, 0.5, weight).astype(np.float32) if isinstance(weight, tuple) else np.asarray(weight)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def saved(folder, text, opset=21, **weights):
    onnx.save(model_of(text, opset, **weights), folder / "model.onnx")
    return folder / "model.onnx"


def noise(path, seed=1, **given):
    """A sample. Integers are 0 to 3."""
    random, sample = np.random.default_rng(seed), {}
    for port in read_model_file(path).inputs:
        if port.name in given:
            sample[port.name] = np.asarray(given[port.name], port.dtype)
        else:
            drawn = random.normal(size=port.shape) if "float" in port.dtype else random.integers(0, 4, port.shape)
            sample[port.name] = np.asarray(drawn, port.dtype)
    return sample


def on_runtime(path, sample):
    return onnxruntime().InferenceSession(path, session_options("ORT_DISABLE_ALL")).run(None, sample)


def captured(path, sample, cut_at=()):
    file = read_model_file(path, cut_at)
    return capture_file(file, file_example(file, sample), {})


def interpreted(capture, sample, graph=None):
    leaves = capture.signature
    feed = {leaf.name: leaf.real(torch.from_numpy(sample[leaf.name])) for leaf in leaves.inputs if leaf.name}
    outputs = Interpreter(graph or capture.graph)(feed)
    return [leaf.own(outputs[leaf.name]).numpy() for leaf in leaves.outputs]


def assert_like_runtime(path, tolerance=2e-5, **given):
    """As it is translated and once it is simplified, which is the graph returned. `tolerance` is of the peak."""
    sample = noise(path, **given)
    capture, expected = captured(path, sample), on_runtime(path, sample)
    simple = simplify(capture.graph)
    for graph in capture.graph, simple:
        verify(graph)
        for actual, wanted in zip(interpreted(capture, sample, graph), expected, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            wanted = wanted.astype(np.float64)
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())
    return simple
