"""A log spectrum of quiet sound has no outliers where a band rounds to 0, and silence stays silence."""

import pytest
import torch
from torch import nn

import requant


class LogBands(nn.Module):
    def __init__(self):
        super().__init__()
        phases = 2 * torch.pi * torch.arange(32)[:, None] * torch.arange(1, 13) / 32
        self.register_buffer("cosines", phases.cos())
        self.register_buffer("sines", phases.sin())
        self.register_buffer("bands", torch.eye(12)[:, ::2] + 0.3 * torch.eye(12)[:, 1::2])

    def forward(self, frames):
        magnitudes = ((frames @ self.cosines) ** 2 + (frames @ self.sines) ** 2).sqrt()
        return (magnitudes @ self.bands).clamp(min=1e-12).log()


@pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")  # Only the faint bands vary between samples.
def test_a_band_that_rounds_to_zero_is_not_taken_for_silence():
    torch.manual_seed(0)
    tone = torch.sin(2 * torch.pi * 3 / 32 * torch.arange(32))
    loudness = torch.tensor([1, 0.01, 0.003, 0.002, 0.001, 0])[None, :, None]
    samples = [(loudness * (tone + 0.03 * torch.randn(1, 6, 32)),) for _ in range(17)]
    model = LogBands().eval()
    compiled = requant.compile(model, samples[1:], "tosa", effort="fast")
    errors = (compiled(*samples[0]) - model(*samples[0])).abs()[0]
    assert errors[:-1].max() < 2.5
    assert errors[-1].max() < 0.1
