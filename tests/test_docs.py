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
DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("benchmarks/*.md")), *DOCS]


def run_code_of(page, blocks=1):
    namespace = {"__name__": "page"}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)[:blocks]:
        exec(code, namespace)
    return namespace


def test_the_readmes_code_compiles_and_saves_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = run_code_of("README.md")
    sample = names["calibration"][0]
    torch.testing.assert_close(names["scores"], names["model"](sample), rtol=0, atol=0.02)
    assert torch.equal(requant.load("out")(sample), names["scores"])


def test_getting_started_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = run_code_of("docs/guides/getting-started.md", blocks=None)
    assert names["compiled"].report.sqnr >= 30 and Path("out/model.c").exists()
    torch.testing.assert_close(names["scores"], names["model"](names["evaluation"][0]), rtol=0, atol=0.02)


def test_the_guides_own_operator_becomes_a_table():
    bump = run_code_of("docs/internals/adding-an-operator.md")["bump"]
    assert_close_when_compiled(module(lambda m, x: bump(x)), normal((4, 16)), 30)


def test_the_operator_table_is_current():
    assert operator_table.PAGE.read_text("utf-8") == operator_table.page(), "run python -m tools.operator_table"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in links(page) if not leads_somewhere(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# Vela 5.2's `run`\n```sh\n# code\n```\n[a](a.md#vela-52s-run) [b](#code) [c](a.md#x) [d](b.md)")
    assert broken_links(page) == ["#code", "a.md#x", "b.md"]


def test_the_readme_lists_every_page():
    assert set(DOCS) <= {ROOT / link for link in links(ROOT / "README.md")}


def test_pages_that_the_code_names_exist():
    files = (file for folder in ("src", "tools", "benchmarks", "examples") for file in (ROOT / folder).rglob("*.py"))
    named = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


# `make demo` runs the third.
@pytest.mark.parametrize("example", ["cpu", "qualcomm"])
def test_an_example_keeps_its_accuracy(example, tmp_path, monkeypatch):
    if example == "qualcomm" and not find_spec("onnxruntime_qnn"):
        pytest.skip("needs the qualcomm extra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = runpy.run_path(str(ROOT / "examples" / f"{example}.py"))
    assert names["digits"].accuracy(names["compiled"]) > 0.95
