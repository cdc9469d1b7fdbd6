"""Whole architectures, as transformers writes them, from tiny configurations."""

import pytest
import torch

from requant.errors import UnsupportedError
from requant.frontends.torch import capture
from tests.support.capturing import check

transformers = pytest.importorskip("transformers")

LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {**LAYER, "vocab_size": 50}
VISION = {**LAYER, "image_size": 32, "patch_size": 8}
SPEECH = {**LAYER, "conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
SEQ2SEQ = {
    "d_model": 16,
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    },
}
IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2, "vocab_size": 50}


def text():
    return {
        "input_ids": torch.randint(3, 50, (2, 7)),
        "attention_mask": (torch.arange(7) < torch.tensor([[4], [7]])).long(),
    }


def image(size=32):
    return {"pixel_values": torch.randn(1, 3, size, size)}


def sound():
    return {
        "input_values": torch.randn(2, 200),
        "attention_mask": (torch.arange(200) < torch.tensor([[150], [200]])).long(),
    }


def detr():
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    return {**SEQ2SEQ, "backbone_config": backbone, "num_queries": 4}


ARCHITECTURES = {
    "BertForSequenceClassification": (TEXT, text),
    "DistilBertModel": ({"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32, "vocab_size": 50}, text),
    "RobertaForMaskedLM": (TEXT, text),
    "MPNetModel": (TEXT, text),
    "DebertaV2Model": (
        {**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 4},
        text,
    ),
    "AlbertModel": ({**TEXT, "embedding_size": 8}, text),
    "ElectraForQuestionAnswering": ({**TEXT, "embedding_size": 8}, text),
    "T5EncoderModel": ({"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 50}, text),
    "BartModel": ({**SEQ2SEQ, **IDS, "use_cache": False}, text),
    "GPT2LMHeadModel": ({"n_embd": 16, "n_layer": 1, "n_head": 2, **IDS, "use_cache": False}, text),
    "LlamaForCausalLM": ({**TEXT, "num_key_value_heads": 1, "use_cache": False}, text),
    "ViTForImageClassification": (VISION, image),
    "Dinov2Model": (VISION, lambda: image(48)),
    "SwinModel": ({"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 3}, image),
    "ConvNextModel": ({"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]}, image),
    "MobileNetV2Model": ({"depth_multiplier": 0.1, "initializer_range": 0.2}, image),
    "MobileViTModel": ({"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [4] * 7}, image),
    "SegformerForSemanticSegmentation": (
        {"hidden_sizes": [4, 8, 10, 8], "depths": [1] * 4, "decoder_hidden_size": 8},
        image,
    ),
    "CLIPModel": ({"text_config": {**TEXT, **IDS}, "vision_config": VISION}, lambda: {**text(), **image()}),
    "DetrForObjectDetection": (detr, lambda: {**image(), "pixel_mask": torch.ones(1, 32, 32).long().tril(20)}),
    "WhisperModel": (
        {**SEQ2SEQ, **IDS, "num_mel_bins": 8, "max_source_positions": 10, "use_cache": False},
        lambda: {"input_features": torch.randn(1, 8, 20), "decoder_input_ids": torch.randint(3, 50, (1, 4))},
    ),
    "Wav2Vec2ForCTC": (SPEECH, sound),
    "HubertForSequenceClassification": (SPEECH, sound),
    "ASTModel": ({**LAYER, "max_length": 40, "num_mel_bins": 32}, lambda: {"input_values": torch.randn(1, 40, 32)}),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_matches_pytorch(name):
    torch.manual_seed(0)
    settings, inputs = ARCHITECTURES[name]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**(settings() if callable(settings) else settings))).eval()
    check(model, **inputs(), tolerance=1e-4)


def test_a_returned_cache_is_refused_with_the_way_out():
    model = transformers.GPT2Model(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, **IDS)).eval()
    with pytest.raises(UnsupportedError, match="use_cache = False"):
        capture(model, (), text())
