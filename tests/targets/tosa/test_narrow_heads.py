import pytest
import torch
from torch import nn

from requant.targets.tosa import target as tosa_target
from tests.support.programs import results, run_files, saved
from tests.support.small_models import draws, module, seeded

SAMPLES = draws(8, 1, 64, 8, 8)


def heads(*widths):
    """Their ranges and zero points are far apart."""

    def forward(self, x):
        first, second, *others = (head(x) for head in self.heads)
        return first.sigmoid(), (100 * second).relu(), *others

    return seeded(lambda: module(forward, heads=nn.ModuleList(nn.Conv2d(64, n, 3, padding=1) for n in widths)))


@pytest.mark.parametrize("precision", ["a8w8", "a16w8"])
def test_narrow_heads_become_one_faster_layer_and_keep_their_encodings(precision, tmp_path, monkeypatch):
    options = {"precision": precision, "channels_last": True}
    merged, manifest = saved(tmp_path / "merged", heads(1, 4, 2), SAMPLES, "ethos-u55-128", **options)
    monkeypatch.setattr(tosa_target, "merge_narrow_heads", lambda graph: graph)
    apart, before = saved(tmp_path / "apart", heads(1, 4, 2), SAMPLES, "ethos-u55-128", **options)
    assert [each["graphs"][0]["operators"]["CONV2D"] for each in (before, manifest)] == [3, 1]
    assert manifest["outputs"] == before["outputs"]
    assert merged.report.cycles < 0.8 * apart.report.cycles
    for ours, theirs, entry in zip(
        *(results(x, SAMPLES[:1]) for x in (merged, apart)), manifest["outputs"], strict=True
    ):
        steps = ((ours - theirs) / entry["scale"]).round().abs()
        assert steps.max() <= 2 and (steps > 0).float().mean() < 0.02

    # The reference model refuses a RESCALE whose input is too large.
    dtype = getattr(torch, manifest["inputs"][0]["dtype"])
    extreme = torch.where(SAMPLES[0] > 0, torch.iinfo(dtype).max, torch.iinfo(dtype).min).permute(0, 2, 3, 1).to(dtype)
    reference = run_files(tmp_path / "merged", {"x": extreme})
    for entry, codes in zip(manifest["outputs"], merged.run(extreme, raw=True), strict=True):
        assert (reference[entry["name"]] == codes.numpy()).all()


def test_heads_that_do_not_fit_one_step_stay_apart(tmp_path):
    _, manifest = saved(tmp_path, heads(4, 8, 6), SAMPLES, "tosa")
    assert manifest["graphs"][0]["operators"]["CONV2D"] == 3
