import pytest
import torch
from torch import nn

from tests.support.compiling import outcome_of
from tests.support.small_models import normal


def outcome(overrides):
    layers = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Sigmoid()
    torch.manual_seed(0)
    return outcome_of(nn.Sequential(*layers), normal((1, 4, 6, 6)), overrides=overrides)


@pytest.mark.parametrize("module", ["4", "5"])
def test_a_table_takes_the_override_of_any_function_in_it(module):
    found = outcome({module: "a16w8"})
    (table,) = (node for node in found.quantized.operations if node.op.kind == "Table")
    assert table.inputs[0].encoding.bits == 16
    assert not found.notes


@pytest.mark.parametrize(("module", "why"), [("1", "folded into"), ("2", "select or clamp")])
def test_an_override_that_changes_nothing_is_reported(module, why):
    (note,) = outcome({module: "a16w8"}).notes
    assert f"{module!r} changes nothing" in note
    assert why in note


def test_an_embedding_keeps_its_readers_width_and_the_report_says_so():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 4))
    found = outcome_of(model, lambda: (torch.randint(20, (1, 5)),), precision="a16w8", overrides={"0": "a8w8"})
    assert any("'0' changes nothing" in note for note in found.notes)
