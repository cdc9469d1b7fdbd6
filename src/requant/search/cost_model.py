"""What each layer costs at each precision.

Where a target estimates cycles, the figures are those, from whole builds at one precision each. Elsewhere they are a
proxy: the bytes that a layer reads and writes, plus one for every 64 multiplications of 8 bits. Those of 16 bits count
twice, and floats four times.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from requant.budget import Figures
from requant.codegen.build import Artifact
from requant.ir import Graph, Node
from requant.ops import MatMul
from requant.precision import Precision
from requant.quantize.scheme import Scheme
from requant.quantize.widths import FLOAT_BITS, follows
from requant.recover.work import elements, multiplications, weight_count
from requant.search.layers import NARROW

_MACS_PER_BYTE = 64


class CostModel:
    """The proxy."""

    flash_cost = 0.0  # Of one byte.

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme

    def layer(self, node: Node, precision: Precision) -> float:
        """Without writing its result."""
        width = (precision.activations or FLOAT_BITS) / 8
        read = sum(elements(x) for x in node.inputs if not x.is_constant) * width
        if isinstance(node.op, MatMul):
            return read + multiplications(node) * width**2 / _MACS_PER_BYTE
        if not (count := weight_count(node)):
            return read
        stored = self._scheme.weight_codes(precision.weights, precision.activations).bits if precision.weights else 32
        return read + count * stored / 8 + multiplications(node) * width * (2 if stored == 16 else 1) / _MACS_PER_BYTE

    def tensor(self, node: Node, bits: int) -> float:
        """Writing a result, and moving it about on the way to its readers."""
        return elements(node) * bits / 8

    def conversion(self, node: Node, bits: int, wanted: int) -> float:
        return elements(node) * (bits + wanted) / 8

    def flash(self, node: Node, bits: int | None) -> float:
        return 0.0


@dataclass(frozen=True)
class Profile:
    """One build."""

    cycles: Mapping[str, int]
    figures: Figures

    @classmethod
    def of(cls, artifact: Artifact) -> Profile:
        cycles: Counter[str] = Counter()
        for cost in artifact.costs:
            cycles.update({layer.node: layer.cycles for layer in cost.layers})
        return cls(cycles, artifact.figures)

    @property
    def flash(self) -> int:
        return self.figures.flash or 0


class CycleModel(CostModel):
    """From builds at a8w8 and at a16w8, and at `thin_bits`-wide weights. Without the second, 16 bits cost double."""

    def __init__(
        self, graph: Graph, narrow: Profile, wide: Profile | None, thin: Profile, thin_bits: int, flash_worth: float
    ) -> None:
        """`flash_worth` is that of all the flash, as a share of the cycles."""
        self.flash_cost = flash_worth * sum(narrow.cycles.values()) / max(narrow.flash, 1)
        self._narrow, self._thin, self._thin_bits = narrow, thin, thin_bits
        wide_cycles = wide.cycles if wide else {name: 2 * cycles for name, cycles in narrow.cycles.items()}
        self._extra = {x: max(wide_cycles.get(x.name, 0) - narrow.cycles.get(x.name, 0), 0) for x in graph.nodes}
        # A pass over a tensor, as a conversion is, costs about what the model's cheaper passes do for each element.
        rates = sorted(wide_cycles[x.name] / elements(x) for x in graph.operations if wide_cycles.get(x.name))
        self._rate = min(rates[len(rates) // 4], 3.0) if rates else 1.0
        self._moving: Counter[Node] = Counter()
        for node in reversed(graph.operations):
            if follows(node):
                operands = [x for x in node.inputs if x.is_real and not x.is_constant]
                for operand in operands:
                    self._moving[operand] += (self._extra[node] + self._moving[node]) // len(operands)
        weights = sum(map(weight_count, graph.operations))
        saved = (narrow.flash - thin.flash) / (8 - thin_bits) if thin_bits < 8 else 0.0
        self._flash_per_bit = max(saved, 0.0) / max(weights, 1)

    def layer(self, node: Node, precision: Precision) -> float:
        cycles = float(self._narrow.cycles.get(node.name, 0))
        if precision.weights is not None and self._thin_bits <= precision.weights < 8:
            # Time falls with the weights' bytes until the layer no longer waits for them.
            thin = min(self._thin.cycles.get(node.name, 0), cycles)
            slope = max((cycles - thin) / (8 - self._thin_bits), cycles / 8)
            cycles = max(thin, cycles - slope * (8 - precision.weights))
        return cycles + (self._extra[node] - self._writing(node) if precision.activations != NARROW.activations else 0)

    def tensor(self, node: Node, bits: int) -> float:
        return self._writing(node) + self._moving[node] if bits > 8 else 0.0

    def conversion(self, node: Node, bits: int, wanted: int) -> float:
        return self._rate * elements(node) * 3 / 4

    def flash(self, node: Node, bits: int | None) -> float:
        """The bytes beyond those at 8 bits."""
        return ((bits or 8) - 8) * weight_count(node) * self._flash_per_bit

    def _writing(self, node: Node) -> float:
        return min(self._extra[node] / 2, self._rate * elements(node) / 4)
