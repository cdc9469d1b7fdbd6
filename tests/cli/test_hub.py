"""Hugging Face folders, made here, so that nothing is downloaded."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import requant
from requant.cli.job import open_job
from requant.cli.models import load_model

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
