"""Tiny random decoders, and a tokenizer and texts for them."""

import random
from functools import cache

import pytest
import torch

import requant
from requant.ir.trace import Trace
from requant.llm.export import export
from requant.llm.quantize import simplified
from requant.llm.settings import Settings

transformers = pytest.importorskip("transformers")

CONTEXT, VOCABULARY = 20, 260
CHAT = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}a:"


def decoder(family="llama", **changes):
    """Norms' gains and biases are random too, so that a rewrite which forgets one shows."""
    sizes = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCABULARY}
    tokens = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None, "max_position_embeddings": 64}
    grouped = {"num_key_value_heads": 2, "head_dim": 24} if family not in ("gpt2", "gpt_neox", "opt", "bloom") else {}
    settings = sizes | tokens | grouped | {"intermediate_size": 64, "initializer_range": 0.08} | changes
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
    return model.eval()


@cache
def tokenizer(chat_template=CHAT):
    """One token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def texts(count=12, seed=0):
    chance = random.Random(seed)
    return ["".join(chr(chance.randrange(32, 127)) for _ in range(40)) for _ in range(count)]


def tokens(count=CONTEXT):
    return tokenizer()(texts(1, seed=1)[0])["input_ids"][:count]


def compiled(target, model=None, **options):
    options = {"context": CONTEXT, "tokenizer": tokenizer(), "texts": texts()} | options
    return requant.compile_llm(model or decoder(), target=target, **options)


def float_graph(model):
    """The simplified prefill graph of an opened decoder, and its layout."""
    graph, layout = export(model, CONTEXT, CONTEXT // 2)
    return simplified(graph, layout, Trace()), layout


def settings(target, **arguments):
    return Settings.checked({"target": target, "context": CONTEXT, "device": "cpu"} | arguments)


def with_key_bias(model, times):
    """Each key layer's bias becomes so many times the spread of its results."""
    layers = [module for name, module in model.named_modules() if name.endswith("k_proj")]

    def set_bias(layer, inputs, result):
        layer.bias.copy_(torch.randn_like(layer.bias) * times * (result - layer.bias).std())

    hooks = [layer.register_forward_hook(set_bias) for layer in layers]
    with torch.no_grad():
        model(torch.tensor([tokens()]))
    for hook in hooks:
        hook.remove()
    return model
