"""A float graph with its statistics: what every technique takes and gives, and what a plan is made from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from requant.ir import Graph, Node
from requant.precision import Precision
from requant.quantize.plan import Plan, make_plan
from requant.quantize.ranges import RangePolicy
from requant.quantize.scheme import Scheme
from requant.quantize.statistics import Statistics


class Precisions(Protocol):
    """Rules by name, and no mapping of nodes, so that the nodes that a technique adds get a precision too."""

    def of(self, graph: Graph) -> Mapping[Node, Precision]: ...


@dataclass(frozen=True, eq=False)
class Calibrated:
    """Its nodes keep their names through every technique."""

    graph: Graph
    statistics: Mapping[str, Statistics]
    device: torch.device = torch.device("cpu")  # noqa: RUF009  # Where it is calibrated again, and rounded.
    policy: RangePolicy = RangePolicy()  # noqa: RUF009
    applied: tuple[str, ...] = ()

    def plan(self, precisions: Precisions, scheme: Scheme) -> Plan:
        return make_plan(self.graph, precisions.of(self.graph), self.statistics, scheme, self.policy)
