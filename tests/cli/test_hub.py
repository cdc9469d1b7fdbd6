"""Hugging Face folders, made here, so that nothing is downloaded."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from PIL import Image

import requant
from requant.cli import main
from requant.cli.job import open_job
from requant.cli.models import load_model
from requant.llm.source import open_decoder

transformers = pytest.importorskip("transformers")
UNSET = {"weights": None, "evaluation": None, "example": None, "shape": (), "preprocessor": None}


def test_text_goes_through_the_models_own_tokenizer(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=8, dim=8, n_layers=1, n_heads=1, hidden_dim=8)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path / "model")
    (tmp_path / "a.csv").write_text("text;label\ngood film;1\n")
    with pytest.raises(requant.Error, match="--preprocessor"):
        open_job(str(tmp_path / "model"), calibration=tmp_path / "a.csv", **UNSET)

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
    transformers.DistilBertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "model")
    job = open_job(str(tmp_path / "model"), calibration=tmp_path / "a.csv", max_length=6, **UNSET)
    ((ids, mask),) = job.calibration
    assert (ids.tolist(), mask.tolist()) == ([[2, 5, 6, 3, 0, 0]], [[1, 1, 1, 1, 0, 0]])
    assert job.model(ids, mask).logits.shape == (1, 2)
    with pytest.raises(requant.Error, match="takes 4 tokens, not 6"):
        open_job(str(tmp_path / "model"), calibration=tmp_path / "a.csv", max_length=6, **UNSET | {"shape": [(1, 4)]})


def test_each_command_counts_the_texts_that_it_cuts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = transformers.DistilBertConfig(vocab_size=8, dim=8, n_layers=0, n_heads=1, hidden_dim=8)
    transformers.DistilBertForSequenceClassification(config).save_pretrained("model")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
    transformers.DistilBertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("model")
    (tmp_path / "a.csv").write_text("text,label\ngood film,1\ngood good film,1\nfilm,0\nfilm film film film,0\n")

    def notices(command):
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 0, result.output
        return [line for line in result.stderr.splitlines() if "were cut" in line]

    line = "Warning: {} texts in a.csv were cut to 4 tokens. Compile with a larger --max-length to keep more."
    assert notices("compile model --calibration a.csv --max-length 4 --target cpu -o out") == [line.format("2 of 4")]
    assert notices("eval out a.csv --preprocessor model") == [line.format("2 of 4")]
    assert notices("run out a.csv --preprocessor model --limit 3 -o three.npz") == [line.format("1 of 3")]
    assert notices("run out a.csv --preprocessor model --limit 1 -o one.npz") == []


def test_pictures_go_through_the_models_own_processor(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "model")
    settings = {
        "image_processor_type": "ViTImageProcessor",
        "size": 8,
        "image_mean": [0.25] * 3,
        "image_std": [0.5] * 3,
    }
    (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(settings))
    Image.fromarray(np.full((20, 30), 255, np.uint8)).save(tmp_path / "a.png")
    ((pixels,),) = open_job(str(tmp_path / "model"), calibration=tmp_path / "a.png", **UNSET).calibration
    torch.testing.assert_close(pixels, torch.full((1, 3, 8, 8), 1.5))


def test_a_repositorys_own_code_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(requant.Error, match="never runs"):
        load_model(str(tmp_path), None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
@pytest.mark.parametrize("load", [lambda path: load_model(path, None)[0], lambda path: open_decoder(path, False)])
def test_a_kernel_that_a_config_names_is_not_fetched(tmp_path, monkeypatch, key, load):
    fetched = []

    def fetch(name, *_, **__):
        fetched.append(name)
        raise OSError("a mock")

    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", fetch)
    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", fetch)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", fetch, raising=False)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {key: "someone/kernel"}))
    assert load(str(tmp_path)).config._attn_implementation in ("eager", "sdpa")
    assert not fetched


def test_a_config_that_names_a_quantizer_is_refused(tmp_path):
    transformers.LlamaConfig(quantization_config={"quant_method": "eetq"}).save_pretrained(tmp_path)
    with pytest.raises(requant.Error, match="quantized for another runtime"):
        open_decoder(str(tmp_path), False)


def sentence_folder(path, pooling, after=(), inner=""):
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    (bert := transformers.BertModel(config, add_pooling_layer=False).eval()).save_pretrained(path / inner)
    words = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"])}
    transformers.BertTokenizer(words, do_lower_case=False).save_pretrained(path / inner)
    (path / inner / "sentence_bert_config.json").write_text('{"max_seq_length": 6, "do_lower_case": true}')
    (path / "Pooling").mkdir()
    (path / "Pooling" / "config.json").write_text(json.dumps(pooling))
    places = {"Transformer": inner} | {kind: kind for kind in ("Pooling", *after)}
    modules = [{"path": place, "type": f"sentence_transformers.models.{kind}"} for kind, place in places.items()]
    (path / "modules.json").write_text(json.dumps(modules))
    (path / "a.txt").write_text("Good film\n")
    return bert(torch.tensor([[2, 5, 6, 3]]))[0][0]


def embedding(path):
    job = open_job(str(path), calibration=path / "a.txt", **UNSET)
    (sample,) = job.calibration
    assert sample[0].shape == (1, 6)
    return job.model(*sample)[0]


def test_a_sentence_model_pools_over_the_text_without_its_padding(tmp_path):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    x = sentence_folder(tmp_path, {"pooling_mode": modes})
    expected = [x[-1], x[0], x.amax(0), x.mean(0), x.sum(0) / 2, torch.tensor([0.1, 0.2, 0.3, 0.4]) @ x]
    torch.testing.assert_close(embedding(tmp_path), torch.cat(expected))


def test_a_sentence_model_has_the_modules_that_it_lists(tmp_path):
    x = sentence_folder(tmp_path, {"pooling_mode_mean_tokens": True}, ("Dense", "Normalize"), "0_Transformer")
    (tmp_path / "Dense").mkdir()
    (tmp_path / "Dense" / "config.json").write_text('{"in_features": 8, "out_features": 3}')
    linear = torch.nn.Linear(8, 3)
    safetensors.torch.save_file(linear.state_dict(prefix="linear."), tmp_path / "Dense" / "model.safetensors")
    expected = linear(x.mean(0)).tanh()
    torch.testing.assert_close(embedding(tmp_path), expected / expected.norm())


def test_a_sentence_model_with_another_module_is_refused(tmp_path):
    sentence_folder(tmp_path, {}, ("LSTM",))
    with pytest.raises(requant.Error, match=r"LSTM.*file\.py:name"):
        load_model(str(tmp_path), None)
