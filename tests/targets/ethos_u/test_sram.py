"""max_sram counts all that lies in SRAM."""

import re

import pytest
import torch
from torch import nn

import requant
from requant.errors import TooLargeError
from tests.support.small_models import draws, module, seeded

OPTIONS = {"target": "ethos-u55-128", "precision": "a8w8", "effort": "fast"}


def test_state_counts(tmp_path):
    def forward(self, x):
        self.history.copy_(torch.cat([self.history[:, 1:], x], 1))
        return self.head(self.history).mean(1)

    model = module(forward, head=seeded(lambda: nn.Linear(32, 4)), history=torch.zeros(1, 200, 32))
    compiled = requant.compile(model, draws(8, 1, 1, 32), **OPTIONS)
    compiled.save(tmp_path, formats=["c"])
    header = (tmp_path / "model.h").read_text()
    arena, state = (int(re.search(rf"#define MODEL_{name}_SIZE +(\d+)", header)[1]) for name in ("ARENA", "STATE"))
    assert state == 6400 + 4  # The history, and where its ring starts.
    assert compiled.report.sram_bytes == arena + state
    with pytest.raises(TooLargeError, match="6,404 of them for its state"):
        requant.compile(model, draws(8, 1, 1, 32), max_sram=arena, **OPTIONS)


@pytest.mark.parametrize("shards", [1, 2])
def test_weights_count_where_they_lie_in_sram(shards):
    model = seeded(lambda: nn.Sequential(nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 96)))
    options = {**OPTIONS, "memory_mode": "Sram_Only", "shards": shards}
    report = requant.compile(model, draws(8, 1, 96), **options).report
    assert report.sram_bytes > report.flash_bytes > 2 * 96 * 96
    assert requant.compile(model, draws(8, 1, 96), max_sram=report.sram_bytes, **options).report.cycles == report.cycles
    with pytest.raises(TooLargeError, match="weights"):
        requant.compile(model, draws(8, 1, 96), max_sram=16 * 1024, **options)
