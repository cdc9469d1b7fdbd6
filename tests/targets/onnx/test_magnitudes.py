import torch

from tests.support.compiling import assert_close_when_compiled
from tests.support.small_models import module, normal


def test_a_log_spectrogram_keeps_its_quiet_bins_on_the_htp():
    def forward(m, x):
        return torch.stft(x, 32, 8, window=m.window, return_complex=True).abs().add(1e-3).log()

    torch.manual_seed(0)
    model = module(forward, window=torch.hann_window(32))
    assert_close_when_compiled(model, normal((1, 128)), 30, "htp-v73", "a16w8", calibration=16)
