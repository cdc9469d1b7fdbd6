"""The float graphs against the eager model, and what is refused."""

import numpy as np
import pytest
import torch

import requant
from requant.ir.trace import Trace
from requant.llm.export import check, eager_logits, evaluate
from requant.llm.quantize import rewrite_for_accuracy
from requant.llm.resize import resized
from requant.llm.rows import as_rows
from requant.llm.source import open_decoder
from requant.ops import Pointwise, Scale, Softmax
from tests.support.decoders import CONTEXT, compiled, decoder, float_graph, settings, tokenizer, tokens, transformers

ALL = ("residual rotation", "value rotation", "key equalization")
SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
FAMILIES = {
    "llama": ({"tie_word_embeddings": True}, ALL),
    "qwen2": (SLIDING | {"use_sliding_window": True}, ALL),
    "qwen3": ({}, ALL),
    "phi3": ({"sliding_window": 7}, ALL),
    "smollm3": ({"no_rope_layers": [0]}, ALL),
    "granite": ({"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 2.0}, ALL),
    "olmo2": ({}, ALL[1:]),
    "gpt2": ({}, ALL),
    "gpt_neox": ({}, ALL),
    "opt": ({"ffn_dim": 64, "word_embed_proj_dim": 96}, ALL),
    "mistral": ({"sliding_window": 5}, ALL),
    "gemma2": (SLIDING | {"attn_logit_softcapping": 2.0}, ALL[1:]),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_its_eager_self_with_its_rewrites(family):
    changes, rewrites = FAMILIES[family]
    model = open_decoder(decoder(family, **{"num_hidden_layers": 1} | changes), False)
    graph, layout = float_graph(model)
    rewritten, applied, notes = rewrite_for_accuracy(graph, layout, [tokens()], settings("tosa"), Trace())

    assert applied == rewrites
    assert len(notes) == len(ALL) - len(rewrites)
    assert all("is in its way" in note for note in notes)
    check(as_rows(rewritten), layout, model, tokens())
    whole = evaluate(resized(as_rows(rewritten), layout, CONTEXT), layout.first_feed(tokens()))
    np.testing.assert_allclose(whole["logits"][0], eager_logits(model, tokens()), atol=3e-5)
    assert all(node.inputs[1].name in layout.masks for node in graph.nodes if isinstance(node.op, Softmax))
    assert not any(isinstance(node.op, Pointwise) and node.op.function in ("sin", "cos") for node in graph.nodes)
    assert not any(node.op == Scale(-1) for node in graph.nodes)


def test_the_rewrites_spread_outliers():
    model = decoder(num_hidden_layers=1)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 5] += 10
        model.model.layers[0].self_attn.k_proj.weight[[3, 15]] *= 10
        model.model.layers[0].self_attn.q_proj.weight[[3, 15, 27, 39]] /= 10
        model.model.layers[0].self_attn.v_proj.weight[7] *= 100
    graph, layout = float_graph(open_decoder(model, False))
    rewritten, _, _ = rewrite_for_accuracy(graph, layout, [tokens()], settings("tosa"), Trace())
    before, after = (evaluate(x, layout.first_feed(tokens(layout.chunk))) for x in (graph, rewritten))

    for cached in layout.cache:
        assert np.abs(after[cached.output]).max() < np.abs(before[cached.output]).max() / 2
    tables = [next(x.data for x in g.nodes if x.is_constant and x.shape == (260, 96)) for g in (graph, rewritten)]
    assert np.abs(tables[1]).max() < np.abs(tables[0]).max() / 4


def test_a_window_that_attention_is_not_told_of_is_refused():
    model = decoder("mistral", sliding_window=5, num_hidden_layers=1)
    graph, layout = float_graph(open_decoder(model, False))
    unbounded = layout.model_copy(update={"masks": dict.fromkeys(layout.masks, CONTEXT)})
    with pytest.raises(requant.Error, match=r"MistralForCausalLM cannot be exported.*differ from the eager"):
        check(graph, unbounded, open_decoder(model, False), tokens())


def test_what_cannot_be_exported_is_refused_by_name():
    with pytest.raises(requant.Error, match="BloomForCausalLM cannot be exported"):
        compiled("cpu", decoder("bloom"))
    with pytest.raises(requant.Error, match=r"(?s)MixtralForCausalLM has operators that cpu cannot run.*experts"):
        compiled("cpu", decoder("mixtral", num_hidden_layers=1))


def test_long_rope_is_taken_only_up_to_where_it_switches():
    factors = {"short_factor": [1.5] * 12, "long_factor": [4.0] * 12}

    def model(switch):
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": switch, **factors}
        return decoder("phi3", num_hidden_layers=1, rope_parameters=rope, original_max_position_embeddings=switch)

    assert compiled("cpu", model(CONTEXT)).report.kl < 1e-3
    with pytest.raises(requant.Error, match="Phi3ForCausalLM cannot be exported"):
        compiled("cpu", model(CONTEXT - 4))


def test_a_model_that_is_no_decoder_is_refused(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 260}
    bert = transformers.BertConfig(**sizes, intermediate_size=32)
    t5 = transformers.T5Config(d_model=16, d_ff=16, num_layers=1, num_heads=1, d_kv=16, vocab_size=260)
    transformers.BertForMaskedLM(bert).save_pretrained(tmp_path)
    models = [torch.nn.Linear(2, 2), decoder().model, transformers.T5Model(t5), tmp_path]
    for model in (*models, transformers.BertLMHeadModel(bert)):
        with pytest.raises(requant.Error, match="is not a decoder-only language model"):
            compiled("cpu", model)


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(requant.Error, match=r"needs remote code.*trust_remote_code=True"):
        compiled("cpu", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": []}, "calibration text is empty"),
        ({"texts": ["", " \n"]}, "calibration text is empty"),
        ({"texts": ["hello"]}, "too short: 5 tokens"),
        ({"texts": [torch.ones(3)]}, "Item 0 of the calibration text is a Tensor"),
        ({"evaluation": []}, "evaluation text is empty"),
        ({"tokenizer": None}, "Pass tokenizer="),
        ({"context": 65}, "more than the 64 positions"),
        ({"context": 0}, "context=0"),
        ({"precision": "a16w8"}, "Use a8w8 or a8w4"),
        ({"cache_bits": 8}, "the cache is float"),
        ({"shards": 2}, "no use for shards"),
        ({"device": "abacus"}, "device='abacus' cannot be used"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(requant.Error, match=message):
        compiled("cpu", **options)


def test_another_models_tokenizer_is_refused():
    with pytest.raises(requant.Error, match="the model has only 50"):
        compiled("cpu", decoder(vocab_size=50, bos_token_id=0, eos_token_id=1), tokenizer=tokenizer())
