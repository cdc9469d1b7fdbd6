"""The names by which a recipe gives layers their precisions.

From the widest to the narrowest, they are "*", "blocks", "blocks.*", "blocks.3", "blocks.*.attention",
"blocks.3.attention", and then the last two with ":MatMul" and with ":MatMul#2". The narrowest that a recipe has wins.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from requant.ir import Graph, Node
from requant.ir.graph import lineage
from requant.precision import Precision
from requant.search.layers import Layers

EVERYTHING = "*"
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


def written(layers: Iterable[Node], precisions: Mapping[Node, Precision]) -> dict[str, str]:
    """Few entries that give the same precisions."""
    chains = _chains(layers)
    members: dict[str, list[Node]] = defaultdict(list)
    for node, chain in chains.items():
        for name in dict.fromkeys(chain):
            members[name].append(node)

    entries: dict[str, Precision] = {}

    def right(name: str) -> int:
        return sum(_narrowest(chains[node], entries) == precisions[node] for node in members[name])

    # From the widest name on, each takes the commonest precision below it, if more layers are then right.
    for name in sorted(members, key=lambda name: (chains[members[name][0]].index(name), -len(members[name]))):
        commonest, count = Counter(precisions[node] for node in members[name]).most_common(1)[0]
        if count > right(name):
            entries[name] = commonest
    for name in list(entries)[1:]:  # Narrower entries may have left one with nothing to say.
        kept = entries.pop(name)
        if right(name) < len(members[name]):
            entries[name] = kept
    return {name: str(entries[name]) for name in members if name in entries}


@dataclass(frozen=True)
class NamedPrecisions:
    """What a recipe's entries give."""

    layers: Layers
    entries: Mapping[str, str]

    def of(self, graph: Graph) -> dict[Node, Precision]:
        parsed = {name: Precision.parse(precision) for name, precision in self.entries.items()}
        named = {node: _narrowest(chain, parsed) for node, chain in _chains(self.layers.open(graph)).items()}
        return self.layers.base(graph) | {node: precision for node, precision in named.items() if precision}


def idle(layers: Iterable[Node], entries: Iterable[str]) -> list[str]:
    """The entries that name none of the layers."""
    known = {EVERYTHING, *(name for chain in _chains(layers).values() for name in chain)}
    return [name for name in entries if name not in known]


def names_of(module: str) -> list[str]:
    """Those of a module and of its parents."""
    return [name for path in lineage(module) for name in _patterns(path)]


def _patterns(path: str, suffix: str = "") -> list[str]:
    """With "*" for every number, for the first, and for none. One that starts the path stays: "*" is every layer."""
    return [_NUMBER.sub("*", path, count) + suffix for count in (0, 1)] + [path + suffix]


def _chains(layers: Iterable[Node]) -> dict[Node, list[str]]:
    seen: Counter[tuple[str, str]] = Counter()
    chains = {}
    for node in layers:
        module, kind = node.source.module, node.op.kind
        seen[module, kind] += 1
        own = [*_patterns(module, f":{kind}"), *_patterns(module, f":{kind}#{seen[module, kind]}")]
        chains[node] = [EVERYTHING, *names_of(module), *own]
    return chains


def _narrowest(chain: list[str], entries: Mapping[str, Precision]) -> Precision | None:
    return next((entries[name] for name in reversed(chain) if name in entries), None)
