import json

import pytest
import torch

import requant
from tests.support.small_models import draws, linear, module, seeded

pytestmark = pytest.mark.filterwarnings("error::requant.AccuracyWarning")

PIXELS = list(seeded(lambda: torch.rand(48, 1, 64)))


def compiled_for(model, samples, target="tosa", **options):
    return requant.compile(model, samples, target=target, effort="fast", **options)


def as_an_old_folder(compiled, folder):
    compiled.save(folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    for entry in manifest["inputs"]:
        del entry["calibrated"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return requant.load(folder)


@pytest.mark.parametrize("target", ["tosa", "cpu", "htp-sm8650"])
def test_pixels_that_were_not_divided_warn_and_are_counted(target, tmp_path):
    compiled = compiled_for(linear(64), PIXELS[:16], target)
    compiled.save(tmp_path)
    for program in compiled, requant.load(tmp_path):
        program(torch.cat(PIXELS[16:]))
        outside, seen = program.saturation["input"]
        assert outside < 8 and seen == 32 * 64
        with pytest.warns(requant.AccuracyWarning, match="input lies far outside.*255") as caught:
            program(PIXELS[0] * 253 + 2)
        assert caught[0].filename == __file__
        assert program.saturation == {"input": (outside + 64, 33 * 64)}
        with pytest.warns(requant.AccuracyWarning):
            program(PIXELS[0] * 2 - 1)
        with pytest.warns(requant.AccuracyWarning):
            program(torch.cat([*PIXELS * 4, PIXELS[0] * 255]))


def test_an_old_folder_goes_by_its_encoding(tmp_path):
    loaded = as_an_old_folder(compiled_for(linear(64), PIXELS[:16]), tmp_path)
    loaded(PIXELS[20])
    with pytest.warns(requant.AccuracyWarning):
        loaded(PIXELS[20] * 255)


@pytest.mark.parametrize("target", ["tosa", "cpu"])
def test_masks_and_what_the_model_clamps_or_leaves_unread_do_not_warn(target, tmp_path):
    def forward(self, x, mask, half):
        return (self.fc(x.relu()) + mask).softmax(-1) + half[:, :4]

    def sample(x, level):
        return x, torch.where(x[:, :4] > 0.5, level, 0.0) * torch.tensor([0, 1, 1, 1]).bool(), x[:, :8] * loud

    loud, rows = torch.tensor([1.0] * 4 + [500.0] * 4), draws(40, 1, 64)
    compiled = compiled_for(module(forward, fc=linear(64)), [sample(x, -1e9) for x in rows[:32]], target)
    for x in rows[32:]:
        for level in -1e4, -1e9, torch.finfo().min:
            compiled(*sample(x, level))
    assert compiled.saturation["mask"] == (0, 96) and compiled.saturation["x"][0] < 8
    x, mask, half = sample(rows[0], -1e9)
    as_an_old_folder(compiled, tmp_path)(x, mask, half / loud)
