import re
import runpy
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import requant
from requant.frontends.torch.call import CONVERTERS
from requant.targets import registry
from requant.targets.base import Target
from requant.targets.onnx.writer import Writer
from requant.targets.tosa.lower.emitter import LOWERINGS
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


@pytest.fixture
def extended(monkeypatch):
    """The names that the page on extending defines. Its operator and its target are registered for one test."""
    targets = list(map(registry.find_target, registry.target_names()))
    with patch.dict(CONVERTERS), patch.dict(LOWERINGS), patch.dict(Writer.lowerings.maps[0]):
        names = run_code_of("docs/internals/extending.md", blocks=None)
        monkeypatch.setattr(registry, "_targets", lambda: [*targets, *names["TARGETS"]])
        yield names


def test_the_guides_own_operator_becomes_a_table(extended):
    assert_close_when_compiled(module(lambda m, x: extended["bump"](x)), normal((4, 16)), 30)


@pytest.mark.parametrize("target", ["tosa", "npu"])
def test_the_guides_new_operator_compiles_for_an_old_target_and_its_new_one(extended, target, tmp_path):
    torch.manual_seed(0)
    model = module(lambda m, x: m.conv(x).diff(dim=-1), conv=torch.nn.Conv2d(3, 4, 3))
    assert_close_when_compiled(model, normal((1, 3, 8, 8)), 25, target, debug=tmp_path)
    assert "= Diff(" in next(tmp_path.glob("*-materialize.txt")).read_text("utf-8")


def test_the_guide_explains_every_member_of_a_target():
    members = {name for name in (*vars(Target), *Target.__annotations__) if not name.startswith("_")}
    assert members - set(re.findall(r"`(\w+)", prose(ROOT / "docs/internals/extending.md"))) == set()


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


def missing_paths(page):
    """Of the Python files and folders in backticks. Outside the internals, only a path from the root is requant's."""
    internal = page.name == "architecture.md" or page.parent.name == "internals"
    named = re.findall(r"`([\w/]+(?:\.py|/))`", prose(page))
    own = ("src/", "tests/", "tools/", "benchmarks/", "examples/")
    sources = (path for path in named if internal or path.startswith(own))
    return [path for path in sources if not any((root / path).exists() for root in (ROOT, ROOT / "src" / "requant"))]


def test_source_paths_that_the_pages_name_exist():
    assert [(page.name, path) for page in PAGES for path in missing_paths(page)] == []


def test_a_moved_source_file_is_a_missing_path(tmp_path):
    page = tmp_path / "architecture.md"
    page.write_text("`ir/graph.py`, `ir/gone.py`, `tests/fuzz/` and `gone/`")
    assert missing_paths(page) == ["ir/gone.py", "gone/"]


# `make demo` runs the third.
@pytest.mark.parametrize("example", ["cpu", "qualcomm"])
def test_an_example_keeps_its_accuracy(example, tmp_path, monkeypatch):
    if example == "qualcomm" and not find_spec("onnxruntime_qnn"):
        pytest.skip("needs the qualcomm extra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = runpy.run_path(str(ROOT / "examples" / f"{example}.py"))
    assert names["digits"].accuracy(names["compiled"]) > 0.95
