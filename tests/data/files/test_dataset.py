import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import requant
from requant.data.files.classes import class_indices
from requant.data.files.dataset import Dataset
from requant.data.files.fitting import Inputs, Slot, bind
from requant.data.files.reading import Reading, Record
from requant.data.files.source import Source

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 4, 6), dtype=np.uint8)
X = PIXELS / np.float32(255)
Y = np.arange(12) % 3


def batches(path, slots=None, **flags):
    slots = slots or {"x": Slot((1, 3, 4, 6), "float32")}
    return list(Dataset(Source(path, Reading(**flags)), Inputs(tuple(slots), tuple(slots), slots)))


def read(path, *arguments, **flags):
    return np.concatenate([batch.arrays["x"][: batch.rows] for batch in batches(path, *arguments, **flags)])


def labels(path, **flags):
    return [label for batch in batches(path, **flags) for label in batch.labels]


def one_for_each_file(path, arrays):
    for index, array in enumerate(arrays):
        with (path / f"sample{index}.NPY").open("wb") as file:
            np.save(file, array)
    for stray in ("README.txt", ".DS_Store", "._sample0.npy", "Thumbs.db"):
        (path / stray).write_text("stray")


WAYS = {
    "stacked": lambda p: np.save(p / "a.npy", X),
    "float64, big-endian, column-major": lambda p: np.save(p / "a.npy", np.asfortranarray(X.astype(">f8"))),
    "stacked with batch axes": lambda p: np.save(p / "a.npy", X[:, None]),
    "npz with any name": lambda p: np.savez(p / "a.npz", images=X, Labels=Y),
    "npz without names": lambda p: np.savez_compressed(p / "a.npz", X, Y),
    "tensor": lambda p: torch.save(torch.tensor(X, requires_grad=True), p / "a.pt"),
    "tuple": lambda p: torch.save((torch.tensor(X), torch.tensor(Y)), p / "a.pt"),
    "a loader's batch": lambda p: torch.save([torch.tensor(X), torch.tensor(Y)], p / "a.pt"),
    "list of pairs": lambda p: torch.save([(torch.tensor(x), int(y)) for x, y in zip(X, Y, strict=True)], p / "a.pt"),
    "safetensors": lambda p: safetensors.torch.save_file({"x": torch.tensor(X)}, p / "a.safetensors"),
    "one for each file": lambda p: one_for_each_file(p, X),
    "uneven batches": lambda p: one_for_each_file(p, np.split(X, [5, 10])),
    "x and y": lambda p: (np.save(p / "X.npy", X), np.save(p / "y.npy", Y)),
}


@pytest.mark.parametrize("way", WAYS)
def test_arrays_as_people_save_them_read_alike(tmp_path, way):
    WAYS[way](tmp_path)
    np.testing.assert_array_equal(read(tmp_path), X)


@pytest.mark.parametrize("way", ["npz with any name", "npz without names", "tuple", "list of pairs", "x and y"])
def test_labels_stay_with_their_samples(tmp_path, way):
    WAYS[way](tmp_path)
    assert labels(tmp_path) == list(Y)


def test_a_file_of_labels_must_have_one_for_each_sample(tmp_path):
    np.save(tmp_path / "a.npy", X)
    (tmp_path / "y.txt").write_text("1\n" * 11)
    with pytest.raises(requant.Error, match="11 labels for 12 samples"):
        labels(tmp_path, labels=str(tmp_path / "y.txt"))


def test_rows_are_regrouped_into_the_models_batch(tmp_path):
    one_for_each_file(tmp_path, np.split(X, 4))
    slots = {"x": Slot((5, 3, 4, 6), "float32")}
    with pytest.warns(UserWarning, match="repeated to fill"):
        assert [batch.rows for batch in batches(tmp_path, slots)] == [5, 5, 2]
        np.testing.assert_array_equal(read(tmp_path, slots), X)


def test_inputs_whose_first_axes_differ_advance_together(tmp_path):
    x, h = np.arange(12.0).reshape(2, 3, 2), np.arange(8.0).reshape(2, 1, 4)
    np.savez(tmp_path / "a.npz", h=h, x=x)
    _, second = batches(tmp_path, {"x": Slot((3, 2), "float32"), "h": Slot((1, 4), "float32")})
    assert (second.arrays["x"].tolist(), second.arrays["h"].tolist()) == (x[1].tolist(), h[1].tolist())


