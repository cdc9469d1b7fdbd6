"""The uncut graph on batches of samples: those to fit on, and others that judge a cut by the error in the outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from requant.data.dataset import Dataset
from requant.data.training import TrainingSet, without_labels
from requant.ir import Graph, Node
from requant.ir.evaluate import Feed
from requant.ops import Edge, Linear, Pin
from requant.options import Effort
from requant.prune.cuts import refittable
from requant.quantize.statistics import SATURATED
from requant.recover.rows import extent
from requant.recover.scores import logits
from requant.recover.work import elements, multiplications
from requant.simplify.support.axes import is_view
from requant.train.augment import augmentations
from requant.train.examples import Examples
from requant.train.losses import classifier
from requant.train.network import Network, size_of

ROWS_PER_INPUT = 8
_WORK = {"fast": 1 << 37, "normal": 1 << 39, "thorough": 1 << 41}  # In multiplications of one pass.
_FEWEST, _USUAL, _MOST = 32, 320, 2048  # Samples to fit on.
_SPARED_FROM, _MOST_JUDGING = 256, 256
_LARGEST_BATCH, _BATCH_ELEMENTS, _HELD_ELEMENTS = 128, 1 << 26, 1 << 28
_PER_ELEMENT = 32  # In multiplications.


class Teacher:
    """A model with state gets the uncut graph's, and its next state counts as an output."""

    def __init__(self, graph: Graph, training: TrainingSet, effort: Effort, device: torch.device) -> None:
        self.graph, self.device, self.layers = graph, device, refittable(graph)
        self._network, self._generator = Network(graph, device), torch.Generator().manual_seed(0)
        sizes = [elements(node) for node in graph.operations] or [1]
        self.work = sum(map(multiplications, graph.operations)) + _PER_ELEMENT * sum(sizes)  # For one sample.
        self._size = min(max(_BATCH_ELEMENTS // sum(sizes), 1), _LARGEST_BATCH)
        needed = max((ROWS_PER_INPUT * extent(x)[1] // positions(x) for x in self.layers), default=0)
        affordable = max(min(_WORK[effort] // self.work, _HELD_ELEMENTS // max(sizes)), _FEWEST)
        wanted, judging = min(max(needed, _USUAL), _MOST, affordable), min(affordable // 4, _MOST_JUDGING)

        held, kept = self._feeds(training.held, judging), self._feeds(training.samples, wanted + judging)
        spared = min(len(kept) // 4 if len(kept) >= _SPARED_FROM else max(len(kept) - wanted, 0), judging - len(held))
        self.judging = self._batches(held) + self._batches(kept[:spared])
        self.fitting = self._batches(kept[spared : spared + wanted])
        self.fitting += self._varied(kept[spared:], wanted - len(kept) + spared)

    def error(self, student: Graph, batches: int | None = None) -> float:
        """The ratio of noise to signal in the scores or other real outputs, on the first judging batches."""
        network, scored, chosen = Network(student, self.device), _scored(student), self.judging[:batches]
        noise = torch.zeros(len(scored), device=self.device)
        for batch, expected in zip(chosen, self._expected, strict=False):
            values = network(batch)
            pairs = zip(scored, expected, strict=True)
            noise += torch.stack([_centred(_usable(values[x] - y, y), axis).square().sum() for (x, axis), y in pairs])
        return float((noise / self._signals).mean().nan_to_num(1e6, 1e6)) / sum(map(size_of, chosen))

    def gradients(self, batch: Feed, layers: Collection[Node], seed: int) -> dict[Node, tuple[Tensor, Tensor]]:
        """Each layer's operand, and the gradient at its result of a random projection of the outputs.

        The projection of a change has the `error` of that change as its mean square.
        """
        generator, scored = torch.Generator().manual_seed(seed), _scored(self.graph)
        with torch.enable_grad():
            values: dict[Node, Tensor] = {}
            for node in (node for node in self.graph.nodes if not node.is_constant):
                values[node] = self._network.compute(node, values, batch)
                if node in layers:
                    values[node].requires_grad_()
            total = torch.zeros((), device=self.device)
            for (node, axis), signal in zip(scored, self._signals, strict=True):
                probe = _centred(torch.randn(values[node].shape, generator=generator).to(self.device), axis)
                total = total + (_usable(values[node], values[node]) * probe).sum() / (signal * len(scored)).sqrt()
            results = [values[layer] for layer in layers]
            found = torch.autograd.grad(total, results, materialize_grads=True) if total.requires_grad else None
        pairs = zip(layers, found or map(torch.zeros_like, results), strict=True)
        return {layer: (values[layer.inputs[0]].detach(), gradient.nan_to_num(0, 0, 0)) for layer, gradient in pairs}

    @cached_property
    def row_weights(self) -> list[dict[str, Tensor]]:
        """For each fitting batch, how much each token of a linear layer matters. Padding does not at all."""
        layers = [x for x in self.layers if isinstance(x.op, Linear) and x.rank > 2 and positions(x) > 1]
        found = []
        for seed, batch in enumerate(self.fitting):
            gradients = self.gradients(batch, layers, seed) if layers else {}
            sizes = {x.name: gradient.norm(dim=-1).flatten(1) for x, (_, gradient) in gradients.items()}
            found.append({name: (x / x.sum(1, keepdim=True)).nan_to_num(0.0) for name, x in sizes.items()})
        return found

    @cached_property
    def _expected(self) -> list[list[Tensor]]:
        return [[values[x] for x, _ in _scored(self.graph)] for values in map(self._network, self.judging)]

    @cached_property
    def _signals(self) -> Tensor:
        """Each scored value's energy in one sample."""
        axes = [axis for _, axis in _scored(self.graph)]
        each = (
            [_centred(_usable(x, x), at).square().sum() for x, at in zip(xs, axes, strict=True)]
            for xs in self._expected
        )
        return torch.stack([torch.stack(x) for x in each]).sum(0).clamp(min=1e-20) / sum(map(size_of, self.judging))

    def _feeds(self, samples: Dataset, most: int) -> list[Feed]:
        """In a random order."""
        runs = Examples.whole(without_labels(samples), self.graph, self.device, most).all
        feeds = [feed for run in runs for feed in run]
        return [feeds[index] for index in torch.randperm(len(feeds), generator=self._generator).tolist()]

    def _batches(self, feeds: Sequence[Feed]) -> list[Feed]:
        return [batch for (batch,) in Examples([feed] for feed in feeds).batches(self._size)]

    def _varied(self, feeds: Sequence[Feed], wanted: int) -> Iterator[Feed]:
        """Where samples are too few, the mildest changes that move a signal make more."""
        kinds, examples = list(augmentations(self.graph, feeds).values())[:2], Examples([feed] for feed in feeds)
        for start in range(0, wanted if kinds else 0, self._size):
            (batch,), (other,), (third,) = examples.draw(min(self._size, wanted - start), 3, self._generator)
            yield kinds[-1](batch, other, third, self._generator)


def can_be_judged(graph: Graph) -> bool:
    return bool(_scored(graph))


def positions(layer: Node) -> int:
    """The rows that a layer multiplies by its weights in one call."""
    return max(elements(layer) // len(layer.inputs[1].data), 1)


def _scored(graph: Graph) -> list[tuple[Node, int | None]]:
    """Probabilities and classes are judged by their logits, which come with their axis."""
    found = (classifier(node) or (_margins(node, graph), None) for node in graph.outputs.values())
    return [(node, axis) for node, axis in found if node.is_real and not node.is_constant]


def _margins(output: Node, graph: Graph) -> Node:
    """A softmax over two classes has become the sigmoid of their differences."""
    node = output
    while isinstance(node.op, Edge | Pin) or is_view(node):
        node = node.inputs[0]
    return next((x for x in node.inputs if 2 in x.shape and x in logits(graph)), output)


def _usable(x: Tensor, expected: Tensor) -> Tensor:
    return x.where(expected.abs() < SATURATED, 0.0)


def _centred(batch: Tensor, axis: int | None) -> Tensor:
    """A softmax ignores what all its logits share."""
    return batch if axis is None else batch - batch.mean(axis + 1, keepdim=True)
