"""What the techniques take and give."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from requant.ir import Graph, Node
from requant.precision import Precision
from requant.quantize.plan import Plan, make_plan
from requant.quantize.ranges import RangePolicy
from requant.quantize.scheme import Scheme
from requant.quantize.statistics import Statistics

# A function of the graph, so that the nodes that a technique adds get a precision too.
PrecisionOf = Callable[[Graph], Mapping[Node, Precision]]
Effort = Literal["normal", "thorough"]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A calibrated float graph. Its nodes keep their names through every technique."""

    graph: Graph
    statistics: Mapping[str, Statistics]
    policy: RangePolicy = RangePolicy()  # noqa: RUF009
    applied: tuple[str, ...] = ()

    def plan(self, precision_of: PrecisionOf, scheme: Scheme) -> Plan:
        return make_plan(self.graph, precision_of(self.graph), self.statistics, scheme, self.policy)
