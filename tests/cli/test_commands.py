import inspect
import json
import shlex
import subprocess
import sys
from contextlib import chdir

import numpy as np
import pytest
import safetensors.numpy
import torch
from click.testing import CliRunner
from PIL import Image

import requant
from requant.cli import main, options, run
from requant.cli.job import open_job

CODE = """
import torch
from torch import nn

def cnn():
    print("chatter")
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(96, 3))

class Leaky(nn.Module):
    def forward(self, x, h):
        return x * 2, h * 0.5 + x

class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("h", torch.zeros(1, 2))

    def forward(self, x):
        self.h.copy_(self.h * 0.5 + x)
        return self.h * 2

class Masked(nn.Module):
    def forward(self, x, mask=None):
        return x * 2 if mask is None else x * mask

class Named(nn.Module):
    def forward(self, größe, X):
        return größe - X * 2
"""
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 6, 8), dtype=np.uint8)
X = PIXELS / np.float32(255)
CHIP = "--target ethos-u55-128 --precision a8w8"


def command(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in line else result


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    with chdir(folder):
        (folder / "user_nets.py").write_text(CODE, "utf-8")
        np.save("x.npy", X)
        command(f"compile user_nets.py:cnn --calibration x.npy {CHIP} --channels-last -o out --json")
    return folder


@pytest.fixture(autouse=True)
def inside(project, monkeypatch):
    monkeypatch.chdir(project)


@pytest.fixture(scope="module")
def expected(project):
    program = requant.load(project / "out")
    return torch.cat([program(torch.tensor(x[None])) for x in X]).numpy()


def test_help_imports_nothing_heavy():
    code = "import sys, requant.cli; print([m for m in ('torch', 'numpy', 'pydantic') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_every_argument_of_compile_has_a_flag():
    flags = {parameter.name for parameter in main.commands["compile"].params}
    assert set(inspect.signature(requant.compile).parameters) - flags <= {"dynamic_shapes", "metric"}


def test_the_command_compiles_what_the_call_does(project):
    model = sys.modules["user_nets"].cnn().eval()
    requant.compile(model, list(torch.tensor(X).split(1)), "ethos-u55-128", precision="a8w8", channels_last=True).save(
        "called"
    )
    torch.export.save(torch.export.export(model, (torch.tensor(X[:1]),)), "cnn.pt2")
    command(f"compile --channels-last cnn.pt2 --calibration x.npy {CHIP} --format c -o exported")
    assert (project / "exported" / "model.h").is_file()
    results = [requant.load(folder)(torch.tensor(X)) for folder in ("out", "called", "exported")]
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    assert command("eval out x.npy --model cnn.pt2 --json")["sqnr"] == command("report out --json")["sqnr"]


@pytest.mark.parametrize("suffix", run.WRITERS)
def test_run_writes_the_programs_outputs(expected, suffix):
    (output,) = command(f"run out x.npy -o y{suffix} --json")["outputs"]
    written = {".pt": torch.load, ".safetensors": safetensors.numpy.load_file}.get(suffix, np.load)(f"y{suffix}")
    np.testing.assert_array_equal(written if suffix == ".npy" else written[output["name"]], expected)


def test_a_failed_write_leaves_the_old_result(project, monkeypatch):
    def full(file, outputs):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setitem(run.WRITERS, ".npz", full)
    (project / "kept.npz").write_text("old")
    assert "No space left" in command("run out x.npy -o kept.npz", 2).stderr
    assert (project / "kept.npz").read_text() == "old" and not list(project.glob(".requant-*"))


def test_eval_scores_labels_and_class_folders(project, expected):
    labels = expected.argmax(1)
    labels[:3] = (labels[:3] + 1) % 3
    np.save("labels.npy", labels)
    for index, (pixels, label) in enumerate(zip(PIXELS, labels, strict=True)):
        (folder := project / "photos" / "cba"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.transpose(1, 2, 0)).save(folder / f"{index}.png")
    assert command("eval out x.npy --labels labels.npy --json")["accuracy"] == 0.75
    assert command("eval out photos --classes c,b,a --mean 0 0 0 --json")["accuracy"] == 0.75
    assert "in float" in command("eval out photos --classes c,b,a --model user_nets.py:cnn").stdout


def test_run_prepares_pictures_as_compile_did(project):
    (project / "large").mkdir()
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels.transpose(1, 2, 0)).resize((20, 20)).save(project / "large" / f"{index}.jpg")
    flags = "--resize 6x8 --mean 0.5 --std 0.2,0.3,0.4"
    command(f"compile user_nets.py:cnn --calibration large {flags} --target ethos-u55-128 --max-sram 64K -o scaled")
    command(f"run scaled large {flags} -o told.npy")
    assert "--std" in command("run scaled large -o untold.npy").stderr
    np.testing.assert_array_equal(np.load("untold.npy"), np.load("told.npy"))


