"""The boundary of a captured model: names, state, the reference, free axes and refusals."""

import copy
import threading
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import requant
from requant import ops
from requant.errors import DataError, Error, UnsupportedError
from requant.frontends.torch import capture, open_model, register_pointwise
from requant.ir import DType
from requant.ir.evaluate import Interpreter
from tests.support.capturing import assert_matches, check, operators
from tests.support.small_models import module


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_inputs_and_outputs_are_named_after_forward():
    def forward(self, x, pair, *rest, scale=1, mask=None, **more):
        return {"x": x * scale, "none": None, "two": (pair["a b"], rest[0] + more["größe"]), "count": 3}

    x, y, z, w = torch.randn(4, 3)
    captured = check(module(forward), x, {"a b": y}, z, scale=2, mask=None, größe=w)
    assert [leaf.name for leaf in captured.signature.inputs] == ["x", "pair_a_b", "rest_0", None, None, "gr__e"]
    assert [leaf.name for leaf in captured.signature.outputs] == ["x_1", None, "two_0", "two_1", None]
    assert [captured.signature.inputs[3].value, captured.signature.outputs[4].value] == [2, 3]
    assert captured.signature.parameters == ("x", "pair", "rest_0")


def test_named_tuples_and_plain_results():
    pair = namedtuple("Pair", "low high")
    assert list(check(module(lambda self, x: pair(x - 1, x + 1)), torch.randn(3)).graph.outputs) == ["low", "high"]
    assert list(check(module(lambda self, x: (x, x)), torch.randn(3)).graph.outputs) == ["output_0", "output_1"]
    assert list(check(nn.ReLU().eval(), torch.randn(3)).graph.outputs) == ["output"]


def test_one_tensor_passed_twice_is_two_inputs():
    x, y = torch.randn(2, 3)
    assert_matches(capture(module(lambda self, a, b: a - 2 * b), (x, x), {}), x - 2 * y, (x, y))


def test_nodes_know_their_source_and_weights_are_shared():
    def forward(self, x):
        return self.block(x) @ self.block[0].weight

    model = module(forward, block=nn.Sequential(nn.Linear(64, 64)))
    first, second = operators(check(model, torch.randn(2, 64)).graph)
    assert (first.name, first.origin, first.source.module) == ("block.0.linear", "block.0.linear", "block.0")
    assert first.source.line == f"test_capture.py:{forward.__code__.co_firstlineno + 1}"
    for node in first, second:
        assert node.inputs[1].data.ctypes.data == model.block[0].weight.data_ptr()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_become_float32(dtype):
    captured = check(nn.Linear(4, 3).to(dtype).eval(), torch.randn(2, 4, dtype=dtype), tolerance=2e-2)
    assert {node.dtype for node in captured.graph.nodes} == {DType.FLOAT}
    assert captured.signature.outputs[0].dtype == str(dtype).removeprefix("torch.")


def test_wrappers_and_assertions_vanish():
    def forward(self, x):
        torch._assert_async(x.sum() < 100)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return x.clone().tanh()

    assert [node.op.kind for node in operators(check(module(forward), torch.randn(3)).graph)] == ["tanh"]


def test_a_write_is_seen_through_an_earlier_view():
    def forward(self, x):
        y = x + 1
        row, same = y[0], torch.einsum("ij->ji", y)
        y.mul_(2)
        return row, same

    check(module(forward), torch.randn(2, 3))


