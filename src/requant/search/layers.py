"""The layers whose precision is open, and the names that a recipe gives them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from requant.ir import Graph, Node, Role
from requant.ops import Join, Pin
from requant.precision import FLOAT, Precision
from requant.quantize.precisions import assign_precisions
from requant.quantize.widths import activations
from requant.recover.candidate import PrecisionOf
from requant.targets.base import Target

NARROW, WIDE = Precision(8, 8), Precision(16, 8)
EVERYTHING = "*"

# A precision for each open layer, by node name.
Choice = Mapping[str, Precision]


def follows(node: Node) -> bool:
    """Whether it only hands on its operands' codes, at whatever width its readers want."""
    return node.op.role is Role.SELECTS and any(not operand.is_constant for _, operand in activations(node))


@dataclass(frozen=True)
class Layers:
    target: Target
    start: PrecisionOf  # What the options ask for.
    overrides: Mapping[str, str]

    def open(self, graph: Graph) -> list[Node]:
        """Those that round, and that no override, pinned encoding or rule of the target has settled."""
        start = self.target.scheme.adjust(graph, self.start(graph))
        narrow, wide = (assign_precisions(graph, default, self.overrides) for default in (NARROW, WIDE))
        return [
            node
            for node in graph.operations
            if (node.is_real or activations(node))
            and not (follows(node) or isinstance(node.op, Join | Pin))
            and narrow[node] != wide[node]
            and start[node] == NARROW
        ]

    def widened(self, node: Node) -> Precision | None:
        """The wide choice for a layer. Where there are floats, they are faster than 16-bit integers."""
        wide = FLOAT if self.target.takes(Precision.parse("dynamic")) else WIDE
        return None if self.target.objection(node, wide) else wide

    def under(self, choice: Choice) -> PrecisionOf:
        """A layer that a technique adds later is wide if the one that feeds it is."""

        def precision_of(graph: Graph) -> dict[Node, Precision]:
            precisions = dict(self.start(graph))
            for node in self.open(graph):
                if node.name in choice:
                    precisions[node] = choice[node.name]
                elif any(precisions[operand].activations == 16 for operand in node.inputs):
                    precisions[node] = self.widened(node) or NARROW
            return precisions

        return precision_of

    def written(self, graph: Graph, precisions: Mapping[Node, Precision]) -> dict[str, str]:
        """Few entries from which `read` gives the same precisions: each name takes the commonest below it."""
        chains = self._chains(graph)
        below: dict[str, Counter[Precision]] = defaultdict(Counter)
        for node, chain in chains.items():
            for name in chain:
                below[name][precisions[node]] += 1
        entries: dict[str, str] = {}
        for chain in chains.values():
            inherited = None
            for name in chain:
                commonest, count = below[name].most_common(1)[0]
                if inherited is None or count > below[name][inherited]:
                    inherited, entries[name] = commonest, str(commonest)
        return entries

    def read(self, entries: Mapping[str, str]) -> PrecisionOf:
        """The most specific entry wins."""

        def precision_of(graph: Graph) -> dict[Node, Precision]:
            precisions = dict(self.start(graph))
            for node, chain in self._chains(graph).items():
                if named := [name for name in chain if name in entries]:
                    precisions[node] = Precision.parse(entries[named[-1]])
            return precisions

        return precision_of

    def _chains(self, graph: Graph) -> dict[Node, list[str]]:
        """Each open layer's names, from the widest: "*", "block", "block.attention", then with ":MatMul" and "#2"."""
        seen: Counter[str] = Counter()
        chains = {}
        for node in self.open(graph):
            kind = f"{node.source.module}:{node.op.kind}"
            seen[kind] += 1
            chains[node] = [EVERYTHING, *lineage(node.source.module), kind, f"{kind}#{seen[kind]}"]
        return chains


def lineage(module: str) -> list[str]:
    names = module.split(".") if module else []
    return [".".join(names[: depth + 1]) for depth in range(len(names))]
