"""Weights rounded once for each width, from which any mix of widths is put together.

That is sound because each layer is fitted to its float inputs, whatever the other layers' precisions are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from requant.data.dataset import Dataset
from requant.ir import Builder, Graph, Node, Role, rewrite
from requant.precision import Precision
from requant.quantize.calibrated import Calibrated, Precisions
from requant.recover.evaluator import Evaluator
from requant.recover.improve import round_weights
from requant.search.layers import NARROW, ChosenPrecisions, Layers


class Roundings:
    """With no `techniques`, the evaluator chooses them at the first width that is asked for."""

    def __init__(
        self,
        exact: Calibrated,
        layers: Layers,
        calibration: Dataset,
        *,
        evaluator: Evaluator | None = None,
        techniques: Sequence[str] | None = None,
    ) -> None:
        self.exact, self.techniques = exact, techniques
        self._layers, self._calibration, self._evaluator = layers, calibration, evaluator
        self._open = layers.open(exact.graph)
        self._by_width: dict[int, dict[str, Node]] = {}

    def at(self, bits: int) -> dict[str, Node]:
        """The nodes, by name, of the graph in which every open layer has weights of this width."""
        if bits not in self._by_width:
            # Beside 16-bit activations a bias has the least room, and the evaluator sees the weights' error alone.
            choice = {x.name: Precision((self._layers.widened(x) or NARROW).activations or 8, bits) for x in self._open}
            rounded = round_weights(
                self.exact,
                ChosenPrecisions(self._layers, choice),
                self._layers.target.scheme,
                self._calibration,
                self._evaluator,
                only=self.techniques,
                effort=self._layers.options.effort,
            )
            self.techniques = rounded.applied
            self._by_width[bits] = {node.name: node for node in rounded.graph.operations}
        return self._by_width[bits]

    def under(self, precisions: Precisions) -> Calibrated:
        given = precisions.of(self.exact.graph)
        widths = {node.name: given[node].weights for node in self.exact.graph.operations}
        settled = widths.keys() - {node.name for node in self._open}

        def take_rounded(builder: Builder, node: Node) -> Node | None:
            if node.op.role is not Role.WEIGHTED or (bits := widths[node.name]) is None or bits > 8:
                return None
            source = self.at(next(iter(self._by_width), 8) if node.name in settled else bits)
            return builder.add(node.op, node.inputs[0], *map(builder.copy, source[node.name].inputs[1:]))

        graph: Graph = rewrite(self.exact.graph, take_rounded)
        return replace(self.exact, graph=graph, applied=tuple(self.techniques or self.exact.applied))
