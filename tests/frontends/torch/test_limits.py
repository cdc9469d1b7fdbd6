"""Models that are too large, files that are damaged or hold code, and results that are no tensors."""

import zipfile
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

import requant
from requant.frontends.torch import capture, open_model
from requant.ir import limits
from tests.support.small_models import linear, module, sqnr


def endless(self, x):
    while True:
        x = self.layer(x).relu()


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (nn.Upsample(scale_factor=20000), (1, 3, 8, 8), "one tensor"),
        (nn.Upsample(scale_factor=(1, 20000), mode="bicubic"), (1, 1, 2, 1000), "matrix"),
        (nn.AdaptiveAvgPool1d(70001), (1, 1, 160000), "matrix"),
        (module(lambda self, x: x.expand(10**10, 8) + 1), (1, 8), "one tensor"),
        (module(lambda self, x: x + torch.arange(10**11).sum()), (1, 8), "one tensor"),
        (
            module(lambda self, x: functional.scaled_dot_product_attention(x, x, x, is_causal=True)),
            (1, 1, 10**6, 1),
            "one tensor",
        ),
        (nn.ReLU(), (10**6, 10**6), "An input"),
        (nn.LSTM(8, 8, batch_first=True), (1, 160000, 8), "160,000 steps"),
        (nn.GRU(8, 8, 2, bidirectional=True), (3000, 8), "12,000 steps"),
        (module(lambda self, x: sum(row for row in x)), (10**7, 1), "Loops"),
        (module(endless, layer=linear(8, 8)), (1, 8), "Loops"),
    ],
)
def test_absurd_sizes_are_refused(model, shape, message, monkeypatch):
    monkeypatch.setattr(limits, "MOST_TENSORS", 300)
    with pytest.raises(requant.Error, match=message):
        capture(model.eval(), (torch.zeros(()).expand(shape),), {})


def test_an_exported_program_has_the_same_limits():
    example = (torch.zeros(1, 3, 8, 8),)
    with pytest.raises(requant.Error, match="one tensor"):
        requant.compile(torch.export.export(nn.Upsample(scale_factor=20000), example), [example], "cpu")


def test_weights_may_pass_the_limit_for_a_tensor(monkeypatch):
    monkeypatch.setattr(limits, "MOST_ELEMENTS", 100)
    model = module(lambda self, x: x @ self.layer.weight.T, layer=linear(32, 32))
    assert capture(model, (torch.ones(1, 32),), {}).graph.outputs["output"].shape == (1, 32)


def test_an_empty_batch_is_refused():
    with pytest.raises(requant.Error, match="no elements"):
        requant.compile(linear(), [torch.zeros(0, 6)] * 4, "cpu")


def test_numbers_among_the_results_become_tensors():
    model = module(lambda self, x: (x.sum().item() * 2, x.argmax().item(), (x.sum() > -99).item(), x[0].tolist(), "a"))
    data = [torch.arange(6.0).reshape(2, 3).roll(shift) for shift in range(6)]
    total, place, flag, row, text = requant.compile(model, data, "cpu", effort="fast")(data[2])
    assert (round(float(total)), int(place), bool(flag), text) == (30, 1, True, "a")
    assert sqnr(data[2][0], torch.stack(row)) > 40


def test_a_file_that_fails_its_checksum_is_refused(tmp_path):
    model, path = linear(), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (torch.ones(1, 6),)), path)
    assert torch.equal(open_model(path).state_dict["weight"], model.weight)
    weights = model.weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(requant.Error, match="checksum"):
        open_model(path)


@dataclass
class Touches:
    path: object

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_in_a_file_is_not_run(tmp_path):
    program = torch.export.export(linear(), (torch.ones(1, 6),))
    program._example_inputs = (Touches(tmp_path / "ran"),), {}
    torch.export.save(program, tmp_path / "model.pt2")
    with pytest.raises(requant.Error, match="pickled objects"):
        open_model(tmp_path / "model.pt2")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("member", ["data/constants/opaque_obj_0", "data/aotinductor/model/model.so"])
def test_members_that_pytorch_would_load_freely_are_refused(member, tmp_path):
    torch.export.save(torch.export.export(linear(), (torch.ones(1, 6),)), tmp_path / "model.pt2")
    with zipfile.ZipFile(tmp_path / "model.pt2", "a") as archive:
        archive.writestr(f"model/{member}", b"")
    with pytest.raises(requant.Error, match="compiled code"):
        open_model(tmp_path / "model.pt2")


def test_a_file_with_packed_weights_loads(tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(linear(32, 4)).eval(), torch.ones(1, 32)
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    assert torch.equal(open_model(tmp_path / "model.pt2").module()(x), model(x))


@pytest.mark.parametrize(
    ("model", "shape"), [(nn.Upsample(scale_factor=3000), (1, 8, 4, 4)), (nn.ReLU(), (10**6, 10**6))]
)
def test_the_limits_come_before_any_run_on_real_tensors(model, shape):
    def refuse_real(_, args):
        if type(args[0]) is torch.Tensor:
            pytest.fail("The model ran.")

    model.register_forward_pre_hook(refuse_real)
    with pytest.raises(requant.Error, match="one tensor"):
        requant.compile(model.eval(), [torch.zeros(()).expand(shape)], "cpu")


def test_a_list_of_results_for_each_row_takes_only_its_own_batch():
    model = module(lambda self, x: list(self.layer(x).split(1)), layer=linear())
    data = [torch.linspace(-1, 1, 6).roll(shift)[None] for shift in range(6)]
    compiled = requant.compile(model, data, "cpu", effort="fast")
    assert sqnr(model(data[0])[0].detach(), compiled(data[0])[0]) > 30
    with pytest.raises(requant.Error, match="cannot run"):
        compiled(torch.ones(2, 6))


@pytest.mark.parametrize("fused", [False, True])
def test_a_product_past_32_bits_is_refused_on_tosa(fused, monkeypatch):
    monkeypatch.setattr("requant.targets.tosa.simulate.simulator._should_compile", lambda elements: fused)
    data = [(torch.arange(3) + shift, torch.arange(3)) for shift in range(4)]
    compiled = requant.compile(module(lambda self, a, b: a * b + 1), data, "tosa", effort="fast")
    large = torch.full((3,), 100_000)
    assert compiled(large, -large // 5).tolist() == [-1_999_999_999] * 3
    with pytest.raises(requant.Error, match="32 bits"):
        compiled(large, large)