def test_in_place_operators_need_no_second_trace(monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    x = torch.randn(2, 3)
    before = x.clone()
    captured = check(module(lambda self, x: self.fc(x.relu_()).flatten().add_(1), fc=nn.Linear(3, 3)), x)
    captured.reference()(x)
    assert torch.equal(x, before)


def test_a_cache_that_is_written_through_an_argument_is_warned_of():
    def forward(self, x, cache):
        cache[:1] = x
        return cache.sum(0)

    with pytest.warns(UserWarning, match="writes into its argument cache"):
        capture(module(forward).eval(), (torch.randn(1, 3), torch.zeros(4, 3)), {})


def _accumulator():
    def forward(self, x):
        self.total.add_(x)
        self.steps = self.steps + 1
        return self.total, x * self.steps

    return module(forward, total=torch.ones(3), steps=torch.tensor(0))


@pytest.mark.parametrize("exported", [False, True])
def test_mutated_buffers_are_state(exported):
    model, samples = _accumulator(), list(torch.randn(3, 3))
    given = torch.export.export(model, (samples[0],)) if exported else model
    captured = capture(given, (samples[0],), {})
    assert [(pair.input, pair.initial.tolist()) for pair in captured.graph.state] == [("total", [1] * 3), ("steps", 0)]
    for _ in range(2):
        results = list(map(captured.reference(), samples))
        streamed = Interpreter(captured.graph).stream({"x": x} for x in samples)
        for step, (result, outputs) in enumerate(zip(results, streamed, strict=True), 1):
            torch.testing.assert_close(result, (1 + sum(samples[:step]), samples[step - 1] * step))
            torch.testing.assert_close((outputs["output_0"], outputs["output_1"]), result)
    assert (model.total.tolist(), model.steps.item()) == ([1, 1, 1], 0)


@pytest.mark.parametrize("in_place", [False, True])
def test_state_in_a_plain_attribute_is_refused(in_place):
    def forward(self, x):
        if in_place:
            self.memory.add_(x)
        else:
            self.memory = self.memory + x
        return self.memory * 2

    model = module(forward)
    model.memory = torch.zeros(3)
    with pytest.raises(UnsupportedError, match="register_buffer"):
        capture(model, (torch.ones(3),), {})
    assert model.memory.tolist() == [0, 0, 0]


def test_state_that_starts_as_none_is_refused():
    def forward(self, x):
        self.memory = x + 1 if self.memory is None else self.memory + x
        return self.memory * 2

    model = module(forward)
    model.memory = None
    with pytest.raises(UnsupportedError, match="memory"):
        capture(model, (torch.ones(3),), {})
    assert model.memory is None


def test_caches_and_self_assignments_are_not_state():
    def forward(self, x):
        self.table, self.gain = self.table.to(x.device), self.gain.to(x.dtype).clone()
        self.last = self.fc(x)
        return self.last + self.table * self.gain

    with pytest.warns(FutureWarning):
        model = module(forward, fc=nn.utils.weight_norm(nn.Linear(3, 3)), gain=torch.randn(3))
    model.table = torch.randn(3)
    assert check(model, torch.ones(3)).graph.state == ()


def test_passed_state_is_validated():
    model, args = module(lambda self, x, h: (x.sum(), None, h + x)), tuple(torch.randn(2, 3))
    (pair,) = capture(model, args, {}, state={"h": 2}).graph.state
    assert (pair.input, pair.output, pair.initial) == ("h", "output_2", None)
    for state, message in ({"g": 2}, "not an input"), ({"h": 1}, "Choose from"), ({"h": 0}, "next value"):
        with pytest.raises(Error, match=message):
            capture(model, args, {}, state=state)


@pytest.mark.parametrize("form", ["module", "program", "decomposed"])
def test_training_mode_is_compiled_as_eval(form):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Dropout()), torch.randn(2, 2, 4, 4)
    model(x)
    before, expected = copy.deepcopy(model.state_dict()), copy.deepcopy(model).eval()(x)
    given = model if form == "module" else torch.export.export(model, (x,))
    given = given.run_decompositions() if form == "decomposed" else given
    text = str(given)
    with pytest.warns(UserWarning, match="training mode"):
        captured = capture(given, (x,), {})
    assert captured.graph.state == ()
    assert_matches(captured, expected, (x,))
    torch.testing.assert_close(captured.reference()(x), expected)
    torch.testing.assert_close(model.state_dict(), before)
    assert all(part.training for part in model.modules())
    assert str(given) == text


def test_a_norm_that_asks_for_its_own_statistics_in_eval_mode_gets_them():
    def forward(self, x):
        kept = self.norm.running_mean, self.norm.running_var
        return functional.batch_norm(x, *kept, training=True), functional.instance_norm(x, *kept)

    model, x = module(forward, norm=nn.BatchNorm1d(3)).eval(), torch.randn(2, 3, 5) * 3 + 1
    before, expected = copy.deepcopy(model.state_dict()), copy.deepcopy(model)(x)
    captured = capture(model, (x,), {})
    assert_matches(captured, expected, (x,))
    torch.testing.assert_close(captured.reference()(x), expected)
    torch.testing.assert_close(model.state_dict(), before)


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        model = nn.Linear(3, 3).eval()
    with torch.no_grad():
        check(model, torch.randn(3))


