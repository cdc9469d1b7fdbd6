import re

import pytest
from torch import nn

import requant
from requant.errors import TooLargeError
from requant.report.report import Report, page
from tests.support.small_models import cnn, draws, module, seeded

FAST = {"target": "ethos-u55-128", "precision": "a8w8", "effort": "fast"}
IMAGES = draws(2, 1, 32, 32, 32)


def forward(self, x):
    return self.head(self.pool(self.conv(x).relu()).flatten(1))


def network():
    """The convolution uses each weight 1,024 times, and the head once."""
    parts = {"conv": nn.Conv2d(32, 32, 3, padding=1), "pool": nn.MaxPool2d(8), "head": nn.Linear(512, 64)}
    return module(forward, **parts)


def report_of(model=None, **options):
    return requant.compile(model or seeded(network), IMAGES, **FAST | options).report


def weighted(report):
    return {layer.module: layer for layer in report.layers if layer.weight_bits}


@pytest.fixture(scope="module")
def report():
    return report_of()


def test_sram_only_confirms_which_layer_waits_for_flash(report):
    before, after = weighted(report), weighted(report_of(memory_mode="Sram_Only"))
    assert (before["conv"].waits_for, before["head"].waits_for) == ("MACs", "flash")
    assert before["conv"].mac_use > 0.75
    assert after["conv"].cycles == pytest.approx(before["conv"].cycles, rel=0.05) and after["conv"].waits_for == "MACs"
    assert after["head"].cycles < before["head"].cycles / 4 and after["head"].waits_for != "flash"
    assert re.search(r"head +Linear +[\d,]+ cycles +waits for flash", str(report))
    assert re.search(r"conv +Conv +[\d,]+ cycles +waits for MACs", str(report))


def test_weights_in_dram_are_waited_for_there():
    report = report_of(target="ethos-u85-256")
    assert weighted(report)["head"].waits_for == "DRAM"
    assert 0 < max(step.dram_bytes for step in report.steps) <= report.dram_bytes


def test_the_layers_account_for_the_memory(report):
    layers = weighted(report)
    assert layers["head"].flash_bytes == pytest.approx(512 * 64, rel=0.25)
    assert layers["conv"].flash_bytes == pytest.approx(32 * 32 * 9, rel=0.25)
    assert 0.95 * report.flash_bytes < sum(layer.flash_bytes or 0 for layer in report.layers) < report.flash_bytes
    assert layers["conv"].sram_bytes >= 2 * 32 * 32 * 32  # Its operand and its result.
    assert max(step.sram_bytes for step in report.steps) == sum(report.peak.values())
    assert 0.9 * report.sram_bytes < sum(report.peak.values()) <= report.sram_bytes
    assert sum(step.cycles for step in report.steps) == report.cycles
    assert page(report).count("cycles, waits for") == len(report.steps)
    assert Report.model_validate_json(report.model_dump_json()) == report


def test_a_refusal_names_the_tensors_at_the_peak():
    with pytest.raises(TooLargeError, match=r"peak it holds .*32,768 bytes for the input x") as refusal:
        report_of(max_sram=2000)
    assert f"Conv in module conv (test_time_and_memory.py:{forward.__code__.co_firstlineno + 1})" in str(refusal.value)


def test_the_advice_on_transposes_bounds_what_following_it_saves(report):
    (cycles,) = re.findall(r"Transposing inputs and outputs takes ([\d,]+) cycles", str(report))
    followed = report_of(channels_last=True)
    assert 0.5 < (report.cycles - followed.cycles) / int(cycles.replace(",", "")) <= 1
    assert "channels_last" not in str(followed)


def test_dead_channels_are_named(report):
    model = seeded(network)
    model.conv.weight.data[:16] = model.conv.bias.data[:16] = 0
    thin = report_of(model, target="tosa")
    assert [(x.module, x.channels, x.weights) for x in thin.dead_channels] == [
        ("conv", (32, 16), (9216, 4608)),
        ("head", (64, 64), (32768, 16384)),
    ]
    assert all("16 of them, and 20,992 weights" in form for form in (str(thin), page(thin)))
    assert not report.dead_channels and "Dead channels" not in str(report)


def test_only_the_users_lines_and_no_raw_keys_are_shown(report):
    assert {layer.line.partition(":")[0] for layer in weighted(report).values()} == {"test_time_and_memory.py"}
    assert not any(key in form for key in report.figures for form in (str(report), page(report)))
    plain = requant.compile(cnn(), draws(2, 1, 3, 8, 8), **FAST | {"target": "tosa"}).report
    assert ".py" not in str(plain) + page(plain)


def test_one_point_is_not_plotted(report):
    assert "<svg id=" in page(report)
    points = [{"cost": 9, "sqnr": 30, "label": f"{kind}, 2 at a8w8"} for kind in ("Emulated", "The program")]
    assert "<svg id=" not in page(
        Report.model_validate(report.to_dict() | {"search": points, "steps": report.steps[:1]})
    )
