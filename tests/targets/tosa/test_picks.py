import pytest
import torch

from requant.targets.tosa import target as tosa_target
from tests.support.programs import results, saved
from tests.support.small_models import draws, module

SAMPLES = draws(4, 1, 40, 4, 4)
ORDER = torch.randperm(40, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("precision", ["a8w8", "a16w8"])
def test_a_layer_picks_the_codes_that_slices_would(precision, tmp_path, monkeypatch):
    model, options = module(lambda _, x: x.sigmoid()[:, ORDER]), {"channels_last": True}
    picked, manifest = saved(tmp_path / "picked", model, SAMPLES, "tosa", precision=precision, **options)
    monkeypatch.setattr(tosa_target, "pick_by_layer", lambda graph: graph)
    plain, before = saved(tmp_path / "plain", model, SAMPLES, "tosa", precision=precision, **options)
    assert ["CONV2D" in each["graphs"][0]["operators"] for each in (before, manifest)] == [False, True]
    assert all(map(torch.equal, results(picked, SAMPLES), results(plain, SAMPLES)))
