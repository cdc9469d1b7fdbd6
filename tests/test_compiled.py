import copy
import json
from collections import namedtuple

import pytest
import torch

import requant
from tests.support.small_models import cnn, detector_with_memory, draws, linear, mlp, module, sqnr

SAMPLES = draws(16, 1, 6)
Pair = namedtuple("Pair", "scores rest")


def reloaded(compiled, folder):
    compiled.save(folder)
    return requant.load(folder)


@pytest.fixture(scope="module")
def plain():
    return requant.compile(mlp(), SAMPLES, target="tosa", precision="a8w8")


def test_nested_arguments_and_results_keep_their_structure(tmp_path):
    def forward(self, pair, spare, flag=False, *, extra):
        y = self.fc(pair[0] + pair[1]) if flag else pair[0]
        return Pair(y, {"sum": [y + extra["b"] - 2 * extra["a"]], "none": None})

    model = module(forward, fc=linear())
    calls = [
        {"extra": {"a": x[:, :4] / 2, "b": x[:, 2:]}, "pair": [x, x.flip(1) / 3], "spare": x, "flag": True}
        for x in SAMPLES
    ]
    compiled = requant.compile(model, calls, target="tosa")
    call = calls[3]
    expected = model(**call)
    swapped = {"b": call["extra"]["b"], "a": call["extra"]["a"]}
    result = compiled(call["pair"], call["spare"], True, extra=swapped)
    assert type(result) is Pair and result.rest["none"] is None
    assert sqnr([expected.scores, expected.rest["sum"]], [result.scores, result.rest["sum"]]) > 25

    scores, rest = reloaded(compiled, tmp_path)(**call)
    assert torch.equal(scores, result.scores) and torch.equal(rest["sum"][0], result.rest["sum"][0])
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert [entry["name"] is None for entry in manifest["inputs"]] == [False] * 4 + [True] * 2
    with pytest.raises(requant.Error, match="fixed to True"):
        compiled(**{**call, "flag": False})


def test_a_model_compiled_by_position_is_called_by_name(plain):
    assert torch.equal(plain(input=SAMPLES[0]), plain(SAMPLES[0].double().numpy()))


def test_the_result_has_the_models_dtype():
    compiled = requant.compile(mlp().bfloat16(), SAMPLES, target="tosa")
    assert compiled(SAMPLES[0]).dtype is torch.bfloat16


def test_the_manifest_alone_says_how_raw_integers_relate_to_real_numbers(tmp_path):
    model, images = cnn()[:3].eval(), draws(8, 1, 3, 8, 6)
    compiled = requant.compile(model, images, target="tosa", channels_last=True)
    compiled.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (x,), (y,) = manifest["inputs"], manifest["outputs"]
    assert x["shape"] == [1, 3, 8, 6] and x["permutation"] == y["permutation"] == [0, 2, 3, 1]
    codes = ((images[0] / x["scale"]).round() + x["zero_point"]).clamp(-128, 127).to(torch.int8).permute(0, 2, 3, 1)
    raw = compiled.run(codes, raw=True)
    assert raw.dtype is torch.int8
    assert torch.equal((raw.float() - y["zero_point"]).permute(0, 3, 1, 2) * y["scale"], compiled(images[0]))
    assert sqnr(model(images[0]), compiled(images[0])) > 28


@pytest.mark.parametrize("batch", [1, 3])
def test_another_batch_size_runs_as_several_samples(batch):
    rows = torch.cat(SAMPLES)
    compiled = requant.compile(mlp(), [rows], example=rows[:batch], target="tosa")
    assert torch.equal(compiled(rows[:7])[3 : 3 + batch], compiled(rows[3 : 3 + batch]))
    assert compiled(rows[:7]).shape == (7, 4)


def test_a_larger_batch_is_refused_where_the_model_mixes_its_rows():
    model = module(lambda self, x: self.fc(x + x.mean(0, keepdim=True)), fc=linear())
    compiled = requant.compile(model, SAMPLES, target="tosa")
    with pytest.raises(requant.Error, match=r"\[2, 6\]"):
        compiled(torch.cat(SAMPLES[:2]))


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # PyTorch warns as it copies its own class.
def test_buffers_carry_over_until_a_reset_and_are_saved_as_they_start(tmp_path):
    compiled = requant.compile(detector_with_memory(), SAMPLES, target="tosa")
    first, second = compiled(SAMPLES[0]), compiled(SAMPLES[0])
    model = detector_with_memory()
    assert sqnr([model(SAMPLES[0]), model(SAMPLES[0])], [first, second]) > 25
    assert not torch.equal(first, second)
    assert torch.equal(reloaded(compiled, tmp_path)(SAMPLES[0]), first)
    assert torch.equal(copy.deepcopy(compiled)(SAMPLES[1]), compiled(SAMPLES[1]))
    compiled.reset()
    assert torch.equal(compiled(SAMPLES[0]), first)
    assert [part.shape for part in compiled.run(torch.zeros(1, 6, dtype=torch.int8), raw=True)] == [(1, 4), (1, 3)]


def test_a_program_that_reads_no_input_still_runs():
    model = module(lambda self, x: self.fc.bias, fc=linear())
    compiled = requant.compile(model, SAMPLES, target="tosa", effort="fast")
    assert compiled.report.samples == len(SAMPLES) and sqnr(model.fc.bias, compiled(SAMPLES[0])) > 35


def test_ids_that_do_not_fit_the_file_are_refused():
    compiled = requant.compile(module(lambda self, ids: ids + 1), [torch.arange(4)[None]], target="tosa")
    assert compiled(torch.tensor([[5, 6, 7, 8]])).tolist() == [[6, 7, 8, 9]]
    with pytest.raises(requant.Error, match=r"4294967296.*int32"):
        compiled(torch.tensor([[0, 1, 2, 2**32]]))
    with pytest.raises(requant.Error, match=r"0\.5"):
        compiled(torch.full((1, 4), 0.5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda compiled: compiled(torch.zeros(1, 5)), r"\[1, 5\].*\[1, 6\]"),
        (lambda compiled: compiled(torch.full((1, 6), torch.nan)), "NaN"),
        (lambda compiled: compiled(), "lacks input"),
        (lambda compiled: compiled(SAMPLES[0], SAMPLES[0]), "2 arguments"),
        (lambda compiled: compiled(x=SAMPLES[0]), "'x'"),
        (lambda compiled: compiled.run(SAMPLES[0], raw=True), "floats.*int8"),
        (lambda compiled: compiled.run(torch.full((1, 6), 200), raw=True), "200"),
        (lambda compiled: compiled.run(SAMPLES[0], engine="htp"), "no engine 'htp'"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(plain, call, message):
    with pytest.raises(requant.Error, match=message):
        call(plain)
