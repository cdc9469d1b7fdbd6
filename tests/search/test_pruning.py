"""Cycle budgets, and the cuts that training samples allow."""

import json
import re

import pytest
import torch
from torch import nn

import requant
from requant.prune.costs import Draft, Limits
from requant.search.pruning import beside
from requant.train import distill
from tests.support.small_models import contents, draws, module, seeded, sqnr

U55 = "ethos-u55-128"
FAST = {"effort": "fast"}
PICTURES, VECTORS = draws(96, 1, 8, 12, 12), draws(160, 1, 8)


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setitem(distill._MOST_STEPS, "fast", 20)
    monkeypatch.setitem(distill._MOST_STEPS, "normal", 20)


def repeated(layer, times=4):
    """Its channels come in sets that differ only by a gain, so most can go at no loss."""
    with torch.no_grad():
        gains = 1 + torch.rand(len(layer.weight))
        for tensor in layer.weight, layer.bias:
            tensor.copy_(
                (tensor[: len(tensor) // times].repeat_interleave(times, 0).movedim(0, -1) * gains).movedim(-1, 0)
            )
    return layer


def redundant_cnn():
    def make():
        layers = [repeated(nn.Conv2d(8, 64, 3)), nn.ReLU(), repeated(nn.Conv2d(64, 32, 1), 2), nn.ReLU()]
        return nn.Sequential(*layers, nn.Conv2d(32, 8, 1))

    return seeded(make)


def redundant_mlp():
    return seeded(lambda: nn.Sequential(repeated(nn.Linear(8, 256), 8), nn.ReLU(), nn.Linear(256, 8)))


def on_unseen(model, compiled, shape):
    with torch.no_grad():
        return sqnr(*([call(x) for x in draws(16, *shape, seed=5)] for call in (model, compiled)))


def cycles_in(refusal):
    return int(re.search(r"takes ([\d,]+) cycles", str(refusal.value))[1].replace(",", ""))


def test_a_cycle_budget_is_met_by_cuts_that_the_report_shows_and_the_recipe_repeats(tmp_path):
    model = redundant_cnn()
    with pytest.raises(requant.Error, match="or pass training=") as refusal:
        requant.compile(model, PICTURES, U55, max_cycles=1, **FAST)
    budget = cycles_in(refusal) * 2 // 3
    compiled = requant.compile(model, PICTURES, U55, training=PICTURES, max_cycles=budget, **FAST)
    report = compiled.report
    assert report.cycles <= budget and on_unseen(model, compiled, (1, 8, 12, 12)) > 25
    assert (report.measured_on, report.samples, report.warning) == ("held-out", 16, None)
    assert report.cuts[0].outputs[0] == 64 > report.cuts[0].outputs[1] and "outputs 64 to" in str(report)
    assert report.search[0].cost == cycles_in(refusal) and report.search[-1].cost == report.cycles

    compiled.save(tmp_path / "first")
    assert requant.load(tmp_path / "first").report.cuts == report.cuts
    requant.compile(model, PICTURES, training=PICTURES, recipe=tmp_path / "first").save(tmp_path / "again")
    assert contents(tmp_path / "again")["model.tosa"] == contents(tmp_path / "first")["model.tosa"]
    with pytest.raises(requant.Error, match="made with training samples"):
        requant.compile(model, PICTURES, recipe=tmp_path / "first")
    recipe = json.loads((tmp_path / "first" / "recipe.json").read_text())
    name = next(iter(recipe["cuts"]))
    for cut in {"removed": "0-63"}, {"removed": "64"}, {"stride": [2, 2]}:
        with pytest.raises(requant.Error, match="not fit this model"):
            requant.compile(model, PICTURES, training=PICTURES, recipe=recipe | {"cuts": {name: cut}})


def test_a_budget_that_no_cut_meets_is_refused_with_the_fewest_cycles():
    with pytest.raises(requant.Error, match=r"cut as far as it can be.*max_milliseconds allows 1e-05 ms") as refusal:
        requant.compile(redundant_mlp(), None, U55, training=VECTORS, max_milliseconds=1e-5, **FAST)
    assert cycles_in(refusal) < requant.compile(redundant_mlp(), VECTORS[:8], U55, **FAST).report.cycles / 2


def test_without_training_a_cycle_budget_narrows_the_weights_and_no_more():
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 128)))
    budget = int(0.85 * requant.compile(model, VECTORS[:32], U55, **FAST).report.cycles)
    report = requant.compile(model, VECTORS[:32], U55, max_cycles=budget).report
    assert 0.8 * budget < report.cycles <= budget and not report.cuts
    assert min(layer.weight_bits or 8 for layer in report.layers) < 8


