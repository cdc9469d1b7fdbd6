import json
import shlex

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.nn import functional

import requant
from requant import pipeline
from requant.cli import main
from requant.frontends.torch import capture
from requant.ir.equality import same_graph
from requant.search import decision
from tests.support.small_models import contents, draws, linear, mlp, module

FAST = {"precision": "a8w8", "effort": "fast"}
SAMPLES = draws(16, 1, 6)


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


def assert_same_files(first, second, folder):
    first.save(folder / "first")
    second.save(folder / "second")
    assert contents(folder / "first") == contents(folder / "second")


@pytest.mark.parametrize("precision", ["auto", "a8w8"])
def test_a_sweep_shares_its_work_and_gives_the_files_of_a_compile(precision, monkeypatch, tmp_path):
    samples = [*draws(8, 1, 2, 6), *draws(8, 1, 3, 6)]
    options = {"precision": precision, "entries": {"a": samples[0], "b": samples[-1]}}
    calibrations, roundings = (
        counted(monkeypatch, pipeline, "calibrated"),
        counted(monkeypatch, decision, "round_weights"),
    )
    alone = requant.compile(mlp(), samples, "tosa", **options)
    once = len(calibrations), len(roundings)
    swept = requant.sweep(mlp(), iter(samples), ["ethos-u55-32", "tosa"], **options)
    assert min(once) > 0 and (len(calibrations), len(roundings)) == (2 * once[0], 2 * once[1])
    assert_same_files(swept["tosa"], alone, tmp_path)


def test_targets_that_rewrite_a_model_differently_share_no_graph(monkeypatch, tmp_path):
    model = module(lambda m, x: functional.interpolate(x, scale_factor=2, mode="bilinear"))
    samples, calibrations = draws(4, 1, 2, 4, 4), counted(monkeypatch, pipeline, "calibrated")
    swept = requant.sweep(model, samples, ["tosa", "ethos-u55-32"], **FAST)
    assert len(calibrations) == 2
    assert_same_files(swept["ethos-u55-32"], requant.compile(model, samples, "ethos-u55-32", **FAST), tmp_path)


def test_graphs_are_the_same_only_with_the_same_weights():
    first, twin, other = (capture(linear(seed=seed), (SAMPLES[0],), {}).graph for seed in (0, 0, 1))
    assert same_graph(first, twin) and not same_graph(first, other)


def test_the_smallest_chip_within_the_budget_is_marked_and_refusals_are_kept():
    model, samples = module(lambda m, x: m.layer(x), layer=torch.nn.Conv2d(16, 32, 3)), draws(4, 1, 16, 18, 18)
    chips = ["ethos-u85-256", "cpu", "ethos-u55-256", "ethos-u55-32"]
    # 1.2 million multiplications take 32 MACs over 0.36 ms.
    swept = requant.sweep(model, samples, chips, clock_mhz=100, max_milliseconds=0.3, **FAST)
    assert list(swept) == chips and swept.smallest == "ethos-u55-256"
    assert [isinstance(result, requant.Error) for result in swept.values()] == [False, True, False, True]
    rows = str(swept).splitlines()[1:5]
    assert ["smallest" in row for row in rows] == [False, False, True, False]
    assert "ms at 100 MHz" in rows[0] and "refused" in rows[3] and "max_milliseconds allows 0.3" in str(swept)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": []}, "No targets"),
        ({"targets": "ethos-u75*"}, "no target 'ethos-u75"),
        ({"target": "tosa"}, "targets="),
        ({"targets": "ethos-u*", "effort": "quick"}, "effort="),
        ({"targets": "ethos-u*", "calibration": [torch.full((1, 6), torch.nan)]}, "NaN"),
    ],
)
def test_a_mistake_that_is_no_chips_is_raised(arguments, message):
    with pytest.raises(requant.Error, match=message):
        requant.sweep(linear(), **{"calibration": SAMPLES, **arguments})


def test_the_command_takes_globs_and_saves_each_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", torch.cat(SAMPLES))
    line = "sweep tests.support.small_models:mlp --calibration x.npy --precision a8w8 --effort fast --json"
    done = CliRunner().invoke(
        main, shlex.split(f"{line} --targets 'ethos-u65*,ethos-u55-64' -o out --format c --name kws")
    )
    table = json.loads(done.stdout)
    assert (done.exit_code, table["smallest"]) == (0, "ethos-u55-64")
    assert [row["clock_mhz"] for row in table["targets"]] == [1000, 1000, 500]
    assert requant.load("out/ethos-u65-512").report.cycles == table["targets"][1]["cycles"]
    assert len(list(tmp_path.glob("out/*/kws.c"))) == 3
    for flags, message in ("", "Give -o"), ("-o other", "Leave it out for cpu"):
        wrong = CliRunner().invoke(main, shlex.split(f"{line} --targets cpu --format c {flags}"))
        assert wrong.exit_code == 2 and message in wrong.stderr
    refused = CliRunner().invoke(main, shlex.split(f"{line} --targets tosa --min-sqnr 150"))
    assert refused.exit_code == 1 and "min_sqnr is 150" in json.loads(refused.stdout)["targets"][0]["error"]
