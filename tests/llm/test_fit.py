"""Work a block at a time, and on several ranks."""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import requant
from requant.ir.evaluate import Interpreter
from requant.llm import fit
from requant.llm.blocks import Blocks
from requant.llm.quantize import float_graph
from requant.llm.source import open_decoder
from requant.llm.texts import as_chat, filled, passages
from requant.llm.widths import spare
from requant.ops import Linear
from requant.quantize.statistics import Statistics
from requant.targets.registry import find_target
from tests.support.decoders import CONTEXT, compiled, decoder, tokenizer, tokens

PASSAGES = [tokens(), tokens()[::-1]]


def blocks_of(model):
    graph, layout = float_graph(open_decoder(model, False), CONTEXT, CONTEXT // 2)
    return Blocks(graph, layout, torch.device("cpu")), layout


def test_blocks_see_what_the_whole_graph_sees():
    blocks, layout = blocks_of(decoder(num_hidden_layers=1))
    found = fit.calibrate(blocks, PASSAGES)
    feeds = [{name: torch.from_numpy(x) for name, x in layout.first_feed(passage).items()} for passage in PASSAGES]
    seen = defaultdict(list)
    for feed in feeds:
        Interpreter(blocks.graph)(feed, lambda node, value: seen[node.name].append(value))
    assert len(blocks) == 4
    assert len(found) > 20
    assert all(np.array_equal(x.counts, Statistics.of(torch.stack(seen[name])).counts) for name, x in found.items())


def test_the_layer_whose_error_matters_most_keeps_8_bits():
    model = decoder()
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight *= 20
    blocks, _ = blocks_of(model)
    found = fit.sensitivities(blocks, PASSAGES)
    assert found.keys() == {node.name for node in blocks.graph.nodes if isinstance(node.op, Linear)}
    spared = spare(blocks.graph, found, find_target("tosa"))
    assert "model.lm_head.linear" in spared
    assert "model.model.layers.1.mlp.down_proj.linear" in spared
    assert "model.model.layers.1.self_attn.o_proj.linear" not in spared


def test_passages_fill_the_context_and_one_is_a_chat():
    given = passages(list(range(50)), tokenizer(), CONTEXT)
    made = filled(given + as_chat(given[0], tokenizer(), CONTEXT), CONTEXT)
    assert [len(passage) for passage in made] == [CONTEXT] * 4
    assert [passage[0] for passage in made] == [0, 20, 40, tokenizer().bos_token_id]


def test_text_beyond_calibration_tokens_is_held_out():
    report = compiled("cpu", decoder(num_hidden_layers=1), calibration_tokens=CONTEXT).report
    assert (report.calibration_tokens, report.measured_on, report.tokens) == (CONTEXT, "held-out", 2 * CONTEXT)


RANK = """
import os, sys
from tests.support.decoders import compiled, decoder
from requant.llm import ranks
llm = compiled("tosa", decoder(num_hidden_layers=1), precision="a16w4")
assert ranks.count() == 2
llm.save(os.path.join(sys.argv[1], str(ranks.rank())))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_give_what_one_process_gives(tmp_path, monkeypatch):
    (tmp_path / "rank.py").write_text(RANK)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    launch = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *launch, tmp_path / "rank.py", tmp_path], check=True)
    alone = compiled("tosa", decoder(num_hidden_layers=1), precision="a16w4")
    first, second = (requant.load(tmp_path / rank) for rank in "01")

    assert first._runner.files == second._runner.files
    assert first._runner.manifest.graphs == alone._runner.manifest.graphs  # Ranges merge exactly.
    assert first.report.layers_at_8_bits == alone.report.layers_at_8_bits
    # Hessians are summed in another order, which may move a few codes.
    ours, theirs = (np.frombuffer(x._runner.files["decode.tosa"], np.uint8) for x in (first, alone))
    assert (ours != theirs).mean() < 0.01
