"""`compiled.report`: the same facts as data, as text and as a page."""

from __future__ import annotations

from typing import Any

from requant.report.data import Facts
from requant.report.html import fragment
from requant.report.text import text


class Report(Facts, frozen=True):
    """Accuracy, cycles, memory and the worst layers. Print it, show it in a notebook, or read its fields."""

    def to_dict(self) -> dict[str, Any]:
        """Every fact, as plain JSON data."""
        return self.model_dump(mode="json")

    def __str__(self) -> str:
        return text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return fragment(self)
