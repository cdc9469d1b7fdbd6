import errno
import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

import requant
from requant.runtime.folder import read_folder, write_folder
from tests.support.small_models import contents, draws, linear, mlp

SAMPLES = draws(8, 1, 6)


@pytest.fixture(scope="module")
def compiled():
    return requant.compile(mlp(), SAMPLES, target="ethos-u55-128")


@pytest.fixture(scope="module")
def other():
    return requant.compile(linear(), SAMPLES, target="tosa")


@pytest.fixture
def folder(compiled, tmp_path):
    compiled.save(tmp_path / "deep" / "out")
    return tmp_path / "deep" / "out"


def edit(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def refusal(folder):
    with pytest.raises(requant.Error) as caught:
        requant.load(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_loaded_program_runs_reports_and_saves_the_same(compiled, folder, tmp_path):
    loaded = requant.load(str(folder))
    assert torch.equal(loaded(SAMPLES[0]), compiled(SAMPLES[0]))
    assert loaded.report.to_dict() == compiled.report.to_dict()
    loaded.save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)
    assert {"manifest.json", "recipe.json", "report.html", "model.tosa", "model_vela.npz"} <= set(contents(folder))


def test_formats_are_written_from_a_loaded_program_and_a_bad_one_changes_nothing(folder):
    before = contents(folder)
    with pytest.raises(requant.Error, match="no format 'hex'"):
        requant.load(folder).save(folder, formats=["c", "hex"])
    assert contents(folder) == before
    requant.load(folder).save(folder, formats=["c", "tflite"])
    assert set(contents(folder)) - set(before) == {"model.c", "model.h", "model_vela.tflite"}


def test_saving_without_formats_writes_the_folders_own_again_under_their_name(compiled, other, folder, tmp_path):
    second = requant.compile(linear(), SAMPLES, target="ethos-u55-128", effort="fast")
    compiled.save(folder, formats=["c", "tflite"], name="wake")
    second.save(folder)
    second.save(tmp_path / "named", formats=["c", "tflite"], name="wake")
    assert contents(folder) == contents(tmp_path / "named") and b"WAKE_ARENA_SIZE" in contents(folder)["wake.h"]
    with pytest.raises(requant.Error, match=r"holds the format 'c'.*formats=\[\]"):
        other.save(folder)
    requant.load(folder).save(folder, name="word")
    assert {"word.c", "word.h", "model_vela.tflite"} <= contents(folder).keys() and "wake.c" not in contents(folder)
    second.save(folder, formats=[])
    assert not {"word.c", "word.h", "model_vela.tflite"} & contents(folder).keys()


@pytest.mark.parametrize("name", ["", "2nd", "wake-word", "../up", "größe", "_x", "x\n", "string", "ethosu", 3])
def test_a_name_that_c_cannot_take_is_refused(compiled, tmp_path, name):
    with pytest.raises(requant.Error, match="name="):
        compiled.save(tmp_path, formats=["c"], name=name)
    assert not contents(tmp_path)


def test_a_name_needs_the_c_format(compiled, tmp_path):
    with pytest.raises(requant.Error, match="names the C files"):
        compiled.save(tmp_path, name="wake")


def test_a_folder_opens_after_git_gave_it_windows_line_ends(compiled, folder):
    compiled.save(folder, formats=["c"])
    for name in ("manifest.json", "report.json", "report.html", "recipe.json", "model.c", "model.h"):
        (folder / name).write_bytes((folder / name).read_bytes().replace(b"\n", b"\r\n"))
    assert torch.equal(requant.load(folder)(SAMPLES[0]), compiled(SAMPLES[0]))
    with (folder / "model.c").open("a") as file:
        file.write("/* mine */")
    assert "model.c is damaged: it has changed since it was saved" in refusal(folder)


def test_a_tilde_is_the_home_folder(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    compiled.save("~/out")
    assert (tmp_path / "out" / "manifest.json").exists()
    assert torch.equal(requant.load("~/out")(SAMPLES[0]), compiled(SAMPLES[0]))


def test_a_failed_save_leaves_no_new_parent(compiled, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(requant.Error, match="No space left"):
        compiled.save(tmp_path / "build" / "npu" / "out")
    assert not list(tmp_path.iterdir())


def test_saving_again_drops_stale_files_and_keeps_the_users(other, folder):
    (folder / "notes.txt").write_text("mine")
    other.save(folder)
    assert "model_vela.npz" not in contents(folder) and contents(folder)["notes.txt"] == b"mine"
    assert torch.equal(requant.load(folder)(SAMPLES[0]), other(SAMPLES[0]))


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_not_ours_is_left_alone(compiled, tmp_path, name):
    (tmp_path / name).write_text('{"format_version": 1}')
    for destination in tmp_path, tmp_path / name:
        with pytest.raises(requant.Error, match="new or empty folder"):
            compiled.save(destination)
    assert contents(tmp_path) == {name: b'{"format_version": 1}'}


def test_a_users_file_is_not_replaced_by_one_of_the_same_name(compiled, other, tmp_path):
    other.save(tmp_path)
    (tmp_path / "model_vela.npz").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(requant.Error, match=r"model_vela\.npz"):
        compiled.save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["model.c", "recipe.json", "report.html"])
def test_an_edited_file_is_neither_replaced_nor_deleted(compiled, other, folder, name):
    compiled.save(folder, formats=["c"])
    edited = (folder / name).read_bytes().replace(b"ethos-u55-128", b"ethos-u55-256").replace(b"Written", b"Changed")
    (folder / name).write_bytes(edited)
    if name == "recipe.json":
        requant.load(folder).save(folder)  # It carries the edit.
    before = contents(folder)
    for program, formats in (compiled, None), (other, []):
        with pytest.raises(requant.Error, match=f"{name} has changed since it was saved"):
            program.save(folder, formats)
    assert contents(folder) == before and before[name] == edited
    (folder / name).unlink()
    compiled.save(folder)
    assert name in contents(folder)


def test_an_edited_recipe_can_be_replayed_into_its_folder(other, tmp_path):
    other.save(tmp_path)
    recipe = json.loads((tmp_path / "recipe.json").read_text())
    recipe["options"]["min_sqnr"] = 11
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    requant.compile(linear(), SAMPLES, recipe=tmp_path / "recipe.json").save(tmp_path)
    assert json.loads((tmp_path / "recipe.json").read_text())["options"]["min_sqnr"] == 11


def killed(action, step, number):
    """Whether a child process got the signal, which it sends itself before that change to the file system."""
    if not (child := os.fork()):
        steps = count()

        def hook(event, _):
            if event in ("os.rename", "os.mkdir", "os.rmdir", "os.remove") and next(steps) == step:
                os.kill(os.getpid(), number)

        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.addaudithook(hook)
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -number)
    return status != 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_killed_save_leaves_the_old_program_or_the_new_one(other, folder, tmp_path, name):
    number, old = getattr(signal, name), read_folder(folder)
    other.save(tmp_path / "new")
    new, mine = read_folder(tmp_path / "new"), {"notes.txt": b"mine"}
    (folder / "notes.txt").write_text("mine")
    whole = contents(folder), contents(tmp_path / "new") | mine
    for step in count():
        write_folder(folder, *old)
        if not killed(lambda: write_folder(folder, *new), step, number):
            break
        visible = {path.name: path.read_bytes() for path in folder.glob("[!.]*")}
        assert any(mine.items() <= visible.items() <= files.items() for files in whole)  # They never mix.
        if name == "SIGKILL":
            killed(lambda: read_folder(folder), step % 7, number)
            read_folder(folder)
        assert contents(folder) in whole
    assert step > len(whole[0])
    for step in range(3):
        fresh = tmp_path / str(step) / "out"
        assert killed(lambda fresh=fresh: write_folder(fresh, *new), step, number)
        assert not fresh.exists() or contents(fresh) == contents(tmp_path / "new")
        write_folder(fresh, *new)
        assert os.listdir(fresh.parent) == ["out"]


def test_a_full_disk_changes_nothing(other, folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(folder)
    monkeypatch.setattr(os, "fsync", full)
    for destination in folder, folder.with_name("new"):
        with pytest.raises(requant.Error, match="No space left"):
            other.save(destination)
    assert contents(folder) == before and list(folder.parent.iterdir()) == [folder]


def test_an_interruption_after_any_rename_leaves_the_earlier_save(other, folder, monkeypatch):
    before, replace = contents(folder), Path.replace
    for stop in count():
        calls = count()

        def interrupted(source, destination, calls=calls, stop=stop):
            replace(source, destination)
            if next(calls) == stop:
                raise KeyboardInterrupt

        monkeypatch.setattr(Path, "replace", interrupted)
        try:
            other.save(folder)
            break
        except KeyboardInterrupt:
            assert contents(folder) == before
    assert stop > len(before)


def test_every_damaged_or_missing_file_is_named(folder):
    for name, data in contents(folder).items():
        for damaged in data[: len(data) // 2], bytes([data[0] ^ 1]) + data[1:]:
            (folder / name).write_bytes(damaged)
            assert f"{name} is damaged" in refusal(folder)
        (folder / name).unlink()
        assert name in refusal(folder)
        (folder / name).write_bytes(data)


def test_unknown_keys_and_an_edited_recipe_still_load(compiled, folder):
    edit(
        folder, lambda manifest: [part.update(later=1) for part in (manifest, *manifest["inputs"], *manifest["graphs"])]
    )
    (folder / "recipe.json").write_text("{}")
    assert torch.equal(requant.load(folder)(SAMPLES[0]), compiled(SAMPLES[0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=3, graphs=7), "newer"),
        (lambda manifest: manifest.pop("format_version"), "format_version"),
        (lambda manifest: manifest.pop("outputs"), "outputs"),
        (lambda manifest: manifest["inputs"][0].update(scale=0), "scale"),
        (lambda manifest: manifest["inputs"][0].update(permutation=[0, 0]), "permute"),
        (lambda manifest: manifest["outputs"][0].update(scale=0.5), "not as its graph"),
        (lambda manifest: manifest["outputs"][0].update(name="lost"), "lost"),
        (lambda manifest: manifest["graphs"][0].update(file="../model.tosa"), "file"),
        (lambda manifest: manifest["files"].update({"../model.tosa": manifest["files"]["model.tosa"]}), "pattern"),
        (lambda manifest: manifest["files"]["model.tosa"].update(bytes=2**40), "limit"),
    ],
)
def test_a_bad_manifest_is_refused(folder, change, message):
    edit(folder, change)
    assert message in refusal(folder)


def test_a_link_is_not_followed(folder):
    (folder / "model.tosa").rename(folder.parent / "model.tosa")
    (folder / "model.tosa").symlink_to(folder.parent / "model.tosa")
    assert "link" in refusal(folder)


def test_what_is_no_saved_folder_is_refused(tmp_path):
    assert "no manifest.json" in refusal(tmp_path)
    assert "no such folder" in refusal(tmp_path / "absent")
