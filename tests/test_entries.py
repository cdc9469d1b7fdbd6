import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import requant
from requant import RESET, Call

FAST = {"precision": "a8w8", "effort": "fast"}


def sqnr(expected, actual):
    expected, actual = (torch.cat([x.flatten() for x in side]) for side in (expected, actual))
    return float(10 * torch.log10(expected.square().sum() / (expected - actual).square().sum()))


def pictures(count, size, seed=0):
    return list(torch.randn(count, 1, 3, size, size, generator=torch.Generator().manual_seed(seed + size)))


def cnn():
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(64)
    norm.running_var.uniform_(0.5, 2)
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), norm, nn.ReLU(), nn.Conv2d(64, 4, 1)
    return nn.Sequential(*layers).eval().requires_grad_(False)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Conv2d(3, 8, 3)
        self.register_buffer("template", torch.ones(1, 8, 1, 1))

    def forward(self, x):
        return self.embed(x).relu()

    def remember(self, template):
        self.template.copy_(self(template).mean((2, 3), keepdim=True))

    def find(self, frame, *, gain=1.0):
        return {"scores": (self(frame) * self.template).sum(1) * gain}


def tracks(seed):
    patches, frames = pictures(8, 6, seed), pictures(16, 8, seed)
    found = [Call("find", frame, gain=2.0) for frame in frames]
    return [x for i, patch in enumerate(patches) for x in (Call("remember", patch * (1 + i / 4)), *found[i::8], RESET)]


def replayed(calls, start):
    results, methods = [], start()
    for call in calls:
        if call is RESET:
            methods = start()
        elif (result := methods(call.method)(*call.args, **call.kwargs)) is not None:
            results.append(result["scores"].detach())
    return results


@pytest.mark.parametrize(("target", "options"), [("ethos-u55-128", FAST), ("cpu", {})])
def test_methods_share_a_buffer_through_a_saved_folder(target, options, tmp_path):
    calls = tracks(0)
    entries = {"remember": calls[0], "find": calls[1]}
    compiled = requant.compile(Tracker().eval(), calls, target, entries=entries, channels_last=True, **options)
    assert [output.name for output in compiled.report.outputs] == ["scores@find"] and compiled.report.sqnr > 25
    compiled.save(tmp_path)
    loaded = requant.load(tmp_path)

    def start():
        loaded.reset()
        return loaded.entries.__getitem__

    assert sqnr(replayed(tracks(1), lambda: Tracker().__getattribute__), replayed(tracks(1), start)) > 25
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (written,), (read,) = (manifest["entries"][name]["state"] for name in entries)
    assert (manifest["format_version"], read["input"], read["output"]) == (2, written["input"], None)
    assert (written["scale"], written["zero_point"]) == (read["scale"], read["zero_point"])


@pytest.mark.parametrize("options", [FAST, {"min_sqnr": 25}])
def test_a_second_shape_costs_no_accuracy_and_no_weights(options, tmp_path):
    model, small, large = cnn(), pictures(16, 8), pictures(16, 10)
    alone = requant.compile(model, small, "cpu", **options)
    both = requant.compile(model, small + large, "cpu", entries={"small": small[0], "large": large[0]}, **options)
    unseen, larger = pictures(64, 8, seed=1), pictures(16, 10, seed=1)
    least = sqnr(map(model, unseen), map(alone, unseen)) - 0.5
    assert min(sqnr(map(model, x), map(both, x)) for x in (unseen, larger)) > least
    files, weights = both.runner.files, sum(x.numel() for x in model.parameters() if x.ndim > 1)
    inline = [x for name in ("small.onnx", "large.onnx") for x in onnx.load_from_string(files[name]).graph.initializer]
    assert not [x.name for x in inline if len(x.dims) > 1 and x.raw_data]
    assert len(files["weights.data"]) < 1.05 * weights
    assert both.report.flash_bytes == sum(len(x) for name, x in files.items() if name.endswith((".onnx", ".data")))
    assert len({view.tensors[0].scale for view in both.runner.manifest.views.values()}) == 1


