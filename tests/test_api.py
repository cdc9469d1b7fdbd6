import inspect
import subprocess
import sys
import warnings

import pytest
import torch

import requant
from requant.options import Options
from tests.support.small_models import cnn, contents, detector_with_memory, draws, linear, mlp, module, sqnr

SAMPLES = draws(40, 1, 6)


def test_importing_the_package_does_not_import_torch():
    script = "import sys, requant; requant.Error, requant.RESET; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_every_public_name_resolves_and_every_option_is_a_documented_parameter():
    assert all(hasattr(requant, name) for name in requant.__all__)
    parameters = inspect.signature(requant.compile).parameters
    assert set(Options.model_fields) <= set(parameters)
    assert [name for name in parameters if f" {name}: " not in requant.compile.__doc__] == []


def test_the_report_gives_the_true_accuracy_on_the_evaluation_samples():
    model, unseen = mlp(), draws(37, 1, 6, seed=2)
    compiled = requant.compile(model, SAMPLES, target="tosa", precision="a8w8", evaluation=iter(unseen))
    expected, actual = (torch.cat([call(x) for x in unseen]) for call in (model, compiled))
    report = compiled.report
    assert (report.measured_on, report.samples) == ("evaluation", 37)
    assert report.sqnr == pytest.approx(sqnr(expected, actual), abs=0.01)
    assert report.outputs[0].agreement == pytest.approx((expected.argmax(1) == actual.argmax(1)).double().mean())
    assert "37 evaluation samples" in str(report)


def test_a_list_and_a_generator_give_the_same_bytes(tmp_path):
    images = draws(40, 1, 3, 8, 8)
    for name, samples in {"list": images, "generator": (x.double().numpy() for x in images)}.items():
        compiled = requant.compile(cnn(), samples, target="ethos-u55-128", precision="a8w8")
        assert "32 calibration samples" in str(compiled.report)
        compiled.save(tmp_path / name)
    assert contents(tmp_path / "list") == contents(tmp_path / "generator")
    assert not any(b"/tmp" in data or __file__.encode() in data for data in contents(tmp_path / "list").values())


def test_a_model_that_writes_to_its_input_leaves_the_samples_alone():
    samples = [x.clone() for x in SAMPLES]
    compiled = requant.compile(module(lambda self, x: self.fc(x.mul_(2)), fc=linear()), samples, target="tosa")
    assert all(map(torch.equal, samples, SAMPLES))
    assert compiled.report.sqnr > 30


def test_an_exported_program_fixes_the_shapes(tmp_path):
    torch.export.save(torch.export.export(mlp(), (SAMPLES[0],)), tmp_path / "model.pt2")
    compiled = requant.compile(tmp_path / "model.pt2", [(torch.cat(SAMPLES), "labels")], target="tosa")
    assert compiled.report.arguments == ("input: float32[1, 6]",)
    assert sqnr(mlp()(torch.cat(SAMPLES)), compiled(torch.cat(SAMPLES))) > 30


def test_the_first_sample_fixes_an_exported_programs_free_axis():
    free = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(mlp(), (torch.zeros(5, 6),), dynamic_shapes=free)
    compiled = requant.compile(program, [x.double().numpy() for x in SAMPLES], target="tosa")
    assert compiled.report.arguments == ("input: float32[1, 6]",)


def test_free_axes_take_samples_and_calls_of_any_size(tmp_path):
    model = module(lambda self, x, y: self.fc(x + y), fc=linear())
    rows, length = torch.export.Dim("rows"), torch.export.Dim("length")
    samples = [tuple(draws(2, 2 + size % 2, size, 6, seed=size)) for size in range(3, 9)]
    free = ({0: rows, 1: length},) * 2
    requant.compile(model, samples, target="cpu", precision="a8w8", dynamic_shapes=free).save(tmp_path)
    compiled, (x, y) = requant.load(tmp_path), draws(2, 5, 11, 6)
    assert compiled.report.samples == len(samples) and sqnr(model(x, y), compiled(x, y)) > 25
    with pytest.raises(requant.Error, match=r"y has the shape \[5, 10, 6\]"):
        compiled(x, y[:, 1:])


def test_an_example_is_enough_where_no_range_is_needed():
    compiled = requant.compile(mlp(), None, example=SAMPLES[0], target="cpu", precision="dynamic")
    assert compiled.report.measured_on == "example" and sqnr(mlp()(SAMPLES[1]), compiled(SAMPLES[1])) > 25


def test_shards_give_the_uncut_result_and_add_up_in_the_report():
    images = draws(4, 1, 3, 8, 8)
    whole, cut = (requant.compile(cnn(), images, target="ethos-u55-128", shards=count) for count in (1, 3))
    assert torch.equal(whole(torch.cat(images)), cut(torch.cat(images)))
    assert len(cut.report.graphs) == 3 and cut.report.cycles == sum(graph.cycles for graph in cut.report.graphs)


