import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from benchmarks import cnns, harness
from benchmarks.__main__ import with_section
from benchmarks.harness import Figure
from benchmarks.oracles import Reference
from benchmarks.peers.shared import small_model
from benchmarks.subjects import Subject, arrays


def test_a_missed_bound_or_a_crash_is_reported_and_fails_the_run(tmp_path):
    figures = [
        Figure.against("fast", 90, 100, "peer", 1),
        Figure.against("slow", 110, 100, "peer", 1),
        Figure("free", 1),
    ]
    figures += harness.attempt("broken", lambda: [1 / 0])
    with pytest.raises(SystemExit, match="1"):
        harness.publish([("net", figure) for figure in figures], tmp_path / "a.json", tmp_path / "a.md")
    assert [row["met"] for row in json.loads((tmp_path / "a.json").read_text())] == [True, False, None, False]
    assert "| net | slow | 110 | 100 (peer) | 1.100 | ≤ 100 | NO |" in (tmp_path / "a.md").read_text("utf-8")


@pytest.mark.parametrize(("baseline", "shown"), [(-0.5, "+12.50 dB"), (0, "+12.00 dB"), (15, "-3.00 dB")])
def test_decibels_are_compared_by_their_difference(baseline, shown):
    assert Figure("SQNR, dB", 12, baseline=baseline, baseline_name="fast").cells()[3] == shown


def test_a_suite_replaces_only_its_own_section(tmp_path):
    page = ""
    for suite, table in [("budgets", "| old |\n"), ("cnns", "| kept |\n"), ("budgets", "| new |\n")]:
        (tmp_path / "table.md").write_text(table)
        page = with_section(page, suite, tmp_path / "table.md")
    assert page.endswith("\n## cnns\n\n| kept |\n\n## budgets\n\n| new |\n") and "old" not in page


@pytest.mark.parametrize("channels_last", [False, True])
def test_one_wrong_step_differs_from_the_reference_model(channels_last):
    torch.manual_seed(0)
    model, samples = small_model()
    program = Subject("small", model, samples, samples).program(target="tosa", channels_last=channels_last)
    assert program.differences(2) == 0

    reference, (output,) = Reference(program.folder), program.outputs[0]
    scale = reference.manifest["outputs"][0]["scale"]
    output.flat[output.argmax()] -= scale
    assert reference.differences(arrays(samples[0]), [output]) == 1


def test_a_users_own_model_is_measured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model, samples = small_model()
    torch.export.save(torch.export.export(model, samples[0]), "net.pt2")
    np.save("x.npy", torch.cat([x for (x,) in samples]))
    line = "--own net.pt2 --calibration x.npy --evaluation x.npy --figure memory --figure sqnr --json a.json"
    assert CliRunner().invoke(cnns.main, line.split(), catch_exceptions=False).exit_code == 0
    sram, flash, sqnr = (row["value"] for row in json.loads((tmp_path / "a.json").read_text()))
    assert sram > 0 and flash > 0 and sqnr > 25
