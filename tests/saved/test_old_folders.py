"""Folders that earlier releases saved. They are never saved again: a new format version adds folders of its own.

Beside each is a JSON list of calls in time order: the input, and what the float model returned for it.
"""

import json
from pathlib import Path

import pytest
import torch

import requant
from tests.support.small_models import sqnr

FOLDERS = sorted(path for path in (Path(__file__).parent / "folders").iterdir() if path.is_dir())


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
