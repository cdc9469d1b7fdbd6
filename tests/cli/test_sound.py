"""Sound files through `compile`, `run` and `eval`."""

import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import requant
from requant.cli.job import open_job
from tests.cli.test_commands import command

CODE = """
import torch
from torch import nn

class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(1, 16))

    def forward(self, x):
        y = 0.5 * x + 0.25 * self.last
        self.last.copy_(x.reshape(1, 16))
        return y

class Passed(nn.Module):
    def forward(self, h, x):
        return x * 1.5, 0.5 * x + 0.25 * h

class Sign(nn.Module):
    def forward(self, x):
        level = x.mean(-1).reshape(-1, 1)
        return torch.cat([-level, level], 1)

class Any(nn.Module):
    def forward(self, x):
        return x

class Divides(nn.Module):
    def forward(self, x):
        return x.float() / 32768

class Multiplies(nn.Module):
    def forward(self, x):
        return 2**-15 * x[:, None]

class ToPcmAndBack(nn.Module):
    def forward(self, x):
        return (x * 32768).round() / 32768

class Pcm(nn.Module):
    def forward(self, x):
        assert x.dtype == torch.int16
        return x.float() / 65536
"""
PCM = np.random.default_rng(0).integers(-20_000, 20_000, 100, dtype=np.int16)
X = PCM / np.float32(2**15)
ECHO = 0.5 * X + 0.25 * np.pad(X, (16, 0))[:100]
CPU = "--target cpu --precision a16w8 --effort fast"
UNSET = {"weights": None, "evaluation": None, "example": None, "preprocessor": None}


def write(name, samples=PCM, rate=8000, subtype=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, samples, rate, subtype)


def refusal(line):
    return command(line, 2).stderr


def samples(model, data, *shape, **flags):
    return list(open_job(model, calibration=Path(data), shape=shape, **UNSET | flags).calibration)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("sound")):
        Path("audio_nets.py").write_text(CODE, "utf-8")
        write("takes/ann/1.WAV")
        write("takes/bob/2.flac", subtype="PCM_24")
        write("takes/bob/é 3.wav", X, subtype="FLOAT")
        write("stereo.wav", np.stack([PCM, PCM], 1))
        write("fast.wav", rate=16000)
        said = command(f"compile audio_nets.py:Echo --calibration takes --shape 1,16 {CPU} -o echo").stderr
        assert "8,000 Hz, 1 channel, in frames of 16 samples (2 ms)" in said
    return folder


@pytest.fixture(autouse=True)
def inside(project, monkeypatch):
    monkeypatch.chdir(project)


def test_each_file_is_a_sequence_and_keeps_its_name_rate_length_and_width():
    command("run echo takes -o cleaned")
    for name in ("ann/1.WAV", "bob/2.flac", "bob/é 3.wav"):
        result, rate = soundfile.read(f"cleaned/{name}")
        np.testing.assert_allclose(result, ECHO, atol=2e-3)
        assert (rate, soundfile.info(f"cleaned/{name}").subtype) == (8000, soundfile.info(f"takes/{name}").subtype)
    assert list(command("run echo takes -o all.npy --json")["frames"].values()) == [7, 7, 7]
    assert command("eval echo takes --model audio_nets.py:Echo --json")["sqnr"] > 40


def test_state_that_is_passed_starts_at_zero():
    command(f"compile audio_nets.py:Passed --calibration takes --state h=0 --shape 1,16 --shape 1,16 {CPU} -o passed")
    command("run passed takes/ann/1.WAV -o passed.flac")
    np.testing.assert_allclose(soundfile.read("passed.flac")[0], ECHO + 0.5 * (ECHO - 0.5 * X), atol=2e-3)


def test_another_rate_or_channel_count_is_named():
    assert "16,000 Hz, and the model takes 8,000 Hz" in refusal("run echo fast.wav -o no.wav")
    assert "2 channels" in refusal("run echo stereo.wav -o no.wav")
    command("run echo stereo.wav --mono -o mono.wav")
    np.testing.assert_allclose(soundfile.read("mono.wav")[0], ECHO, atol=2e-3)

    line = f"compile audio_nets.py:Any {CPU} -o no --calibration"
    assert "fast.wav is sampled at 16,000 Hz" in refusal(f"{line} takes --evaluation fast.wav")
    write("mixed/b.wav"), write("mixed/c.wav"), write("mixed/a.wav", rate=44100)
    assert "a.wav is sampled at 44,100 Hz, and mixed/b.wav at 8,000" in refusal(f"{line} mixed")
    write("mixed/a.wav", np.stack([PCM, PCM], 1))
    assert "a.wav has 2 channels, and mixed/b.wav has 1" in refusal(f"{line} mixed")
    assert "not a frame of sound" in refusal(f"{line} takes --shape 1,40,50")
    assert not Path("no").exists() and not Path("no.wav").exists()


def test_a_format_that_cannot_be_read_is_named():
    write("phone/a.wav")
    Path("phone/memo.M4A").write_bytes(b"\0\0\0 ftypM4A ")
    assert "memo.M4A" in command("run echo phone -o phone.wav").stderr


def test_results_never_replace_the_data():
    assert "would replace the data" in refusal("run echo takes/ann/1.WAV -o takes/ann/1.WAV")
    assert "would replace the data" in refusal("run echo takes/ann/1.WAV -o takes/ann")
    assert "would mix with the data" in refusal("run echo takes -o takes/new")
    assert "Write to a folder" in refusal("run echo takes -o one.wav")


