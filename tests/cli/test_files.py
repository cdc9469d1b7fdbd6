"""ONNX files stand for both formats: the command line sees either through `ModelFile`."""

import numpy as np
import onnx
import pytest
import safetensors.numpy
from PIL import Image

from tests.cli.test_commands import command

FREE = """
<ir_version: 10, opset_import: ["" : 21]>
g (float[N, T] x, float gain) => (float[N, T] y, int64[2, K] found) {
    scaled = Mul(x, gain)
    y = Relu(scaled)
    found = NonZero(y)
}
"""
CODES = """
<ir_version: 10, opset_import: ["" : 21]>
g (int8[1, 1, 2, 2] x) => (int8[1, 1, 2, 2] y) <float step = {0.5}, int8 zero = {-128}> {
    real = DequantizeLinear(x, step, zero)
    turned = Transpose<perm = [0, 1, 3, 2]>(real)
    y = QuantizeLinear(turned, step, zero)
}
"""
TARGET = "--target tosa --effort fast -o out"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(FREE), "free.onnx")
    onnx.save(onnx.parser.parse_model(CODES), "codes.onnx")
    np.save("x.npy", np.random.default_rng(0).standard_normal((16, 5), np.float32))


def test_the_data_fixes_free_axes_and_flags_fix_an_input_and_cut_the_file():
    refusal = command(f"compile free.onnx --calibration x.npy --fix gain=3 {TARGET}", status=2).stderr
    assert "NonZero" in refusal and 'cut_at=["y"]' in refusal
    command(f"compile free.onnx --calibration x.npy --fix gain=3 --cut-at y {TARGET}")
    command("run out x.npy -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), np.maximum(np.load("x.npy") * 3, 0), atol=0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--calibration x.npy --fix gian=3", "The inputs are: x, gain"),
        ("--fix gain=3", "has free axes"),
        ("--calibration x.npy --fix gain=3 --shape 1,5,1", r"takes x as [free, free]"),
    ],
)
def test_inputs_that_do_not_fit_the_file_are_refused(flags, message):
    assert message in command(f"compile free.onnx --cut-at y {flags} {TARGET}", status=2).stderr


def test_a_quantized_file_needs_no_data_and_takes_codes_real_numbers_and_pictures_alike():
    command(f"compile codes.onnx {TARGET}")
    pixels = np.array([[0, 10], [200, 255]], np.uint8)
    codes = (pixels.astype(int) - 128).astype(np.int8)[None, None]
    np.save("codes.npy", codes)
    np.save("reals.npy", pixels[None, None] * np.float32(0.5))
    Image.fromarray(pixels).save("picture.png")
    for data in "codes.npy", "reals.npy", "picture.png":
        command(f"run out {data} -o y.npy")
        np.testing.assert_array_equal(np.load("y.npy"), codes.swapaxes(2, 3), strict=True)
    assert "200.00 dB" in command("eval out codes.npy --model codes.onnx").stdout


def test_entries_take_their_shapes_from_their_data_and_are_chosen_by_name():
    np.save("long.npy", np.random.default_rng(0).standard_normal((16, 7), np.float32))
    command(f"compile free.onnx --entries a=x.npy --entries b=long.npy --fix gain=3 --cut-at y {TARGET}")
    assert "entries are a, b" in command("run out long.npy -o y.npy", status=2).stderr
    assert "Entry b, which calls forward" in command("inspect out").stdout
    assert command("eval out long.npy --entry b --model free.onnx --json")["sqnr"] > 30
    np.save("example.npy", safetensors.numpy.load_file("out/example.safetensors")["x@b"])
    command("run out example.npy --entry b --raw -o board.npy")
    assert command("compare out --entry b --device-output board.npy --json")["match"]


def test_data_may_leave_out_state_that_is_the_first_input():
    text = "g (float[1, 2] h, float[1, 2] x) => (float[1, 2] next) { next = Add(h, x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}'), "total.onnx")
    np.save("steps.npy", steps := np.linspace(0, 1, 16, dtype=np.float32).reshape(8, 2))
    command("compile total.onnx --calibration steps.npy --state h=0 --target tosa --effort fast -o total")
    command("run total steps.npy -o totals.npy")
    np.testing.assert_allclose(np.load("totals.npy"), steps.cumsum(0), atol=0.1)
