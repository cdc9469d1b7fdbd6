import pytest

import requant
from requant.runtime import emulator
from requant.targets.htp import qnn
from tests.support.small_models import draws, linear

HTP, SAMPLES = "htp-v73", draws(8, 16, 6)

pytestmark = pytest.mark.skipif(not qnn.installed(), reason="Qualcomm's emulator is not installed")


def test_the_budget_binds_on_the_emulator(monkeypatch):
    options = {"precision": "a16w8", "effort": "fast"}
    assert requant.compile(linear(), SAMPLES, HTP, min_sqnr=35, **options).report.emulator.sqnr > 35
    real = qnn.HtpEngine.__call__
    monkeypatch.setattr(qnn.HtpEngine, "__call__", lambda *given: {name: 1.07 * y for name, y in real(*given).items()})
    with pytest.raises(requant.Error, match=r"reaches 23\.\d+ dB on Qualcomm's emulator, and min_sqnr is 35"):
        requant.compile(linear(), SAMPLES, HTP, min_sqnr=35, **options)
    with pytest.warns(requant.AccuracyWarning, match=r"emulator, output has an SQNR of 23\."):
        requant.compile(linear(), SAMPLES, HTP)


def test_the_report_says_when_the_emulator_was_not_run(monkeypatch):
    assert "not run on Qualcomm's emulator: effort" in str(
        requant.compile(linear(), SAMPLES, HTP, effort="fast").report
    )
    monkeypatch.setattr(emulator, "_MOST_MULTIPLICATIONS", 10)
    report = requant.compile(linear(), SAMPLES, HTP, min_sqnr=20).report
    assert report.emulator is None and "emulator: a model of this size" in str(report)
    assert "emulator" not in str(requant.compile(linear(), SAMPLES, "cpu").report)
