"""Folders that earlier releases saved. They are never saved again: a new format version adds folders of its own.

Beside each is a JSON list of calls in time order: the input, and what the float model returned for it. Beside a
language model's are some ids with the float model's first logits, and a text that the program generated.
"""

import json
from pathlib import Path

import pytest
import torch

import requant
from tests.support.small_models import draws, mlp, sqnr

SAVED = Path(__file__).parent / "folders"
DECODERS = sorted(file.parent for file in SAVED.glob("*/language_model.json"))
FOLDERS = sorted(path for path in SAVED.iterdir() if path.is_dir() and path not in DECODERS)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_an_old_folder_still_runs_reports_and_saves(folder, tmp_path):
    compiled = requant.load(folder)
    calls = json.loads(folder.with_suffix(".json").read_text())
    expected = torch.tensor([call["output"] for call in calls])
    actual = torch.stack([compiled(torch.tensor(call["input"])) for call in calls])
    # Column by column, so that a small part cannot hide behind a large one.
    assert min(map(sqnr, expected.unbind(-1), actual.unbind(-1))) > 25
    assert f"{compiled.report.sqnr:.1f} dB" in str(compiled.report)
    compiled.save(tmp_path)
    assert torch.equal(requant.load(tmp_path)(torch.tensor(calls[0]["input"])), actual[0])


@pytest.mark.parametrize("folder", DECODERS, ids=lambda folder: folder.name)
def test_an_old_language_model_still_generates_reports_and_saves(folder, tmp_path):
    pytest.importorskip("transformers")
    requant.load(folder).save(tmp_path)
    known = json.loads(folder.with_suffix(".json").read_text())
    for llm in map(requant.load, (folder, tmp_path)):
        expected = torch.tensor(known["first_logits"])
        assert sqnr(expected, llm.logits([known["ids"]])[0, :, : expected.shape[1]]) > 25
        assert llm.generate(known["prompt"], 6) == known["text"]
        assert f"{llm.report.kl:.4f}" in str(llm.report)
    entries = json.loads((tmp_path / "manifest.json").read_text())["entries"]
    assert [x["outputs"][0]["shape"][1] for x in entries.values()] == [llm.report.chunk, 1]


def test_an_old_recipe_replays_to_the_same_program():
    folder, samples = SAVED / "v1-searched-recipe", draws(64, 1, 6)
    old, replayed = requant.load(folder), requant.compile(mlp(), samples, recipe=folder / "recipe.json")
    assert replayed.report.techniques == old.report.techniques == ("equalize:0.5", "gptq")
    assert replayed.report.cycles == old.report.cycles
    assert sqnr([old(x) for x in samples], [replayed(x) for x in samples]) > 60
