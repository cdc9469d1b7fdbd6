from pathlib import Path

import pytest

import requant
from tests.support.small_models import draws, linear

FAST = {"precision": "a8w8", "effort": "fast"}


def compiled(target="ethos-u55-128", **options):
    return requant.compile(linear(), draws(16, 1, 6), target, **FAST, **options)


def test_the_time_and_its_budget_follow_the_clock_and_the_program_does_not():
    usual = compiled()
    limit = 2 * usual.report.milliseconds
    slower = compiled(clock_mhz=312.5, max_milliseconds=limit)
    assert (usual.report.clock_mhz, slower.report.to_dict()["clock_mhz"]) == (500, 312.5)
    assert slower.report.milliseconds == pytest.approx(usual.report.cycles / 312_500)
    assert "ms at 500 MHz" in str(usual.report) and "ms at 312.5 MHz" in slower.report._repr_html_()
    assert slower.runner.files["model_vela.npz"] == usual.runner.files["model_vela.npz"]
    with pytest.raises(requant.Error, match=r"ms at 200 MHz\).*max_milliseconds allows"):
        compiled(clock_mhz=200, max_milliseconds=limit)


def test_an_old_folder_names_its_clock():
    assert "ms at 1000 MHz" in str(
        requant.load(Path(__file__).parents[1] / "runtime/folders/v1-searched-recipe").report
    )


@pytest.mark.parametrize("clock", [0, -1, 400e6, float("nan"), "fast"])
def test_what_is_no_clock_in_mhz_is_refused(clock):
    with pytest.raises(requant.Error, match="clock_mhz="):
        compiled(clock_mhz=clock)


def test_a_target_without_cycles_has_no_clock():
    with pytest.raises(requant.Error, match="no use for clock_mhz"):
        compiled("tosa", clock_mhz=100)
