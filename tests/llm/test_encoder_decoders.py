"""Whisper, T5 and BART, against transformers' own logits and texts."""

import json
from functools import cache

import numpy as np
import pytest
import soundfile
import torch
from click.testing import CliRunner

import requant
from requant.cli import main
from requant.llm.encoder_decoder import export
from tests.support.decoders import decoder, texts, tokenizer, transformers
from tests.support.encoder_decoders import CONTEXT, END, START, clips, compiled, model, prompts
from tests.support.small_models import sqnr

TOKENS = torch.tensor([[START, *range(40, 39 + CONTEXT)]])
EXTRACTOR = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)


def command(*words):
    return CliRunner().invoke(main, [str(word) for word in words])


def float_text(given, source, count, **options):
    tokens = given.generate(source, max_new_tokens=count, **options)[0]
    return tokenizer().decode(tokens, skip_special_tokens=True)


def ids(text):
    return torch.tensor([tokenizer()(text)["input_ids"]])


def features(clip):
    return EXTRACTOR(clip, sampling_rate=16_000, return_tensors="pt").input_features


@cache
def bart():
    given = model("bart")
    rules = {"forced_bos_token_id": 33, "forced_eos_token_id": END, "no_repeat_ngram_size": 1, "num_beams": 4}
    given.generation_config.update(**rules, suppress_tokens=[*range(94, END), 258, 259], min_length=6)
    return given, compiled(given, "ethos-u85-256")


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """The float model, and a folder that the command line compiled from sound files."""
    root, given = tmp_path_factory.mktemp("speech"), model("whisper", layers=2)
    for part in given, tokenizer(), EXTRACTOR:
        part.save_pretrained(root / "model")
    (root / "clips").mkdir()
    for index, clip in enumerate([*clips(3), np.concatenate(clips(2, seed=1))]):
        soundfile.write(root / "clips" / f"{index}.wav", clip, 16_000, "FLOAT")
    flags = "--calibration", root / "clips", "--context", CONTEXT, "--target", "cpu", "-o", root / "out"
    result = command("compile", root / "model", "--llm", *flags)
    assert result.exit_code == 0, result.stderr
    return given, root / "out"


@pytest.mark.parametrize(("family", "target", "options"), [("t5", "htp-sm8650", {}), ("flan", "cpu", {"layers": 2})])
def test_t5_gives_its_own_logits_for_sources_of_any_length(family, target, options, tmp_path):
    given = model(family, **options)
    compiled(given, target, evaluation=prompts(1, seed=2)).save(tmp_path)
    llm = requant.load(tmp_path)
    for text in "ab", "twelve_bytes":
        with torch.no_grad():
            expected = given(ids(text), decoder_input_ids=TOKENS).logits
        assert sqnr(expected, llm.logits(TOKENS, source=text)) > 30
    assert (llm.report.measured_on, llm.report.source_shape) == ("evaluation", (1, 12))
    assert llm.report.kl < 0.01
    assert json.loads((tmp_path / "recipe.json").read_text())["llm"]["source_length"] == 12


def test_bart_follows_its_generation_config():
    given, llm = bart()
    text = llm.generate("unseen", 6)
    assert text == float_text(given, ids("unseen"), 6, num_beams=1)
    assert (text[0], len(set(text))) == (tokenizer().decode([33]), 5)
    assert "num_beams=4" in str(llm.report)
    assert f"after {llm.report.cycles_per_token.encode:,} to encode" in str(llm.report)


def test_the_entries_share_the_cross_cache_and_copy_it_as_it_is():
    encode, decode = bart()[1]._runner.manifest.entries.values()
    assert [x.key[1:] for x in encode.state] == [x.key[1:] for x in decode.state]
    assert [x.output for x in decode.state] == [None, None]
    ports = {x.label: x for x in (*decode.inputs, *decode.outputs)}
    for name in "keys_0", "values_0":
        assert (ports[name].dtype, ports[name].scale) == ("int16", ports[f"new_{name}"].scale)
    assert ports["new_keys_0"].shape == (1, 2, 16, 1)