def test_state_that_the_data_leaves_out_is_fed_back():
    np.save("ones.npy", np.ones((4, 2)))
    np.savez("example.npz", x=np.ones((1, 2)), h=np.zeros((1, 2)))
    command(
        "compile user_nets.py:Leaky --calibration ones.npy --example example.npz --state h=1 --target tosa -o leaky"
    )
    command("run leaky ones.npy -o steps.npz")
    _, state = np.load("steps.npz").values()
    np.testing.assert_allclose(state[:, 0], [1, 1.5, 1.75, 1.875], atol=0.03)
    assert command("eval leaky ones.npy --model user_nets.py:Leaky --json")["sqnr"] > 30


def test_compare_takes_a_boards_dump_in_any_form_and_finds_a_difference(project):
    command("run out out/example.safetensors --raw -o board.npy")
    integers = np.load("board.npy")
    integers.tofile("board.bin")
    (project / "board.txt").write_text(
        "{" + ", ".join(f"0x{code & 255:02x}" for code in integers[0].tolist()) + "}\r\n"
    )
    (project / "board.log").write_text((project / "board.txt").read_text(), "utf-16")
    for file in ("board.npy", "board.bin", "board.txt", "board.log", "board.log --encoding utf-16"):
        assert command(f"compare out --device-output {file} --json")["match"]

    integers[0, 2] ^= 1
    integers.tofile("board.bin")
    (output,) = command("compare out --device-output board.bin --json", 1)["outputs"]
    assert (output["different"], output["first"]["index"]) == (1, [0, 2])
    command("compare out --device-output board.bin --tolerance 1")
    integers[:, :2].tofile("board.bin")
    assert "2 bytes, not the 3" in command("compare out --device-output board.bin", 2).stderr


def test_inspect_report_and_targets_describe():
    assert command("inspect out --json")["inputs"][0]["permutation"] == [0, 2, 3, 1]
    assert "CONV2D" in command("inspect out").stdout
    assert command("report out").stdout.strip() == str(requant.load("out").report).strip()
    assert "memory_mode=Shared_Sram" in command("targets").stdout
    assert "tosa" in [target["name"] for target in command("targets --json")["targets"]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile user_nets.py:cnn --calibration x.npy --target ethos-u55-127 -o no", "ethos-u55-128"),
        ("compile user_nets.py:cnn --calibration absent.npy --target tosa -o no", "absent.npy does not exist"),
        ("compile user_nets.py:cnn --calibration x.npy --target tosa --resize 8 -o no", "--resize does not apply"),
        ("compile user_nets.py:cnn --calibration x.npy --target tosa --layout nhwc -o no", "does not run on x.npy"),
        ("compile user_nets.py:cnn --calibration x.npy --target tosa --max-sram lots -o no", "not a size"),
        ("compile user_nets.py:cnn --calibration x.npy --target tosa --format c -o no", "for Ethos-U"),
        ("compile user_nets.py:cnn --calibration x.npy --target tosa -o .", "no manifest that requant can read"),
        ("compile user_nets.py:cnn --calibration x.npy -o no", "Give --target"),
        ("compile absent.py:cnn --calibration x.npy --target tosa -o x.npy/no", "x.npy is a file"),
        ("compile user_nets.py:cnn --calibration x.npy --target tosa -o no --debug no/passes", "--debug would write"),
        ("compile user_nets.py:cnn --calibration x.npy --target tosa --state h=last -o no", "not a whole number"),
        (f"compile user_nets.py:cnn --calibration x.npy {CHIP} --name kws -o no", "Add --format c"),
        (f"compile absent.py:cnn --calibration x.npy {CHIP} --format pte --inputs x:uint16 -o no", "no uint16"),
        (f"compile absent.py:cnn --calibration x.npy {CHIP} --format c --name 'k s' -o no", "'k s'"),
        (f"compile user_nets.py:cnn --calibration x.npy {CHIP} --tap 1 --no-tap -o no", "contradict"),
        ("inspect out/model.tosa", "it is a file"),
        ("run out x.npy -o x.npy", "would replace the data"),
        ("run out x.npy -o no.csv", "must end in"),
        ("eval out x.npy", "no labels"),
        ("inspect .", "not a saved program"),
    ],
)
def test_a_refusal_exits_with_2_and_writes_nothing(project, line, message):
    result = command(line, 2)
    assert message in result.stderr and not result.stdout and not list(project.glob("no*"))


