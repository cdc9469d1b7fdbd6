import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import requant
from requant.cli.models import load_model, load_weights

CODE = """
from torch import nn
class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 3)
made = Net()
def make():
    return Net()
def broken():
    return 1 / 0
number = 3
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "zoo").mkdir()
    (tmp_path / "zoo" / "nets.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.mark.parametrize("source", ["zoo/nets.py:Net", "zoo/nets.py:made", "zoo.nets:make"])
def test_code_gives_a_model_in_eval_mode_and_a_notice_without_weights(source, tmp_path, capsys):
    model, _ = load_model(source, None)
    assert (model.out_features, model.training) == (3, False)
    assert "--weights loads trained ones" in capsys.readouterr().err
    torch.save(model.state_dict(), tmp_path / "w.pt")
    load_model(source, tmp_path / "w.pt")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("model.H5", "a Keras model.*TFLiteConverter"),
        ("model.pth", "--weights model.pth"),
        ("model.pt2", "does not exist"),
        ("zoo", "is not a model"),
        ("zoo/nets.py", "zoo/nets.py:name"),
        ("zoo/nets.py:absent", "has no absent"),
        ("zoo/nets.py:number", "gives a int"),
        ("zoo/nets.py:broken", r"nets.py:10: ZeroDivisionError"),
        ("zoo.absent:Net", "No module named"),
    ],
)
def test_what_is_no_model_is_refused_with_a_way_out(source, message):
    with pytest.raises(requant.Error, match=message):
        load_model(source, None)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "model."])
def test_weights_load_from_a_training_checkpoint(tmp_path, prefix):
    trained, fresh = nn.Linear(2, 3), nn.Linear(2, 3)
    torch.save({"epoch": 3, "state_dict": trained.state_dict(prefix=prefix)}, tmp_path / "last.ckpt")
    load_weights(fresh, tmp_path / "last.ckpt")
    assert torch.equal(fresh.weight, trained.weight)


def test_one_of_two_tied_weights_is_enough_and_any_other_gap_is_refused(tmp_path):
    model, file = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)), tmp_path / "w.safetensors"
    safetensors.torch.save_file({"0.weight": torch.eye(2)}, file)
    with pytest.raises(requant.Error, match=r"lacks 1\.weight"):
        load_weights(model, file)
    model[1].weight = model[0].weight
    load_weights(model, file)
    assert torch.equal(model[1].weight, torch.eye(2))
    with pytest.raises(requant.Error, match="size mismatch"):
        load_weights(nn.Sequential(nn.Linear(3, 2, bias=False)), file)
