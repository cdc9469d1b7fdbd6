"""Graphs that Vela 5.2 miscompiles: each remedy is needed and enough, and without it the check repairs the build."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import requant
from requant.errors import ToolError
from requant.options import Options
from requant.targets.ethos_u import stream_repair, vela_faults
from requant.targets.ethos_u.stream import StreamError, StreamProgram
from requant.targets.ethos_u.stream_check import check_stream, probe_inputs
from requant.targets.ethos_u.vela import run_vela
from requant.targets.ethos_u.vela_settings import Settings
from requant.targets.registry import find_target
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I32
from requant.targets.tosa.serialize import serialize
from tests.support.integer_graphs import Net
from tests.support.programs import run_files
from tests.support.small_models import draws, module, seeded

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def causal():
    layers = {name: nn.Conv1d(4, 4, 3, stride, 8, 4) for name, stride in (("first", 1), ("second", 2))}
    return module(lambda self, x: self.second(self.first(x).relu()[..., :-8])[..., :-8], **layers)


def interleaved():
    def forward(self, x):
        return torch.stack([x[:, :4], 3 * self.conv(x[:, 4:])], -1).flatten(-2)

    return module(forward, conv=nn.Conv2d(4, 4, 3, padding=1))


def function(forward, **layers):
    return lambda: module(forward, **{name: make() for name, make in layers.items()})


CASES = {
    "causal": ("_split_window_on_a_slice", causal, (1, 4, 24), U55, {}),
    "groups at batch 3": ("_split_window_on_a_slice", lambda: nn.Conv2d(16, 6, 3, 1, 1, 1, 2), (3, 16, 7, 7), U85, {}),
    "stride 5": ("_split_window_on_a_slice", lambda: nn.Conv2d(80, 80, 3, 5, 1, groups=80), (1, 80, 10, 10), U85, {}),
    "dilation of a crop": (
        "_split_window_on_a_slice",
        function(lambda self, x: self.conv(x[..., 5:, 6:]), conv=lambda: nn.Conv2d(4, 4, 3, 2, 0, 3)),
        (1, 4, 20, 21),
        U55,
        {},
    ),
    "dilation past the input": ("_dilation_into_padding", lambda: nn.Conv2d(4, 4, 3, 2, 8, 4), (1, 4, 9, 2), U85, {}),
    "minimum": (
        "_minimum",
        function(lambda _, x: x.amin((2, 3), keepdim=True)),
        (1, 5, 4, 4),
        U55,
        {"channels_last": False},
    ),
    "largest of a column": (
        "_extreme_of_one_row",
        function(lambda self, x: self.score(x).squeeze(-1).amax(-1), score=lambda: nn.Linear(8, 1)),
        (1, 40, 8),
        U85,
        {},
    ),
    "mean of a slice": (
        "_sum_of_a_slice",
        function(lambda _, x: x.tanh()[..., :19].mean(-1)),
        (1, 1, 21),
        U85,
        {"precision": "a16w8"},
    ),
    "slices of a wide product": (
        "_slices_of_a_rescale",
        function(lambda _, x: (y := x @ x.mT)[:, :, :4] * (y[:, :, 4:] + 0.5)),
        (1, 2, 5, 4),
        U55,
        {"precision": "a16w8", "channels_last": False},
    ),
    "product into padding": (
        "_several_passes_into_concat",
        function(lambda _, x: nn.functional.pad(x @ x.mT, (3, 1, 3, 1), value=-1.0)),
        (1, 3, 16),
        U55,
        {},
    ),
    "table after a transpose": (
        "_table_after_transpose",
        function(lambda _, x: x.mT.reshape(1, 4, 9).tanh()),
        (1, 6, 6),
        "ethos-u55-32",
        {},
    ),
    "two tables": (
        "_two_tables_in_a_chain",
        function(lambda self, x: (x.tanh() + self.offset).sigmoid(), offset=lambda: torch.randn(1, 1, 8, 1)),
        (1, 16, 8, 13),
        U85,
        {"precision": "a16w8", "channels_last": False},
    ),
    "five axes": ("_elementwise_past_four_axes", interleaved, (1, 8, 6, 6), U85, {}),
}


def compiled(name, folder):
    _, make, shape, target, options = CASES[name]
    options = {"precision": "a8w8", "effort": "fast", "channels_last": True, **options}
    requant.compile(seeded(make), draws(8, *shape), target, **options).save(folder)
    return requant.load(folder), json.loads((folder / "manifest.json").read_text())


def assert_stream_is_right(program, manifest, folder):
    (port,) = manifest["graphs"][0]["inputs"]
    limits, shape = (
        np.iinfo(port["dtype"]),
        [port["shape"][axis] for axis in port["permutation"] or range(len(port["shape"]))],
    )
    codes = np.random.default_rng(5).integers(limits.min // 2, limits.max // 2, shape).astype(port["dtype"])
    expected = run_files(folder, {port["name"]: codes})[manifest["outputs"][0]["name"]]
    np.testing.assert_array_equal(program.run(codes, raw=True, engine="stream"), expected)


@pytest.mark.parametrize("name", CASES)
def test_the_lowering_avoids_it(name, tmp_path):
    program, manifest = compiled(name, tmp_path)
    assert manifest["tools"]["stream_check"] == {"inputs": 4, "with_sample": True, "rebuilt": []}
    assert_stream_is_right(program, manifest, tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_without_its_remedy_the_check_finds_it_and_builds_again(name, tmp_path, monkeypatch):
    others = [remedy for remedy in vela_faults._REMEDIES if remedy.__name__ != CASES[name][0]]
    monkeypatch.setattr(vela_faults, "_REMEDIES", others)
    program, manifest = compiled(name, tmp_path)
    (place,) = manifest["tools"]["stream_check"]["rebuilt"]
    assert place in " ".join(str(program.report).split())
    assert_stream_is_right(program, manifest, tmp_path)


@pytest.mark.parametrize("target", [U55, U85])
def test_joined_conditions_become_16_bit_numbers(target):
    model = module(lambda _, x: [flag.float() for flag in ((x > 1) | (x < 0), (x > 0) & (x < 1), ~(x > 0.5))])
    program = requant.compile(model, draws(4, 2, 8), target, precision="a16w8", effort="fast")
    assert not program.runner.manifest.tools["stream_check"]["rebuilt"]
    x = torch.linspace(-1.1, 1.9, 16).view(2, 8)
    torch.testing.assert_close(program.run(x, engine="stream"), model(x), atol=1e-4, rtol=0)


def test_layers_that_differ_only_in_their_biases_keep_them():
    model = module(lambda self, x: torch.cat((x + self.cells, x + self.cells.flip(0)), 1), cells=torch.arange(8.0))
    program = requant.compile(model, draws(8, 1, 5, 8), U55, precision="a8w8", effort="fast")
    assert not program.runner.manifest.tools["stream_check"]["rebuilt"]


@pytest.mark.parametrize("options", [{"effort": "fast"}, {}, {"precision": "a16w8", "shards": 2}])
def test_a_stream_that_stays_wrong_is_refused_with_its_module(options, monkeypatch):
    real = stream_repair.check_stream

    def wrong_with_a_table(graph, program, inputs):
        if any(node.op.kind == "TABLE" for node in graph.operations):
            raise StreamError("The command stream differs.")
        return real(graph, program, inputs)

    monkeypatch.setattr(stream_repair, "check_stream", wrong_with_a_table)
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    with pytest.raises(ToolError, match=r"Vela miscompiles Table in module 1 for ethos-u55-128"):
        requant.compile(model, draws(16, 1, 4), U55, **options)


def test_a_slice_that_is_widened_beside_an_int32_operand():
    net, target = Net(), find_target(U55)
    rows = net.add(tosa.Slice((0, 0, 3, 0), (1, 1, 5, 8)), net.tensor("x", (1, 1, 9, 8)))
    wide = net.add(tosa.Rescale(I32, (3 << 29,), (28,), 7), rows)
    graph = net.finish({"y": net.add(tosa.Binary("ADD"), wide, net.constant(np.full((1, 1, 1, 8), 70_000), dtype=I32))})

    def check(lowered):
        npz = run_vela(serialize(lowered), Settings.of(target.device, Options(target=U55))).npz
        check_stream(graph, StreamProgram.from_npz(npz), probe_inputs(graph, ()))

    check(vela_faults.avoid_faults(graph, target.chip))
    with pytest.raises(StreamError):
        check(graph)
