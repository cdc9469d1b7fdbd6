import inspect

import pytest
import torch
from torch import nn

import requant
from requant.data.training import LABEL
from requant.request import Request

ROWS = torch.arange(64.0)[:, None].expand(64, 3)


def splits_of(calibration, **given):
    defaults = {name: x.default for name, x in inspect.signature(requant.compile).parameters.items()}
    arguments = {"model": nn.Linear(3, 2).eval(), "calibration": calibration, "target": "tosa", **given}
    return Request.checked(defaults | arguments).capture()[1]


def numbers(samples):
    return [int(row[0]) for feed in samples.feeds() for row in feed["input"]]


def test_held_out_samples_neither_train_nor_calibrate():
    splits = splits_of([x[None].clone() for x in ROWS[:40]], training=(x[None] for x in ROWS), effort="fast")
    held = set(numbers(splits.validation))
    assert splits.kind == "held-out" and len(held) == 16 and max(held) > 56
    assert set(numbers(splits.training.samples)) == set(range(64)) - held
    assert set(numbers(splits.calibration)) == set(range(40)) - held


def test_evaluation_samples_are_taken_out_of_the_training_data():
    splits = splits_of(None, training=list(ROWS[:, None]), evaluation=list(ROWS[50:, None]))
    assert numbers(splits.training.samples) == numbers(splits.calibration) == list(range(50))


@pytest.mark.parametrize("as_dict", [False, True])
def test_labels_stay_with_their_rows_when_batches_are_cut_anew(as_dict):
    pairs = [(x, x[:, 0].long()) for x in ROWS.split(5)]
    training = [{"input": x, "labels": y} for x, y in pairs] if as_dict else pairs
    splits = splits_of(None, example=(ROWS[:2],), training=training, loss=nn.functional.cross_entropy)
    assert all(feed[LABEL].tolist() == feed["input"][:, 0].tolist() for feed in splits.training.samples.feeds())
    assert not any(LABEL in feed for feed in (*splits.validation.feeds(), *splits.calibration.feeds()))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"training": list(ROWS[:3, None])}, "some must be held out"),
        ({"training": [ROWS[:1]] * 20}, "differ from each other"),
        ({"training": list(ROWS[:, None]), "loss": torch.dist}, "needs one label"),
        ({"loss": torch.dist}, "loss needs training"),
    ],
)
def test_training_data_that_cannot_serve_is_refused(given, message):
    with pytest.raises(requant.Error, match=message):
        splits_of([ROWS[:1]], **given)
