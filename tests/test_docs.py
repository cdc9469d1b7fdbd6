import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import requant
from tests.support.compiling import assert_close_when_compiled
from tests.support.small_models import module, normal
from tools import operator_table

ROOT = Path(__file__).parents[1]


def run_code_of(page):
    namespace = {"__name__": "page"}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)[1], namespace)
    return namespace


def test_the_readmes_code_compiles_and_saves_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = run_code_of("README.md")
    sample = names["calibration"][0]
    torch.testing.assert_close(names["scores"], names["model"](sample), rtol=0, atol=0.02)
    assert torch.equal(requant.load("out")(sample), names["scores"])


def test_the_guides_own_operator_becomes_a_table():
    bump = run_code_of("docs/adding-an-operator.md")["bump"]
    assert_close_when_compiled(module(lambda m, x: bump(x)), normal((4, 16)), 30)


def test_the_operator_table_is_current():
    assert operator_table.PAGE.read_text("utf-8") == operator_table.page(), "run python -m tools.operator_table"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


# `make demo` runs the third.
@pytest.mark.parametrize("example", ["cpu", "qualcomm"])
def test_an_example_keeps_its_accuracy(example, tmp_path, monkeypatch):
    if example == "qualcomm" and not find_spec("onnxruntime_qnn"):
        pytest.skip("needs the qualcomm extra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = runpy.run_path(str(ROOT / "examples" / f"{example}.py"))
    assert names["digits"].accuracy(names["compiled"]) > 0.95
