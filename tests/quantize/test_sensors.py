import json

import numpy as np
import pytest
import torch
from torch import nn

import requant
from requant import Input
from tests.support.programs import results, run_files, saved
from tests.support.small_models import draws, linear, mlp, module, seeded, sqnr

U55, HTP = "ethos-u55-128", "htp-sm8650"
MEAN, STD = (160.0, 116.3, 70.5), (58.4, 57.1, 47.4)


def recorded(shape, mean, std, dtype):
    """A sensor's raw values, and what the model takes."""
    limits, along = np.iinfo(dtype), (-1,) + (1,) * (len(shape) - 2)
    mean, std = torch.tensor(mean).reshape(along), torch.tensor(std).reshape(along)
    raw = [(x * std + mean).round().clamp(limits.min, limits.max) for x in draws(16, *shape)]
    return [x.numpy().astype(dtype) for x in raw], [(x - mean) / std for x in raw]


def convolution():
    return seeded(lambda: nn.Conv2d(3, 8, 3, padding=1))


@pytest.mark.parametrize("target", [U55, HTP, "cpu"])
def test_raw_pixels_are_folded_in_and_right_at_the_borders(target, tmp_path):
    model, (raw, samples) = convolution(), recorded((1, 3, 4, 4), MEAN, STD, "uint8")
    inputs = {"input": Input(torch.uint8, mean=torch.tensor(MEAN), std=np.array(STD))}
    compiled, manifest = saved(tmp_path, model, samples, target, inputs=inputs)
    (entry,), (output,), (graph,) = manifest["inputs"], manifest["outputs"], manifest["graphs"]
    assert [entry[key] for key in ("dtype", "scale", "zero_point", "channel_axis")] == ["uint8", 1, 0, 1]
    assert entry["std"] == list(STD)
    assert sum(count for kind, count in graph["operators"].items() if "CONV" in kind.upper() or kind == "Mul") == 1
    assert sqnr(results(model, samples), results(compiled, samples)) > 36  # Three quarters of it is border.

    theirs = run_files(tmp_path, {"input": raw[0]})["output"]
    real = theirs if output["scale"] is None else (theirs.astype(float) - output["zero_point"]) * output["scale"]
    assert sqnr(compiled(samples[0]), torch.tensor(real)) > (100 if target == U55 else 40)
    assert sqnr(torch.tensor(theirs), compiled.run(raw[0], raw=True)) > 40
    recipe = json.loads((tmp_path / "recipe.json").read_text())
    assert Input(**recipe["options"]["inputs"]["input"]) == inputs["input"]


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (7, 2)])
def test_a_border_of_means_costs_one_more_pass(kernel, stride, tmp_path):
    model = seeded(lambda: nn.Conv2d(3, 8, kernel, stride, kernel // 2))
    raw, samples = recorded((1, 3, 96, 96), MEAN, STD, "uint8")
    (even, _), (compiled, _) = (
        saved(tmp_path / name, model, samples, U55, inputs={"input": Input(mean=mean, std=STD)}, channels_last=True)
        for name, mean in (("even", 116), ("uneven", MEAN))
    )
    assert compiled.report.cycles - even.report.cycles < 2 * raw[0].size  # A pass takes a cycle for each element.
    assert sqnr(results(model, samples), results(compiled, samples)) > 36
    pixels = raw[0].transpose(0, 2, 3, 1)
    assert np.array_equal(run_files(tmp_path / "uneven", {"input": pixels})["output"], compiled.run(pixels, raw=True))


def test_one_mean_for_all_channels_needs_no_copy(tmp_path):
    model, (_, samples) = convolution(), recorded((1, 3, 4, 4), 128, 50, "uint8")
    options = {"inputs": {"input": Input(mean=128, std=50)}, "channels_last": True}
    compiled, manifest = saved(tmp_path, model, samples, "tosa", **options)
    assert manifest["graphs"][0]["operators"] == {"CONV2D": 1, "RESCALE": 2}
    assert sqnr(results(model, samples), results(compiled, samples)) > 36


@pytest.mark.parametrize("target", ["tosa", HTP])
def test_a_wide_model_stays_wide_after_narrow_pixels(target, tmp_path):
    model, (_, samples) = convolution(), recorded((1, 3, 4, 4), MEAN, STD, "uint8")
    options = {"inputs": {"input": Input(mean=MEAN, std=STD)}, "precision": "a16w8"}
    assert saved(tmp_path, model, samples, target, **options)[0].report.sqnr > 43


@pytest.mark.parametrize("target", [U55, HTP, "cpu"])
@pytest.mark.parametrize(
    ("dtype", "mean", "std"),
    [("int16", 0, 3000), ("uint16", 32700, 4000), ("uint16", 30000, 2000), ("int16", (-9000, 40), (100, 5000))],
    ids=["microphone", "centred", "off centre", "uneven"],
)
def test_sixteen_bit_sensors(target, dtype, mean, std, tmp_path):
    model, (raw, samples) = seeded(lambda: nn.Conv1d(2, 4, 5, padding=2)), recorded((1, 2, 8), mean, std, dtype)
    compiled, manifest = saved(tmp_path, model, samples, target, inputs={"input": Input(dtype, mean=mean, std=std)})
    assert [manifest["inputs"][0][key] for key in ("dtype", "scale", "zero_point")] == [dtype, 1, 0]
    assert sqnr(results(model, samples), results(compiled, samples)) > 32
    if target == U55:
        assert np.array_equal(run_files(tmp_path, {"input": raw[0]})["output"], compiled.run(raw[0], raw=True))


@pytest.mark.parametrize("target", ["tosa", HTP, "cpu"])
@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point"), [("int8", 2**-5, 3), ("uint8", 2**-5, 120), ("int16", 2**-12, -9)]
)
def test_a_pinned_encoding_is_the_files(target, dtype, scale, zero_point, tmp_path):
    samples = draws(16, 1, 6)
    compiled, manifest = saved(tmp_path, mlp(), samples, target, inputs={"input": Input(dtype, scale, zero_point)})
    assert [manifest["inputs"][0][key] for key in ("dtype", "scale", "zero_point")] == [dtype, scale, zero_point]
    assert sqnr(results(mlp(), samples), results(compiled, samples)) > 30


def test_calibration_scales_an_input_that_has_only_a_dtype(tmp_path):
    samples = draws(16, 1, 6)
    _, manifest = saved(tmp_path, mlp(), samples, "tosa", inputs={"input": Input(np.int16)})
    assert manifest["inputs"][0]["dtype"] == "int16"
    assert manifest["inputs"][0]["scale"] == pytest.approx(torch.cat(samples).abs().max() / 32767)


def test_a_raw_input_may_be_returned_cut_or_unread(tmp_path):
    model = module(lambda self, x, unused: (self.b(self.a(x) + x) + x, x), a=linear(6, 6), b=linear(6, 6, 1))
    samples = [(x, x) for x in recorded((1, 6), 100, 30, "uint8")[1]]
    inputs = dict.fromkeys(("x", "unused"), Input(mean=100, std=30))
    compiled, manifest = saved(tmp_path, model, samples, "tosa", inputs=inputs, shards=2)
    assert [entry["name"] for entry in manifest["inputs"]] == ["x", None]
    assert sqnr(results(model, samples), results(compiled, samples)) > 34


def test_a_mean_in_the_wrong_units_is_named():
    _, samples = recorded((1, 3, 4, 4), MEAN, STD, "uint8")
    with pytest.warns(requant.AccuracyWarning):
        report = requant.compile(
            convolution(), samples, "tosa", effort="fast", inputs={"input": Input(mean=0.45, std=0.22)}
        ).report
    assert "sensor's own units" in str(report)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "pins nothing"),
        ({"dtype": "int8", "zero_point": 3}, "pins nothing"),
        ({"dtype": torch.float32, "scale": 1}, "not float32"),
        ({"scale": 0}, "above 0"),
        ({"scale": [1, 2]}, "one scale"),
        ({"dtype": "uint8", "scale": 1, "zero_point": -1}, "from 0 to 255"),
        ({"scale": 0.1, "mean": 3}, "either"),
        ({"mean": float("nan")}, "finite"),
        ({"mean": "red"}, "finite"),
        ({"std": [1, 0]}, "above 0"),
        ({"mean": [1, 2], "std": [1, 2, 3]}, "2 means and 3 stds"),
    ],
)
def test_an_input_that_makes_no_sense_is_refused(fields, message):
    with pytest.raises(requant.Error, match=message):
        Input(**fields)