def test_raw_inputs_host_parts_and_taps_have_flags():
    flags = "--inputs 'input:uint8,mean=0,0,0 std=255' --tap 1 --overrides 4=float --fallback host --effort fast"
    command(f"compile user_nets.py:cnn --calibration x.npy --target tosa -o edges {flags}")
    manifest = command("inspect edges --json")
    assert [manifest["inputs"][0][key] for key in ("dtype", "std")] == ["uint8", [255, 255, 255]]
    assert [graph["device"] for graph in manifest["graphs"]] == ["npu", "host"]
    assert [tap["module"] for tap in manifest["taps"]] == ["1"]
    example = safetensors.numpy.load_file("edges/example.safetensors")["input"]
    assert (example.dtype, example.shape) == (np.uint8, PIXELS[:1].shape) and np.ptp(example) > 128
    assert "takes raw values" in command("inspect edges").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input", "is not like"),
        ("input:sigma=3", "'sigma'"),
        ("input:mean=red", "not numbers"),
        ("input:std=0", "above 0"),
        ("input:float32", "not float32"),
    ],
)
def test_a_bad_inputs_flag_is_refused(text, message):
    line = f"compile user_nets.py:cnn --calibration x.npy --target tosa -o never --inputs {text}"
    assert message in command(line, 2).stderr


def test_a_recipe_gives_the_target_and_hidden_files_do_not_block_a_folder(project):
    (project / "again").mkdir()
    (project / "again" / ".gitkeep").touch()
    command("compile user_nets.py:cnn --calibration x.npy --recipe out/recipe.json --format C -o again")
    assert (project / "again" / "model.tosa").read_bytes() == (project / "out" / "model.tosa").read_bytes()
    assert (project / "again" / ".gitkeep").exists()


def test_a_cameras_program_takes_pictures_raw_and_warns_of_pixels_in_the_models_place(project):
    (project / "camera").mkdir()
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels.transpose(1, 2, 0)).save(project / "camera" / f"{index}.png")
    flags = "--mean 0.5 --std 0.25 --inputs input:mean=1.275E2,std=63.75 --channels-last --target tosa --effort fast"
    command(f"compile user_nets.py:cnn --calibration camera {flags} -o sensor")
    command("run sensor camera --raw -o codes.npy")
    np.testing.assert_array_equal(
        np.load("codes.npy"), requant.load("sensor").run(PIXELS.transpose(0, 2, 3, 1), raw=True)
    )
    assert "Warning" not in command("run sensor camera -o scores.npy").stderr
    np.save("pixels.npy", PIXELS.astype(np.float32))
    assert "raw=True (--raw)" in command("run sensor pixels.npy -o scores.npy").stderr
    assert "Leave out --raw" in command("run out camera --raw -o codes.npy", 2).stderr


def test_sizes_may_have_a_unit():
    assert list(map(options.size, ["1.5M", "384 KiB", "200_000"])) == [1572864, 393216, 200000]


def samples_of(model, data, **flags):
    unset = {"weights": None, "evaluation": None, "example": None, "shape": (), "preprocessor": None}
    return open_job(model, calibration=data, **unset | flags)


@pytest.mark.parametrize("calibration", [X, PIXELS], ids=["float", "uint8"])
def test_normalizing_flags_given_with_arrays_are_kept(project, tmp_path, calibration):
    np.save(tmp_path / "c.npy", calibration)
    np.save(tmp_path / "ready.npy", (X - 0.5) / 0.25)
    (tmp_path / "photos").mkdir()
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels.transpose(1, 2, 0)).save(tmp_path / "photos" / f"{index}.png")
    flags = "--mean 0.5 --std 0.25 --target tosa --effort fast"
    command(f"compile user_nets.py:cnn --calibration {tmp_path}/c.npy {flags} -o {tmp_path}/out")
    expected = requant.load(tmp_path / "out")(np.load(tmp_path / "ready.npy"))
    for data in "photos", "c.npy", "ready.npy" + " --mean 0 --std 1" * (calibration is X):
        command(f"run {tmp_path}/out {tmp_path}/{data} -o {tmp_path}/y.npy")
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