@pytest.mark.parametrize("options", [{}, {"language": "German", "task": "translate"}, {"language": "<|en|>"}])
def test_whisper_gives_the_float_models_text(speech, options):
    given, clip = speech[0], clips(1, seed=7)[0]
    text = requant.load(speech[1]).generate(torch.from_numpy(clip), 5, **options)
    assert text == float_text(given, features(clip), 5, **options)
    assert len(text) == 5


def test_answers_that_are_streamed_together_keep_their_own_sources(speech):
    llm, both = requant.load(speech[1]), (np.zeros(99), clips(1)[0])
    pieces = zip(*(llm.stream(clip, 5) for clip in both), strict=True)
    first, second = map("".join, zip(*pieces, strict=True))
    assert first == llm.generate(both[0], 5) != llm.generate(both[1], 5) == second


def test_the_command_transcribes_a_file(speech, tmp_path):
    folder, clip = speech[1], clips(1, seed=7)[0]
    soundfile.write(tmp_path / "stereo.flac", np.stack([clip, clip], 1), 16_000, "PCM_24")
    result = command("generate", folder, tmp_path / "stereo.flac", "--language", "de", "--max-new-tokens", 4)
    assert result.stdout == requant.load(folder).generate(clip, 4, language="de") + "\n"
    assert json.loads((folder / "preprocessor_config.json").read_text())["hop_length"] == 160
    soundfile.write(tmp_path / "fast.wav", clip, 44_100)
    assert "44,100 Hz" in command("generate", folder, tmp_path / "fast.wav").stderr
    with pytest.warns(UserWarning, match="may be cut off"):
        requant.load(folder).generate(clip)


def test_bad_prompts_are_refused(speech):
    hears, reads, clip = requant.load(speech[1]), bart()[1], clips(1)[0]
    for call, message in (
        (lambda: hears.generate(np.tile(clip, 2)), "lasts 1.50 seconds"),
        (lambda: hears.generate(clip[None]), "one axis"),
        (lambda: hears.generate((clip * 32767).astype(np.int16)), "int16"),
        (lambda: hears.generate(clip * 32767), "from -1 to 1"),
        (lambda: hears.generate(clip * np.nan), "holds nan"),
        (lambda: hears.generate(clip, language="elvish"), "no language"),
        (lambda: hears.generate(clip, task="sing"), "no task"),
        (lambda: hears.generate(clip, CONTEXT - 3, language="en"), "has room for 6"),
        (lambda: reads.generate("thirteen_byte"), "larger source_length"),
        (lambda: reads.generate(" "), "empty"),
        (lambda: reads.generate(clip), "reads text"),
        (lambda: reads.generate("a", language="en"), "Leave language out"),
        (lambda: reads.logits(TOKENS), "Pass source="),
    ):
        with pytest.raises(requant.Error, match=message):
            call()


def test_bad_compiles_are_refused():
    for given, options, message in (
        (model("whisper"), {"source_length": 8}, "source_length is for text"),
        (model("whisper"), {"context": 17}, "16 positions"),
        (model("bart"), {"source_length": 17}, "16 positions"),
        (model("bart"), {"texts": ["", "\n"]}, "is empty"),
        (model("bart"), {"texts": clips(1)}, "reads text"),
        (decoder(num_hidden_layers=1), {"texts": texts()}, "has none"),
    ):
        with pytest.raises(requant.Error, match=message):
            compiled(given, "cpu", **options)


def test_a_model_that_its_entries_do_not_match_is_refused(monkeypatch):
    monkeypatch.setattr(export, "_by_position", lambda bias: bias.flip(2).transpose(0, 1).flatten(1))
    with pytest.raises(requant.Error, match="differ from the eager model's"):
        compiled(model("t5"), "cpu")
