"""Overrides, recipes and the debug folder."""

import json
from pathlib import Path

import onnx
import pytest
import torch

import requant
from requant.llm import quantize
from tests.support.decoders import compiled, decoder, texts, tokenizer, tokens
from tests.support.small_models import draws, mlp, sqnr

SAVED = Path(__file__).parents[1] / "runtime" / "folders"
IDS = torch.tensor([tokens()])


def small(**changes):
    return decoder(**{"num_hidden_layers": 1} | changes)


def replayed(recipe, model=None, **arguments):
    return requant.compile_llm(model or small(), texts(), tokenizer=tokenizer(), recipe=recipe, **arguments)


def weight_bits(llm):
    """By module, for the layers that run in integers on cpu."""
    layers = (x for x in onnx.load_from_string(llm._runner.files["decode.onnx"]).graph.node if "NBits" in x.op_type)
    return {x.name.split(".")[-2]: next(a.i for a in x.attribute if a.name == "bits") for x in layers}


def test_overrides_set_each_layers_width():
    overrides = {"model.layers.0.mlp": "a8w4", "*.down_proj": "a8w8", "lm_head": "float"}
    llm = compiled("cpu", small(), overrides=overrides)
    eight = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj", "down_proj"), 8)
    assert weight_bits(llm) == eight | {"gate_proj": 4, "up_proj": 4}
    assert not any("stay in float" in note for note in llm.report.notes)


@pytest.mark.parametrize("target", ["tosa", "htp-sm8650"])
def test_overrides_on_an_npu_win_over_the_layers_kept_at_8_bits(target):
    overrides = {"*.self_attn": "a16w8", "*.mlp": "a8w8", "lm_head": "a16w4"}
    llm = compiled(target, small(), precision="a16w4", overrides=overrides)
    assert llm.report.layers_at_8_bits == ()
    with torch.no_grad():
        assert 18 < sqnr(small()(IDS).logits, llm.logits(IDS)) < 30  # The head's 4 bits set the error.
    assert sqnr(llm.logits(IDS), llm.logits(IDS, prefill=3)) > 40


def test_every_pass_is_written_to_the_debug_folder(tmp_path):
    compiled("tosa", small(), debug=tmp_path)
    passes = iter(path.stem.partition("-")[2] for path in sorted(tmp_path.iterdir()))
    expected = "export tabulate_positions simplify legalize rotate_stream rotate_values equalize_keys as_rows"
    assert all(
        name in passes for name in (*expected.split(), "with_rounded", "pin_cache", "materialize", "decode_graph")
    )


def test_a_recipe_replays_to_the_same_files_and_an_argument_wins(tmp_path, monkeypatch):
    first = compiled("tosa", small(), precision="a16w4", cache_bits=16, overrides={"*.up_proj": "a16w8"}, shards=2)
    first.save(tmp_path)
    monkeypatch.setattr(quantize, "sensitivities", lambda _: pytest.fail("the recipe has the layers"))
    again = replayed(tmp_path)
    assert len(first.report.layers_at_8_bits) > 1
    assert (again.report, again._runner.files) == (first.report, first._runner.files)

    recipe = json.loads((tmp_path / "recipe.json").read_text())
    recipe["llm"]["layers_at_8_bits"] = ["model.layers.0.mlp.gate_proj"]
    report = replayed(recipe, context=16, cache_bits=8).report
    assert (report.context, report.cache_bits, report.precision) == (16, 8, "a16w4")
    assert report.layers_at_8_bits == ("model.layers.0.mlp.gate_proj",)

    with pytest.raises(requant.Error, match="for another architecture"):
        replayed(recipe, small(intermediate_size=32))
    recipe["llm"]["layers_at_8_bits"] = ["model.layers.1.mlp.gate_proj"]
    with pytest.raises(requant.Error, match=r"'model.layers.1.mlp.gate_proj' at 8 bits.*no such linear layer"):
        replayed(recipe)


def test_a_released_recipe_replays():
    llm, direct = replayed(SAVED / "v1-language-model"), compiled("cpu", small())
    assert llm.report == direct.report
    assert llm._runner.files == direct._runner.files


def test_a_recipe_of_the_other_kind_is_refused():
    with pytest.raises(requant.Error, match=r"is a language model's. Pass it to requant.compile_llm"):
        requant.compile(mlp(), draws(4, 1, 6), recipe=SAVED / "v1-language-model")
    with pytest.raises(requant.Error, match=r"is not a language model's. Pass it to requant.compile"):
        replayed(SAVED / "v1-searched-recipe")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"layers.0.mlp": "a8w4"}}, r"'layers.0.mlp' matches no module.*are 'model.layers.0.mlp'"),
        ({"overrides": {"lm_head": "a16w8"}}, "no precision 'a16w8'. Use a8w8 or a8w4"),
        ({"overrides": ["lm_head"]}, "overrides="),
        ({"vtcm_mb": 2}, "no use for vtcm_mb"),
        ({"recipe": {"options": {"min_sqnr": 30}, "llm": {}}}, "min_sqnr, which a language model does not take"),
        ({"recipe": {"options": {}, "llm": {"contxt": 30}}}, "llm: contxt"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(requant.Error, match=message):
        compiled("cpu", small(), **arguments)