@pytest.mark.parametrize(("model", "flags"), [("Memory", ""), ("Leaky", "--state h=1 --example {}/example.npz")])
def test_state_starts_anew_with_each_recording(tmp_path, model, flags):
    (data := tmp_path / "data").mkdir()
    for name in "ab":
        np.save(data / f"{name}.npy", np.ones((3, 2)))
    np.savez(tmp_path / "example.npz", x=np.ones((1, 2)), h=np.zeros((1, 2)))
    flags = f"{flags.format(tmp_path)} --target tosa --effort fast"
    command(f"compile user_nets.py:{model} --calibration {data} {flags} -o {tmp_path}/out")
    command(f"run {tmp_path}/out {data} -o {tmp_path}/y.npz")
    *_, state = np.load(tmp_path / "y.npz").values()
    np.testing.assert_allclose(state[:, 0] / state[0, 0], [1, 1.5, 1.75] * 2, atol=0.04)
    assert command(f"eval {tmp_path}/out {data} --model user_nets.py:{model} --json")["sqnr"] > 30


def test_calibration_restarts_a_model_that_changes_its_buffers(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in "ab":
        np.save(data / f"{name}.npy", np.zeros((2, 2)))
    samples_of("user_nets.py:Memory", data)
    torch.export.save(torch.export.export(sys.modules["user_nets"].Memory(), (torch.ones(1, 2),)), tmp_path / "m.pt2")
    for model in "user_nets.py:Memory", str(tmp_path / "m.pt2"):
        assert [x is requant.RESET for x in samples_of(model, data).calibration] == [False, False, True, False, False]
    assert requant.RESET not in list(samples_of("user_nets.py:Masked", data).calibration)


def test_unnamed_labels_are_not_fed_as_a_mask(tmp_path):
    x, file = X[:, 0, 0], tmp_path / "a.npz"
    np.savez(file, x, np.arange(12) % 3)
    assert {len(sample) for sample in samples_of("user_nets.py:Masked", file).calibration} == {1}
    np.savez(file, x, x > 0.5)
    assert {len(sample) for sample in samples_of("user_nets.py:Masked", file).calibration} == {2}
    np.savez(file, x, np.arange(12) % 2)
    with pytest.raises(requant.Error, match="--columns arr_0 leaves it out"):
        samples_of("user_nets.py:Masked", file)
    assert {len(sample) for sample in samples_of("user_nets.py:Masked", file, columns=("arr_0",)).calibration} == {1}
    assert len(samples_of("user_nets.py:Masked", file, columns=("arr_0", "arr_1")).example) == 2


def test_arrays_are_named_after_the_parameters_of_forward(tmp_path):
    first, second = X[:, 0, 0], X[:, 1, 0]
    np.savez(data := tmp_path / "a.npz", X=second, größe=first)
    model = samples_of("user_nets.py:Named", data).model
    torch.export.save(torch.export.export(model, (torch.ones(1, 8), torch.ones(1, 8))), tmp_path / "m.pt2")
    for source in "user_nets.py:Named", tmp_path / "m.pt2":
        command(f"compile {source} --calibration {data} --target tosa --effort fast -o {tmp_path}/out")
        command(f"run {tmp_path}/out {data} -o {tmp_path}/y.npy")
        np.testing.assert_allclose(np.load(tmp_path / "y.npy"), first - second * 2, atol=0.03)


def test_run_replaces_none_of_its_inputs_and_limits_from_the_start(tmp_path, expected):
    (data := tmp_path / "data").mkdir()
    np.save(data / "0.npy", X)
    (tmp_path / "link").symlink_to(data)
    for output in data / "0.npy", tmp_path / "link" / "0.npy":
        assert "would replace the data" in command(f"run out {data} -o {output}", 2).stderr
    np.testing.assert_array_equal(np.load(data / "0.npy"), X)
    command(f"run out {data} --limit 3 -o {tmp_path}/y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected[:3])


@pytest.mark.parametrize("line", ["run out {} -o saturated.npy", "eval out {} --model user_nets.py:cnn"])
def test_saturated_values_are_counted_in_one_line(line):
    np.save("unscaled.npy", PIXELS.astype(np.float32))
    counts = {"saturated": int((PIXELS > 1).sum()), "values": PIXELS.size}
    assert command(line.format("unscaled.npy") + " --json")["saturation"] == {"input": counts}
    result = command(line.format("unscaled.npy"))
    assert (result.stdout.count("Saturated values"), result.stderr.count("Warning")) == (1, 1)
    assert command(line.format("x.npy") + " --json")["saturation"]["input"]["saturated"] == 0


def test_a_folder_keeps_its_formats_and_their_name(tmp_path):
    line = f"compile user_nets.py:cnn --calibration x.npy --effort fast -o {tmp_path} --target"
    for flags in "--format c --name kws", "":
        command(f"{line} ethos-u55-128 {flags}")
        assert sorted(file.name for file in tmp_path.glob("*.[ch]")) == ["kws.c", "kws.h"]
    assert "--format none" in command(f"{line} tosa", 2).stderr
    command(f"{line} tosa --format none")
    assert not list(tmp_path.glob("*.[ch]"))


def test_only_flags_that_were_given_override_a_recipe(monkeypatch):
    passed = []

    def record(model, calibration, example, evaluation, recipe, **settings):
        passed.append(settings)
        raise requant.Error("Recorded.")

    monkeypatch.setattr(requant, "compile", record)
    for flags in "", "--no-channels-last --no-tap --min-sqnr 0":
        command(f"compile user_nets.py:cnn --calibration x.npy --recipe out/recipe.json {flags} -o no", 2)
    assert passed == [{}, {"channels_last": False, "tap": (), "min_sqnr": 0}]


def test_the_command_stream_is_an_engine(expected):
    assert command("run out x.npy --engine stream --limit 2 -o stream.npy --json")["engine"] == "stream"
    np.testing.assert_array_equal(np.load("stream.npy"), expected[:2])
    assert command("eval out x.npy --engine stream --limit 2 --model user_nets.py:cnn --json")["sqnr"] > 20


def test_eval_shows_quiet_samples_and_no_decisions_for_a_waveform(tmp_path):
    np.save(
        data := tmp_path / "a.npy", np.random.default_rng(0).normal(size=(16, 256)) * np.tile([[1], [0.01]], (8, 1))
    )
    command(f"compile user_nets.py:Masked --calibration {data} {CHIP} --effort fast -o {tmp_path}/out")
    (output,) = command(f"eval {tmp_path}/out {data} --model user_nets.py:Masked --json")["outputs"]
    assert output["agreement"] is None and output["quiet_sqnr"] < 10 < 30 < output["sqnr"]
    assert "quiet samples" in command(f"eval {tmp_path}/out {data} --model user_nets.py:Masked").stdout


def test_a_replay_that_misses_the_stored_budget_is_refused(project, tmp_path):
    recipe = json.loads((project / "out" / "recipe.json").read_text())
    recipe["options"]["min_sqnr"] = 90
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    line = f"compile user_nets.py:cnn --calibration x.npy --recipe {tmp_path}/recipe.json -o {tmp_path}/out"
    assert "90" in command(line, 2).stderr and not (tmp_path / "out").exists()
    command(f"{line} --min-sqnr 10 --no-channels-last")
    assert command(f"inspect {tmp_path}/out --json")["inputs"][0]["permutation"] is None


def test_a_ten_bit_sensors_program_takes_deep_pictures(tmp_path):
    (data := tmp_path / "data").mkdir()
    frames = np.random.default_rng(0).integers(0, 1024, (4, 1, 6, 8), dtype=np.uint16)
    for index, frame in enumerate(frames):
        Image.fromarray(frame[0]).save(data / f"{index}.{'pgm' if index % 2 else 'png'}")
    flags = "--shape 1,1,6,8 --pixel-range 65535 --std 1023 --inputs x:int16,std=1023 --precision a16w8 --effort fast"
    command(f"compile user_nets.py:Masked --calibration {data} {flags} --target tosa -o {tmp_path}/out")
    command(f"run {tmp_path}/out {data} -o {tmp_path}/y.npy")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), frames / 1023 * 2, atol=1e-3)
    command(f"run {tmp_path}/out {data} --raw -o {tmp_path}/y.npy")
    expected = requant.load(tmp_path / "out").run(frames.astype(np.int16), raw=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


def test_eval_asks_for_the_order_of_numbered_class_folders(tmp_path):
    order = sorted(map(str, range(12)))
    for name, scores in zip(order, np.eye(12), strict=True):
        (tmp_path / "data" / name).mkdir(parents=True)
        np.save(tmp_path / "data" / name / "a.npy", scores[None])
    command(f"compile user_nets.py:Masked --calibration {tmp_path}/data --target tosa --effort fast -o {tmp_path}/out")
    assert f"--classes {','.join(order)}" in command(f"eval {tmp_path}/out {tmp_path}/data", 2).stderr
    assert command(f"eval {tmp_path}/out {tmp_path}/data --classes {','.join(order)} --json")["accuracy"] == 1


def test_the_device_applies_to_any_model_and_only_the_first_rank_saves(monkeypatch, tmp_path):
    line = f"compile user_nets.py:cnn --calibration x.npy --target tosa --effort fast -o {tmp_path}/out --device"
    assert "nowhere" in command(f"{line} nowhere", 2).stderr
    monkeypatch.setattr("requant.cli.compile.rank", lambda: 1)
    assert not command(f"{line} cpu").stdout
    assert not (tmp_path / "out").exists()
