import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import requant
from requant import pipeline
from requant.runtime.integer_model import IntegerModel
from requant.search import decision, search
from requant.targets.registry import find_target
from tests.support.small_models import draws, module, seeded, sqnr

U55 = "ethos-u55-128"
SAMPLES, UNSEEN = draws(32, 8, 16), draws(32, 8, 16, seed=2)


def fragile():
    """The tensor after `first` rides on a large offset, which `second` takes off: 8 bits leave little of it."""
    parts = seeded(lambda: nn.ModuleDict({name: nn.Linear(16, 16) for name in ("front", "first", "second", "back")}))

    def forward(self, x):
        return self.back(self.second(self.norm(self.first(self.front(x).relu()))).relu())

    with torch.no_grad():
        parts["first"].bias += 20
    return module(forward, norm=nn.LayerNorm(16), **parts)


def bulky():
    """It waits for its weights, so narrower ones are faster."""
    return seeded(
        lambda: nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))
    )


def on_unseen(model, compiled, samples=UNSEEN):
    with torch.no_grad():
        return sqnr(torch.stack([model(x) for x in samples]), torch.stack([compiled(x) for x in samples]))


def saved(compiled, folder):
    compiled.save(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def recipe_of(compiled):
    return json.loads(compiled._runner.files["recipe.json"])


@pytest.mark.parametrize("target", ["tosa", "htp-v73"])
def test_auto_widens_only_what_needs_it(target):
    model = fragile()
    with pytest.warns(requant.AccuracyWarning):
        requant.compile(model, SAMPLES, target, effort="fast")
    compiled = requant.compile(model, SAMPLES, target)
    report = compiled.report
    assert on_unseen(model, compiled) > 25 and (report.measured_on, report.samples) == ("held-out", 8)
    bits = {layer.module: layer.activation_bits for layer in report.layers if layer.kind == "Linear"}
    assert (bits["first"], bits["back"]) == (16, 8)
    assert {layer.weight_bits for layer in report.layers} == {None, 8}
    assert len(report.search) > 2 and report.search[-1].sqnr == report.sqnr


def test_on_a_cpu_the_wide_choice_is_float():
    model = fragile()
    compiled = requant.compile(model, SAMPLES, "cpu", min_sqnr=42)
    assert on_unseen(model, compiled) > 41
    assert set(recipe_of(compiled)["precisions"].values()) == {"a8w8", "float"}


@pytest.mark.parametrize("target", ["tosa", "cpu"])
@pytest.mark.parametrize("forward", [lambda self, x: x.flip(1), lambda self, x: (x - x.mean()).T])
def test_inputs_and_outputs_widen_too(forward, target):
    assert requant.compile(module(forward), SAMPLES, target, min_sqnr=60).report.sqnr > 60


def test_edges_that_must_be_integers_stay_so():
    compiled = requant.compile(fragile(), SAMPLES, "cpu", min_sqnr=30, quantized_io=True)
    manifest = compiled._runner.manifest
    assert [port.dtype for port in (*manifest.inputs, *manifest.outputs)] == ["uint8", "uint8"]


def test_a_model_that_is_good_at_8_bits_is_built_once(monkeypatch):
    builds, build = [], pipeline.build
    for caller in (pipeline, search):
        monkeypatch.setattr(caller, "build", lambda *given, **named: builds.append(given) or build(*given, **named))
    assert recipe_of(requant.compile(bulky(), SAMPLES, U55))["precisions"] == {"*": "a8w8"}
    assert len(builds) == 1


def test_a_loose_budget_buys_cycles_and_max_flash_is_obeyed():
    model, rows, unseen = bulky(), draws(64, 1, 16), draws(64, 1, 16, seed=2)
    plain = requant.compile(model, rows, U55, effort="fast").report
    loose = requant.compile(model, rows, U55, min_sqnr=24)
    assert loose.report.cycles < 0.85 * plain.cycles and on_unseen(model, loose, unseen) > 23

    limit = int(0.85 * plain.flash_bytes)
    assert 0.8 * limit < requant.compile(model, rows, U55, max_flash=limit).report.flash_bytes <= limit
    with pytest.raises(requant.Error, match=r"needs [\d,]+ bytes of flash, and max_flash allows 2,000.*module 2"):
        requant.compile(model, rows, U55, max_flash=2000, effort="fast")


def test_max_sram_keeps_large_tensors_narrow():
    model = seeded(lambda: nn.Sequential(nn.Conv2d(4, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.Tanh()))
    images = draws(8, 1, 4, 24, 24)
    limit = requant.compile(model, images, U55, effort="fast", channels_last=True, max_sram=10**6).report.sram_bytes
    with pytest.raises(requant.Error, match=r"budget cannot be met.*max_sram"):
        requant.compile(model, images, U55, channels_last=True, min_sqnr=70, max_sram=limit)


@pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")
def test_a_layer_forced_to_4_bits_is_priced_like_any_other():
    report = requant.compile(fragile(), SAMPLES, U55, overrides={"back": "a8w4"}).report
    assert [layer.weight_bits for layer in report.layers if layer.weight_bits] == [8, 8, 8, 4]
    assert report.sqnr > 18


def test_overrides_stand_and_a_missed_budget_names_them():
    with pytest.raises(
        requant.Error, match=r"best program found reaches \d+\.\d+ dB on 8 held-out samples.*limit it are first \("
    ):
        requant.compile(fragile(), SAMPLES, "tosa", min_sqnr=30, overrides={"norm": "a8w8"})


def test_without_a_budget_a_shortfall_is_a_warning():
    with pytest.warns(requant.AccuracyWarning, match="under 25"):
        requant.compile(fragile(), SAMPLES, "tosa", overrides={"norm": "a8w8"})


@pytest.mark.parametrize("fixed", [{"precision": "a8w8"}, {"effort": "fast"}])
def test_a_budget_is_checked_where_nothing_searches(fixed):
    with pytest.raises(requant.Error, match=r'The program reaches .* min_sqnr is 30.*precision="auto"'):
        requant.compile(fragile(), SAMPLES, "tosa", min_sqnr=30, **fixed)
    assert requant.compile(fragile(), SAMPLES, "tosa", min_sqnr=3, **fixed).report.warning is None


def test_the_search_goes_by_the_evaluation_data():
    report = requant.compile(fragile(), SAMPLES, "tosa", min_sqnr=30, evaluation=iter(UNSEEN)).report
    assert (report.measured_on, report.samples) == ("evaluation", 32) and report.sqnr >= 30


def test_a_metric_is_met_by_the_real_program():
    model, batch = fragile(), torch.cat(UNSEEN)
    expected = model(batch).detach()

    def metric(run):
        return -(run(batch) - expected).abs().mean()

    compiled = requant.compile(model, SAMPLES, "tosa", metric=metric, max_drop=0.005)
    assert -0.005 <= metric(compiled) == pytest.approx(compiled.report.metric.program)
    assert "a8w8" in recipe_of(compiled)["precisions"].values()
    with pytest.raises(requant.Error, match=r"lowers the metric by 0\.0.*max_drop is 0"):
        requant.compile(model, SAMPLES, "tosa", metric=metric, max_drop=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": lambda run: 1 / 0, "max_drop": 1}, "metric raised ZeroDivisionError on the float model"),
        ({"metric": lambda run: float("nan"), "max_drop": 1}, "metric returned NaN"),
        ({"metric": lambda run: run(SAMPLES[0]), "max_drop": 1}, "metric returned a Tensor"),
        ({"metric": lambda run: 1}, "metric needs max_drop"),
        ({"max_drop": 1}, "max_drop needs metric"),
        ({"metric": lambda run: 1, "max_drop": -1}, "max_drop=-1"),
        ({"min_sqnr": float("nan")}, "min_sqnr=nan"),
        ({"effort": "hard"}, "effort='hard'"),
        ({"max_flash": 1000}, "no use for max_flash"),
        ({"recipe": "missing.json"}, "missing.json cannot be read"),
        ({"recipe": {"options": {"effort": "fast"}, "techniques": ["GPTQ"]}}, "technique 'GPTQ'. Use one of"),
        ({"recipe": {"options": {}, "precision": {}}}, "precision: Extra inputs"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(requant.Error, match=message):
        requant.compile(bulky(), SAMPLES, "tosa", **options)


def test_a_bad_sample_keeps_its_number_though_some_are_held_out():
    for index in (3, 9):
        samples = [x - torch.inf if at == index else x for at, x in enumerate(SAMPLES)]
        with pytest.raises(requant.Error, match=f"sample {index} holds infinity"):
            requant.compile(bulky(), samples, "tosa")


def test_ctrl_c_is_not_swallowed():
    def metric(run):
        if isinstance(run, IntegerModel):
            raise KeyboardInterrupt
        return 1.0

    with pytest.raises(KeyboardInterrupt):
        requant.compile(bulky(), SAMPLES, "tosa", metric=metric, max_drop=1)


def test_the_search_is_deterministic_and_works_without_gradients(tmp_path):
    first = requant.compile(fragile(), SAMPLES, "tosa", min_sqnr=30)
    with torch.inference_mode():
        second = requant.compile(fragile(), SAMPLES, "tosa", min_sqnr=30)
    assert saved(first, tmp_path / "a") == saved(second, tmp_path / "b")


@pytest.mark.parametrize("options", [{"min_sqnr": 30}, {"precision": "a16w8"}])
def test_a_recipe_gives_the_same_program_with_no_search(options, tmp_path, monkeypatch):
    first = saved(requant.compile(fragile(), SAMPLES, "tosa", **options), tmp_path / "a")
    monkeypatch.delattr(pipeline, "cheapest")
    monkeypatch.delattr(decision, "Evaluator")
    again = saved(requant.compile(fragile(), SAMPLES, recipe=tmp_path / "a" / "recipe.json"), tmp_path / "b")
    assert (again["model.tosa"], again["recipe.json"]) == (first["model.tosa"], first["recipe.json"])


def test_a_recipe_equalizes_channels_as_the_search_did(tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Linear(16, 16), nn.TransformerEncoderLayer(16, 2, 32), nn.Linear(16, 4)))
    model[1].norm1.weight.data[3] = 40
    model[1].linear1.weight.data[:, 3] /= 40
    first = requant.compile(model, SAMPLES, "tosa", min_sqnr=32)
    assert "balanced_wide" in recipe_of(first)
    again = requant.compile(model, SAMPLES, recipe=recipe_of(first))
    assert saved(first, tmp_path / "a")["model.tosa"] == saved(again, tmp_path / "b")["model.tosa"]


def test_a_recipe_takes_edits_and_other_weights_but_no_other_architecture(tmp_path):
    recipe = recipe_of(requant.compile(fragile(), SAMPLES, "tosa"))
    recipe["precisions"]["back"] = "a16w6"
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(recipe), "utf-8-sig")
    retrained = fragile()
    retrained.front.weight.data *= -1.5
    compiled = requant.compile(retrained, SAMPLES, recipe=path)
    assert recipe_of(compiled)["precisions"] == recipe["precisions"] and on_unseen(retrained, compiled) > 22
    assert [layer.weight_bits for layer in compiled.report.layers if layer.weight_bits][-1] == 6

    with pytest.raises(requant.Error, match="recipe is for another architecture"):
        requant.compile(bulky(), SAMPLES, recipe=path)
    with pytest.raises(requant.Error, match=r"module 'bakc'.*nearest paths are 'back'"):
        requant.compile(retrained, SAMPLES, recipe=recipe | {"precisions": {"bakc": "a16w8"}})
    with pytest.raises(requant.Error, match="a16w16, which tosa lacks"):
        requant.compile(retrained, SAMPLES, recipe=recipe | {"precisions": {"back": "a16w16"}})


def test_a_recipe_entry_that_would_do_nothing_is_named():
    recipe = recipe_of(requant.compile(bulky(), SAMPLES, "tosa"))
    edited = recipe | {"precisions": {"*": "a8w8", "2:Linear#7": "a16w8"}}
    assert "'2:Linear#7' names no layer" in str(requant.compile(bulky(), SAMPLES, recipe=edited).report)
    assert "leaves out the recipe's" in str(requant.compile(bulky(), SAMPLES, recipe=recipe, effort="fast").report)
    with pytest.raises(requant.Error, match='need "precision": "auto"'):
        requant.compile(bulky(), SAMPLES, recipe=recipe | {"options": {"target": "tosa", "precision": "a8w8"}})
    with pytest.raises(requant.Error, match="names the module 'zzz'"):
        requant.compile(bulky(), SAMPLES, recipe=recipe | {"balanced_wide": ["zzz"]})


def test_a_replay_asks_for_dynamic_shapes_again():
    free = {"dynamic_shapes": ({0: torch.export.Dim("batch")},)}
    recipe = recipe_of(requant.compile(bulky(), SAMPLES, "cpu", effort="fast", **free))
    with pytest.raises(requant.Error, match="made with dynamic_shapes"):
        requant.compile(bulky(), SAMPLES, recipe=recipe)
    assert requant.compile(bulky(), SAMPLES, recipe=recipe, **free)(torch.zeros(3, 16)).shape == (3, 8)


@pytest.mark.parametrize("count", [1, 5])
def test_too_few_samples_keep_8_bit_weights_and_leave_a_budget_in_doubt(count):
    with pytest.warns(requant.AccuracyWarning, match="says little about other inputs"):
        report = requant.compile(bulky(), SAMPLES[:count], "htp-v73", min_sqnr=5).report
    assert {layer.weight_bits for layer in report.layers} == {None, 8}


def test_a_large_evaluation_needs_no_margin():
    model, evaluation = fragile(), [x * (1 + 3 * (at % 16 == 0)) for at, x in enumerate(draws(96, 1, 16, seed=3))]
    rows = draws(32, 1, 16)
    loose = requant.compile(model, rows, "tosa", min_sqnr=-20, evaluation=evaluation)
    tight = requant.compile(model, rows, "tosa", min_sqnr=loose.report.sqnr - 0.3, evaluation=evaluation)
    assert recipe_of(loose)["precisions"] == recipe_of(tight)["precisions"] == {"*": "a8w8"}


def test_a_layer_that_is_called_again_keeps_one_copy_of_its_weights():
    parts = seeded(lambda: {"again": nn.Linear(128, 128), "last": nn.Linear(128, 8)})
    parts["again"].weight.data[:64] /= 8  # Worth equalizing.
    model = module(lambda self, x: self.last(self.again(self.again(self.again(x).relu()).relu()).relu()), **parts)
    rows = draws(32, 1, 128)
    limit = int(1.05 * requant.compile(model, rows, U55, precision="a16w8", effort="fast").report.flash_bytes)
    assert requant.compile(model, rows, U55, precision="a8w8").report.flash_bytes <= limit
    report = requant.compile(model, rows, U55, min_sqnr=40, max_flash=limit).report
    assert len({layer.weight_bits for layer in report.layers if layer.module == "again"} - {None}) == 1


def test_a_budget_is_sought_without_equalization_before_it_is_refused(monkeypatch):
    def harmful(candidate, *_, **__):
        statistics = {name: replace(x, highs=tuple(y / 4 for y in x.highs)) for name, x in candidate.statistics.items()}
        return replace(candidate, statistics=statistics, applied=("equalize",))

    monkeypatch.setattr(search, "equalize_ranges", harmful)
    report = requant.compile(bulky(), SAMPLES, "tosa", min_sqnr=40).report
    assert report.sqnr >= 40 and "equalize" not in report.techniques


def test_thorough_meets_a_budget_in_no_more_cycles():
    model, rows, unseen = bulky(), draws(64, 1, 16), draws(64, 1, 16, seed=2)
    normal, thorough = (requant.compile(model, rows, U55, min_sqnr=28, effort=x) for x in ("normal", "thorough"))
    assert thorough.report.cycles <= 1.02 * normal.report.cycles and on_unseen(model, thorough, unseen) > 27


def test_a_recipes_budget_binds():
    recipe = recipe_of(requant.compile(bulky(), SAMPLES, "tosa", min_sqnr=30))
    with pytest.raises(requant.Error, match=r"budget cannot be met.*min_sqnr is 30"):
        requant.compile(bulky(), SAMPLES, recipe=recipe, evaluation=[x * 30 for x in UNSEEN])
    recipe["options"]["max_drop"] = 0.5
    with pytest.raises(requant.Error, match=r"max_drop=0\.5, which needs its metric"):
        requant.compile(bulky(), SAMPLES, recipe=recipe)
    with pytest.raises(requant.Error, match=r"lowers the metric by 1, and max_drop is 0\.5"):
        requant.compile(bulky(), SAMPLES, recipe=recipe, metric=lambda run: not isinstance(run, IntegerModel))


@pytest.mark.parametrize(
    "passed", [{"channels_last": False}, {"quantized_io": False}, {"precision": "auto"}, {"overrides": {}}]
)
def test_an_argument_wins_over_the_recipe_even_with_its_default_value(passed):
    model, images = seeded(lambda: nn.Conv2d(2, 2, 1)), draws(8, 1, 2, 4, 4)
    stored = {"target": "cpu", "precision": "a8w8", "effort": "fast", "channels_last": True, "quantized_io": True}
    stored["overrides"] = {"*": "a8w8"}
    again = recipe_of(requant.compile(model, images, recipe={"options": stored}, **passed))["options"]
    assert again == {name: value for name, value in (stored | passed).items() if value}


@pytest.mark.parametrize(
    ("stored", "passed"), [({"precision": "a8w8"}, {"precision": "auto"}), ({"effort": "fast"}, {"effort": "normal"})]
)
def test_a_search_runs_where_the_recipe_had_none(stored, passed):
    compiled = requant.compile(fragile(), SAMPLES, recipe={"options": {"target": "tosa", **stored}}, **passed)
    assert on_unseen(fragile(), compiled) > 25


def test_the_search_chooses_no_weights_that_the_target_objects_to(monkeypatch):
    kind = type(find_target(U55))
    usual = kind.why_unsupported

    def why_unsupported(self, node, precision):
        return "too narrow" if node.source.module == "2" and precision.weights < 8 else usual(self, node, precision)

    monkeypatch.setattr(kind, "why_unsupported", why_unsupported)
    report = requant.compile(bulky(), SAMPLES, U55, min_sqnr=5).report
    assert {layer.module: layer.weight_bits for layer in report.layers if layer.weight_bits} == {"0": 4, "2": 8, "4": 4}
