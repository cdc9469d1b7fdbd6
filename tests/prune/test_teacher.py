"""How cuts are judged."""

import pytest
import torch
from torch import nn

import requant
from requant.prune.refit import Weights, _written
from requant.search.pruning import Pruning
from tests.support.small_models import draws, seeded


@pytest.fixture
def teacher_of(monkeypatch):
    class FoundError(Exception):
        pass

    def search(self):
        raise FoundError(self._teacher)

    def find(model, samples):
        with pytest.raises(FoundError) as found:
            requant.compile(model, None, "tosa", training=samples, effort="fast")
        return found.value.args[0]

    monkeypatch.setattr(Pruning, "search", search)
    return find


@pytest.mark.parametrize("end", [nn.Identity(), nn.Softmax(1), nn.Sigmoid()], ids=["scores", "softmax", "sigmoid"])
def test_probes_predict_the_error_of_a_small_change(teacher_of, end):
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 6), end))
    teacher = teacher_of(model, [4 * x for x in draws(64, 1, 8)])
    layer, (batch,), change = teacher.layers[0], teacher.judging, seeded(lambda: torch.randn(16) / 50)
    weight, bias = (torch.tensor(x.data) for x in layer.inputs[1:])
    error = teacher.error(_written(teacher.graph, {layer.name: Weights((weight,), bias + change)}))
    _, gradients = teacher.gradients(batch, [layer], 0, 200)[layer]
    assert float((gradients @ change).square().mean()) == pytest.approx(error, rel=0.1)


def test_channels_that_answer_to_single_samples_say_that_others_are_unseen(teacher_of):
    model = seeded(lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)))
    samples = draws(64, 1, 32)
    _, common = teacher_of(model, samples).unseen.values()
    with torch.no_grad():
        model[0].bias -= 1.2
    _, rare = teacher_of(model, samples).unseen.values()
    assert rare > 0.5 and common < 0.15


def test_the_weights_of_tokens_do_not_depend_on_the_order_in_which_they_are_asked_for(teacher_of):
    """A replay asks in another order than a search."""
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)))
    found = []
    for order in 1, -1:
        teacher = teacher_of(model, draws(64, 1, 5, 8))
        found.append([teacher.row_weights(batch) for batch in teacher.fitting[::order]][::order])
    assert len(found[0]) > 1 and found[0][0]
    torch.testing.assert_close(*found, rtol=0, atol=0)
