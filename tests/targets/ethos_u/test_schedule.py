"""Every schedule changes the file and no integer, and autotuning keeps what Vela finds fastest."""

import numpy as np
import pytest
import torch
from torch import nn

from requant.errors import ToolError
from requant.ir.verify import verify
from requant.options import Options
from requant.targets.ethos_u import autotune, staging
from requant.targets.ethos_u.autotune import fastest
from requant.targets.ethos_u.proxy_graph import proxy_graph
from requant.targets.ethos_u.schedule import PLAIN, Schedule, lower_scheduled
from requant.targets.ethos_u.vela_settings import Settings
from requant.targets.registry import find_target
from requant.targets.tosa.layout import assign_layout
from requant.targets.tosa.serialize import serialize
from requant.targets.tosa.simulate import Simulator
from tests.support.compiling import kinds, outcome_of
from tests.support.integer_graphs import assert_same
from tests.support.reference_model import run_reference
from tests.support.small_models import module, normal

U55, U85 = find_target("ethos-u55-128"), find_target("ethos-u85-256")


def laid_out(model, shape, precision="a8w8"):
    torch.manual_seed(0)
    graph = outcome_of(model, normal(shape), precision=precision).quantized
    return assign_layout(graph, {name: (0, 2, 3, 1) for name, x in graph.inputs.items() if x.rank == 4})


def settings(target, **options):
    return Settings.of(target.device, Options(target=target.name, **options))


def assert_same_integers(graph, schedule, target=U85):
    """The plain lowering in the simulator, against the other on Arm's reference model."""
    plain, other = lower_scheduled(graph, target.chip), lower_scheduled(graph, target.chip, schedule)
    verify(other)
    assert len({serialize(other), serialize(plain)}) == 2
    random = np.random.default_rng(0)
    feed = {name: random.integers(*x.dtype.bounds, x.shape).astype(x.dtype.numpy) for name, x in plain.inputs.items()}
    (found,) = run_reference(serialize(other), [feed])
    expected = Simulator(plain, plain=True)({name: x[None] for name, x in feed.items()})
    assert_same({name: x[None] for name, x in found.items()}, expected)
    return other


def encoder(layers=1):
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


@pytest.mark.parametrize("target", [U55, U85], ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("inputs", "kernel", "stride", "padding", "columns"),
    [(3, 7, 2, 3, 1), (1, (10, 4), 2, (5, 1), 1), (1, 5, 1, 2, 4), (1, 3, 2, 1, 4), (2, 5, 1, 0, 4), (1, 6, 3, 4, 2)],
)
def test_columns_as_channels(target, inputs, kernel, stride, padding, columns):
    model = nn.Sequential(nn.Conv2d(inputs, 4, kernel, stride, padding), nn.Tanh())
    folded = assert_same_integers(laid_out(model, (1, inputs, 13, 24)), Schedule(columns=columns), target)
    (convolution,) = (node for node in folded.operations if node.op.kind == "CONV2D")
    assert convolution.inputs[0].shape[3] > inputs


@pytest.mark.parametrize("precision", ["a8w8", "a16w8"])
def test_tokens_and_heads_in_pieces(precision):
    graph = laid_out(encoder(), (1, 11, 32), precision)
    whole = kinds(lower_scheduled(graph, U85.chip))
    assert kinds(assert_same_integers(graph, Schedule(token_bytes=300)))["CONV2D"] > whole["CONV2D"]
    assert kinds(assert_same_integers(graph, Schedule(head_bytes=250)))["MATMUL"] > whole["MATMUL"]
    assert_same_integers(graph, Schedule(4, 300, 250, 2000))


@pytest.mark.parametrize(
    ("layer", "shape", "cache"),
    [
        (lambda: nn.Conv2d(32, 200, 1), (1, 32, 15, 9), 6000),
        (lambda: nn.Conv2d(32, 128, 3, 2, 1), (1, 32, 31, 20), 30000),
        (lambda: nn.Conv2d(3, 40, 5, 2, (4, 1), (2, 1)), (1, 3, 30, 32), 4000),
        (lambda: nn.Linear(64, 256), (1, 101, 64), 10000),
    ],
)
def test_bands_and_shares(layer, shape, cache, monkeypatch):
    graph = laid_out(nn.Sequential(layer(), nn.GELU()), shape)
    monkeypatch.setattr(staging, "_MARGIN", 0)  # Layers this small gain nothing.
    staged = assert_same_integers(graph, Schedule(staging_bytes=cache))
    assert kinds(staged)["CONV2D"] > 1


def test_bands_of_16_bit_tokens(monkeypatch):
    graph = laid_out(nn.Sequential(nn.Linear(64, 256), nn.Tanh()), (1, 101, 64), "a16w8")
    monkeypatch.setattr(staging, "_MARGIN", 0)
    assert kinds(assert_same_integers(graph, Schedule(staging_bytes=10000)))["CONV2D"] == 4


