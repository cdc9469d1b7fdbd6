import json

import pytest
import torch
from torch import nn
from torch.export import Dim

import requant
from tests.support.onnx_programs import samples
from tests.support.small_models import linear, module, seeded, sqnr


def layer(width=256, bias=True):
    """Only the quiet tokens reach the output."""

    class Quiet(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(width, width, bias)

        def forward(self, x, gains):
            return self.linear(nn.functional.gelu(x) * gains).tanh()[:, 1:]

    return seeded(Quiet).eval()


def tokens(loudness, width=256, length=6):
    return lambda: (torch.randn(1, length, width), torch.tensor([loudness] + [1] * (length - 1)).reshape(1, -1, 1))


def compiled_with_recipe(model, draw, folder, target="cpu", **options):
    compiled = requant.compile(model, samples(draw, 32), target, **options)
    compiled.save(folder)
    return compiled, json.loads((folder / "recipe.json").read_text())


def kernels(folder):
    return json.loads((folder / "manifest.json").read_text())["tools"]["kernels"]


@pytest.mark.parametrize("bias", [True, False])
def test_one_huge_token_costs_the_others_nothing(bias, tmp_path):
    model, draw = layer(bias=bias), tokens(100)
    compiled, recipe = compiled_with_recipe(model, draw, tmp_path, precision="a8w8")
    assert "tokens" in recipe["techniques"]
    assert kernels(tmp_path)["QGemm"] == 1
    x, gains = seeded(draw, 2)
    gains[0, 1] = 0
    expected, actual = model(x, gains).detach(), compiled(x, gains)
    assert sqnr(expected, actual) > 30
    assert torch.allclose(expected[:, 0], actual[:, 0], atol=0.01)  # The row of zeros.


def test_a_search_takes_it_in_place_of_floats_and_its_recipe_replays(tmp_path):
    model, draw = layer(), tokens(100)
    _, recipe = compiled_with_recipe(model, draw, tmp_path / "first", min_sqnr=30)
    assert "tokens" in recipe["techniques"] and recipe["precisions"] == {"*": "a8w8"}
    compiled_with_recipe(model, draw, tmp_path / "again", recipe=tmp_path / "first")
    assert (tmp_path / "again/model.onnx").read_bytes() == (tmp_path / "first/model.onnx").read_bytes()


@pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")
@pytest.mark.parametrize(
    ("width", "loudness", "options"),
    [
        (256, 4, {"min_sqnr": 15}),
        (64, 100, {"precision": "a8w8"}),
        (256, 100, {"precision": "a8w8", "target": "tosa"}),
    ],
    ids=["accurate enough", "narrow", "no floats"],
)
def test_it_is_left_out_where_it_does_not_pay(width, loudness, options, tmp_path):
    _, recipe = compiled_with_recipe(layer(width), tokens(loudness, width), tmp_path, **options)
    assert "tokens" not in recipe.get("techniques", [])


def test_a_layer_that_ends_up_float_is_left_plain(tmp_path):
    model, draw = layer(), tokens(100)
    compiled, recipe = compiled_with_recipe(model, draw, tmp_path, min_sqnr=70)
    assert "tokens" in recipe["techniques"] and "ReduceMax" not in kernels(tmp_path)
    sample = seeded(draw, 2)
    assert sqnr(model(*sample).detach(), compiled(*sample)) > 70


@pytest.mark.parametrize(
    ("forward", "layers"),
    [
        (lambda self, x: self.second(self.first(x).relu()), 2),
        (lambda self, x: self.first(torch.cat([self.start, x], 1))[:, 1:], 1),
    ],
    ids=["a ReLU between two layers", "a learned token first"],
)
def test_it_reaches_through_what_only_selects(forward, layers, tmp_path):
    def quiet(self, x, gains):
        return forward(self, nn.functional.gelu(x) * gains).tanh()[:, 1:]

    start = nn.Parameter(torch.ones(1, 1, 256))
    model, draw = module(quiet, first=linear(256, 256), second=linear(256, 256), start=start), tokens(100)
    compiled, _ = compiled_with_recipe(model, draw, tmp_path, precision="a8w8")
    assert kernels(tmp_path)["QGemm"] == kernels(tmp_path)["ReduceMax"] == layers
    sample = seeded(draw, 2)
    assert sqnr(model(*sample).detach(), compiled(*sample)) > 30


def test_the_tokens_may_be_a_free_axis(tmp_path):
    model, options = layer(), {"precision": "a8w8", "dynamic_shapes": ({1: Dim.AUTO},) * 2}
    compiled, recipe = compiled_with_recipe(model, tokens(100), tmp_path, **options)
    sample = seeded(tokens(100, length=11), 2)
    assert "tokens" in recipe["techniques"] and sqnr(model(*sample).detach(), compiled(*sample)) > 30