def test_layers_stay_whole_in_a_model_with_state():
    def forward(self, x):
        y, hidden = self.gru(x, self.hidden)
        self.hidden.copy_(hidden)
        self.cell_state = self.cell(x[:, 0], self.cell_state)
        self.recent[:, :-1] = self.recent[:, 1:].clone()
        self.recent[:, -1] = x[:, 0]
        larger = functional.interpolate(functional.pad(self.recent, (1, 1), "reflect"), scale_factor=2)
        return y, larger, self.norms(x), torch.stft(x[0].flatten(), 8, window=torch.ones(8), return_complex=True).abs()

    buffers = {"hidden": torch.randn(1, 2, 5), "cell_state": torch.randn(2, 3), "recent": torch.randn(2, 3, 6)}
    norms = nn.Sequential(nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True))
    model = module(forward, gru=nn.GRU(6, 5, batch_first=True), cell=nn.GRUCell(6, 3), norms=norms, **buffers)
    graph = check(model, torch.randn(2, 4, 6)).graph
    assert {pair.input for pair in graph.state} == set(buffers)
    assert [len(operators(graph, kind)) for kind in (ops.Resize, ops.Normalize, ops.Conv)] == [1, 1, 2]
    assert {node.shape[-1] for node in operators(graph, ops.Linear)} == {5, 3}


def test_a_model_that_cannot_be_copied():
    model = module(lambda self, x: self.fc(x), fc=nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)))
    model.lock = threading.Lock()
    check(model, torch.randn(3))


def test_a_saved_program_takes_its_arguments_in_any_form(tmp_path):
    model = module(lambda self, a, b, gain: self.fc(a).relu_() - b * gain, fc=nn.Linear(3, 3))
    a, b = torch.randn(2, 5, 3)
    rows = {0: Dim("rows", max=9)}
    shapes = {"a": rows, "b": rows, "gain": None}
    torch.export.save(
        torch.export.export(model, (a[:2],), {"gain": 2, "b": b[:2]}, dynamic_shapes=shapes), tmp_path / "m.pt2"
    )
    program = open_model(tmp_path / "m.pt2")
    kwargs = {"b": b, "a": a, "gain": 2}
    captured = capture(program, (), kwargs)
    assert_matches(captured, model(a, b, 2), (), kwargs)
    torch.testing.assert_close(captured.reference()(**kwargs), model(a, b, 2))
    for change, message in [
        ({"gain": 3}, "gain=2"),
        ({"b": b[:3]}, "shape"),
        ({"a": a.repeat(2, 1), "b": b.repeat(2, 1)}, "range"),
        ({"extra": 1}, "arguments"),
    ]:
        with pytest.raises(DataError, match=message):
            capture(program, (), kwargs | change)


def test_what_is_no_model_is_refused(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt")
    for model, message in [
        (tmp_path / "weights.pt", "torch.save is not one"),
        (tmp_path / "missing.pt2", "No such file"),
        (nn.Linear, "the class Linear"),
        ({}, "a dict"),
    ]:
        with pytest.raises(Error, match=message):
            open_model(model)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_is_named(bad):
    model = nn.Sequential(nn.Linear(2, 2)).eval()
    model[0].weight.data[0, 1] = bad
    with pytest.raises(DataError, match=r"0\.weight"):
        capture(model, (torch.ones(2),), {})


def test_an_infinite_mask_is_legal():
    mask = torch.full((3, 3), -float("inf")).triu(1)
    check(module(lambda self, x: (x + self.mask).softmax(-1), mask=mask), torch.randn(3, 3))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x if x.sum() > 0 else -x,
        lambda self, x: x[x > 0],
        lambda self, x: x.nonzero(),
        lambda self, x: x.unique(),
        lambda self, x: x[: x.argmax().item()],
    ],
)
def test_data_dependence_is_refused_with_its_line(forward):
    model = nn.Sequential(module(forward)).eval()
    with pytest.raises(UnsupportedError, match=rf"module 0 \(test_capture.py:{forward.__code__.co_firstlineno}\)"):
        requant.compile(model, [torch.randn(4)], "tosa")


