"""`compiled.report`: the same facts as data, as text and as a page."""

from __future__ import annotations

from functools import cache
from typing import Any

import jinja2

from requant.report import plots, text
from requant.report.data import Facts


class Report(Facts, frozen=True):
    """Accuracy, cycles, memory and the worst layers. Print it, show it in a notebook, or read its fields."""

    def to_dict(self) -> dict[str, Any]:
        """Every fact, as plain JSON data."""
        return self.model_dump(mode="json")

    def __str__(self) -> str:
        return text.text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return _templates().get_template("summary.html").render(facts=self)


def page(facts: Facts) -> str:
    """One file that works offline."""
    return _templates().get_template("page.html").render(facts=facts)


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
