"""`diff`, the pass marks of `eval`, and `--max-drop`."""

import json
import shlex
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from requant.cli import main
from tests.support.small_models import draws, mlp

SAVED = Path(__file__).parents[1] / "runtime" / "folders"
MODEL = "tests.support.small_models:mlp"
FAST = "--target tosa --precision a8w8 --effort fast"


def command(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


@pytest.fixture(scope="module", autouse=True)
def project(tmp_path_factory):
    """Of the 40 labels in labelled.npz, the float model gets 30 right, and by a wide margin."""
    with chdir(tmp_path_factory.mktemp("ci")), torch.no_grad():
        x = 3 * torch.cat(draws(200, 1, 6))
        top = mlp()(x).topk(2)
        clear = (top.values[:, 0] - top.values[:, 1]).topk(40).indices
        labels = top.indices[clear, 0]
        labels[:10] = (labels[:10] + 1) % 4
        np.save("x.npy", x[clear])
        np.savez("labelled.npz", x=x[clear], label=labels)
        np.savez("named.npz", x=x[clear], label=np.array(list("dcba"))[labels])
        command(f"compile {MODEL} --calibration x.npy {FAST} --outputs 0:int16,scale=0.001 -o old")
        yield


def test_diff_passes_a_change_inside_and_fails_one_at_the_edge():
    assert command("diff old old") == "Nothing changed.\n"
    command(f"compile {MODEL} --calibration x.npy --recipe old --precision a8w4 -o narrow")
    inside = command("diff old narrow --json")
    assert inside["tensors"] == [] and inside["files"]["model.tosa"] == "changed"
    assert inside["settings"] == {"precision": {"old": "a8w8", "new": "a8w4"}}
    assert inside["figures"]["sqnr"]["old"] > inside["figures"]["sqnr"]["new"] and inside["layers"]

    command(f"compile {MODEL} --calibration x.npy {FAST} --outputs 0:int8,scale=0.05,zero_point=3 -o new")
    (tensor,) = command("diff old new --json", 1)["tensors"]
    old, new = ([tensor[side][key] for key in ("dtype", "shape", "scale", "zero_point")] for side in ("old", "new"))
    assert (old, new) == (["int16", [1, 4], pytest.approx(0.001), 0], ["int8", [1, 4], pytest.approx(0.05), 3])
    assert "int16 -> int8" in command("diff old new", 1)


def test_diff_reads_entries_state_parts_and_language_models():
    text = command(f"diff {SAVED}/v2-entries {SAVED}/v1-ethos-u-state-parts", 1)
    assert all(words in text for words in ("@two", "removed", "state ", "added", "MHz"))
    assert "parts.1.scale" in command(f"diff old {SAVED}/v1-ethos-u-state-parts", 1)
    assert "perplexity" in command(f"diff old {SAVED}/v1-language-model", 1)
    assert "missing" in command("diff old missing", 2)


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--min-accuracy 75", 0),
        ("--min-accuracy 75.1%", 1),
        (f"--min-sqnr 25 --model {MODEL}", 0),
        (f"--min-sqnr 90 --min-accuracy 50 --model {MODEL}", 1),
    ],
)
def test_eval_exits_with_1_below_a_pass_mark(flags, status):
    assert command(f"eval old labelled.npz {flags} --json", status)["passed"] is (status == 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"eval old x.npy --min-accuracy 50 --model {MODEL}", "no labels"),
        ("eval old labelled.npz --min-sqnr 20", "Give --model"),
        ("eval old labelled.npz --min-accuracy nan", "not a percentage"),
        (f"compile {MODEL} --calibration x.npy {FAST} --max-drop 1 -o none", "needs a label"),
        (f"compile {MODEL} --calibration named.npz {FAST} --max-drop 1 --classes w,x,y,z -o none", "Error: The label"),
    ],
)
def test_a_mark_that_cannot_be_judged_is_refused(line, message):
    assert message in command(line, 2)


def test_a_share_for_a_percentage_gets_a_warning():
    assert "For 90%, give 90" in command("eval old labelled.npz --min-accuracy 0.9")


@pytest.mark.parametrize(
    "data", ["--calibration x.npy --evaluation named.npz --classes d,c,b,a", "--entries a=labelled.npz"]
)
def test_max_drop_counts_points_of_top_1_accuracy(data):
    report = command(f"compile {MODEL} {data} {FAST} --max-drop 0 -o drop --json")
    assert report["metric"] == {"float_model": 75, "program": 75, "max_drop": 0}
    assert "Give --max-drop again" in command(f"compile {MODEL} --calibration x.npy --recipe drop -o none", 2)


def test_a_larger_drop_is_refused():
    line = f"compile {MODEL} --calibration labelled.npz {FAST} --inputs input:int8,scale=100 --max-drop 1 -o none"
    assert "and max_drop is 1" in command(line, 2)