@pytest.mark.parametrize("options", [{"target": "cpu"}, {"target": "ethos-u55-128", "fallback": "host"}])
def test_a_shape_that_depends_on_data_is_refused_with_the_other_operators(options):
    def forward(self, x):
        before = x.nextafter(x + 1)
        count = (before[before > 0].tanh() * 2).sum()
        return count.expand(3).hash_tensor().long(), x.nonzero()[:, 0] + 1

    with pytest.raises(UnsupportedError) as refusal:
        requant.compile(module(forward), [torch.randn(4)], **options)
    lines = [line.split(":")[0].strip() for line in str(refusal.value).splitlines() if "aten." in line]
    assert lines == ["aten.nextafter", "aten.index", "aten.hash_tensor", "aten.nonzero"]
    assert "aten.index: the shape that it gives depends on a tensor's data" in str(refusal.value)


def test_a_failed_export_names_its_place():
    with pytest.raises(Error, match=r"cannot trace the model in module 0"):
        capture(nn.Sequential(nn.Linear(3, 3)).eval(), (torch.randn(4),), {})


def test_unknown_operators_are_carried():
    def forward(self, x):
        return x.nextafter(-x) + torch.randn(3), torch.arange(3.0).sort(descending=True).values * x

    graph = capture(module(forward), (torch.randn(3),), {}).graph
    carried = [(node.op.name, node.op.reason) for node in operators(graph, ops.Opaque)]
    assert carried == [("aten.nextafter", ""), ("aten.randn", "it draws random numbers")]


def test_a_registered_operator_is_pointwise():
    @torch.library.custom_op("requant_test::bump", mutates_args=())
    def bump(x: torch.Tensor, width: float = 1.0, whole: bool = False) -> torch.Tensor:
        return x / x.sum() if whole else (-((x / width) ** 2)).exp()

    bump.register_fake(lambda x, width=1.0, whole=False: torch.empty_like(x))
    model, x = module(lambda self, x: bump(x, 2.0)), torch.randn(2, 5)
    assert operators(capture(model, (x,), {}).graph, ops.Opaque)
    register_pointwise(bump)
    assert operators(check(model, x).graph, ops.Pointwise)
    (refused,) = operators(capture(module(lambda self, x: bump(x, whole=True)), (x,), {}).graph)
    assert "depends on the others" in refused.op.reason
    for wrong in torch.sin, torch.ops.aten.add.Tensor:
        with pytest.raises(Error):
            register_pointwise(wrong)


def test_free_batch_and_sequence_axes():
    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.words(ids) + self.places.weight[:length] + self.places(torch.arange(length))
        q = x.view(batch, length, 2, 4).transpose(1, 2)
        y = functional.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).reshape(batch, -1, 8)
        y = self.norm(torch.cat([y[:, -1:], y[:, 1:]], 1)) * mask[..., None]
        return y.sum(1) / length, y[:, 0], y.flatten(0, 1), y.new_ones(batch, length).cumsum(1) * length**-0.5

    model = module(forward, words=nn.Embedding(9, 8), places=nn.Embedding(32, 8), norm=nn.LayerNorm(8))
    free = {0: Dim("batch"), 1: Dim("length", min=3, max=31)}
    samples = [(torch.randint(0, 9, shape), torch.rand(shape)) for shape in ((2, 5), (3, 11), (1, 4))]
    captured = capture(model, samples[0], {}, dynamic_shapes=(free, free))
    assert [str(node.type) for node in captured.graph.inputs.values()] == [
        "int64[ids_0, ids_1]",
        "float32[ids_0, ids_1]",
    ]
    for args in samples:
        assert_matches(captured, model(*args), args)


def test_free_image_axes():
    def forward(self, x):
        y = functional.max_pool2d(self.conv(x).relu(), 2)
        larger = functional.interpolate(y, scale_factor=2.0) + self.up(y)
        return larger, functional.adaptive_avg_pool2d(y, 1).flatten(1), functional.pad(y, (1, 1, 1, 1), "reflect")

    model = module(forward, conv=nn.Conv2d(2, 3, 3, 2, 1), up=nn.ConvTranspose2d(3, 3, 4, 2, 1))
    samples = [(torch.randn(shape),) for shape in ((2, 2, 16, 20), (3, 2, 13, 18))]
    captured = capture(model, samples[0], {}, dynamic_shapes=({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},))
    for args in samples:
        assert_matches(captured, model(*args), args)
