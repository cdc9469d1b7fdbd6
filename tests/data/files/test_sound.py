import numpy as np
import pytest
import soundfile

from requant.data.files import sound
from requant.data.files.sound import read_sound
from requant.errors import DataError

TONE = 0.5 * np.sin(np.arange(800) / 5)


@pytest.mark.parametrize(
    ("name", "subtype", "step"),
    [("a.wav", "PCM_16", 2**-15), ("é b.WAV", "PCM_U8", 2**-7), ("a.flac", "PCM_24", 2**-23), ("a.wav", "FLOAT", 1e-7)],
)
def test_every_width_has_the_same_full_scale(tmp_path, name, subtype, step):
    soundfile.write(tmp_path / name, np.stack([TONE, TONE / 2], 1), 8000, subtype)
    found = read_sound(tmp_path / name, 8000)
    assert (found.rate, found.channels, found.samples.dtype) == (8000, 2, np.float32)
    np.testing.assert_allclose(found.samples, [TONE, TONE / 2], atol=step)
    np.testing.assert_allclose(found.mono, 0.75 * TONE, atol=step)


def test_refusals(tmp_path, monkeypatch):
    for name, samples in {"tone": TONE, "empty": TONE[:0], "nan": TONE * np.nan}.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 44100, "FLOAT")
    (tmp_path / "text.wav").write_text("This is no sound at all.")
    for name, message in {"empty": "no sound", "nan": "NaN", "text": "cannot be read", "lost": "not exist"}.items():
        with pytest.raises(DataError, match=message):
            read_sound(tmp_path / f"{name}.wav")
    with pytest.raises(DataError, match="44,100 Hz, and the model takes 16,000 Hz"):
        read_sound(tmp_path / "tone.wav", 16000)
    monkeypatch.setattr(sound, "MOST_SAMPLES", 799)
    with pytest.raises(DataError, match="more than 799 samples"):
        read_sound(tmp_path / "tone.wav")
