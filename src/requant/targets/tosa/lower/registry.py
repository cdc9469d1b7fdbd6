"""Each operator's lowering, with the limits under which it works. Refusals and the support table come from here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from requant.ir import Node, Op
from requant.targets.tosa.chip import Chip

# (emitter, node of the quantized graph, its operator, its lowered operands...) -> its codes, in the node's shape.
# Reals are int8 or int16, booleans are int8 holding 0 or 1, and every plain integer is int32.
Lower = TypeVar("Lower", bound=Callable[..., Node])

# (node of the float graph, the width at which it works, chip) -> why it cannot run there.
Limit = Callable[[Node, int, Chip], str | None]


@dataclass(frozen=True)
class Lowering:
    lower: Callable[..., Node]
    limit: Limit | None


LOWERINGS: dict[type[Op], Lowering] = {}


def lowers(*kinds: type[Op], limit: Limit | None = None) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        LOWERINGS.update(dict.fromkeys(kinds, Lowering(lower, limit)))
        return lower

    return register