def test_a_shape_with_no_samples_takes_the_ranges_of_the_other_and_a_recipe_replays(tmp_path):
    model, small, large = cnn(), pictures(16, 8), pictures(4, 10)
    options = {"entries": {"small": small[0], "large": large[0] / 100}, "evaluation": small + large}
    compiled = requant.compile(model, small, "tosa", shards=2, **options, **FAST)
    assert min(output.sqnr for output in compiled.report.outputs) > 25 and len(compiled.report.outputs) == 2
    assert compiled(torch.cat(large)).shape == (4, 4, 6, 6)
    compiled.save(tmp_path)
    again = requant.compile(model, small, recipe=tmp_path / "recipe.json", **options)
    assert again.runner.files["large_1.tosa"] == compiled.runner.files["large_1.tosa"]
    with pytest.raises(requant.Error, match=r"fits no entry: for small, .*; for large, "):
        compiled(torch.zeros(1, 3, 9, 9))


def test_entries_share_the_state_that_the_caller_passes():
    class Leaky(nn.Module):
        def forward(self, x, h):
            return x + h, h / 2 + x.mean(1, keepdim=True)

    torch.manual_seed(0)
    frames = [torch.randn(1, 2 + index % 2) for index in range(32)]
    entries = {"two": (frames[0], torch.zeros(1, 1)), "three": (frames[1], torch.zeros(1, 1))}
    compiled = requant.compile(Leaky().eval(), frames, "tosa", entries=entries, state={"h": 1}, **FAST)
    assert len(compiled.report.outputs) == 4 and compiled.report.sqnr > 30


def test_a_file_compiles_for_two_sizes_of_a_free_axis(tmp_path):
    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[1, T] x) => (float[1, T] y) { y = Tanh(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    samples = [np.linspace(-2, 2, size, dtype=np.float32)[None] for size in (5, 7)]
    compiled = requant.compile(
        tmp_path / "m.onnx", samples, "tosa", entries=dict(zip("ab", samples, strict=True)), **FAST
    )
    for x in samples:
        np.testing.assert_allclose(compiled(x), np.tanh(x), atol=0.02)


@pytest.mark.parametrize("start", [None, torch.ones(1, 8, 1, 1)])
def test_what_a_method_leaves_in_a_plain_attribute_is_refused(start):
    class Plain(Tracker):
        def remember(self, template):
            self.template = self(template).mean((2, 3), keepdim=True)
            return self.template

    model, calls = Plain().eval(), tracks(0)
    del model.template
    model.template = start
    with pytest.raises(requant.Error, match=r"find reads what another has left in a plain attribute \(template\)"):
        requant.compile(model, calls, "tosa", entries={"remember": calls[0], "find": calls[1]}, **FAST)
    assert model.template is start


def test_a_counter_starts_where_the_models_does_and_a_metric_can_reset_it():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1, 1))

        def forward(self, x):
            self.count += 1
            return x + self.count

    def metric(model):
        call = model.entries["a"]
        call(x)
        model.reset()
        return -float((call(x) - x - 1).abs().max())

    model, x = Counter().eval(), torch.linspace(-1, 1, 8)[None]
    samples = [x, -x, RESET] * 4
    compiled = requant.compile(model, samples, "tosa", entries={"a": x}, metric=metric, max_drop=0.1, **FAST)
    assert model.count == 0 and (compiled(x) - x - 1).abs().max() < 0.1


@pytest.mark.parametrize(
    ("entries", "samples", "message"),
    [
        ({"a b": None}, None, "needs another name"),
        ({"a": Call("absent", 1)}, None, "Tracker has no method 'absent'"),
        ({"a": Call("eval")}, None, "The call of eval has no tensor"),
        (None, None, "The samples call methods"),
        ({"remember": tracks(0)[0]}, None, "remember returns no tensor"),
        ({"find": tracks(0)[1]}, None, "sample 0 calls remember, and the entries call find"),
        ({"find": tracks(0)[1], "a": tracks(0)[0]}, tracks(0)[1:3], "No calibration sample calls the entry a"),
        ({"find": tracks(0)[1]}, [Call("find", torch.ones(2))], "sample 0 fits no entry: for find, frame has"),
    ],
)
def test_refusals(entries, samples, message):
    with pytest.raises(requant.Error, match=message):
        requant.compile(Tracker().eval(), samples or tracks(0), "tosa", entries=entries, **FAST)
