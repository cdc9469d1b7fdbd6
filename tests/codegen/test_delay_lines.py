"""State that only shifts, in each way that it is written: against the same program with the shift left in."""

import json
import re

import numpy as np
import pytest
import torch
from torch import nn

import requant
from benchmarks.oracles import Reference
from requant import RESET, Call
from requant.manifest import RING_POSITION_BYTES, Manifest
from requant.runtime.convert import from_file, to_file
from requant.targets.tosa.target import Tosa
from tests.support.firmware import OK, BareMetal, CountingCopies, Micro

pytestmark = pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")

CHANNELS = 4


class Streaming(nn.Module):
    """`step(conv, history, x)` gives the output and the next history."""

    def __init__(self, step, shape, conv):
        super().__init__()
        self.step, self.conv = step, conv
        self.register_buffer("history", torch.randn(shape))

    def forward(self, x):
        y, history = self.step(self.conv, self.history.clone(), x)
        self.history.copy_(history)
        return y


class Passing(Streaming):
    def forward(self, x, history):
        return self.step(self.conv, history.clone(), x)


def joined(axis, before=lambda window: window):
    def step(conv, history, x):
        window = torch.cat([history, x], axis)
        return conv(before(window)), window.narrow(axis, x.shape[axis], history.shape[axis])

    return step


def rolled(conv, history, x):
    history = history.roll(-x.shape[2], 2)
    history[:, :, -x.shape[2] :] = x
    return conv(history), history


def newest_first(conv, history, x):
    window = torch.cat([x.flip(2), history], 2)
    return conv(window), window[:, :, : history.shape[2]]


def stacked(conv, cache, x):
    """Two lines of different lengths, and frames that nothing uses."""
    first = torch.cat([cache[0], x], 2)
    second = torch.cat([cache[1, :, :, :3], y := conv(first)], 2)
    cache = cache.index_copy(0, torch.tensor([0]), first[None, :, :, 1:])
    cache[1, :, :, :3] = second[:, :, 1:]
    return y + second[:, :, :1], cache


def packed(conv, flat, x):
    """A line and a running sum, in one flat tensor."""
    window = torch.cat([flat[CHANNELS:].reshape(1, CHANNELS, -1), x], 2)
    total = flat[:CHANNELS] / 2 + conv(window).flatten()
    return total.tanh(), torch.cat([total, window[:, :, 1:].flatten()])


def scattered(conv, history, x):
    frames = torch.arange(history.shape[2])
    shifted = history.index_copy(2, frames[:-1], history[:, :, 1:]).index_copy(2, frames[-1:], x)
    return conv(shifted), shifted


def padded(conv, history, x):
    """Also across the frames, which the layer then reads."""
    history = nn.functional.pad(history[:, :, 1:], (0, 0, 0, 1))
    history[:, :, -1:] = x
    return conv(nn.functional.pad(history, (1, 1), value=0.5)), history


def leaking(conv, history, x):
    window = torch.cat([history * 0.5, x], 2)
    return conv(window), window[:, :, 1:]


def rectified(conv, history, x):
    window = torch.cat([history, x], 2)
    return conv(window), window[:, :, 1:].relu()


def line(dilation=3, **options):
    return nn.Conv1d(CHANNELS, CHANNELS, 3, dilation=dilation, **options)


def plane(dilation, padding):
    return nn.Conv2d(CHANNELS, CHANNELS, 3, dilation=dilation, padding=padding)


