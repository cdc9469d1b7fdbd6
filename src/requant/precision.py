"""The widths at which an operator works."""

from __future__ import annotations

import re
from dataclasses import dataclass

from requant.errors import Error


@dataclass(frozen=True)
class Precision:
    """`activations` is the width of what the operator reads; None leaves that, or the weights, in float."""

    activations: int | None
    weights: int | None

    @classmethod
    def parse(cls, name: str) -> Precision:
        if name in _NAMED:
            return _NAMED[name]
        if (match := re.fullmatch(r"a(8|16)w([4-8]|16)", name)) is None:
            raise Error(f"There is no precision {name!r}. `requant targets` lists each target's precisions.")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return next((name for name, named in _NAMED.items() if named == self), f"a{self.activations}w{self.weights}")


FLOAT = Precision(None, None)
DYNAMIC = Precision(None, 8)  # The runtime quantizes each activation as it comes.
_NAMED = {"float": FLOAT, "dynamic": DYNAMIC}
