import json
import re
import shutil
import subprocess
from collections import OrderedDict
from html import unescape

import pytest
from torch import nn

import requant
from requant.report.report import page
from requant.search.result import SearchPoint
from tests.support.small_models import cnn, draws

MARKUP = "<img src=x onerror=alert(1)>"

PROBE = """<script>
const column = [...document.querySelectorAll("#layers button")].find(button => button.textContent === "Cycles");
const cycles = () => [...document.querySelectorAll("#layers tbody tr")].map(row => row.cells[column.parentElement.cellIndex].textContent);
const seen = {images: document.images.length, text: document.body.innerText, fetched: performance.getEntriesByType("resource").length};
column.click(); seen.up = cycles();
column.click(); seen.down = cycles();
document.documentElement.style.width = "360px"; seen.width = document.body.scrollWidth;
seen.drawn = [".bars", ".function", "#search .line", "#sram rect"].map(part => document.querySelector(part).getBBox().height);
document.body.textContent = JSON.stringify(seen);
</script>"""  # noqa: E501


@pytest.fixture(scope="module")
def report():
    model = nn.Sequential(OrderedDict([(MARKUP, cnn())])).eval()
    compiled = requant.compile(model, draws(8, 1, 3, 8, 8), target="ethos-u55-128", precision="a8w8")
    curve = SearchPoint(cost=9000, sqnr=31, label=MARKUP), SearchPoint(cost=14000, sqnr=44, label="all wide")
    return compiled.report.model_copy(update={"search": curve})


def test_every_form_opens_with_the_verdict(report):
    for form in str(report), report._repr_html_(), page(report):
        assert 0 < form.index(f"{report.sqnr:.1f} dB") < form.index(f"{report.cycles:,}") < form.index("Worst layers")
        assert report.engine in form
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["cycles"] == report.cycles


def test_names_stay_text_and_nothing_is_linked(report):
    for html in report._repr_html_(), page(report):
        assert MARKUP not in html and MARKUP in unescape(html)
        assert not re.search(r"https?:|<link|href=|url\(", html)


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")
def test_the_page_draws_and_sorts_in_a_browser(report, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(page(report) + PROBE, "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    assert MARKUP in seen["text"] and seen["images"] == seen["fetched"] == 0
    assert min(seen["drawn"]) > 10 and seen["width"] <= 360
    cycles = [f"{count:,}" for count in sorted(layer.cycles for layer in report.layers if layer.cycles is not None)]
    blanks = [""] * (len(report.layers) - len(cycles))
    assert (seen["up"], seen["down"]) == (cycles + blanks, cycles[::-1] + blanks)
