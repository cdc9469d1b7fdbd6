"""Train a graph's weights to give what the float model gives, or to lower the user's loss on labels.

Short trials choose the augmentation. A run is kept only if it does better on held-out samples than its start.
Lengths follow from the graph's size, never from a clock, and every draw is seeded.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from requant.data.training import LABEL, TrainingSet
from requant.ir import Graph, Node
from requant.ir.evaluate import CPU
from requant.ir.program import Signature
from requant.options import Effort
from requant.progress import bar
from requant.quantize.executors import BySample
from requant.quantize.plan import Plan
from requant.ranks import Ranks
from requant.recover.work import elements, multiplications
from requant.train.augment import Augmentation, augmentations
from requant.train.examples import Batch, Examples
from requant.train.losses import Imitation, LabelLoss, Values
from requant.train.network import Network, Use, size_of
from requant.train.units import Units
from requant.train.weights import Weights

_MOST_STEPS = {"fast": 400, "normal": 4000, "thorough": 12000}
_WORK = {"fast": 1 << 37, "normal": 1 << 40, "thorough": 1 << 44}  # In multiplications of the forward pass.
_PER_OPERATION, _PER_ELEMENT, _PER_WEIGHT = 1 << 20, 32, 64  # What each costs in multiplications.
_ROUNDED_SHARE = 1 / 8  # Through rounding, the weights start near their end.
_LARGE_LOSS, _LEAST_SHARE = 0.04, 1 / 4  # A start under this loss has less to gain, and gets a shorter run.
_RATE, _HIGHEST_RATE = 0.05, 0.015  # The first is for each unit of the start's relative error.
_SLOWER = 0.2  # The rate after a run that ended worse than it began.
_LUCK = 1.25  # The best of several short trials may seem this much better than it is.
_BETAS, _WARM_UP = (0.9, 0.99), 0.05
_FEWEST_STEPS, _TRIAL_STEPS = 20, 100
_FEWEST_EPOCHS = 4  # A run with fewer cannot learn its samples by heart, and gets no augmentation.
_ROWS, _FEWEST_ROWS, _BATCH_ELEMENTS = 32, 4, 1 << 25
_MOST_JUDGED, _FEWEST_JUDGED = 256, 32
_NEGLIGIBLE = 1e-9  # A student this near has nothing to learn.


@dataclass(frozen=True)
class Distiller:
    teacher: Graph  # In float, with the inputs and outputs of its students.
    training: TrainingSet
    signature: Signature
    effort: Effort = "normal"
    device: torch.device = CPU

    @torch.inference_mode(False)
    def run(self, student: Graph, plan: Plan | None = None, *, share: float = 1.0) -> Graph:
        """`student` with trained weights, or with a `plan` for it, the plan's graph with trained codes.

        That graph itself is returned if nothing is gained. Zeros of `student` stay. `share` scales the length.
        """
        weights = Weights(student, plan)
        if not weights.slots:
            return weights.graph
        lesson, labelled = Lesson(self, weights), self.training.loss is not None
        start = lesson.judged(lesson.units.zeros()) if labelled or lesson.imitation.terms else 0.0
        if not labelled and start < _NEGLIGIBLE:
            return weights.graph
        rate = _HIGHEST_RATE if labelled else min(_RATE * math.sqrt(start), _HIGHEST_RATE)
        need = 1.0 if labelled else min(max(math.sqrt(start / _LARGE_LOSS), _LEAST_SHARE), 1.0)
        length = max(round(lesson.affordable * share * (need if plan is None else _ROUNDED_SHARE)), _FEWEST_STEPS)

        kinds: dict[str, Augmentation | None] = {"no augmentation": None}
        if lesson.imitation.terms and length * lesson.size > _FEWEST_EPOCHS * len(self.examples[0].all):
            kinds |= augmentations(self.teacher, [example[0] for example in self.examples[0].all])
        short = max(length // 12, min(length // 4, _TRIAL_STEPS))
        trials = {name: lesson.train(short, rate, kind, f"Trying {name}") for name, kind in kinds.items()}
        chosen = min(trials, key=lambda name: trials[name].loss)
        last = lesson.train(length, rate * (1 if trials[chosen].loss < start else _SLOWER), kinds[chosen], "Distilling")
        best = last if last.loss < min(start, _LUCK * trials[chosen].loss) else trials[chosen]
        return weights.written(lesson.units.values(best.parameters)) if best.loss < start else weights.graph

    @cached_property
    def examples(self) -> tuple[Examples, Examples]:
        """Those to train on, and those that judge."""
        training = self.training
        if training.loss is not None and LABEL not in next(training.held.feeds()):
            training = TrainingSet.of(training.samples, None, training.loss, training.batch)
        judged = min(max(_WORK[self.effort] // _work(self.teacher) // 16, _FEWEST_JUDGED), _MOST_JUDGED)
        kept = Examples.windows(training.samples, self.teacher, self.device)
        return kept, Examples.whole(training.held, self.teacher, self.device, judged)


@dataclass(frozen=True)
class Run:
    parameters: Sequence[Tensor]
    loss: float  # On the held-out samples.


class Lesson:
    """One student. Under torchrun every rank draws the same batch, and takes its share of it."""

    def __init__(self, distiller: Distiller, weights: Weights) -> None:
        teacher, training, device = distiller.teacher, distiller.training, distiller.device
        self._weights, (self._examples, self._held) = weights, distiller.examples
        self._teacher, self._student = Network(teacher, device), Network(weights.running, device)
        work = "distill", distiller.effort, training.loss is None
        self._ranks: Ranks = BySample(weights.graph, training.samples).join(work)

        calls, rows = len(self._examples.all[0]), training.batch or 1
        fitting = _BATCH_ELEMENTS // (calls * max(sum(map(elements, teacher.operations)), 1))
        self.size = max(min(_ROWS // rows, fitting), _FEWEST_ROWS // rows, 1)  # Examples in a batch.
        # The teacher runs forwards, and the student forwards and, at twice the cost, backwards.
        each = self.size * (_work(teacher) + 3 * _work(weights.graph)) // 4 + _PER_OPERATION * len(teacher.operations)
        step = calls * each + _PER_WEIGHT * sum(slot.constant.data.size for slot in weights.slots)
        self.affordable = min(_WORK[distiller.effort] // step, _MOST_STEPS[distiller.effort])  # Steps.

        generator = torch.Generator().manual_seed(0)
        seen = [self._examples.draw(self.size, 1, generator)[0] for _ in range(4)]
        with torch.no_grad():
            self.imitation = Imitation(weights.running, teacher, [*_calls(self._teacher, seen[0])][-1])
            self.units = Units(weights, (x for batch in seen for x in _calls(self._student, batch)), device)
            held = [] if training.loss else self._held.batches(self.size)
            self._expected = list(map(self._taught, held))
        self._labels = training.loss and LabelLoss(training.loss, weights.running, distiller.signature, training.batch)

    def train(self, steps: int, rate: float, augmentation: Augmentation | None, description: str) -> Run:
        parameters, generator = self.units.zeros(), torch.Generator().manual_seed(0)
        optimizer = torch.optim.Adam(parameters, betas=_BETAS, eps=1e-12, foreach=True)
        for step in bar(range(steps), description):
            rising, falling = (step + 1) / max(_WARM_UP * steps, 1), (1 + math.cos(math.pi * step / steps)) / 2
            optimizer.param_groups[0]["lr"] = rate * min(rising, falling)
            batch, *others = self._examples.draw(self.size, 3 if augmentation else 1, generator)
            varied = [augmentation(batch[0], others[0][0], others[1][0], generator)] if augmentation else None
            self._set_gradients(parameters, batch, varied)
            optimizer.step()
        return Run([x.detach() for x in parameters], self.judged(parameters))

    @torch.no_grad()
    def judged(self, parameters: Sequence[Tensor]) -> float:
        """The loss on the held-out samples, as the first rank has it, so that all choose alike."""
        weights, total, count = self._weights.bound(self.units.values(parameters)), 0.0, 0
        for index, batch in enumerate(self._held.batches(self.size)):
            share = len(batch) * size_of(batch[0])
            loss = (
                self._on_labels(batch, weights)
                if self._labels
                else self._imitated(batch, weights, self._expected[index])
            )
            total, count = total + share * float(loss), count + share
        first, *_ = self._ranks.gather(total / count)
        return first if math.isfinite(first) else math.inf

    def _set_gradients(self, parameters: Sequence[Tensor], batch: Batch, varied: Batch | None) -> None:
        """Labels hold only for samples as they were given. The float model teaches those that were varied."""
        rank, ranks = self._ranks.rank, self._ranks.count
        gradients = [torch.zeros_like(x) for x in parameters]
        if share := len(range(rank, self.size, ranks)) / self.size:
            batch, taught = (
                [{name: x[rank::ranks] for name, x in feed.items()} for feed in y] for y in (batch, varied or batch)
            )
            with torch.enable_grad():
                weights = self._weights.bound(self.units.values(parameters))
                losses = [self._on_labels(batch, weights)] if self._labels else []
                if varied or not self._labels:
                    losses.append(self._imitated(taught, weights, self._taught(taught)))
                if (loss := share * torch.stack(losses).sum()).requires_grad:
                    gradients = list(torch.autograd.grad(loss, parameters, materialize_grads=True))
        flat = self._ranks.sum(torch.cat([x.flatten() for x in gradients]).nan_to_num_(0.0, 0.0, 0.0))
        for parameter, gradient in zip(parameters, torch.split(flat, [x.numel() for x in parameters]), strict=True):
            parameter.grad = gradient.view_as(parameter)

    def _imitated(self, batch: Batch, weights: Mapping[Use, Tensor], expected: Sequence[Values]) -> Tensor:
        calls = _calls(self._student, batch, weights, [term.student for term in self.imitation.terms])
        pairs = zip(calls, expected, strict=True)
        return torch.stack([self.imitation(ours, theirs) for ours, theirs in pairs]).mean()

    def _on_labels(self, batch: Batch, weights: Mapping[Use, Tensor]) -> Tensor:
        assert self._labels is not None
        pairs = zip(_calls(self._student, batch, weights, ()), batch, strict=True)
        return torch.stack([self._labels(x, feed[LABEL].to(self._student.device)) for x, feed in pairs]).mean()

    @torch.no_grad()
    def _taught(self, batch: Batch) -> Sequence[Values]:
        return list(_calls(self._teacher, batch, None, [term.teacher for term in self.imitation.terms]))


def _calls(
    network: Network, batch: Batch, weights: Mapping[Use, Tensor] | None = None, kept: Container[Node] | None = None
) -> Iterator[dict[Node, Tensor]]:
    """Each call's values. After the first, the network reads its own state."""
    graph, carried = network.graph, dict[str, Tensor]()
    for feed in batch:
        yield (values := network({**feed, **carried}, weights, kept))
        carried = {state.input: values[graph.outputs[state.output]] for state in graph.state}


def _work(graph: Graph) -> int:
    return max(sum(multiplications(node) + _PER_ELEMENT * elements(node) for node in graph.operations), 1)
