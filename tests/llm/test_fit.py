"""Work a block at a time, and on several ranks."""

from collections import defaultdict

import numpy as np
import torch

import requant
from requant.ir.evaluate import CPU, Interpreter
from requant.llm.resize import by_block
from requant.llm.source import open_decoder
from requant.llm.texts import as_chat, filled, passages
from requant.llm.widths import kept_at_8_bits, sensitivities
from requant.ops import Linear
from requant.quantize.statistics import Statistics, calibrate
from tests.support.decoders import CONTEXT, compiled, decoder, float_graph, settings, tokenizer, tokens
from tests.support.ranks import on_two_ranks

PASSAGES = [tokens(), tokens()[::-1]]


def blocks_of(model):
    graph, layout = float_graph(open_decoder(model, False))
    return by_block(graph, layout, PASSAGES, CPU)


def test_blocks_see_what_the_whole_graph_sees():
    blocks = blocks_of(decoder(num_hidden_layers=1))
    found = calibrate(blocks)
    seen = defaultdict(list)
    for feed in blocks.samples:
        Interpreter(blocks.graph)(feed, lambda node, value: seen[node.name].append(value))
    assert len(blocks.blocks) == 4
    assert len(found) > 20
    assert all(np.array_equal(x.counts, Statistics.of(torch.stack(seen[name])).counts) for name, x in found.items())


def test_the_layer_whose_error_matters_most_keeps_8_bits():
    model = decoder()
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight *= 20
    blocks = blocks_of(model)
    found = sensitivities(blocks)
    assert found.keys() == {node.name for node in blocks.graph.nodes if isinstance(node.op, Linear)}
    kept = kept_at_8_bits(blocks.graph, found, settings("tosa", precision="a16w4"))
    assert "model.lm_head.linear" in kept
    assert "model.model.layers.1.mlp.down_proj.linear" in kept
    assert "model.model.layers.1.self_attn.o_proj.linear" not in kept


def test_passages_fill_the_context_and_one_is_a_chat():
    given = passages(list(range(50)), tokenizer(), CONTEXT)
    made = filled(given + as_chat(given[0], tokenizer(), CONTEXT), CONTEXT)
    assert [len(passage) for passage in made] == [CONTEXT] * 4
    assert [passage[0] for passage in made] == [0, 20, 40, tokenizer().bos_token_id]


def test_text_beyond_calibration_tokens_is_held_out():
    report = compiled("cpu", decoder(num_hidden_layers=1), calibration_tokens=CONTEXT).report
    assert (report.calibration_tokens, report.measured_on, report.tokens) == (CONTEXT, "held-out", 2 * CONTEXT)


RANK = """
import os, sys, warnings
warnings.filterwarnings("error", "Rank . compiles alone")
from tests.support.decoders import compiled, decoder
from requant import ranks
llm = compiled("tosa", decoder(num_hidden_layers=1), precision="a16w4")
llm.save(os.path.join(sys.argv[1], str(ranks.rank())))
"""


def test_two_ranks_give_what_one_process_gives(tmp_path):
    on_two_ranks(RANK, tmp_path)
    alone = compiled("tosa", decoder(num_hidden_layers=1), precision="a16w4")
    first, second = (requant.load(tmp_path / rank) for rank in "01")

    assert first._runner.files == second._runner.files
    assert first._runner.manifest.graphs == alone._runner.manifest.graphs  # Ranges merge exactly.
    assert first.report.layers_at_8_bits == alone.report.layers_at_8_bits
    # Hessians are summed in another order, which may move a few codes.
    ours, theirs = (np.frombuffer(x._runner.files["decode.tosa"], np.uint8) for x in (first, alone))
    assert (ours != theirs).mean() < 0.01