@pytest.mark.parametrize(
    ("array", "message", "flags"),
    [(X.transpose(0, 2, 3, 1), "--layout nhwc", {"layout": "nhwc"}), (PIXELS, "--pixel-range", {"pixel_range": 1})],
)
def test_an_ambiguous_array_names_the_flag_that_settles_it(tmp_path, array, message, flags):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(requant.Error, match=message):
        read(tmp_path)
    np.testing.assert_array_equal(read(tmp_path, **flags), X)


@pytest.mark.parametrize(
    ("array", "dtype", "message"),
    [
        (np.where(np.arange(12)[:, None, None, None] == 7, np.nan, X), "float32", "sample 7: x holds NaN"),
        (X, "int64", "cannot hold"),
        (X[:, :2], "float32", r"shape \[12, 2, 4, 6\]"),
        (X[:0], "float32", "no samples"),
        (np.array([{}], object), "float32", "not a NumPy file of numbers"),
    ],
)
def test_wrong_arrays_are_refused(tmp_path, array, dtype, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(requant.Error, match=message):
        read(tmp_path, {"x": Slot((1, 3, 4, 6), dtype)})


@pytest.mark.parametrize("way", ["stacked", "npz with any name", "tensor", "safetensors"])
def test_a_truncated_file_gets_one_line(tmp_path, way):
    WAYS[way](tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(requant.Error, match=file.name) as refusal:
        read(file)
    assert "\n" not in str(refusal.value)


def test_a_pickled_object_is_not_loaded(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "a.pt")
    with pytest.raises(requant.Error, match="could run code"):
        read(tmp_path)


def test_pictures_are_upright_rgb_whatever_their_form(tmp_path):
    picture, turned = Image.fromarray(PIXELS[0].transpose(1, 2, 0)), Image.Exif()
    turned[0x0112] = 6
    picture.save(tmp_path / "0.PNG")
    picture.convert("RGBA").save(tmp_path / "1.png")
    picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "2.png", exif=turned)
    Image.fromarray(PIXELS[0, 0]).save(tmp_path / "3.bmp")
    Image.fromarray(PIXELS[0, 0].astype(np.uint16) * 257).save(tmp_path / "4.png")
    mean, std = np.array([0.1, 0.2, 0.3])[:, None, None], 0.5
    expected = np.stack([X[0]] * 3 + [X[0, [0, 0, 0]]] * 2)
    np.testing.assert_allclose(read(tmp_path, mean=(0.1, 0.2, 0.3), std=(std,)), (expected - mean) / std, atol=1e-6)


def test_a_picture_of_another_size_needs_resize_which_keeps_its_middle(tmp_path):
    Image.fromarray(np.pad(PIXELS[0], [(0, 0), (0, 0), (2, 2)]).transpose(1, 2, 0)).save(tmp_path / "a.png")
    with pytest.raises(requant.Error, match="--resize"):
        read(tmp_path)
    np.testing.assert_array_equal(read(tmp_path, resize=(4,)), X[:1])
    with pytest.raises(requant.Error, match="--pixel-range 255"):
        read(tmp_path, resize=(4,), mean=(127.5,))


def test_class_folders_are_labels(tmp_path):
    for name in ("dog", "cat"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (6, 4)).save(tmp_path / name / "a.jpg")
    found = labels(tmp_path)
    assert class_indices(found, 2, ())[0].tolist() == [0, 1]
    assert class_indices(found, 3, ("DOG", "bird", "cat"))[0].tolist() == [2, 0]
    with pytest.raises(requant.Error, match="--classes"):
        class_indices(found, 3, ())


def test_numbers_are_indices_and_must_be_among_the_scores():
    assert class_indices(["10", "2.0", 0], 11, ())[0].tolist() == [10, 2, 0]
    assert class_indices(np.eye(3)[[2, 0]], 3, ())[0].tolist() == [2, 0]
    with pytest.raises(requant.Error, match="label 2 is outside"):
        class_indices([1, 2], 2, ())
    with pytest.raises(requant.Error, match="'n/a' is not the number"):
        class_indices(["0", "1", "n/a"], 3, ())
    with pytest.raises(requant.Error, match="empty label"):
        class_indices(["cat", "", "dog"], 3, ())


def photos(folder):
    folder.mkdir(exist_ok=True)
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels.transpose(1, 2, 0)).save(folder / f"{index}.png")


