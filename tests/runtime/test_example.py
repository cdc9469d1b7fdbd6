import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import requant
from requant.runtime.convert import to_file
from tests.support.small_models import cnn, contents, draws, linear, module, seeded


def example_of(model, samples, folder, target="tosa", formats=None, **options):
    compiled = requant.compile(model, samples, target=target, effort="fast", **options)
    compiled.save(folder, formats)
    example = load_file(folder / "example.safetensors")
    return compiled, example, compiled.run(*(example[x.name] for x in compiled._manifest.tensors), raw=True)


def stored_inputs(folder):
    text = re.search(r"stored_inputs_bytes\[\] = \{(.*?)\}", (folder / "model.c").read_text(), re.DOTALL)[1]
    return bytes(map(int, re.findall(r"\d+", text)))


@pytest.mark.parametrize(("target", "formats"), [("ethos-u55-128", ["c", "tflite"]), ("cpu", None)])
def test_no_file_holds_a_sample(target, formats, tmp_path):
    images = draws(6, 1, 3, 8, 8)
    compiled, example, output = example_of(cnn(), images, tmp_path, target, formats)
    files = b"".join(contents(tmp_path).values())
    for image in images:
        codes = to_file(compiled._manifest.tensors[0], image.numpy()[None])
        assert abs(np.corrcoef(codes.ravel(), example["input"].ravel())[0, 1]) < 0.3
        assert not any(row.tobytes() in files for row in (*codes.reshape(-1, 8), *image.numpy().reshape(-1, 8)))
    assert len(output.unique()) == 5 and len(np.unique(example["input"])) > 80
    assert not formats or stored_inputs(tmp_path) == example["input"].tobytes()


@pytest.mark.parametrize("target", ["tosa", "cpu"])
def test_ids_and_masks_are_valid_and_new(target, tmp_path):
    def forward(self, ids, kept, bias):
        return (self.words(ids).sum(-1) * kept + bias).softmax(-1) + self.kinds(ids[:, 0]).sum()

    tables = seeded(lambda: {"words": nn.Embedding(300, 2), "kinds": nn.Embedding(3, 2)})
    ids = seeded(lambda: torch.randint(300, (8, 1, 24)))
    ids[..., 0] %= 3
    kept = torch.arange(24) < torch.arange(12, 20)[:, None, None]
    samples = [(x, mask.long(), torch.where(mask, 0, -1e9)) for x, mask in zip(ids, kept, strict=True)]
    _, example, output = example_of(module(forward, **tables), samples, tmp_path, target)
    assert (example["ids"] == ids.numpy()).mean(-1).max() < 0.3 and len(np.unique(example["ids"])) > 1
    for mask in example["kept"][0], example["bias"][0]:
        assert len(np.unique(mask)) == 2 and mask[0] > mask[-1] and sorted(mask, reverse=True) == mask.tolist()
    assert len(output.unique()) > 1


@pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")
def test_features_of_very_different_sizes_do_not_saturate_the_output(tmp_path):
    sizes, model = torch.tensor([40.0] * 8 + [1.0] * 24), linear(32, 64)
    model.weight.data /= sizes
    _, _, output = example_of(model, [x * sizes for x in draws(16, 1, 32)], tmp_path)
    assert ((output == -128) | (output == 127)).float().mean() <= 0.1 and len(output.unique()) > 32


def test_a_sharp_softmax_does_not_give_a_single_class(tmp_path):
    model = nn.Sequential(linear(64, 10), nn.Softmax(1)).eval()
    model[0].weight.data *= 40
    _, example, output = example_of(model, draws(16, 1, 64), tmp_path, precision="a16w8")
    assert len(output.unique()) >= output.numel() / 2 and len(np.unique(example["input"])) > 32


def test_an_old_folders_sample_stays_out_of_the_firmware(tmp_path):
    shutil.copytree(Path(__file__).parent / "folders" / "v1-ethos-u-state-parts", folder := tmp_path / "old")
    before = contents(folder)["example.safetensors"]
    requant.load(folder).save(folder, formats=["c"])
    (sample,) = load_file(folder / "example.safetensors").values()
    assert contents(folder)["example.safetensors"] == before
    assert len(stored_inputs(folder)) == sample.nbytes and stored_inputs(folder) != sample.tobytes()
