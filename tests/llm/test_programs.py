"""Compiled decoders on each kind of target."""

import json
import threading
from functools import cache

import numpy as np
import onnx
import pytest
import torch

import requant
from benchmarks.oracles import Reference
from requant.llm.layout import DECODE
from requant.targets.htp import qnn
from tests.support.decoders import CHAT, compiled, decoder, settings, texts, tokenizer, tokens, with_key_bias

HTP, U85 = "htp-sm8650", "ethos-u85-256"
program = cache(compiled)
IDS = torch.tensor([tokens()])


def decibels(expected, found):
    return float(10 * torch.log10(expected.square().sum() / (found - expected).square().sum()))


@pytest.mark.parametrize(
    ("target", "options", "least"),
    [
        ("cpu", {}, 32),
        ("cpu", {"precision": "a8w4"}, 15),
        (HTP, {}, 32),
        (HTP, {"precision": "a16w4", "cache_bits": 16}, 15),
        (U85, {}, 32),
        ("tosa", {"precision": "a16w4", "cache_bits": 16}, 14),
    ],
)
def test_prefill_and_decode_are_close_to_float_and_share_the_caches_encoding(target, options, least, tmp_path):
    program(target, **options).save(tmp_path)
    llm = requant.load(tmp_path)
    with torch.no_grad():
        expected = decoder()(IDS).logits
    assert decibels(expected, llm.logits(IDS)) > least
    assert decibels(llm.logits(IDS), llm.logits(IDS, prefill=3)) > 40
    assert llm.report == program(target, **options).report
    assert bool(llm.report.layers_at_8_bits) == ("precision" in options)

    graphs = json.loads((tmp_path / "manifest.json").read_text())["graphs"]
    assert [graph["entry"] for graph in graphs] == ["prefill", "decode"]
    for cached in json.loads((tmp_path / "language_model.json").read_text())["cache"]:
        ports = [x for g in graphs for x in g["inputs"] + g["outputs"] if x["name"] in cached.values()]
        ((dtype, _, _),) = {(x["dtype"], x["scale"], x["zero_point"]) for x in ports}
        assert dtype.endswith("float32" if target == "cpu" else f"int{options.get('cache_bits', 8)}")
        assert [x["shape"][cached["axis"]] for x in ports] == [10, 10, 19, 1]


@pytest.mark.parametrize("target", ["cpu", HTP])
def test_onnx_graphs_share_their_weights(target, tmp_path):
    program(target).save(tmp_path)
    models = [onnx.load(tmp_path / f"{entry}.onnx", load_external_data=False) for entry in ("prefill", "decode")]
    places = [{str(x.external_data) for x in model.graph.initializer if x.external_data} for model in models]
    assert places[0] == places[1]
    assert len(places[0]) >= 15
    onnx.checker.check_model(tmp_path / "decode.onnx")
    assert sum(node.op_type == "MatMulNBits" for node in models[1].graph.node) == (15 if target == "cpu" else 0)
    readers = [node.op_type for node in models[1].graph.node if {"keys_0", "values_0"} & set(node.input)]
    assert readers == ["MatMul" if target == "cpu" else "DequantizeLinear"] * 2


def test_wide_layers_on_cpu_have_long_blocks_and_a_short_last_one():
    model = decoder(num_hidden_layers=1, intermediate_size=544)
    llm = compiled("cpu", model)
    graph = onnx.load_from_string(llm._runner.files["decode.onnx"]).graph
    layers = [{x.name: x.i for x in node.attribute} for node in graph.node if node.op_type == "MatMulNBits"]
    assert {(x["K"], x["block_size"]) for x in layers} == {(96, 32), (544, 128)}
    with torch.no_grad():
        assert decibels(model(IDS).logits, llm.logits(IDS, prefill=10)) > 32


def test_a_tied_head_in_blocks_shares_its_codes_with_the_lookup():
    model = decoder("gemma2", num_hidden_layers=1, vocab_size=4096)  # Its stream is not rotated.
    llm = compiled("cpu", model)
    assert llm.report.files["weights.data"] < 1.5 * model.lm_head.weight.numel()
    with torch.no_grad():
        assert decibels(model(IDS).logits, llm.logits(IDS, prefill=10)) > 30


def test_the_htps_attention_reads_the_cache_as_it_comes():
    graph = onnx.load_from_string(program(HTP)._runner.files["decode.onnx"]).graph
    values = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer if not x.external_data}
    for name in ("keys_0", "values_1"):
        kinds, encodings = [], set()
        while kinds[-1:] != ["MatMul"]:
            (node,) = (node for node in graph.node if name in node.input)
            kinds.append(node.op_type)
            encodings |= {tuple(values[x].item() for x in node.input[1:])} if "Linear" in node.op_type else set()
            name = node.output[0]
        assert kinds == ["DequantizeLinear", "Concat", "QuantizeLinear", "DequantizeLinear", "MatMul"]
        assert [zero_point for _, zero_point in encodings] == [128]


@pytest.mark.skipif(not qnn.installed(), reason="needs Qualcomm's libraries")
@pytest.mark.parametrize("options", [{}, {"precision": "a16w4", "cache_bits": 16}])
def test_the_emulator_agrees_and_the_context_is_shared(options):
    llm = program(HTP, **options)
    assert decibels(llm.logits(IDS[:, :12]), llm.logits(IDS[:, :12], prefill=10, engine="htp")) > 30
    assert len([name for name in llm.report.files if name.endswith(".bin")]) == 1
    assert ["QAIRT" in note for note in llm.report.notes] == [True]


