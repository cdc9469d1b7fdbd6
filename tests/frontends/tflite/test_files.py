"""Cuts, refusals, damaged files, and the reference."""

import json
import re
import struct

import numpy as np
import pytest
import torch

import requant
from requant.errors import DataError, UnsupportedError
from requant.frontends.tflite import model
from tests.frontends.tflite.test_integer_files import lstm, network
from tests.frontends.tflite.test_operators import control, indexing, movement, stored_weights, written
from tests.support.tflite_files import File, captured, outputs_of


def detector():
    f = File()
    x = f.input((1, 6, 5), name="image:0")
    boxes = f.op("FULLY_CONNECTED", x, f.normal(4, 5), None, options="FullyConnected", keepNumDims=True)
    scores = f.op("LOGISTIC", x)
    f.graph.tensors[boxes].name, f.graph.tensors[scores].name = "head/boxes", 'the "scores"'
    found = f.op("TFLite_Detection_PostProcess", boxes, scores, f.normal(6, 4), count=4, custom=[0, 0, 1])
    f.out("FlexErf", f.op("NEG", found[0]))
    f.out("UNIQUE", found[1])
    return f


def test_a_refusal_lists_every_operator_and_the_cut_that_leaves_them_out(tmp_path):
    f = detector()
    path, samples = f.save(tmp_path), f.samples(8)
    with pytest.raises(UnsupportedError) as refusal:
        requant.compile(path, samples, "tosa")
    assert re.findall(r"^  (\w+):", str(refusal.value), re.M) == ["TFLite_Detection_PostProcess", "FlexErf", "UNIQUE"]
    names = json.loads(re.search(r"cut_at=(\[.*\])", str(refusal.value))[1])
    assert names == ["head/boxes", 'the "scores"']

    compiled = requant.compile(path, samples, "tosa", cut_at=names, effort="fast", overrides={"head/*": "a16w8"})
    assert "against the file on LiteRT" in str(compiled.report)
    torch.testing.assert_close(compiled(*samples[0])[1], samples[0][0].sigmoid(), atol=0.02, rtol=0)
    with pytest.raises(requant.Error, match="nearest names are 'head/boxes'"):
        requant.compile(path, samples, "tosa", cut_at="head/box")


def test_builtin_suppression_is_refused_with_its_cut(tmp_path):
    f = File()
    boxes, scores = f.op("EXP", f.input((6, 4))), f.op("LOGISTIC", f.input((6,)))
    f.graph.tensors[boxes].name, f.graph.tensors[scores].name = "boxes", "scores"
    f.out("NON_MAX_SUPPRESSION_V4", boxes, scores, np.int32(3), np.float32(0.5), np.float32(0.1), count=2)
    with pytest.raises(UnsupportedError, match=r'(?s)V4: it is post-processing.*cut_at=\["boxes", "scores"\]'):
        requant.compile(f.save(tmp_path), f.samples(2), "tosa")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_float_segmenter_compiles_with_calibration_data(dtype, tmp_path):
    f = File()

    def stored(*shape):
        values = f.normal(*shape, deviation=0.2)
        return values if dtype == "float32" else f.op("DEQUANTIZE", values.astype(dtype), shape=shape)

    x = f.input((1, 8, 8, 3))
    y = f.op("CONV_2D", x, stored(8, 3, 3, 3), stored(8), options="Conv2D", strideH=2, strideW=2, shape=(1, 4, 4, 8))
    y, options = f.op("HARD_SWISH", y, shape=(1, 4, 4, 8)), list(struct.pack("<3i", 1, 2, 2))
    y = f.op("Convolution2DTransposeBias", y, stored(1, 2, 2, 8), stored(1), custom=options, shape=(1, 8, 8, 1))
    f.out("LOGISTIC", y, shape=(1, 8, 8, 1))
    path, unseen = f.save(tmp_path), f.samples(4)
    compiled = requant.compile(path, f.samples(24), "tosa", effort="fast")
    assert "against the file on LiteRT" in str(compiled.report)
    expected = outputs_of(captured(path).reference(), unseen)
    torch.testing.assert_close(outputs_of(compiled, unseen), expected, atol=0.03, rtol=0)


def test_a_cut_keeps_only_the_state_that_it_needs(tmp_path):
    f = written(control)
    path, (sample,) = f.save(tmp_path), f.samples(1)
    total, other = (f.model.subgraphs[0].tensors[index].name for index in f.model.subgraphs[0].outputs[:2])
    assert not captured(path, sample, (other,)).graph.state
    cut = captured(path, sample, (total,))
    assert [state.input for state in cut.graph.state] == ["total"]
    reference = cut.reference()
    assert not torch.equal(reference(*sample), reference(*sample))


def test_a_free_axis_follows_the_sample(tmp_path):
    f = File()
    x = f.input((1, 1, 4))
    f.graph.tensors[x].shapeSignature = [1, -1, 4]
    f.out("MEAN", x, [1], options="Reducer")
    sample = torch.randn(1, 7, 4)
    torch.testing.assert_close(captured(f.save(tmp_path), (sample,)).reference()(sample), sample.mean(1))


def test_without_litert_the_report_names_the_float_interpreter(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "find_spec", lambda name: None)
    compiled = requant.compile(lstm(False, False).save(tmp_path), None, "tosa", effort="fast")
    assert "float interpreter (requant's extra `tflite` installs LiteRT)" in " ".join(str(compiled.report).split())


def test_other_files_get_one_line(tmp_path):
    content, compiled = network("int8").content(), File()
    compiled.out("ethos-u", compiled.input((1, 4), "int8", 0.1))
    for data, cause in (
        (b"", "not a TFLite file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not a TFLite file"),
        (b"\x89HDF\r\n\x1a\n" + bytes(64), "not a TFLite file"),
        (content[: len(content) // 2], "truncated"),
        (content[:-40], "truncated"),
        (compiled.content(), "Vela has already compiled"),
    ):
        (path := tmp_path / "other.tflite").write_bytes(data)
        with pytest.raises(DataError, match=cause) as refusal:
            requant.compile(path, None, "tosa")
        assert "\n" not in str(refusal.value)


SOURCES = {
    "int8": lambda: network("int8"),
    "lstm": lambda: lstm(False, True),
    **{group.__name__: lambda group=group: written(group) for group in (movement, indexing, control, stored_weights)},
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("source", SOURCES)
def test_a_mutated_file_is_read_or_refused(source, tmp_path, mutations=30):
    f, random = SOURCES[source](), np.random.default_rng(0)
    content, (sample,), path = np.frombuffer(f.content(), np.uint8), f.samples(1), tmp_path / "mutated.tflite"
    words = content.view("<i4")
    small = np.flatnonzero(np.abs(words) < 64)  # Indices, sizes, axes and options, where a change stays plausible.
    refused = 0
    for trial in range(mutations):
        mutated = content.copy()
        if trial % 3:
            mutated.view("<i4")[random.choice(small)] = random.choice([-2, -1, 0, 1, 2, 3, 7, 2**31 - 1])
        else:
            mutated[random.integers(len(content), size=4)] = random.integers(256, size=4)
        path.write_bytes(mutated)
        try:
            captured(path, sample)
        except requant.Error:
            refused += 1
    assert 0 < refused < mutations