def test_state_needs_a_frame_and_one_stream():
    write("frame.wav", PCM[:16])
    with pytest.raises(requant.Error, match="Give one's --shape"):
        samples("audio_nets.py:Echo", "frame.wav")
    with pytest.raises(requant.Error, match="2 streams at once"):
        samples("audio_nets.py:Passed", "takes", (2, 16), (2, 16), state={"h": 0})


@pytest.mark.parametrize("shape", [(1, 2, 50), (2, 50), (1, 50, 2), (50, 2), (1, 2, 1, 50)])
def test_channels_go_where_the_model_has_them(shape):
    write("sides.wav", sides := np.stack([X, -X], 1))
    _, (second,) = samples("audio_nets.py:Any", "sides.wav", shape)
    assert np.array_equal(second, (sides[50:] if shape[-1] == 2 else sides[50:].T).reshape(shape))


def test_a_model_that_takes_pcm():
    ((x,),) = samples("audio_nets.py:Pcm", "takes/bob/2.flac")
    assert x.dtype == torch.int16 and np.array_equal(x.flatten(), PCM)
    ((x,),) = samples("audio_nets.py:Any", "takes/bob/2.flac", full_scale=32768)
    assert x.dtype == torch.float32 and np.array_equal(x.flatten(), PCM)

    command(f"compile audio_nets.py:Pcm --calibration takes --shape 32 {CPU} -o pcm")
    assert "--full-scale 1 or" in refusal("run pcm takes/ann/1.WAV -o half.wav")
    command("run pcm takes/ann/1.WAV -o half.wav --full-scale 1")
    np.testing.assert_allclose(soundfile.read("half.wav")[0], X / 2, atol=4e-3)


def test_a_model_that_divides_by_full_scale_never_gets_small_floats():
    for name, dtype in {"Divides": torch.int16, "Multiplies": torch.int16, "ToPcmAndBack": torch.float32}.items():
        assert samples(f"audio_nets.py:{name}", "takes")[0][0].dtype == dtype
    model = open_job("audio_nets.py:Divides", calibration=None, shape=(), **UNSET).model
    torch.export.save(torch.export.export(model, (torch.zeros(1, 16),)), "divides.pt2")
    with pytest.raises(requant.Error, match="Give --full-scale 32768"):
        samples("divides.pt2", "takes")


def test_a_clip_is_scored_as_a_whole():
    for name, level in {"down/a": -0.5, "down/b": -0.3, "up/c": 0.4}.items():
        write(f"words/{name}.wav", np.r_[np.full(32, level), -level])  # The last frame alone has the other sign.
    command(f"compile audio_nets.py:Sign --calibration words --shape 1,16 {CPU} -o sign")
    scored = command("eval sign words --json")
    assert (scored["accuracy"], scored["files"], scored["samples"]) == (1, 3, 9)
    for text in ("0\n1\n1\n", "file,label\nc.wav,1\na.wav,0\nb.wav,1\n"):
        Path("labels.csv").write_text(text)
        assert command("eval sign words --labels labels.csv --json")["accuracy"] == pytest.approx(2 / 3)
    assert "no output gives as many" in refusal("run sign words/up/c.wav -o no.wav")


def test_a_hugging_face_model_has_its_own_feature_extractor():
    transformers = pytest.importorskip("transformers")
    sizes = {"conv_dim": [4], "conv_kernel": [10], "conv_stride": [5], "num_conv_pos_embedding_groups": 1}
    config = transformers.Wav2Vec2Config(hidden_size=4, num_hidden_layers=0, num_conv_pos_embeddings=2, **sizes)
    config.num_attention_heads = 1
    transformers.Wav2Vec2ForSequenceClassification(config).save_pretrained("model")
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000, return_attention_mask=True)
    extractor.save_pretrained("model")
    write("clips/a.wav", PCM[:70]), write("clips/b.wav")
    expected = extractor([X[:70], X], sampling_rate=8000, padding=True, return_tensors="np")
    for index, (values, mask) in enumerate(samples("model", "clips")):
        np.testing.assert_allclose(values[0], expected["input_values"][index], atol=1e-6)
        assert np.array_equal(mask[0], expected["attention_mask"][index])
    with pytest.raises(requant.Error, match="the model takes 8,000 Hz"):
        samples("model", "fast.wav")


@pytest.mark.parametrize("kind", ["Whisper", "AST", "SeamlessM4T"])
def test_features_are_the_extractors_and_no_sound_is_dropped(kind):
    transformers = pytest.importorskip("transformers")
    settings = {"Whisper": {"chunk_length": 1}, "AST": {"max_length": 98, "num_mel_bins": 16}}.get(kind, {})
    (extractor := getattr(transformers, f"{kind}FeatureExtractor")(**settings)).save_pretrained(kind)
    write("short.wav", clip := np.tile(X, 80), 16000)
    ((features,),) = samples("audio_nets.py:Any", "short.wav", preprocessor=kind)
    expected = extractor(clip, sampling_rate=16000, return_tensors="np")[extractor.model_input_names[0]]
    np.testing.assert_allclose(features, expected, atol=1e-5)
    if kind != "SeamlessM4T":
        write("long.wav", np.tile(X, 161), 16000)
        assert len(samples("audio_nets.py:Any", "long.wav", preprocessor=kind)) == 2


def test_run_asks_for_the_extractor_that_calibration_had():
    pytest.importorskip("transformers").Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained("normal")
    command(f"compile audio_nets.py:Sign --calibration takes --preprocessor normal {CPU} -o normalized")
    assert json.loads(Path("normalized/sound.json").read_bytes())["feature_extractor"]
    assert "--preprocessor" in refusal("run normalized takes -o no.npy")
    assert command("run normalized takes -o scores.npy --preprocessor normal --json")["samples"] == 3