@pytest.mark.skipif(not qnn.installed(), reason="needs Qualcomm's libraries")
def test_the_htp_takes_keys_with_no_rotary_embedding():
    llm = compiled(HTP, decoder("gpt2", num_hidden_layers=1), context=32)
    assert decibels(llm.logits(IDS), llm.logits(IDS, prefill=18, engine="htp")) > 30


def test_a_large_key_bias_gets_a_wider_cache():
    model = with_key_bias(decoder("qwen2", num_hidden_layers=1), 50)
    chosen, narrow, wide = (compiled("tosa", model, cache_bits=bits).report for bits in (None, 8, 16))
    assert chosen.kl <= 2 * wide.kl < narrow.kl
    assert chosen.cache_bits == 16 and "The cache has 16 bits" in chosen.notes[0]


def test_ethos_u_prefills_fewer_tokens_at_once():
    chunks = [settings(target, context=256).chunk for target in (U85, "tosa", HTP, "cpu")]
    assert chunks == [32, 32, 64, 64]


@pytest.mark.parametrize(("target", "whole"), [(HTP, HTP), ("tosa", U85)])
def test_shards_change_nothing(target, whole):
    llm = compiled(target, shards=2)
    assert [graph.entry for graph in llm._runner.manifest.graphs] == ["prefill", "prefill", "decode", "decode"]
    assert torch.equal(llm.logits(IDS, prefill=15), program(whole).logits(IDS, prefill=15))


def test_a_decode_step_on_u85_equals_the_reference_model(tmp_path):
    llm = program(U85)
    llm.save(tmp_path)
    conversation = llm._conversation(None)
    conversation.read(tokens(12))
    feed = llm._layout.feed([7], 12) | {x.input: held for x, held in conversation._cache.items()}
    found = llm._runner.views[DECODE]({name: x[None] for name, x in feed.items()})
    expected = Reference(tmp_path, "decode.tosa").run(feed)

    assert len(expected) == 5
    assert all(np.array_equal(x.ravel(), found[name].ravel()) for name, x in expected.items())
    cycles = llm.report.cycles_per_token
    weights = sum(x.weight.numel() for x in decoder().modules() if isinstance(x, torch.nn.Linear))
    assert cycles.floor == pytest.approx(weights / 12, rel=0.01)  # This system's DRAM gives 12 bytes a cycle.
    assert cycles.decode > max(cycles.floor, cycles.prefill)


def test_a_context_that_is_no_whole_number_of_chunks_in_half_precision():
    model = decoder("gpt2", num_hidden_layers=1).bfloat16().train()
    llm = compiled("cpu", model, context=19, texts=texts(1))
    assert llm.report.measured_on == "calibration"
    assert "other text will do worse" in llm.report.notes[0]
    assert (model.dtype, model.training, model.config._attn_implementation) == (torch.bfloat16, True, "sdpa")
    with torch.no_grad():
        assert decibels(model.float().eval()(IDS[:, :19]).logits, llm.logits(IDS[:, :19])) > 32


def test_a_model_that_cannot_be_copied_keeps_its_attention():
    model = decoder(num_hidden_layers=1)
    model.lock = threading.Lock()
    llm = compiled("cpu", model)
    assert model.config._attn_implementation == "sdpa"
    with torch.no_grad():
        assert decibels(model(IDS).logits, llm.logits(IDS)) > 32


def test_a_negative_stop_token_is_none(tmp_path):
    model = decoder(num_hidden_layers=1)
    model.generation_config.eos_token_id = [-1, 3]
    compiled("cpu", model).save(tmp_path)
    assert requant.load(tmp_path)._layout.stop_tokens == (3, 257)


def test_a_template_that_needs_a_system_message():
    strict = tokenizer("{% if messages[0].role != 'system' %}{{ raise_exception('System first') }}{% endif %}" + CHAT)
    llm = compiled("cpu", decoder(num_hidden_layers=1), tokenizer=strict)
    assert "no chat was calibrated" in llm.report.notes[0]
    assert llm.generate([{"role": "system", "content": "Hi"}], 4) == llm.generate("<s>s:Hi</s>a:", 4)
    with pytest.raises(requant.Error, match="System first"):
        llm.generate("Hi", chat=True)


def test_a_few_held_out_tokens_are_noted():
    report = compiled("cpu", decoder(num_hidden_layers=1), texts=["".join(texts())[:62]]).report
    assert "Only 2 tokens were held out" in report.notes[0]


def test_the_report_measures_the_program():
    llm = compiled("cpu", decoder(num_hidden_layers=1), precision="a8w4", evaluation=["The cat sat on a mat" * 2])
    ids = torch.tensor([llm.tokenizer("The cat sat on a mat")["input_ids"]])
    with torch.no_grad():
        exact, found = decoder(num_hidden_layers=1)(ids).logits[0], llm.logits(ids)[0]
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (exact, found)))
    report = llm.report
    assert (report.measured_on, report.tokens) == ("evaluation", 40)
    assert report.kl == pytest.approx(float(kl.mean()), rel=0.01)
    assert report.perplexity == pytest.approx(
        float(torch.nn.functional.cross_entropy(found[:-1], ids[0, 1:]).exp()), 1e-4
    )
    assert report.top_token_agreement == float((exact.argmax(1) == found.argmax(1)).double().mean())
