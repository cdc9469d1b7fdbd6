"""The losses that a pooled SQNR hides bind the search and the warning."""

import json
import math

import pytest
import torch
from torch import nn

import requant
from tests.support.small_models import draws, linear, module, seeded, sqnr

pytestmark = pytest.mark.filterwarnings("error::requant.AccuracyWarning")


def on(model, compiled, samples):
    with torch.no_grad():
        return [torch.cat([run(x).clone() for x in samples]) for run in (model, compiled)]


def precisions(compiled):
    return json.loads(compiled._runner.files["recipe.json"])["precisions"]


def filter_bank(outputs=32):
    return seeded(lambda: nn.Sequential(nn.Linear(32, 16, bias=False), nn.ReLU(), nn.Linear(16, outputs, bias=False)))


def streaming_filter():
    def forward(self, x):
        joined = torch.cat([self.past, x], 1)[:, None]
        self.past.copy_(x[:, -4:])
        return self.second(self.first(joined).relu())[:, 0]

    first, second = seeded(lambda: (nn.Conv1d(1, 8, 5, bias=False), nn.Conv1d(8, 1, 1, bias=False)))
    return module(forward, first=first, second=second, past=torch.zeros(1, 4))


def audio(count, is_quiet, seed=1):
    return [x * (0.01 if is_quiet(at) else 1) for at, x in enumerate(draws(count, 1, 32, seed=seed))]


QUIET = audio(16, lambda at: True, seed=2)
MIXED = audio(32, lambda at: at % 2 == 0)  # Every sample that is held out is loud.


@pytest.mark.parametrize(("target", "outputs"), [("ethos-u55-128", 32), ("htp-v73", 32), ("cpu", 32), ("tosa", 2)])
def test_quiet_audio_is_kept(target, outputs):
    model = filter_bank(outputs)
    compiled = requant.compile(model, MIXED, target)
    assert sqnr(*on(model, compiled, QUIET)) > 15 and compiled.report.outputs[0].quiet_sqnr > 15


@pytest.mark.parametrize("resets", [True, False])
def test_quiet_audio_is_kept_with_state_however_late_it_comes(resets):
    frames = audio(160, lambda at: 80 <= at < 120)
    samples = [y for at, x in enumerate(frames) for y in [requant.RESET] * (resets and at % 40 == 0) + [x]]
    compiled = requant.compile(streaming_filter(), samples, "tosa")
    assert sqnr(*on(streaming_filter(), compiled, QUIET)) > 15


def test_quiet_audio_is_kept_beside_a_models_own_biases():
    model = seeded(lambda: nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 32)))
    expected, actual = on(model, requant.compile(model, MIXED, "tosa"), QUIET)
    assert sqnr(expected - expected.mean(0), actual - expected.mean(0)) > 15


def test_biases_are_not_fitted_to_the_loud_samples_alone():
    model = seeded(lambda: nn.Sequential(nn.Linear(32, 32, bias=False), nn.ReLU(), nn.Linear(32, 32, bias=False)))
    samples = [x.abs() for x in audio(64, lambda at: at % 2 == 0)]
    compiled = requant.compile(model, samples, "tosa", precision="a16w6")
    recipe = json.loads(compiled._runner.files["recipe.json"])
    quiet = [x.abs() for x in QUIET]
    assert "gptq:quiet" in recipe["techniques"] and sqnr(*on(model, compiled, quiet)) > 25
    assert torch.equal(*on(requant.compile(model, samples, recipe=recipe), compiled, quiet))


def test_lost_quiet_samples_are_a_warning_and_in_the_report():
    model = filter_bank()
    with pytest.warns(requant.AccuracyWarning, match=r"dB on its quiet samples, under 15"):
        compiled = requant.compile(model, MIXED, "tosa", precision="a8w8", evaluation=MIXED)
    (output,), (expected, actual) = compiled.report.outputs, on(model, compiled, MIXED)
    each = list(map(sqnr, expected, actual))
    assert output.sqnr > 30 and output.quiet_sqnr == pytest.approx(sqnr(expected[::2], actual[::2]), abs=2)
    assert (output.worst_sample, output.worst_sample_sqnr) == (
        each.index(min(each)),
        pytest.approx(min(each), abs=0.01),
    )
    assert all(f"number {output.worst_sample}" in x for x in (str(compiled.report), compiled.report._repr_html_()))


def landmarks():
    layer = linear(32, 40)
    layer.bias.data = torch.linspace(20, 300, 40)
    return layer


def test_a_small_movement_beside_a_large_constant_is_kept():
    model, samples = landmarks(), draws(32, 1, 32)
    with pytest.warns(requant.AccuracyWarning, match="on what varies between samples"):
        narrow = requant.compile(model, samples, "tosa", precision="a8w8")
    expected, actual = on(model, narrow, samples)
    mean = expected.mean(0)
    assert narrow.report.outputs[0].varying_sqnr == pytest.approx(sqnr(expected - mean, actual - mean), abs=0.2)
    expected, actual = on(model, requant.compile(model, samples, "tosa"), draws(32, 1, 32, seed=2))
    assert sqnr(expected - mean, actual - mean) > 15


