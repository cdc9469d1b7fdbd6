"""The uncut graph on batches of samples: those to fit on, and others that judge a cut by the error in the outputs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from requant.data.dataset import Dataset
from requant.data.training import TrainingSet, without_labels
from requant.ir import Graph, Node
from requant.ir.evaluate import Feed
from requant.ops import Linear
from requant.options import Effort
from requant.prune.cuts import refittable
from requant.quantize.statistics import SATURATED
from requant.recover.rows import extent
from requant.recover.work import elements, multiplications
from requant.simplify.support.axes import channel_axis
from requant.train.augment import augmentations
from requant.train.examples import Examples
from requant.train.losses import Imitation, Values
from requant.train.network import Network, size_of

ROWS_PER_INPUT = 8
_WORK = {"fast": 1 << 37, "normal": 1 << 39, "thorough": 1 << 41}  # In multiplications of one pass.
_FEWEST, _USUAL, _MOST = 32, 320, 2048  # Samples to fit on.
_SPARED_FROM, _MOST_JUDGING, _MOST_CHECKING = 256, 256, 64
_LARGEST_BATCH, _BATCH_ELEMENTS, _HELD_ELEMENTS = 128, 1 << 26, 1 << 28
_SURVEYED = 96  # Samples that show how much is unseen.
_NOISE, _RUINED = 1e-3, 1e6  # Ratios of noise to signal.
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
        self.checking = self._batches([*kept[:spared], *held][:_MOST_CHECKING])  # They say how far to trust a fit.
        self.fitting = self._batches(kept[spared : spared + wanted])
        self._real = self.fitting[:]
        self.fitting += self._varied(kept[spared:], wanted - len(kept) + spared)

    @property
    def can_judge(self) -> bool:
        return bool(self._imitation.terms)

    def error(self, student: Graph, batches: int | None = None) -> float:
        """The loss of distillation on the first judging batches, as the noise-to-signal ratio that loses as much."""
        network, imitation = Network(student, self.device), Imitation(student, self.graph, self._seen)
        pairs = zip(self.judging[:batches], self._expected, strict=False)
        kept = [term.student for term in imitation.terms]
        if len(kept) < len(self._imitation.terms):  # A value that stood for an output is cut.
            return _RUINED
        losses = [(size_of(batch), float(imitation(network(batch, None, kept), expected))) for batch, expected in pairs]
        loss = sum(size * x for size, x in losses) / sum(size for size, _ in losses) / self._loss_per_noise
        return loss if math.isfinite(loss) else _RUINED

    def gradients(
        self, batch: Feed, layers: Collection[Node], seed: int, probes: int = 1
    ) -> dict[Node, tuple[Tensor, Tensor]]:
        """Each layer's operand, and the gradients at its result of random projections of the outputs, stacked.

        The projection of a change has the `error` of that change as its mean square.
        """
        generator = torch.Generator().manual_seed(seed)
        with torch.enable_grad():
            values: dict[Node, Tensor] = {}
            for node in (node for node in self.graph.nodes if not node.is_constant):
                values[node] = self._network.compute(node, values, batch)
                if node in layers:
                    values[node].requires_grad_()
            found = {layer: values[layer].new_zeros(probes, *values[layer].shape) for layer in layers}
            for index in range(probes):
                total = self._imitation.probe(values, generator) / math.sqrt(self._loss_per_noise)
                if total.requires_grad:
                    each = torch.autograd.grad(
                        total, [values[x] for x in layers], retain_graph=True, materialize_grads=True
                    )
                    for layer, gradient in zip(layers, each, strict=True):
                        found[layer][index] = gradient.nan_to_num(0, 0, 0)
        return {layer: (values[layer.inputs[0]].detach(), found[layer]) for layer in layers}

    def row_weights(self, batch: Feed) -> dict[str, Tensor]:
        """For a fitting or checking batch, how much each token of a linear layer matters. Padding does not at all."""
        return self._row_weights[id(batch)]

    @cached_property
    def _row_weights(self) -> dict[int, dict[str, Tensor]]:
        layers = [x for x in self.layers if isinstance(x.op, Linear) and x.rank > 2 and positions(x) > 1]
        found = {}
        for seed, batch in enumerate((*self.fitting, *self.checking)):
            gradients = self.gradients(batch, layers, seed) if layers else {}
            sizes = {x.name: gradient[0].norm(dim=-1).flatten(1) for x, (_, gradient) in gradients.items()}
            found[id(batch)] = {name: (x / x.sum(1, keepdim=True)).nan_to_num(0.0) for name, x in sizes.items()}
        return found

    @cached_property
    def unseen(self) -> dict[str, float]:
        """For each layer, the share of its operand's variance that the samples are expected to lack.

        Late channels answer to a few classes each. What one sample alone brings to a channel estimates what those
        that are missing would, as in Good and Turing's estimate.
        """
        energies: dict[Node, list[Tensor]] = {layer: [] for layer in self.layers}
        batches = self._real[: -(-_SURVEYED // self._size)]
        for values in map(self._network, batches):
            for layer, found in energies.items():
                x = values[layer.inputs[0]].movedim(channel_axis(layer) + 1, 1)
                found.append(x.reshape(*x.shape[:2], -1).square().mean(2))
        surveyed, shares = sum(map(size_of, batches)) / sum(map(size_of, self._real)), {}
        for layer, found in energies.items():
            loudest = (energy := torch.cat(found)).topk(min(len(energy), 2), 0).values
            shares[layer.name] = surveyed * float(((loudest[0] - loudest[-1]).sum() / energy.sum()).nan_to_num(0.0))
        return shares

    @cached_property
    def _seen(self) -> Values:
        return self._network(self.judging[0])

    @cached_property
    def _imitation(self) -> Imitation:
        return Imitation(self.graph, self.graph, self._seen)

    @cached_property
    def _expected(self) -> list[Values]:
        return [self._network(batch, None, [term.teacher for term in self._imitation.terms]) for batch in self.judging]

    @cached_property
    def _loss_per_noise(self) -> float:
        """Of white noise in the outputs, so that a cut's error can be set against an SQNR."""
        generator, losses = torch.Generator().manual_seed(0), []
        for expected in self._expected:
            noisy = {}
            for node in dict.fromkeys(term.teacher for term in self._imitation.terms):
                power = (x := expected[node]).where(x.abs() < SATURATED, 0.0).square().mean()
                noisy[node] = x + (_NOISE * power).sqrt() * torch.randn(x.shape, generator=generator).to(x)
            losses.append(float(self._imitation(noisy, expected)))
        return max(statistics.fmean(losses, list(map(size_of, self.judging))) / _NOISE, 1e-6)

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


def positions(layer: Node) -> int:
    """The rows that a layer multiplies by its weights in one call."""
    return max(elements(layer) // len(layer.inputs[1].data), 1)
