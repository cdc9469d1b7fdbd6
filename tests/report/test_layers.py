import warnings

import pytest
import torch
from torch import nn

import requant
from requant.search import sensitivity
from tests.support.small_models import cnn, draws, module, seeded

IMAGES = draws(16, 1, 3, 8, 8)


def report_of(model, samples=IMAGES, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", requant.AccuracyWarning)
        return requant.compile(
            model, samples, **{"target": "tosa", "precision": "a8w8", "effort": "fast", **options}
        ).report


@pytest.mark.parametrize("name", ["0", "2", "4", "7"])
def test_a_layer_forced_to_4_bits_is_named_first(name):
    worst = report_of(cnn(), overrides={name: "a8w4"}).worst_layers[0]
    assert (worst.module, worst.weight_bits) == (name, 4)


@pytest.mark.parametrize("name", ["0", "2", "4"])
def test_a_layer_with_one_huge_weight_is_named_first(name):
    model = seeded(lambda: nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.Tanh()))))
    with torch.no_grad():
        model.get_submodule(name).weight[3, 5] = 300
    assert report_of(model, draws(32, 1, 16)).worst_layers[0].module == name


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize(("place", "worst"), [((1, 0, 0, 0), "0"), ((1,), "2")])
def test_an_outlier_is_a_note_and_does_not_change_the_ranking(place, worst, effort):
    """A whole channel that is huge rounds well once it is equalized, and the layer that reads it pays."""
    model = cnn()
    model[0].weight.data[place] = 100
    report = report_of(model, effort=effort)
    assert report.worst_layers[0].module == worst
    assert report.worst_layers[0].own_sqnr == min(x.own_sqnr for x in report.layers if x.own_sqnr is not None)
    assert any("One channel of 0 has a parameter" in note for note in report.notes)


def test_a_layer_that_rounds_badly_but_hardly_reaches_the_output_is_not_named_first():
    parts = seeded(lambda: nn.ModuleDict({name: nn.Linear(16, 16) for name in ("main", "side")}))
    model = module(lambda m, x: m.main(x) + m.side(x).tanh() * 1e-3, **parts)
    report = report_of(model, draws(16, 4, 16), overrides={"side": "a8w4"})
    own = {layer.module: layer.own_sqnr for layer in report.layers if layer.weight_bits}
    assert own["side"] > own["main"] + 20 and report.worst_layers[0].module != "side"


def test_a_saturated_softmax_does_not_hide_the_worst_layer():
    model = seeded(lambda: nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4), nn.Softmax(-1)))
    model[2].weight.data *= 1e4
    assert report_of(model, draws(16, 1, 16), overrides={"0": "a8w4"}).worst_layers[0].module == "0"


def test_values_that_wait_in_a_file_give_the_same_figures(monkeypatch):
    in_memory = [layer.own_sqnr for layer in report_of(cnn()).layers]
    monkeypatch.setattr(sensitivity, "_HELD_BYTES", 0)
    assert [layer.own_sqnr for layer in report_of(cnn()).layers] == pytest.approx(in_memory, abs=0.02)


def test_4_bits_are_named_first_after_the_weights_have_been_fitted():
    assert report_of(cnn(), overrides={"4": "a8w4"}, effort="normal").worst_layers[0].module == "4"


def test_layers_account_for_the_cycles_and_trace_the_error():
    report = report_of(cnn(), IMAGES[:2], target="ethos-u55-128")
    layers = {layer.module: layer for layer in report.layers if layer.weight_bits}
    assert list(layers) == ["0", "2", "4", "7"]
    assert all(layer.cycles > 0 and 0 < layer.mac_use <= 1 for layer in layers.values())
    assert sum(layer.cycles or 0 for layer in report.layers) == pytest.approx(report.cycles, rel=0.1)
    assert layers["7"].sqnr_so_far == pytest.approx(report.sqnr, abs=2)
    assert layers["0"].sqnr_so_far > 30 and layers["0"].histogram.range[0] == 0  # Both are taken after its ReLU.
    assert sum(layers["0"].histogram.counts) == 2 * 8 * 8 * 8
    (table,) = report.tables
    assert table.function[-1] == pytest.approx(nn.functional.silu(torch.tensor(table.high)).item(), rel=1e-3)
    assert table.largest_error <= 0.5
