"""Reading files: external data, refusals, cuts and damage."""

import ast
import os
import re
import warnings

import numpy as np
import onnx
import pytest
import torch

import requant
from requant.errors import UnsupportedError
from tests.support.onnx_files import assert_like_runtime, captured, interpreted, model_of, noise, on_runtime, saved
from tests.support.small_models import sqnr

LAYER = "(float[1, 8] x) => (float[] y) { m = MatMul (x, w)  y = Tanh (m) }"
DETECTOR = """(float[1, 6, 8] x) => (int64[] kept, float[] best) {
    [head] raw = MatMul (x, w)  boxes, logits = Split <axis = 2> (raw, widths)
    chances = Sigmoid (logits)  scores = Transpose <perm = [0, 2, 1]> (chances)
    [nms] kept = NonMaxSuppression (boxes, scores, most)
    places = Gather <axis = 1> (kept, two)  best = Gather <axis = 1> (boxes, places)
}"""


def one_line(path, message):
    with pytest.raises(requant.Error, match=message) as caught:
        requant.compile(path, [torch.ones(1, 8)], "cpu")
    assert "\n" not in str(caught.value)


def external(folder, location="weights.bin"):
    """The weights are saved beside the model, which then says that they are at `location`."""
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(model_of(LAYER, w=(8, 64)), path, save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    next(x for x in model.graph.initializer[0].external_data if x.key == "location").value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data(tmp_path):
    assert_like_runtime(external(tmp_path / "model"))


def test_external_data_in_a_download_cache_of_links(tmp_path):
    real, links = external(tmp_path / "blobs"), tmp_path / "snapshot"
    expected = on_runtime(real, sample := noise(real))
    links.mkdir()
    for index, file in enumerate(sorted(real.parent.iterdir())):
        (links / file.name).symlink_to(file.rename(file.with_name(f"blob{index}")))
    capture = captured(links / "model.onnx", sample)
    np.testing.assert_allclose(interpreted(capture, sample), expected, atol=1e-5)
    np.testing.assert_allclose(capture.reference()(**sample), expected[0], atol=1e-5)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(how, tmp_path):
    outside = tmp_path / "outside.bin"
    path = external(tmp_path / "model", {"relative": "../outside.bin", "absolute": str(outside), "link": "link"}[how])
    path.with_name("weights.bin").rename(outside)
    path.with_name("link").symlink_to(outside)
    one_line(path, "outside its folder")


def test_missing_or_short_external_data_is_refused(tmp_path):
    path = external(tmp_path / "model")
    os.truncate(path.with_name("weights.bin"), 100)
    one_line(path, r"weights\.bin.* is cut short")
    path.with_name("weights.bin").unlink()
    one_line(path, r"weights\.bin', which is missing")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX model"),
        (model_of(LAYER, w=(8, 8)).SerializeToString()[:200], "cut short"),
        (b"\x1c\0\0\0TFL3" + bytes(64), "not an ONNX model"),
        (b"PK\x03\x04" + bytes(64), "not an ONNX model"),
        (b"<!DOCTYPE html><html></html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (model_of(LAYER, 6, w=(8, 8)).SerializeToString(), "opset 6"),
        (model_of(LAYER).SerializeToString(), "'w', which nothing makes"),
        (model_of(LAYER, w=(7, 8)).SerializeToString(), r"Node m \(MatMul\)"),
        (model_of(LAYER, w=np.full((8, 8), np.nan)).SerializeToString(), "NaN"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_gets_one_clear_line(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    one_line(tmp_path / "model.onnx", message)


def test_a_refusal_lists_every_unsupported_operator_with_its_node(tmp_path):
    text = """(float[1, 8] x, bool flag) => (float[] y) {
        [first] a = local.Custom (x)  b = Relu (a)  [second] c = Unique (b)  [unused] d = local.Dead (x)
        e = If (flag) <then_branch = one () => (float[] z) { [third] z = RandomNormalLike (x) },
                       else_branch = two () => (float[] z) { [fourth] z = local.Other (x) }>
        y = Add (c, e)
    }"""
    with pytest.raises(UnsupportedError) as caught:
        captured(saved(tmp_path, text), None)
    found = re.findall(r"  (\S+): .+\n    in node (\w+)", str(caught.value))
    assert dict(found) == {
        "local.Custom": "first",
        "Unique": "second",
        "RandomNormalLike": "third",
        "local.Other": "fourth",
    }


def test_post_processing_names_the_tensors_to_cut_at(tmp_path):
    path = saved(tmp_path, DETECTOR, w=(8, 6), widths=[4, 2], most=[3], two=2)
    samples = [noise(path, seed) for seed in range(16)]
    with pytest.raises(UnsupportedError, match=r"NonMaxSuppression: .*\n +in node nms") as caught:
        requant.compile(path, samples, "tosa")
    names = ast.literal_eval(re.search(r"cut_at=(\[.*?\])", str(caught.value))[1])
    assert names == ["boxes", "scores"]
    compiled = requant.compile(path, samples, "tosa", cut_at=names, effort="fast")
    assert "onnxruntime" in str(compiled.report)
    raw = torch.tensor(samples[0]["x"] @ onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]))
    for expected, actual in zip((raw[..., :4], raw[..., 4:].sigmoid().mT), compiled(samples[0]), strict=True):
        assert sqnr(expected, actual) > 30
    for name, nearest in ("head", "raw"), ("score", "scores"):
        with pytest.raises(requant.Error, match=rf"nearest names are \['{nearest}'"):
            captured(path, None, [name])


@pytest.mark.parametrize("target", ["ethos-u85-256", "htp-sm8650", "cpu"])
def test_a_float_file_with_state_compiles(target, tmp_path):
    text = """(float[1, N, 6] x, float[1, N, 8] h) => (float[] y, float[] next) {
        all, next = GRU <hidden_size = 8, linear_before_reset = 1> (x, w, r, b, "", h)  y = MatMul (next, out)
    }"""
    path = saved(tmp_path, text, w=(1, 24, 6), r=(1, 24, 8), b=(1, 48), out=(8, 3))
    frames = np.random.default_rng(0).normal(size=(80, 1, 1, 6)).astype(np.float32)
    compiled = requant.compile(
        path, [{"x": x} for x in frames[:64]], target, state={"h": 1}, precision="a16w8", effort="fast"
    )
    exact = actual = None, np.zeros((1, 1, 8), np.float32)
    runs = [(exact := on_runtime(path, {"x": x, "h": exact[1]}), actual := compiled(x, actual[1])) for x in frames[64:]]
    assert sqnr([torch.from_numpy(a[0]) for a, _ in runs], [b[0] for _, b in runs]) > 28


FUZZED = """(float[1, 2, 6, 6] x) => (float[] y, float[] z) {
    q = QuantizeLinear (x, step, zero)  d = DequantizeLinear (q, step, zero)
    k = DequantizeLinear <axis = 0> (codes, steps)
    a = Conv <pads = [1, 1, 1, 1], strides = [1, 1], group = 1> (d, k)  b = Resize <mode = "linear"> (a, "", scales)
    c = MaxPool <kernel_shape = [3, 3], strides = [4, 4]> (b)  e = Pad (c, pads)  f = Reshape (e, shape)
    g = GRU <hidden_size = 1> (f, w, r)  h = Transpose <perm = [3, 1, 2, 0]> (g)  i = local.Twice <axis = 3> (h)
    y = Slice (i, one, three, three)
    z = Loop (two, yes, y) <body = turn (int64 n, bool on, float[] v) => (bool o, float[] u) {
        u = Softmax <axis = -1> (v)  o = Identity (on) }>
}
<domain: "local", opset_import: ["": 21]>
Twice <axis> (x) => (y) { y = Concat <axis: int = @axis> (x, x) }"""


def test_a_mutated_file_is_translated_or_refused(tmp_path):
    """REQUANT_FUZZ_EXAMPLES and REQUANT_FUZZ_SEED make a longer or another run."""
    constants = {"step": 0.05, "zero": np.int8(1), "steps": [0.1, 0.2], "scales": [1.0, 1, 2, 2], "shape": [4, 2, -1]}
    constants |= {"pads": [0, 0, 1, 0, 0, 0, 0, 0], "one": [1], "three": [3], "two": 2, "yes": True}
    path = saved(tmp_path, FUZZED, codes=np.ones((2, 2, 3, 3), np.int8), w=(1, 3, 3), r=(1, 3, 1), **constants)
    assert_like_runtime(path)
    content, sample, refused = np.frombuffer(path.read_bytes(), np.uint8), noise(path), 0
    seed, count = int(os.environ.get("REQUANT_FUZZ_SEED", "0")), 20 * int(os.environ.get("REQUANT_FUZZ_EXAMPLES", "20"))
    for index in range(count):
        random, mutated = np.random.default_rng([seed, index]), content.copy()
        for place in random.integers(len(content), size=random.integers(1, 3)):
            mutated[place] = random.choice([0, 1, 2, 127, 255, mutated[place] ^ 1 << random.integers(8)])
        path.write_bytes(mutated.tobytes())
        try:
            with warnings.catch_warnings(action="ignore"):
                captured(path, sample["x"])
        except requant.Error:
            refused += 1
        except Exception as error:
            error.add_note(f"Mutation {index} of seed {seed}")
            raise
    assert count / 4 < refused < count