def rows(form, order=(5, 3, 11, 0, 1, 2, 4, 10, 9, 8, 7, 6)):
    return "".join(form.format(index=index, label=Y[index]) + "\n" for index in order)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("y.csv", "\ufefffilename,label\n" + rows("{index}.png,{label}")),
        ("y.csv", "breed;id\r\n" + rows("{label};{index}\r") + "2;99\n"),
        ("y.csv", "Export,,\n\nwidth,Class,path\n" + rows('640,{label},"C:\\data\\{index}.PNG"')),
        ("y.csv", ",file,label\n" + "".join(f"{11 - i},{i}.png,{Y[i]}\n" for i in range(12))),
        ("y.tsv", rows("{index}.png\t{label}")),
        ("y.txt", rows("val/{index}.png {label}")),
        ("y.csv", "file,label\n" + rows("{index}.jpg,{label}")),
        ("y.txt", rows("C:\\my data\\{index}.JPEG {label}")),
        ("y.txt", "file label\n" + rows("{index}.png, {label}")),
        ("y.txt", rows("{index} {label}")),
        ("y.jsonl", rows('{{"file_name": "{index}.png", "label": {label}}}')),
        ("y.csv", "Report\n# Exported today\nlabel\n" + rows("{label}", range(12))),
        ("y.csv", "label\n" + rows("{label}", range(12))),
        ("y.csv", rows('"{label}",', range(12))),
    ],
)
def test_a_table_of_labels_is_joined_to_the_files_that_it_names(tmp_path, name, content):
    photos(tmp_path)
    (tmp_path / name).write_bytes(content.encode())
    assert list(map(int, labels(tmp_path, labels=str(tmp_path / name)))) == list(Y)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (rows("{index}.png,{label}", [*range(11), 3]), "3.png exactly once"),
        (rows("other{index}.png,{label}"), "0.png exactly once"),
        ("id,label\n" + rows("other{index},{label}"), "0.png exactly once"),
        ("id,label\n" + rows("10{index},{label}"), "0.png exactly once"),
        (rows("{index}.png,{label},7"), "2 columns that could be the labels"),
    ],
)
def test_a_table_of_labels_that_does_not_fit_the_files_is_refused(tmp_path, content, message):
    photos(tmp_path)
    (tmp_path / "y.csv").write_text(content)
    with pytest.raises(requant.Error, match=message):
        labels(tmp_path, labels=str(tmp_path / "y.csv"))


def test_numbered_rows_are_not_taken_for_numbered_stacks(tmp_path):
    for index, stack in enumerate(np.split(X, 2)):
        np.save(tmp_path / f"{index}.npy", stack)
    (tmp_path / "y.csv").write_text("id,label\n" + rows("{index},{label}", range(12)))
    assert list(map(int, labels(tmp_path, labels=str(tmp_path / "y.csv")))) == list(Y)


def test_links_to_folders_are_followed_once_and_unreadable_photos_are_named(tmp_path):
    photos(tmp_path / "elsewhere")
    (data := tmp_path / "data").mkdir()
    (data / "cat").symlink_to(tmp_path / "elsewhere")
    (data / "cat" / "circle").symlink_to(data)
    (data / "cat" / "IMG_1.HEIC").write_text("")
    with pytest.warns(UserWarning, match="IMG_1.HEIC"):
        assert labels(data) == ["cat"] * 12


def test_a_model_that_takes_uint8_gets_the_pixels(tmp_path):
    photos(tmp_path)
    np.testing.assert_array_equal(read(tmp_path, {"x": Slot((1, 3, 4, 6), "uint8")}), PIXELS)


def test_classes_match_in_any_spelling_of_an_accent_and_are_not_splits():
    assert class_indices(["cafe\u0301", "Tea"], 2, ["tea", "caf\u00e9"])[0].tolist() == [1, 0]
    with pytest.raises(requant.Error, match="parts of a data set"):
        class_indices(["train", "val"], 2, ())


def test_what_a_torch_file_holds_besides_tensors_is_named(tmp_path):
    torch.save({"x": torch.zeros(1), "range": range(3), "path": tmp_path}, tmp_path / "a.pt")
    with pytest.raises(requant.Error, match=r"pickled objects \(.*range\)"):
        read(tmp_path / "a.pt")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(torch.nn.Linear(2, 2)).save(tmp_path / "b.pt")
    with pytest.raises(requant.Error, match="is a TorchScript model"):
        read(tmp_path / "b.pt")


@pytest.mark.parametrize(
    "form", ["photo ({index}).png\t{label}", "photo ({index}).png {label}", "photo ({index}) {label}"]
)
def test_a_files_name_may_hold_spaces(tmp_path, form):
    photos(tmp_path)
    for file in list(tmp_path.iterdir()):
        file.rename(tmp_path / f"photo ({file.stem}).png")
    (tmp_path / "y.txt").write_text(rows(form))
    assert list(map(int, labels(tmp_path, labels=str(tmp_path / "y.txt")))) == list(Y)


