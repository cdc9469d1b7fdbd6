"""The report as one page that works offline, and as a summary for notebooks."""

from __future__ import annotations

from functools import cache

import jinja2

from requant.report import plots, text
from requant.report.data import Facts


def page(facts: Facts) -> str:
    return _templates().get_template("page.html").render(facts=facts)


def fragment(facts: Facts) -> str:
    return _templates().get_template("summary.html").render(facts=facts)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("requant.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(plots=plots, text=text)
    return templates
