"""With no budget, layers that wait for their weights get narrower ones."""

import torch
from torch import nn

import requant
from tests.support.small_models import draws, seeded, sqnr


def test_weights_are_narrowed_while_the_program_stays_above_35_db(tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)))
    model[2].bias.data += 1
    samples, unseen = draws(48, 1, 64), torch.cat(draws(64, 1, 64, seed=2))
    default = requant.compile(model, samples, "ethos-u55-128")
    explicit = requant.compile(model, samples, "ethos-u55-128", precision="a8w8", effort="fast")
    assert default.report.cycles < 0.9 * explicit.report.cycles
    assert sqnr(model(unseen), default(unseen)) >= 35
    assert {layer.weight_bits for layer in explicit.report.layers} - {None} == {8}
    assert any("wait for their weights" in note for note in default.report.notes)

    default.save(tmp_path)
    assert torch.equal(requant.compile(model, samples, recipe=tmp_path)(unseen), default(unseen))