ONE, TWO = (1, CHANNELS, 1), (1, CHANNELS, 2)
# The step, the shapes of the history and of a call's input, the layer, and each line's reads and writes.
WAYS = {
    "several frames": (joined(2), (1, CHANNELS, 10), (1, CHANNELS, 3), lambda: line(5), [((0, 1, 2, 5, 6, 7), 3)]),
    "strided": (joined(2), (1, CHANNELS, 5), TWO, lambda: line(2, stride=2), [((0, 1, 2, 3, 4), 2)]),
    "activated": (joined(2, torch.tanh), (1, CHANNELS, 6), ONE, line, [((0, 3), 1)]),
    "sliced": (joined(2, lambda x: x[:, :, ::4]), (1, CHANNELS, 8), ONE, lambda: line(1), [((0, 4), 1)]),
    "flattened": (joined(1, torch.flatten), (1, 2, 5), (1, 1, 5), lambda: nn.Linear(15, 3), [((0, 1), 1)]),
    "rows": (joined(2), (1, CHANNELS, 4, 5), (1, CHANNELS, 1, 5), lambda: plane((2, 1), (0, 1)), [((0, 2), 1)]),
    "columns": (
        joined(3),
        (1, CHANNELS, 5, 6),
        (1, CHANNELS, 5, 2),
        lambda: plane((1, 3), (1, 0)),
        [((0, 1, 3, 4), 2)],
    ),
    "rolled": (rolled, (1, CHANNELS, 8), TWO, line, [((2, 3, 5, 6), 2)]),
    "newest first": (newest_first, (1, CHANNELS, 6), TWO, line, [((4, 3, 1, 0), 2)]),
    "scattered": (scattered, (1, CHANNELS, 7), ONE, line, [((1, 4), 1)]),
    "padded": (padded, (1, CHANNELS, 5, 3), (1, CHANNELS, 1, 3), lambda: plane((2, 1), 0), [((1, 3), 1)]),
    "stacked": (stacked, (2, 1, CHANNELS, 6), ONE, line, [((0, 3), 1), ((0,), 1)]),
    "packed": (packed, (7 * CHANNELS,), ONE, line, [((0, 3), 1), ((0,), 1)]),
    "leaking": (leaking, (1, CHANNELS, 6), ONE, line, []),
    "rectified": (rectified, (1, CHANNELS, 6), ONE, line, []),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compiled(model, samples, target="ethos-u55-128", **options):
    return requant.compile(model.eval(), samples, target, **{"effort": "fast", "precision": "a8w8", **options})


def built(way, kind=Streaming, **options):
    step, history, shape, layer, _ = WAYS[way]
    model, frames = kind(step, history, layer()), list(torch.randn(12, *shape))
    if kind is Passing:
        options |= {"example": (frames[0], model.history), "state": {"history": 1}}
    return compiled(model, frames, **options), model, frames


def lines_of(program):
    return [(line.reads, line.writes) for state in program.runner.manifest.state for line in state.lines]


@pytest.mark.parametrize("way", WAYS)
def test_the_graph_reads_only_its_taps_and_gives_the_same_numbers(way, monkeypatch):
    """On the TOSA target, which spares the time of Vela."""
    whole, model, frames = built(way, target="tosa")
    monkeypatch.setattr(Tosa, "keeps_delay_lines", True)
    program = compiled(model, frames, "tosa")
    assert sorted(lines_of(program)) == sorted(WAYS[way][-1])
    assert program.report.state.delay_lines == len(WAYS[way][-1]) and "CPU copies" in str(program.report)
    assert not lines_of(whole)
    for x in frames:
        assert torch.equal(program(x), whole(x))


def codes(program, frames):
    return [to_file(program.runner.manifest.tensors[0], x.numpy()[None])[0] for x in frames]


@pytest.mark.parametrize(
    ("way", "kind", "options"),
    [
        ("newest first", Streaming, {"precision": "a16w8"}),
        ("columns", Passing, {"channels_last": True, "target": "ethos-u85-256"}),
        ("stacked", Streaming, {"channels_last": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*shifts its delay lines whole")
def test_the_c_keeps_rings_and_tflite_takes_the_whole_state(way, kind, options, tmp_path):
    program, _, frames = built(way, kind, **options)
    program.save(folder := tmp_path / "out", formats=["c", "tflite"])
    program, board, micro = requant.load(folder), CountingCopies(folder, tmp_path), Micro(folder)
    (state,) = program.runner.manifest.state
    assert board.call("model_self_test") == OK
    own = passed = state.start()
    for x in codes(program, frames[:9]):
        expected, own = program.run(x, own, raw=True) if kind is Passing else (program.run(x, raw=True), None)
        (found,), (other, passed) = board(None, [x]), micro(None, [x, passed])
        assert np.array_equal(found, expected) and np.array_equal(other, expected)
        assert own is None or np.array_equal(passed, own)
        assert board.copied == program.report.state.copied_bytes


@pytest.mark.parametrize("format", ["tflite", "pte"])
def test_a_format_without_rings_tells_its_arena(format, tmp_path):
    if format == "pte":
        pytest.importorskip("executorch")
    program = compiled(Streaming(joined(2), (1, CHANNELS, 500), line(250)), list(torch.randn(4, *ONE)))
    with pytest.warns(UserWarning, match="shifts its delay lines whole") as caught:
        program.save(tmp_path, formats=[format])
    told = " ".join(str(x.message) for x in caught).replace(",", "")
    needed, counted = map(int, re.findall(r"an arena of (\d+)", told))
    history = program.report.state.history_bytes
    assert needed > 2 * history and counted + history + RING_POSITION_BYTES == program.report.sram_bytes
    assert format == "pte" or b"take %d bytes" % needed in (tmp_path / "model_vela.tflite").read_bytes()


def test_the_caller_passes_and_gets_the_whole_state(tmp_path):
    program, model, frames = built("rows", Passing, channels_last=True, precision="a16w8")
    x, history = torch.cat(frames[:3]), model.history.expand(3, -1, -1, -1).flip(2) / 2
    for found, expected in zip(program(x, history), model(x, history), strict=True):
        torch.testing.assert_close(found, expected, atol=0.03, rtol=0)

    program.save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 2
    reference, history = Reference(tmp_path), model.history
    for x in frames[:6]:
        outputs = program(x, history)
        assert reference.differences([x.numpy(), history.numpy()], [y.numpy() for y in outputs]) == 0
        history = outputs[1]


class Chunks(Streaming):
    def peek(self, x):
        return x + self.history[:, :, 2:3]


def test_entries_share_a_ring(tmp_path):
    model = Chunks(joined(2), (1, CHANNELS, 6), line())
    calls = [x for _ in range(4) for x in (torch.randn(ONE), torch.randn(TWO), Call("peek", torch.randn(ONE)))]
    program = compiled(model, [*calls, RESET, *calls], entries=dict(zip(("one", "two", "peek"), calls, strict=False)))
    views = program.runner.manifest.views
    assert [(x.reads, x.writes) for view in views.values() for x in view.state[0].lines] == [
        ((0, 3), 1),
        ((0, 1, 3, 4), 2),
        ((2,), 0),
    ]
    program.save(folder := tmp_path / "out", formats=["c"])
    board = BareMetal(folder, tmp_path)
    for entry in [*views] * 4:
        x = torch.randn(TWO if entry == "two" else ONE).clamp(-1, 1)
        expected = (model.peek if entry == "peek" else model)(x)
        (found,) = board(entry, [to_file(views[entry].tensors[0], x.numpy()[None])[0]])
        real = from_file(views[entry].results[0], found[None])[0]
        assert np.array_equal(real, program.entries[entry](x))
        np.testing.assert_allclose(real, expected.detach(), atol=0.1)


@pytest.mark.parametrize("damage", [{"offset": 1}, {"reads": [0, 8]}, {"reads": [0]}, {"output": "other"}, {"axis": 2}])
def test_a_damaged_line_is_refused(damage, saved):
    manifest = json.loads((saved / "manifest.json").read_text())
    manifest["state"][0]["lines"][0] |= damage
    with pytest.raises(ValueError, match=r"line|frames|shape|no graph gives"):
        Manifest.model_validate(manifest)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    built("sliced")[0].save(folder := tmp_path_factory.mktemp("saved"))
    return folder
