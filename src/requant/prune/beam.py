"""A beam search over sets of larger strides. They change all that follows them, so a refit judges each set."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, cached_property

from requant.ir import Graph, Node
from requant.ops.spatial import Pair
from requant.options import Effort
from requant.prune.cuts import Cut
from requant.prune.knapsack import Positions, Solution
from requant.prune.refit import Student
from requant.prune.strides import larger_strides, strided
from requant.prune.teacher import Teacher
from requant.prune.units import Units
from requant.recover.rows import extent
from requant.recover.work import elements
from requant.train.network import size_of

Stride = tuple[str, int, int]  # A layer, an axis of its window, and the stride.
Strides = frozenset[Stride]

_WORK = {"fast": 1 << 33, "normal": 1 << 37, "thorough": 1 << 40}  # For the refits at one depth.
_SAMPLES, _MOST_TRIALS, _WIDTH = 96, 10, 2
_REFIT_LEAVES = 0.3  # Of a stride's error, where no refit has measured it.


class Beam:
    def __init__(self, teacher: Teacher, units: Units, effort: Effort) -> None:
        self._teacher, self._units = teacher, units
        self._nodes = {node.name: node for node in teacher.graph.operations}
        self._positions: dict[Strides, Positions] = {}
        self._measured: dict[Strides, float] = {frozenset(): 0.0}
        refit = 3 * _SAMPLES * teacher.work + sum(4 * extent(layer)[1] ** 3 for layer in teacher.layers)
        self.trials = min(_WORK[effort] // max(refit, 1), _MOST_TRIALS)

    def ranked(self, solve: Callable[[Positions], Solution], aim: float) -> list[Strides]:
        """The best first, by their own error and that of the other cuts which `solve` finds them to need."""
        solved = cache(lambda strides: solve(self.positions(strides)))

        def merit(strides: Strides) -> tuple[float, float]:
            return max(solved(strides).load - aim, 0.0), solved(strides).error + self._error(strides)

        ranked, beam = [Strides()], [Strides()]
        while True:
            wider = (x | {one} for x in beam for one in self._singles if all(one[:2] != y[:2] for y in x))
            tried = sorted(filter(self.positions, dict.fromkeys(wider)), key=merit)[: self.trials or _WIDTH]
            for strides in tried:
                if self.trials and strides not in self._measured and solved(strides).load <= aim:
                    batches = -(-_SAMPLES // size_of(self._teacher.fitting[0]))
                    refitted = self._student(strides).refitted(self._teacher, batches)
                    self._measured[strides] = self._teacher.error(refitted)
            beam, best = sorted(tried, key=merit)[:_WIDTH], min(map(merit, ranked))
            ranked += tried
            if not beam or merit(beam[0]) >= best:
                return sorted(ranked, key=merit)

    def positions(self, strides: Strides) -> Positions:
        """Empty where the shapes do not allow the strides."""
        if strides not in self._positions:
            made = strided(self._teacher.graph, self.by_layer(strides))
            self._positions[strides] = dict(self._shares(made[0])) if made else {}
        return self._positions[strides]

    def by_layer(self, strides: Strides) -> dict[str, Pair]:
        pairs: dict[str, Pair] = {}
        for name, axis, stride in sorted(strides):
            old: Pair = pairs.get(name) or self._nodes[name].op.window.stride  # type: ignore[attr-defined]
            pairs[name] = (old[0], stride) if axis else (stride, old[1])
        return pairs

    @cached_property
    def _singles(self) -> dict[Stride, float]:
        """Those that the shapes allow, each with a guess at its error."""
        allowed = (x for x in larger_strides(self._teacher.graph) if self.positions(frozenset([x])))
        left = _REFIT_LEAVES if self.trials else 1.0  # No refit will check the guess.
        return {x: left * self._teacher.error(self._student(frozenset([x])).graph, 1) for x in allowed}

    def _error(self, strides: Strides) -> float:
        if strides in self._measured:
            return self._measured[strides]
        alone = {x: self._measured.get(frozenset([x]), self._singles[x]) for x in sorted(strides)}
        return max(sum(alone.values()), *(self._measured.get(strides - {x}, 0.0) + alone[x] for x in alone))

    def _student(self, strides: Strides) -> Student:
        return Student.of(self._units, {name: Cut(stride=pair) for name, pair in self.by_layer(strides).items()})

    def _shares(self, cut: Graph) -> Iterator[tuple[Node, float]]:
        """A mean's work follows its operand."""
        for node in cut.operations:
            if (old := self._nodes.get(node.name)) and old.inputs:
                new, before = (x if node.shape != old.shape else x.inputs[0] for x in (node, old))
                if (share := elements(new) / elements(before)) < 1:
                    yield old, share
