"""Tiny random encoder-decoder models, and data for them."""

import numpy as np
import torch

import requant
from tests.support.decoders import VOCABULARY, texts, tokenizer, transformers

CONTEXT, SOURCE_LENGTH = 10, 12
START, END, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = 256, 257, 250, 251, 252, 253, 259

_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "relative_attention_num_buckets": 8}
_BART = {"d_model": 32, "init_std": 0.2, "encoder_layers": 1, "max_position_embeddings": 16} | {
    f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in (("ffn_dim", 64), ("attention_heads", 2))
}
_WHISPER = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 16}
FAMILIES = {
    "t5": ("t5", _T5 | {"num_layers": 1}),
    "flan": ("t5", _T5 | {"num_layers": 1, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", _BART),
    "marian": ("marian", _BART),
    "whisper": ("whisper", _BART | _WHISPER),
}


def model(family, layers=1):
    """`layers` are the decoder's."""
    kind, sizes = FAMILIES[family]
    tokens = {"bos_token_id": START, "decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": 258}
    depth = {"num_decoder_layers" if kind == "t5" else "decoder_layers": layers}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes | tokens | depth)
    torch.manual_seed(0)
    auto = transformers.AutoModelForSpeechSeq2Seq if kind == "whisper" else transformers.AutoModelForSeq2SeqLM
    result = auto.from_config(config).eval()
    with torch.no_grad():
        for name, weight in result.named_parameters():
            if weight.ndim == 1 or "relative" in name:
                weight += (0.2 if weight.ndim == 1 else 1) * torch.randn_like(weight)
    if kind == "whisper":
        result.generation_config = transformers.GenerationConfig(
            **tokens,
            lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
            task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
            is_multilingual=True,
            no_timestamps_token_id=NO_TIMESTAMPS,
            suppress_tokens=list(range(94, VOCABULARY)),  # What is left is printable.
            begin_suppress_tokens=list(range(0, 94, 2)),
        )
    return result


def clips(count=5, seed=0):
    random = np.random.default_rng(seed)
    times = np.arange(12_000, dtype=np.float32)
    return [0.3 * np.sin(times * random.uniform(0.02, 1) + times**2 * random.uniform(0, 1e-4)) for _ in range(count)]


def prompts(count=5, seed=0):
    return [text[: 4 + 2 * index % 9].replace(" ", "_") for index, text in enumerate(texts(count, seed))]


def compiled(given, target, **options):
    hears = given.config.model_type == "whisper"
    usual = {"texts": clips()} if hears else {"texts": prompts(), "source_length": SOURCE_LENGTH}
    return requant.compile_llm(given, target=target, **{"context": CONTEXT, "tokenizer": tokenizer()} | usual | options)