def test_state_is_fed_back_on_both_sides_and_restarts_at_a_reset():
    def forward(self, x, h):
        h = (self.fc(x) + 0.9 * h).tanh()
        return self.out(h), h

    model, start = module(forward, fc=linear(), out=linear(4, 3)), torch.zeros(1, 4)
    steps = [(x, start) for x in SAMPLES[:20]]
    compiled = requant.compile(model, [*steps[:12], requant.RESET, *steps[12:]], target="tosa", state={"h": 1})

    def outputs(call):
        for sequence in steps[:12], steps[12:]:
            h = start
            for x, _ in sequence:
                y, h = call(x, h)
                yield y

    assert compiled.report.outputs[0].sqnr == pytest.approx(
        sqnr(list(outputs(model)), list(outputs(compiled))), abs=0.01
    )


def test_the_report_follows_state_for_as_long_as_it_drifts():
    model = module(lambda self, x, total: ((total := total + x).sin(), total))
    steps, start = [0.013 + x / 100 for x in draws(120, 1, 4)], torch.zeros(1, 4)
    compiled = requant.compile(model, [(x, start) for x in steps], "tosa", state={"total": 1}, effort="fast")

    def outputs(call):
        total = start
        for x in steps:
            y, total = call(x, total)
            yield y

    whole = sqnr(list(outputs(model)), list(outputs(compiled)))
    assert compiled.report.samples == 120 and compiled.report.outputs[0].sqnr == pytest.approx(whole, abs=0.01)


def test_returned_state_that_is_clamped_warns_and_is_scored_as_clamped():
    def forward(self, x, cell):
        cell = cell * self.kept + (0.1 * x + self.count)
        return cell.tanh(), cell

    model = module(forward, kept=torch.tensor([1.0] + [0.9] * 5), count=torch.tensor([50.0] + [0.0] * 5))
    steps = [(x, torch.zeros(1, 6)) for x in SAMPLES]
    with pytest.warns(requant.AccuracyWarning, match="clamped to ./-125") as caught:
        compiled = requant.compile(model, steps, "tosa", state={"cell": 1}, precision="a16w8")
    assert "far from" not in str(caught[0].message) and compiled.report.sqnr > 35
    assert compiled(SAMPLES[0], torch.tensor([[120.0] + [0.0] * 5]))[1][0, 0] == pytest.approx(125, abs=0.1)


def test_each_part_of_an_output_is_scored_alone():
    compiled = requant.compile(detector_with_memory(), SAMPLES[:16], target="tosa")
    model = detector_with_memory()
    expected, actual = (torch.cat([call(x) for x in SAMPLES[:16]]) for call in (model, compiled))
    boxes, scores = compiled.report.outputs
    assert boxes.sqnr == pytest.approx(sqnr(expected[:, :4], actual[:, :4]), abs=0.01)
    assert scores.sqnr == pytest.approx(sqnr(expected[:, 4:], actual[:, 4:]), abs=0.01)


def test_an_integer_output_is_scored_by_exact_matches():
    model = module(lambda self, x: self.fc(x).argmax(1), fc=linear())
    compiled = requant.compile(model, SAMPLES[:32], target="tosa")
    batch = torch.cat(SAMPLES[:32])
    assert compiled(batch).dtype is torch.int64
    assert compiled.report.outputs[0].exact == (model(batch) == compiled(batch)).double().mean()


def test_only_a_poor_result_warns():
    with warnings.catch_warnings():
        warnings.simplefilter("error", requant.AccuracyWarning)
        requant.compile(mlp(), SAMPLES, target="tosa", precision="a8w8")
    with pytest.warns(requant.AccuracyWarning, match=r"SQNR of .* worst layers .* calibration samples are like"):
        compiled = requant.compile(
            mlp(), SAMPLES, target="tosa", precision="a8w8", evaluation=[x * 30 for x in SAMPLES]
        )
    assert "WARNING" in str(compiled.report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": None}, "No target"),
        ({"target": "ethos-u55-127"}, "ethos-u55-128"),
        ({"calibration": None}, "no samples"),
        ({"calibration": None, "example": SAMPLES[0]}, "calibration"),
        ({"evaluation": []}, "evaluation data is empty"),
        ({"evaluation": [torch.zeros(1, 5)]}, "Evaluation sample 0"),
        ({"calibration": [SAMPLES[0], torch.full((1, 6), -torch.inf)]}, "(?i)sample 1"),
        ({"calibration": [(SAMPLES[0],) * 3]}, r"does not fit forward\(input\)"),
        ({"dynamic_shapes": ({0: torch.export.Dim("n")},)}, "static shapes"),
        ({"effort": "heroic"}, "effort"),
    ],
)
def test_refusals_name_their_cause(arguments, message):
    with pytest.raises(requant.Error, match=message):
        requant.compile(mlp(), **{"calibration": SAMPLES, "target": "tosa", **arguments})
