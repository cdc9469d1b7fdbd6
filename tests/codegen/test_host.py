import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import requant
from tests.support.programs import encoder, identical, residual_net, results, run_files, saved, sentences
from tests.support.small_models import detector_with_memory, draws, linear, mlp, module, seeded, sqnr

U55, HTP = "ethos-u55-128", "htp-sm8650"
SAMPLES = draws(16, 1, 6)


def devices(manifest):
    return [graph["device"] for graph in manifest["graphs"]]


def test_embeddings_on_a_chip_without_gather_make_one_host_part(tmp_path):
    model, samples = encoder(1), sentences()
    with pytest.raises(requant.Error, match=r'(?s)module words.*fallback="host" runs them'):
        requant.compile(model, samples, U55, precision="a8w8")
    compiled, manifest = saved(tmp_path, model, samples, U55, fallback="host")
    assert devices(manifest) == ["host", "npu"]
    assert [port["dtype"] for port in manifest["graphs"][0]["outputs"]] == ["int8", "int8"]
    assert any("model_0.onnx" in x and "module words" in x and "no GATHER" in x for x in compiled.report.notes)
    assert sqnr(results(model, samples), results(compiled, samples)) > 28
    theirs = run_files(tmp_path, {"ids": samples[0][0], "mask": samples[0][1]})
    assert np.array_equal(theirs["output"], compiled.run(*samples[0], raw=True))


def test_branches_share_their_host_parts(tmp_path):
    options = {"overrides": {"*.q": "float", "*.v": "float"}, "fallback": "host", "precision": "a16w8"}
    compiled, manifest = saved(tmp_path, encoder(2), sentences(), U55, **options)
    assert devices(manifest) == ["host", "npu"] * 3
    assert compiled.report.sqnr > 35


@pytest.mark.parametrize("target", ["tosa", U55, HTP, "cpu"])
def test_top_k_and_sorting_share_one_host_part(target, tmp_path):
    def forward(self, x):
        y = self.fc(x)
        return y, *y.topk(3), *y.sort(descending=True), y.argsort().flip(1), y.topk(2, largest=False).values[0]

    model = module(forward, fc=linear(6, 8))
    compiled, manifest = saved(tmp_path, model, SAMPLES, target, fallback="host")
    assert devices(manifest)[1:] == ([] if target == "cpu" else ["host"])
    for x in SAMPLES:
        y, top, where, ordered, order, rising, least = compiled(x)
        assert where.dtype is torch.int64
        assert sqnr(model(x)[0], y) > 25
        tolerance = {"atol": 0.03 if target == "cpu" else 1e-6, "rtol": 0}
        for values in (ordered, y.gather(1, order), y.gather(1, rising)):
            torch.testing.assert_close(values, y.sort(descending=True).values, **tolerance)
        torch.testing.assert_close(
            [top, y.gather(1, where), least], [ordered[:, :3], top, ordered[0].flip(0)[:2]], **tolerance
        )


@pytest.mark.parametrize("target", ["tosa", HTP])
def test_a_float_override_runs_on_the_host_in_float(target, tmp_path):
    """Each of its weights is tiny beside the first, which reads zeros: at 8 bits they would all vanish."""
    delicate = seeded(lambda: nn.Conv2d(4, 4, 1, bias=False))
    delicate.weight.data[:, 0] = 1e4
    before, after = seeded(lambda: nn.Conv2d(3, 3, 1)), seeded(lambda: nn.Conv2d(4, 2, 1))
    model = module(
        lambda self, x, zeros: self.after(self.delicate(torch.cat([zeros, self.before(x)], 1))),
        before=before,
        delicate=nn.Sequential(delicate, nn.Mish(), nn.Softsign()),
        after=after,
    )
    samples, overrides = [(x, torch.zeros(1, 1, 4, 5)) for x in draws(8, 1, 3, 4, 5)], {"delicate": "float"}
    with pytest.raises(requant.Error, match='fallback="host"'):
        requant.compile(model, samples, target, overrides=overrides)
    compiled, manifest = saved(tmp_path, model, samples, target, overrides=overrides, fallback="host")
    assert devices(manifest) == ["npu", "host", "npu"]
    before, _, after = manifest["graphs"]
    assert all("int8" in port["dtype"] for port in (*before["outputs"], *after["inputs"]))
    theirs = run_files(tmp_path, load_file(tmp_path / "example.safetensors"))["output"]
    assert (
        sqnr(
            compiled.run(*(load_file(tmp_path / "example.safetensors")[n] for n in ("x", "zeros")), raw=True),
            torch.tensor(theirs),
        )
        > 30
    )
    assert any("module delicate.0" in note and "overrides" in note for note in compiled.report.notes)
    assert compiled.report.sqnr > 33


def test_float_layers_at_both_ends_keep_channels_last_and_shards(tmp_path):
    model, samples = residual_net(), draws(8, 1, 4, 5, 6)
    options = {"overrides": {"0": "float", "3": "float"}, "fallback": "host", "channels_last": True}
    whole, _ = saved(tmp_path / "whole", model, samples, "tosa", **options)
    cut, manifest = saved(tmp_path / "cut", model, samples, "tosa", shards=2, **options)
    assert devices(manifest) == ["host", "npu", "npu", "host"]
    assert identical(whole, cut, samples)
    theirs = run_files(tmp_path / "cut", {"input": samples[0].permute(0, 2, 3, 1)})["output"]
    assert sqnr(model(samples[0]), torch.tensor(theirs).permute(0, 3, 1, 2)) > 30


@pytest.mark.parametrize("layer", ["mix", "boxes", "*"])
def test_state_and_output_parts_cross_devices(layer, tmp_path):
    options = {"overrides": {layer: "float"}, "fallback": "host"}
    compiled, manifest = saved(tmp_path, detector_with_memory(), SAMPLES, "tosa", **options)
    assert "host" in devices(manifest)
    assert len(manifest["outputs"][0]["parts"]) == 2
    assert sqnr(results(detector_with_memory(), SAMPLES), results(compiled, SAMPLES)) > 30


def test_a_model_that_the_chip_takes_has_no_host_part(tmp_path):
    assert devices(saved(tmp_path, mlp(), SAMPLES, "tosa", fallback="host")[1]) == ["npu"]


@pytest.mark.parametrize("fallback", [None, "host"])
def test_what_the_host_lacks_too_is_refused_without_false_hope(fallback):
    with pytest.raises(requant.Error, match="nextafter") as refusal:
        requant.compile(module(lambda self, x: x.nextafter(-x)), SAMPLES, "tosa", fallback=fallback)
    assert "fallback" not in str(refusal.value)
