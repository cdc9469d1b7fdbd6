"""Train a tiny streaming denoiser, compile it to C for an Ethos-U55, and clean a sound file with the integer program.

16-bit PCM goes in and comes out at one scale, so the firmware in denoiser.c converts nothing.
"""

from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import nn

import requant

RATE, FRAME, HISTORY, BANDS = 16_000, 160, 32, 16
OUT = Path("out/denoiser")


class Denoiser(nn.Module):
    """Splits sound into bands, and turns down the quiet ones. A sample depends only on those before it."""

    def __init__(self):
        super().__init__()
        self.split = nn.Conv1d(1, BANDS, HISTORY + 1, bias=False)
        self.gain = nn.Conv1d(BANDS, BANDS, 1)
        self.join = nn.Conv1d(BANDS, 1, 1, bias=False)
        self.register_buffer("history", torch.zeros(1, 1, HISTORY))

    def clean(self, sound):
        """Returns all but the first HISTORY samples."""
        bands = self.split(sound)
        return self.join(bands * self.gain(bands.abs()).sigmoid())

    def forward(self, x):
        sound = torch.cat([self.history, x], 2)
        self.history.copy_(sound[:, :, -HISTORY:])
        return self.clean(sound)


def made_up(count, length):
    """Hums that swell and fade, and the same with hiss."""
    time = torch.arange(length) / RATE
    pitch, start = 100 + 200 * torch.rand(count, 1, 1), torch.rand(count, 1, 1)
    hum = sum(torch.sin(2 * torch.pi * pitch * overtone * (start + time)) / overtone for overtone in (1, 2, 3))
    clean = 0.3 * hum * torch.sin(2 * torch.pi * 3 * (start + time)).clamp(min=0)
    return clean, clean + 0.1 * torch.randn_like(clean)


def trained():
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(200):
        clean, noisy = made_up(16, HISTORY + 96)
        optimizer.zero_grad()
        nn.functional.mse_loss(model.clean(noisy), clean[:, :, HISTORY:]).backward()
        optimizer.step()
    return model.eval()


def frames(samples):
    """Silence fills the last."""
    return torch.tensor(np.pad(samples, (0, -len(samples) % FRAME))).reshape(-1, 1, 1, FRAME)


def snr(path):
    clean, other = soundfile.read(OUT / "clean.wav")[0], soundfile.read(path)[0]
    return 10 * np.log10(np.sum(clean**2) / np.sum((other - clean) ** 2))


torch.manual_seed(0)
model = trained()

# Your own recordings take the place of these.
OUT.mkdir(parents=True, exist_ok=True)
clean, noisy = made_up(2, RATE // 3)
for name, sound in {"calibration": noisy[0], "noisy": noisy[1], "clean": clean[1]}.items():
    soundfile.write(OUT / f"{name}.wav", sound.flatten().numpy(), RATE)

pcm = {"dtype": "int16", "scale": 2**-15}
compiled = requant.compile(
    model,
    list(frames(soundfile.read(OUT / "calibration.wav", dtype="float32")[0])),
    target="ethos-u55-128",
    precision="a16w8",
    effort="fast",
    inputs={"x": requant.Input(**pcm)},
    outputs={0: requant.Output(**pcm)},
)
compiled.save(OUT / "program", formats=["c"])

# As the board does it: the file's own integers, frame after frame.
heard, _ = soundfile.read(OUT / "noisy.wav", dtype="int16")
compiled.reset()
denoised = torch.cat([compiled.run(frame, raw=True).flatten() for frame in frames(heard)])
soundfile.write(OUT / "denoised.wav", denoised[: len(heard)].numpy(), RATE)

print(compiled.report)
print(f"Signal to noise: {snr(OUT / 'noisy.wav'):.1f} dB before, and {snr(OUT / 'denoised.wav'):.1f} dB after")
print(f"Listen to {OUT / 'denoised.wav'}. Build examples/denoiser.c with {OUT / 'program/model.c'}.")
