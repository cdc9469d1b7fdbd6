"""Tell probabilities and class scores from other outputs, such as waveforms, embeddings and coordinates."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from requant.ir import Graph, Node
from requant.numerics.encoding import Array
from requant.ops import Pointwise, Softmax, Table
from requant.ops.boundary import parts_of
from requant.quantize.widths import returned, sources_of

_FEW_CLASSES = 24  # Up to this many, scores need no peak to be taken for scores.
_PEAK = 1.25  # How many times farther from the mean the largest of many scores lies than the smallest.
_PEAK_DEVIATIONS = 2.5  # And in standard deviations. Coordinates that fill a picture reach about 2.
_FIXED_SHARE = 0.8  # Of the rows' spread, the most that may be the same in every row.


def probabilities(graph: Graph) -> set[tuple[str, int]]:
    """The outputs that come from a softmax or a sigmoid, with the index of the part. One that is whole is part 0."""
    sources = sources_of(graph)
    return {
        (name, index)
        for name, node in graph.outputs.items()
        for index, part in enumerate(parts_of(node))
        if sources[part] and all(map(_gives_probabilities, sources[part]))
    }


def logits(graph: Graph) -> list[Node]:
    """What the softmaxes and sigmoids at the outputs read."""
    sources = sources_of(graph)
    return [x.inputs[0] for node in returned(graph) for x in sources[node] if _gives_probabilities(x)]


def _gives_probabilities(node: Node) -> bool:
    if isinstance(node.op, Pointwise | Table):
        low, high = sorted(node.op.evaluate(torch.tensor([-1e6, 1e6])).tolist())
        return bool(abs(low) < 1e-3 and abs(high - 1) < 1e-3)
    return isinstance(node.op, Softmax)


@dataclass
class ScoreEvidence:
    """What a float output's values say of whether each of its rows holds a score for each class."""

    classes: int = 0
    rows: int = 0
    distributions: int = 0  # Rows that sum to 1, as they are or after exp.
    unit_vectors: int = 0
    has_negatives: bool = False
    above: float = 0.0  # The sums of each row's largest distances from its mean.
    below: float = 0.0
    deviations: float = 0.0  # The sum of the rows' standard deviations, and that of their squares.
    variances: float = 0.0
    pattern: Array | float = 0.0  # The sum of the rows, each less its mean.

    def add(self, values: Array) -> Array | None:
        """Returns the values as [row, class], if they are [classes], [batch, classes] or [batch, classes, 1, 1]."""
        classes = values.shape[min(1, values.ndim - 1)] if values.ndim else 1
        if classes < 2 or any(size != 1 for size in values.shape[2:]) or not values.size:
            return None
        rows = values.reshape(-1, classes)
        finite = rows.astype(np.float64).clip(-1e30, 1e30)
        low, mean, high = finite.min(1), finite.mean(1), finite.max(1)
        total = np.where(low >= 0, finite.sum(1), np.exp(np.minimum(finite, 1)).sum(1))
        self.pattern = (finite - mean[:, None]).sum(0) + (self.pattern if classes == self.classes else 0.0)
        self.deviations += float(finite.std(1).sum())
        self.variances += float(finite.var(1).sum())
        self.classes, self.rows = classes, self.rows + len(rows)
        self.distributions += int((np.abs(total - 1) < 1e-3).sum())
        self.unit_vectors += int((np.abs(np.square(finite).sum(1) - 1) < 1e-3).sum())
        self.has_negatives |= bool((low < 0).any())
        self.above += float((high - mean).sum())
        self.below += float((mean - low).sum())
        return rows

    @property
    def is_distribution(self) -> bool:
        return 0 < self.rows == self.distributions

    @property
    def is_peaked(self) -> bool:
        """Many logits, of which one stands out, and not always the same."""
        stands_out = self.above > max(_PEAK * self.below, _PEAK_DEVIATIONS * self.deviations)
        fixed = float(np.square(self.pattern).mean()) > _FIXED_SHARE * self.rows * self.variances
        return self.classes > _FEW_CLASSES and self._may_be_logits and stands_out and (self.rows == 1 or not fixed)

    @property
    def is_few_logits(self) -> bool:
        """By their values, these cannot be told from a short embedding."""
        return 0 < self.classes <= _FEW_CLASSES and self._may_be_logits

    @property
    def _may_be_logits(self) -> bool:
        return self.has_negatives and self.unit_vectors < self.rows
