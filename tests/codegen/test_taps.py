import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import requant
from requant.cli.compare import compare_outputs
from requant.runtime.convert import to_file
from tests.support.programs import identical, residual_net, run_files, saved
from tests.support.small_models import draws, linear, sqnr

SAMPLES = draws(8, 1, 4, 5, 6)


@pytest.mark.parametrize(("target", "shards"), [("ethos-u55-128", 1), ("tosa", 2), ("htp-sm8650", 1), ("cpu", 1)])
def test_taps_give_the_modules_results_and_change_nothing(target, shards, tmp_path):
    model = residual_net(3)
    plain, before = saved(tmp_path / "plain", model, SAMPLES, target)
    tapped, manifest = saved(tmp_path / "tapped", model, SAMPLES, target, tap=["1", "0.norm", "0"], shards=shards)
    assert identical(plain, tapped, SAMPLES)
    assert (manifest["inputs"], manifest["outputs"]) == (before["inputs"], before["outputs"])
    assert [tap["module"] for tap in manifest["taps"]] == ["0.norm", "0", "1"]

    tap = manifest["taps"][2]
    (entry,) = tapped._manifest.tensors
    codes = run_files(tmp_path / "tapped", {entry.name: to_file(entry, SAMPLES[0].numpy()[None])[0]})[tap["name"]]
    real = codes if target == "cpu" and not tap["scale"] else (codes.astype(float) - tap["zero_point"]) * tap["scale"]
    assert sqnr(model[:2](SAMPLES[0]).permute(tap["permutation"] or (0, 1, 2, 3)), torch.tensor(real)) > 28


def test_compare_names_the_first_layer_that_differs(tmp_path):
    folder, dump = tmp_path / "out", tmp_path / "board.bin"
    compiled, manifest = saved(folder, residual_net(3), SAMPLES, "ethos-u55-128", tap="?")
    compiled.save(folder, formats=["c", "tflite"])
    values = run_files(folder, load_file(folder / "example.safetensors"))
    tensors = [values[entry["name"]] for entry in (*manifest["outputs"], *manifest["taps"])]
    np.concatenate(tensors, None).tofile(dump)
    assert compare_outputs(folder, dump, None, 0).status == 0
    for index in (0, 2, 3):
        tensors[index].flat[7] ^= 1
    np.concatenate(tensors, None).tofile(dump)
    result = compare_outputs(folder, dump, None, 0)
    assert result.status == 1
    assert "first tapped layer that differs is 1." in result.text


@pytest.mark.parametrize(("glob", "message"), [("3", "nearest paths are"), ("1", "matches no module that computes")])
def test_a_tap_that_gives_nothing_is_refused(glob, message):
    model = nn.Sequential(linear(6, 6), nn.Dropout(), nn.Tanh()).eval()
    with pytest.raises(requant.Error, match=message):
        requant.compile(model, draws(2, 1, 6), "tosa", tap=[glob])
