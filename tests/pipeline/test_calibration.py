import pytest
import torch

import requant
from tests.support.small_models import draws, linear, mlp, module

SAMPLES = draws(40, 1, 6)

pytestmark = pytest.mark.filterwarnings("error::requant.AccuracyWarning")


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        ([torch.zeros(1, 6)] * 8, "all zeros in input"),
        ([torch.zeros(1, 6)], "all zeros in input"),
        ([SAMPLES[0].clone() for _ in range(8)], "one sample, repeated 8 times"),
        ([SAMPLES[0].expand(16, 6)], "one sample, repeated 16 times"),
    ],
)
def test_data_that_cannot_set_ranges_is_named(samples, cause):
    with pytest.warns(requant.AccuracyWarning, match=cause):
        assert cause in str(requant.compile(mlp(), samples, "tosa").report)


def test_one_input_of_zeros_is_named_unless_it_is_a_mask():
    samples = [(x, torch.zeros(1, 4)) for x in SAMPLES[:8]]
    with pytest.warns(requant.AccuracyWarning, match="all zeros in y"):
        requant.compile(module(lambda self, x, y: self.fc(x) + y, fc=linear()), samples, "tosa")
    requant.compile(module(lambda self, x, y: (self.fc(x) + y).softmax(1), fc=linear()), samples, "tosa")


def test_any_data_will_do_where_it_sets_no_range():
    assert requant.compile(mlp(), [SAMPLES[0]] * 8, "cpu", precision="dynamic").report.warning is None


@pytest.mark.parametrize("at", [0, 3, 38, "evaluation"], ids=["first", "held out", "never scored", "evaluation"])
def test_a_float_model_that_gives_nan_is_refused(at):
    model, samples = module(lambda self, x: self.fc(x.sqrt()), fc=linear()), [x.abs() for x in SAMPLES]
    evaluation = [-samples[0]] if at == "evaluation" else None
    samples = [-x if index == at else x for index, x in enumerate(samples)]
    with pytest.raises(requant.Error, match="float model gives NaN in output"):
        requant.compile(model, samples, "tosa", evaluation=evaluation)


def test_calibration_samples_are_scored_from_all_over_the_data():
    """Only the later half is beyond what the input's pinned encoding holds."""
    samples = [x * (0.2 if index < 64 else 1.0) for index, x in enumerate(draws(128, 1, 6))]
    pinned = {"input": requant.Input(scale=1 / 128)}
    with pytest.warns(requant.AccuracyWarning, match="far from the float model"):
        report = requant.compile(linear(), samples, "tosa", effort="fast", inputs=pinned).report
    assert report.samples == 32