@pytest.fixture
def one_scale(monkeypatch):
    """As for an output whose channels cannot be told apart before they are joined."""
    monkeypatch.setattr("requant.recover.parts._WIDEST_RATIO", math.inf)


@pytest.mark.parametrize("shape", [(1, 48), (1, 16, 3), (1, 12, 4)])
def test_each_interleaved_channel_counts(shape, one_scale):
    visibility = (torch.arange(48) // (4 if shape[-1] == 4 else 1) % 3 == 2)[None]

    def forward(self, x):
        y = self.head(x)
        return torch.where(self.visibility, y.sigmoid(), y * 300).view(shape)

    model, samples = module(forward, head=linear(32, 48), visibility=visibility), draws(32, 1, 32)
    with pytest.warns(requant.AccuracyWarning, match="on its quiet channels"):
        requant.compile(model, samples, "tosa", precision="a8w8")
    expected, actual = on(model, requant.compile(model, samples, "tosa"), draws(16, 1, 32, seed=2))
    assert sqnr(*(y.flatten(1)[:, visibility[0]] for y in (expected, actual))) > 15


@pytest.mark.parametrize("moving", [0.002, 1.0], ids=["face mesh", "keypoints"])
def test_signed_coordinates_are_not_taken_for_class_scores(moving, one_scale):
    def forward(self, x):
        return (self.rest + moving * self.head(x)).clamp(-0.3, 1) * self.scale

    rest = seeded(lambda: torch.rand(1, 96)) * torch.tensor([1.0, 1, 0]).repeat(32)
    model = module(forward, head=linear(32, 96), rest=rest, scale=torch.tensor([640.0, 640, 1]).repeat(32))
    with pytest.warns(requant.AccuracyWarning, match=r"on its quiet channels|on what varies"):
        report = requant.compile(model, draws(32, 1, 32), "tosa", precision="a8w8", effort="fast").report
    assert report.outputs[0].agreement is None


def with_idle_channels():
    layer = linear(32, 40)
    with torch.no_grad():
        layer.weight[:3] *= torch.tensor([[0], [1e-6], [1e-5]])
        layer.bias[:4] = torch.tensor([0, 0, 0.003, -1.2])
    return nn.Sequential(layer, nn.ReLU()).eval()


def classifier(classes, offset=0.0, last=nn.Identity):
    """Each sample's own class stands out."""
    layer = linear(32, classes)
    with torch.no_grad():
        layer.weight.copy_(torch.cat(draws(classes, 1, 32)) / 4)
        layer.bias.fill_(offset)
    return nn.Sequential(layer, last()).eval()


@pytest.mark.parametrize(
    ("model", "samples"),
    [
        (classifier(2), draws(32, 1, 32, seed=2)),
        (classifier(100, offset=-30), draws(32, 1, 32)),
        (classifier(100, last=lambda: nn.Softmax(1)), draws(32, 1, 32)),
        (classifier(100, offset=-8, last=nn.Sigmoid), draws(32, 1, 32)),
        (with_idle_channels(), draws(32, 1, 32)),
        (filter_bank(), [x * (1, 0, 1e-5)[at % 3] for at, x in enumerate(draws(32, 1, 32))]),
    ],
    ids=["logits near 0", "logits with an offset", "softmax", "sigmoid", "idle channels", "silence"],
)
def test_what_is_meant_to_be_small_widens_nothing(model, samples):
    assert precisions(requant.compile(model, samples, "tosa", evaluation=samples)) == {"*": "a8w8"}


def test_a_loose_budget_lowers_the_floor_and_a_missed_floor_is_no_refusal():
    assert precisions(requant.compile(filter_bank(), MIXED, "tosa", min_sqnr=0)) == {"*": "a8w8"}
    with pytest.warns(requant.AccuracyWarning, match="quiet samples"):
        assert requant.compile(filter_bank(), MIXED, "tosa", min_sqnr=30, overrides={"0": "a8w8"}).report.sqnr >= 30


@pytest.mark.parametrize(
    ("model", "scores"),
    [
        (classifier(10), True),
        (classifier(100), True),
        (nn.Sequential(linear(32, 64), nn.LogSoftmax(1)), True),
        (linear(32, 64), False),
        (filter_bank(), False),
        (module(lambda self, x: nn.functional.normalize(self.fc(x)), fc=linear(32, 8)), False),
        (nn.Sequential(linear(32, 8), nn.ReLU()), False),
    ],
    ids=["few logits", "many logits", "log softmax", "embedding", "waveform", "unit vector", "features"],
)
def test_decisions_are_given_only_for_scores(model, scores):
    report = requant.compile(model.eval(), draws(16, 1, 32), "tosa", precision="a16w8", effort="fast").report
    assert (report.outputs[0].agreement is not None) == ("decisions" in str(report)) == scores