def test_8_bit_layers_stay_whole_beside_a_16_bit_one_that_is_cut():
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))
    graph = assign_layout(outcome_of(model, normal((1, 10, 8)), overrides={"2": "a16w8"}).quantized, {})
    cut = assert_same_integers(graph, Schedule(token_bytes=640))
    assert [node.inputs[0].shape[2:] for node in cut.operations if node.op.kind == "CONV2D"] == [
        (10, 8),
        (5, 64),
        (5, 64),
    ]


@pytest.mark.parametrize(("precision", "tokens"), [("a8w8", 197), ("a16w8", 320)])
def test_staging_saves_cycles_where_working_memory_is_dram(precision, tokens):
    graph = laid_out(nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 1536)), (1, tokens, 768), precision)
    staged = fastest(graph, U85.chip, settings(U85), "fast")
    plain = autotune.run_vela(serialize(lower_scheduled(graph, U85.chip)), settings(U85))
    assert staged.result.cost.cycles < 0.8 * plain.cost.cycles
    assert {layer.node for layer in staged.by_node(graph)} <= {node.name for node in graph.nodes}


def test_a_strided_shortcut_does_not_slow_the_copies_of_its_input():
    def forward(self, x):
        x = self.first(x).relu()
        return self.main(x) + self.shortcut(x)

    layers = {"first": nn.Conv2d(16, 64, 1), "main": nn.Conv2d(64, 128, 3, 2, 1), "shortcut": nn.Conv2d(64, 128, 1, 2)}
    graph = laid_out(module(forward, **layers), (1, 16, 56, 56))
    assert kinds(assert_same_integers(graph, Schedule(staging_bytes=385_024)))["MINIMUM"] == 1
    cycles = {x.node.split(".")[0]: x.cycles for x in fastest(graph, U85.chip, settings(U85), "fast").by_node(graph)}
    assert cycles["shortcut"] < 56 * 56 * 64  # A copy in short bursts alone takes more.


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_a_layer_in_shares_stays_fast_before_a_16_bit_one_in_bands(activation):
    model = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 1536), activation(), nn.Linear(1536, 768))
    graph = outcome_of(model, normal((1, 197, 768)), overrides={"2": "a16w8", "3": "a16w8"}).quantized
    candidate = fastest(assign_layout(graph, {}), U85.chip, settings(U85), "fast")
    first = next(layer for layer in candidate.by_node(graph) if layer.macs >= 197 * 768 * 1536)
    assert first.cycles < 1.5 * first.macs / U85.chip.macs


@pytest.fixture
def runs(monkeypatch):
    """What each run of Vela gave."""
    results, real = [], autotune.run_vela
    monkeypatch.setattr(autotune, "run_vela", lambda *arguments: results.append(real(*arguments)) or results[-1])
    return results


def stem():
    return laid_out(nn.Sequential(nn.Conv2d(1, 8, 5, 2, 2), nn.ReLU(), nn.Conv2d(8, 8, 3)), (1, 1, 32, 32))


def test_fast_runs_vela_once_and_normal_keeps_the_fastest(runs):
    graph, limited = stem(), settings(U55, max_sram=100_000)
    fastest(graph, U55.chip, limited, "fast")
    assert len(runs) == 1
    best = fastest(graph, U55.chip, limited, "normal")
    assert len({result.cost.cycles for result in runs}) > 1
    assert best.result.cost.cycles == min(result.cost.cycles for result in runs)


def test_the_plain_lowering_serves_where_vela_refuses_another(monkeypatch):
    graph, real = stem(), autotune.run_vela

    def only_plain(tosa, settings, persist=True):
        if tosa != serialize(lower_scheduled(graph, U55.chip)):
            raise ToolError("Vela crashed")
        return real(tosa, settings)

    monkeypatch.setattr(autotune, "run_vela", only_plain)
    assert fastest(graph, U55.chip, settings(U55), "fast").schedule == PLAIN


def test_repeated_blocks_are_costed_once():
    def forward(m, x):
        for block in m.blocks:
            x = x + block(x)
        return x

    blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(6))
    graph = laid_out(module(forward, blocks=blocks), (1, 5, 8))
    short, repeats = proxy_graph(graph)
    assert kinds(short)["Linear"] <= 4
    assert sum(repeats.get(node.name, 1) for node in short.operations) == len(graph.operations)
    verify(lower_scheduled(short, U85.chip))


def test_a_proxy_graph_is_valid_where_a_layer_reads_a_skipped_block():
    layers = (part for _ in range(4) for part in (nn.Linear(8, 8), nn.Tanh()))
    graph = laid_out(nn.Sequential(*layers, nn.Linear(8, 2)), (1, 4, 8))
    short, _ = proxy_graph(graph)
    assert kinds(short)["Linear"] < kinds(graph)["Linear"]
    verify(short)