@pytest.mark.parametrize(
    ("inputs", "message"), [({"x": Input(mean=1)}, "Those are input"), ({"input": Input(mean=MEAN)}, "3 channels")]
)
def test_an_input_that_does_not_fit_the_model_is_refused(inputs, message):
    with pytest.raises(requant.Error, match=message):
        requant.compile(mlp(), draws(2, 1, 6), "tosa", inputs=inputs)


@pytest.mark.parametrize("target", [U55, HTP])
@pytest.mark.parametrize("given", [Input("int16"), Input("int16", mean=40, std=3000)], ids=["pinned", "raw"])
@pytest.mark.parametrize("delayed", [False, True])
def test_sixteen_bits_stay_through_a_buffer(target, given, delayed, tmp_path):
    def forward(self, x):
        past = self.past.clone()
        window = torch.cat([past[:, 4:], x], 1)
        self.past.copy_(window)
        return self.fc(past if delayed else window)

    model = module(forward, fc=linear(12, 4), past=torch.zeros(1, 12))
    compiled, manifest = saved(tmp_path, model, draws(16, 1, 4), target, inputs={"x": given})
    assert [state["dtype"] for state in manifest["state"]] == ["int16" if target == U55 else "float32"]
    assert {layer.activation_bits for layer in compiled.report.layers} - {None} == {16}
