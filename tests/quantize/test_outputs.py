import pytest
import torch

import requant
from requant import Output
from tests.support.small_models import detector_with_memory, draws, linear, mlp, module, sqnr

SAMPLES = draws(32, 1, 6)


def compiled(model, outputs, target="tosa", samples=SAMPLES, **options):
    options = {"precision": "a8w8", "effort": "fast", **options}
    return requant.compile(model, samples, target, outputs=outputs, **options)


def encodings(program):
    return [(x.dtype, x.scale, x.zero_point) for view in program.runner.manifest.views.values() for x in view.results]


@pytest.mark.parametrize(
    ("target", "pinned"),
    [
        ("tosa", ("int16", 2**-14, 0)),
        ("tosa", ("uint8", 2**-7, 130)),
        ("tosa", ("uint16", 2**-14, 32768)),
        ("ethos-u55-128", ("int16", 2**-13, -700)),
        ("cpu", ("int8", 2**-7, -3)),
    ],
)
def test_an_output_leaves_as_the_integers_that_were_asked_for(target, pinned):
    model, (dtype, scale, zero_point) = mlp(), pinned
    program = compiled(model, {0: Output(*pinned)}, target, inputs={"input": requant.Input("int8", 2**-5)})
    assert encodings(program) == [pinned]
    codes = torch.cat([program.run((x * 32).round().to(torch.int8), raw=True) for x in SAMPLES])
    assert codes.dtype == getattr(torch, dtype)
    assert sqnr(model(torch.cat(SAMPLES)), (codes.float() - zero_point) * scale) > 30
    assert "16" not in dtype or len(codes.int().unique()) > 115  # Not 8 bits that were widened afterwards.


def test_pcm_leaves_as_it_came():
    pcm = {"dtype": torch.int16, "scale": 2**-15}
    samples = [x.clamp(-3, 3) / 4 for x in SAMPLES]
    program = compiled(
        module(lambda m, x: x.flip(1)), {0: Output(**pcm)}, samples=samples, inputs={"x": requant.Input(**pcm)}
    )
    codes = torch.tensor([[-32768, -1, 0, 1, 12345, 32767]], dtype=torch.int16)
    assert torch.equal(program.run(codes, raw=True), codes.flip(1))


def test_a_dtype_alone_is_calibrated_is_not_split_and_is_kept_by_a_search_and_its_recipe(tmp_path):
    program = compiled(detector_with_memory(), {0: Output("int16")}, precision="auto", effort="normal")
    program.save(tmp_path)
    ((dtype, _, _),) = encodings(program)
    assert dtype == "int16" and program.report.sqnr > 25
    assert encodings(requant.compile(detector_with_memory(), SAMPLES, recipe=tmp_path)) == encodings(program)


def test_each_entry_and_only_that_index_is_pinned():
    model = module(lambda m, x: (y := m.layer(x), None, y * y), layer=linear())
    samples = [*draws(8, 1, 2, 6), *draws(8, 1, 3, 6)]
    program = compiled(model, {-1: Output("int16")}, samples=samples, entries={"a": samples[0], "b": samples[-1]})
    free, pinned, *second = encodings(program)
    assert (free[0], pinned[0]) == ("int8", "int16") and second == [free, pinned]


def test_a_scale_that_clips_is_named():
    with pytest.warns(requant.AccuracyWarning):
        program = compiled(linear(), {0: Output("int8", 2**-10)})
    assert any("of output do not fit its int8" in note for note in program.report.notes)


@pytest.mark.parametrize(
    ("index", "message"),
    [(1, "is state"), (2, r"not the index of a float output. Choose from: 0 \("), (3, "a constant"), (4, "not the")],
)
def test_what_cannot_be_pinned_is_refused(index, message):
    model = module(lambda m, x, h: (x + h, h * 0.5 + x, x.argmax(1), torch.ones(2)))
    with pytest.raises(requant.Error, match=message):
        compiled(model, {index: Output("int8")}, samples=[(x, x) for x in SAMPLES], state={"h": 1})


@pytest.mark.parametrize(
    "fields", [{}, {"dtype": "float32"}, {"scale": 0}, {"scale": [1, 2]}, {"scale": 1, "zero_point": 300}]
)
def test_a_bad_output_is_refused(fields):
    with pytest.raises(requant.Error, match="Output"):
        Output(**fields)