def test_the_flags_for_tables_apply_to_a_file_of_labels(tmp_path):
    photos(tmp_path)
    (tmp_path / "y.csv").write_text("0|1\n" + rows("{index}.png|{label}"))
    flags = {"labels": str(tmp_path / "y.csv"), "delimiter": "|", "header": True}
    assert not Source(tmp_path, Reading(**flags)).unused_flags
    assert list(map(int, labels(tmp_path, **flags))) == list(Y)


@pytest.mark.parametrize("classes", [np.arange(300) // 100, np.arange(300) % 3], ids=["sorted", "in turns"])
def test_a_limit_takes_samples_of_every_class_with_their_own_labels(tmp_path, classes):
    np.save(tmp_path / "a.npy", np.arange(300.0)[:, None])
    np.savetxt(tmp_path / "y.txt", classes)
    found = batches(tmp_path, {"x": Slot((1, 1), "float32")}, limit=20, labels=str(tmp_path / "y.txt"))
    picked = [int(batch.arrays["x"].item()) for batch in found]
    assert len(picked) == 20 and picked == sorted(set(picked)) and set(classes[picked]) == {0, 1, 2}
    assert [float(batch.labels[0]) for batch in found] == list(classes[picked])


def test_a_limit_takes_pictures_from_every_class_folder(tmp_path):
    for name in "abc":
        photos(tmp_path / name)
    assert labels(tmp_path, limit=6) == list("aabbcc")
    assert len(labels(tmp_path, limit=99)) == 36


def test_numbered_class_folders_need_classes_where_text_sorts_otherwise():
    names = list(map(str, range(12)))
    for folders in names, ["0", "2"]:
        with pytest.raises(requant.Error, match="--classes 0,1,10,11,2,"):
            class_indices(folders, 12, (), folders)
    assert class_indices(["2", "10"], 12, sorted(names), names)[0].tolist() == [4, 2]
    assert class_indices(["02", "10"], 12, (), [name.zfill(2) for name in names])[0].tolist() == [2, 10]
    assert class_indices(["2", "9"], 10, (), names[:10])[0].tolist() == [2, 9]
    with pytest.raises(requant.Error, match="'2' is not among the classes"):
        class_indices(["2", "10"], 12, ["0", "1", "10"], names)


def test_a_class_folder_that_gave_no_sample_keeps_its_place():
    assert class_indices(["dog"], 2, (), {"cat", "dog"})[0].tolist() == [1]


@pytest.mark.parametrize(
    ("files", "refused"),
    [
        ("images/1 masks/m1", True),
        ("train/imagesTr/1 train/labelsTr/1", True),
        ("JPEGImages/1 SegmentationClass/1", True),
        ("a a_mask", True),
        ("mask/1 no_mask/1", False),
        ("face/1 mask/1", False),
    ],
)
def test_masks_are_not_read_as_samples(tmp_path, files, refused):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 4)).save(tmp_path / f"{name}.png")
    if refused:
        with pytest.raises(requant.Error, match="looks like the annotation of"):
            read(tmp_path)
    else:
        assert len(read(tmp_path)) == 2


def test_a_recording_is_a_sequence_and_so_is_a_folder_of_single_steps(tmp_path):
    def restarts(path, **flags):
        inputs = Inputs(("x",), ("x",), {"x": Slot((1, 3, 4, 6), "float32")})
        found = list(Dataset(Source(path, Reading(**flags)), inputs, stateful=True))
        np.testing.assert_array_equal([batch.arrays["x"][0] for batch in found[:12]], X[: len(found)])
        return [index for index, batch in enumerate(found) if batch.restarts]

    (tmp_path / "audio").mkdir()
    one_for_each_file(tmp_path / "audio", np.split(X, [5, 6, 7]))
    assert restarts(tmp_path / "audio") == [5, 6, 7]
    assert restarts(tmp_path / "audio", limit=6) == [5]
    (tmp_path / "video").mkdir()
    for name in "ab":
        photos(tmp_path / "video" / name)
    assert restarts(tmp_path / "video") == [12]


def test_an_array_that_nearly_names_an_optional_input_is_refused():
    with pytest.raises(requant.Error, match=r"a\.npz has Masks, .* lacks mask,"):
        bind(Record("a.npz", {"x": X, "Masks": X}), Inputs(("x", "mask"), ("x",)), Reading())
