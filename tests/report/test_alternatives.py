import json
import re

import pytest
from torch import nn

import requant
from requant.targets.htp import qnn
from tests.support.small_models import draws, linear, seeded

SAMPLES = draws(24, 1, 64)
FAST = {"target": "tosa", "precision": "a8w8", "effort": "fast"}


def poor(model, **options):
    with pytest.warns(requant.AccuracyWarning):
        return requant.compile(model, SAMPLES, **FAST | options).report


def test_advice_foretells_what_following_it_gives():
    model = seeded(lambda: nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 4)))
    model[0].weight.data = draws(1, 16, 64)[0] ** 3 / 30  # Heavy tails.
    report = poor(model, overrides={"0": "a8w4"})
    ((overrides, foretold),) = re.findall(r"Try overrides=(\{.*?\}): .*? to ([\d.]+) dB", report.warning)
    followed = requant.compile(model, SAMPLES, **FAST, overrides=json.loads(overrides)).report
    assert min(followed.sqnr, *followed.outputs[0].weakest.values()) == pytest.approx(float(foretold), abs=5)
    # The weights limit it, and there are no other samples.
    assert "a16w8" not in report.warning and "calibration samples are like" not in report.warning


def test_no_wider_layer_is_advised_against_clipping():
    report = poor(linear(64), evaluation=[x * 30 for x in SAMPLES], precision="a16w8")
    assert "calibration samples are like" in report.warning and "Try" not in report.warning


@pytest.mark.skipif(not qnn.installed(), reason="needs Qualcomm's compiler")
def test_after_a_search_the_htps_bytes_stand_beside_those_at_16_bits():
    model, samples = seeded(lambda: nn.Conv2d(8, 8, 1)), draws(16, 1, 8, 32, 32)
    searched = requant.compile(model, samples, "htp-v73", quantized_io=True).report
    wide = requant.compile(model, samples, "htp-v73", quantized_io=True, precision="a16w8", effort="fast").report
    assert searched.wide_figures == wide.figures | {"flash_bytes": wide.flash_bytes} and not wide.wide_figures
    ours, theirs = searched.figures["read_total_bytes"], wide.figures["read_total_bytes"]
    assert ours != theirs and f"{ours:,} bytes in a call, and {theirs:,} at a16w8" in str(searched)