def test_an_accuracy_budget_on_cpu_finds_a_smaller_model_with_state():
    def forward(self, x):
        self.memory.copy_(0.5 * self.memory + self.inner(x))
        return self.memory + x

    model = module(forward, inner=redundant_mlp(), memory=torch.zeros(1, 8))
    compiled = requant.compile(model, None, "cpu", training=VECTORS, min_sqnr=20, **FAST)
    assert compiled.report.cuts[0].outputs[1] <= 128 and on_unseen(model, compiled, (1, 8)) > 20


def test_a_cut_classifier_is_judged_by_its_decisions():
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 64, bias=False), nn.Tanh(), nn.Linear(64, 6), nn.Softmax(1)))
    samples, evaluation = [8 * x for x in VECTORS], [8 * x for x in draws(64, 1, 8, seed=5)]
    name = requant.compile(model, samples[:8], "tosa", **FAST).report.layers[1].node
    recipe = {"options": {"target": "tosa", **FAST}, "cuts": {name: {"removed": "1-63"}}}
    with pytest.warns(requant.AccuracyWarning, match="where a constant answer gets"):
        report = requant.compile(model, None, training=samples, evaluation=evaluation, recipe=recipe).report
    answers = torch.cat([model(x).argmax(1) for x in evaluation])
    assert report.outputs[0].constant_agreement == answers.bincount().max().item() / 64


def two_heads(end):
    """The first head has channels to spare, and the second has none."""

    def forward(self, x):
        return self.spare(x), end(self.needed(x))

    needed = seeded(lambda: nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 8)), 1)
    return module(forward, spare=redundant_mlp(), needed=needed)


def cut_to(share, model, samples, **options):
    budget = int(share * requant.compile(model, samples[:8], U55, **FAST).report.cycles)
    report = requant.compile(model, None, U55, max_cycles=budget, **{"training": samples, **FAST, **options}).report
    assert report.cycles <= budget
    return {cut.module for cut in report.cuts}


@pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")
@pytest.mark.parametrize(
    "end",
    [lambda y: y > 0, lambda y: (y - 30).relu(), lambda y: (y - 30).relu().sigmoid()],
    ids=["boolean", "silent", "silent before a sigmoid"],
)
def test_an_output_that_shows_no_error_is_not_cut_for_free(end):
    assert cut_to(0.8, two_heads(end), VECTORS) == {"spare.0", "spare.2"}


def test_cuts_beside_a_constant_output_and_with_no_batch_axis():
    model = module(lambda self, x: (self.inner(x), torch.tensor([1.0, 2.0])), inner=redundant_mlp())
    assert cut_to(0.7, model, [x[0] for x in VECTORS]) == {"inner.0", "inner.2"}


def test_labels_do_not_lead_a_cut_model_away_from_its_min_sqnr():
    model = redundant_mlp()
    labelled = [(x, model(x).argmin(1)) for x in VECTORS]
    assert cut_to(0.7, model, VECTORS, training=labelled, loss=nn.functional.cross_entropy, min_sqnr=30)


def test_widths_that_cost_about_as_much_as_the_draft_leave_the_limit_of_the_cuts_alone():
    draft, limits = Draft({}, 100_000), Limits(70_000)
    assert [beside(limits, draft, cost).cycles for cost in (98_500, 101_500)] == [70_000, 70_000]
    assert [beside(limits, draft, cost).cycles for cost in (80_000, 120_000)] == [87_500, 50_000]
