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


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".ogg", ".mp3", ".aiff", ".au"])
def test_a_truncated_file_is_refused(tmp_path, suffix):
    soundfile.write(path := tmp_path / f"a{suffix}", np.random.default_rng(0).uniform(-0.5, 0.5, 40_000), 16000)
    assert sound.read_header(path).length == read_sound(path).samples.size == 40_000
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(DataError, match="is truncated"):
        read_sound(path)


def test_a_wav_from_a_pipe_states_no_size(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", TONE, 8000)
    data = path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert read_sound(path).samples.size == 800


@pytest.mark.parametrize("suffix", sound.SUFFIXES)
def test_a_written_file_keeps_its_rate_and_length(tmp_path, suffix):
    path, samples = tmp_path / f"a{suffix.upper()}", np.float32([TONE[:777], -TONE[:777]])
    path.write_bytes(sound.encoded(sound.Sound(samples, 16000), path, "PCM_24"))
    found, lossy = read_sound(path, 16000), suffix in (".ogg", ".oga", ".opus", ".mp3")
    np.testing.assert_allclose(found.samples, samples, rtol=0, atol=0.3 if lossy else 2**-24)


def test_loud_samples_saturate_with_a_warning(tmp_path):
    path, loud = tmp_path / "a.wav", sound.Sound(np.float32([[-3, -1, 1, 3]]), 1_000)
    with pytest.warns(UserWarning, match="2 samples of"):
        path.write_bytes(sound.encoded(loud, path, "PCM_16"))
    assert soundfile.read(path, dtype="int16")[0].tolist() == [-32768, -32768, 32767, 32767]
    with pytest.raises(DataError, match=r"does not hold 1 channel\(s\) at 1,000 Hz"):
        sound.encoded(sound.Sound(loud.samples / 4, 1_000), tmp_path / "a.mp3", "PCM_16")
