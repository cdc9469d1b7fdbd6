"""How far a student's outputs are from the float model's, or from the labels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from requant.data.training import Loss
from requant.errors import Error
from requant.ir import Convert, Graph, Node
from requant.ir.program import Signature
from requant.ops import Argmax, Cast, Edge, LogSoftmax, Permute, Pin, Pointwise, Reshape, Softmax, Table
from requant.quantize.statistics import SATURATED
from requant.recover.scores import ScoreEvidence

_TEMPERATURE = 2.0
_STATE_SHARE = 0.25  # What all of the state counts for, beside one output.

Values = Mapping[Node, Tensor]


@dataclass(frozen=True)
class Term:
    """The squared error of a value or, with an `axis` of classes, the KL divergence of its softmax."""

    student: Node
    teacher: Node
    axis: int | None = None  # In a batch.
    binary: bool = False  # Each element is the logit of a sigmoid, and a new first axis holds its two classes.
    unit: float = 1.0  # What an answer of zeros gets, so that all outputs count alike.

    def between(self, ours: Tensor, theirs: Tensor) -> Tensor:
        ours, theirs = self._classes(ours), self._classes(theirs)
        usable = theirs.abs() < SATURATED  # Others are masked, in both.
        if self.axis is None:
            return (ours - theirs).where(usable, 0.0).square().mean() / self.unit
        ours, theirs = ((x.where(usable, -1e4) / _TEMPERATURE).log_softmax(self.axis) for x in (ours, theirs))
        return (theirs.exp() * (theirs - ours)).sum(self.axis).mean() / self.unit

    def probe(self, value: Tensor, generator: torch.Generator) -> Tensor:
        """A random projection of each sample. To second order, that of a change has `between` as its mean square."""
        samples, value = len(value), self._classes(value)
        usable, noise = value.abs() < SATURATED, torch.randn(value.shape, generator=generator).to(value)
        rows = value.numel() // samples
        if self.axis is not None:  # The divergence's Hessian is (diag(p) - p p') / T².
            p = (value.detach().where(usable, -1e4) / _TEMPERATURE).softmax(self.axis)
            noise = (p.sqrt() * noise - p * (p.sqrt() * noise).sum(self.axis, keepdim=True)) / _TEMPERATURE
            rows = 2 * rows // value.shape[self.axis]
        return (value.where(usable, 0.0) * noise).sum() / math.sqrt(rows * self.unit)

    def _classes(self, value: Tensor) -> Tensor:
        return torch.stack([value, torch.zeros_like(value)]) if self.binary else value


class Imitation:
    """A softmax is compared by its logits, and other outputs by their values. Scores and sigmoids count both ways.

    An output that is not real, or that never varies on these samples, is compared by the values that it comes from.
    """

    def __init__(self, student: Graph, teacher: Graph, seen: Values) -> None:
        """`seen` is what the teacher gave for a batch."""
        fed_back = {state.output for state in teacher.state}
        self.terms, twins = [], {node.name: node for node in student.operations}
        for name, theirs in teacher.outputs.items():
            ours, terms = student.outputs[name], []
            first, second = classifier(ours), classifier(theirs)
            if first and second and first[1] == second[1] and first[0].shape == second[0].shape:
                terms = [Term(first[0], second[0], first[1] + 1)]
            elif not _varies(theirs, seen):
                pairs = ((twins.get(x.name), x) for x in _varying_sources(theirs, seen))
                terms = [Term(twin, x) for twin, x in pairs if twin is not None and twin.shape == x.shape]
            elif (own := _sigmoid_operand(ours)) and (taught := _sigmoid_operand(theirs)) and own.shape == taught.shape:
                terms = [Term(ours, theirs), Term(own, taught, 0, binary=True)]
            else:
                terms = [Term(ours, theirs), *[Term(ours, theirs, 2)] * _holds_scores(seen[theirs])]
            share = _STATE_SHARE / len(fed_back) if name in fed_back else 1.0
            for term in terms:
                x = seen[term.teacher]
                # A value that an output only comes from may have any offset.
                blank = torch.zeros_like(x) + (0 if _varies(theirs, seen) or term.axis is not None else x.mean())
                if 0 < (unit := float(term.between(blank, x))) < math.inf:
                    self.terms.append(replace(term, unit=unit / share))

    def __call__(self, ours: Values, theirs: Values) -> Tensor:
        return torch.stack([term.between(ours[term.student], theirs[term.teacher]) for term in self.terms]).mean()

    def probe(self, theirs: Values, generator: torch.Generator) -> Tensor:
        projections = [term.probe(theirs[term.teacher], generator) for term in self.terms]
        return torch.stack(projections).sum() / math.sqrt(len(projections))


@dataclass(frozen=True)
class LabelLoss:
    """The user's loss. It gets the model's own kind of result: a batch of them, if the outputs have that axis."""

    loss: Loss
    graph: Graph
    signature: Signature
    rows: int | None  # Of one feed.

    def __call__(self, values: Values, labels: Tensor) -> Tensor:
        labels = labels.float() if labels.is_floating_point() else labels  # As the outputs are.
        outputs = {name: values[self.graph.outputs[name]] for leaf in self.signature.outputs if (name := leaf.name)}
        if all(x.shape[1:2] == (self.rows,) for x in outputs.values()):
            return self._of({name: x.flatten(0, 1) for name, x in outputs.items()}, labels.flatten(0, 1))
        each = [self._of({name: x[index] for name, x in outputs.items()}, label) for index, label in enumerate(labels)]
        return torch.stack(each).mean()

    def _of(self, outputs: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        leaves = [leaf.value if leaf.name is None else outputs[leaf.name] for leaf in self.signature.outputs]
        try:
            value = self.loss(pytree.tree_unflatten(leaves, self.signature.output_tree), labels)
        except Exception as error:
            shapes = ", ".join(str(list(x.shape)) for x in outputs.values())
            raise Error(
                f"loss raised {type(error).__name__} on the output {shapes} and the label {list(labels.shape)}: "
                f"{error}. It is called as loss(output, label), on a batch."
            ) from error
        differentiable = any(x.requires_grad for x in outputs.values())
        if not isinstance(value, Tensor) or (differentiable and not value.requires_grad):
            raise Error("loss returned no tensor with a gradient. Compute it from the output with PyTorch's operators.")
        return value.mean()


def classifier(output: Node) -> tuple[Node, int] | None:
    """The logits that an output's probabilities or classes come from, with their axis."""
    output = _source(output)
    if isinstance(output.op, Softmax | LogSoftmax | Argmax) and len(output.inputs) == 1:
        (logits,) = output.inputs
        inner = classifier(logits) if isinstance(output.op, Argmax) else None
        return inner or ((logits, output.op.axis) if logits.is_real else None)
    return None


def _varies(node: Node, seen: Values) -> bool:
    """Whether it is real, and has more than one value."""
    return (
        node.is_real
        and not node.is_constant
        and (seen[node].numel() == 1 or bool(seen[node].amin() != seen[node].amax()))
    )


def _varying_sources(output: Node, seen: Values) -> list[Node]:
    """The nearest on each path."""
    reached = [output]
    for node in reached:
        reached += (x for x in dict.fromkeys(node.inputs) if x not in reached and not _varies(node, seen))
    return [node for node in reached if _varies(node, seen)]


def _sigmoid_operand(output: Node) -> Node | None:
    """A softmax over two classes has become one of these."""
    node, probe = _source(output), torch.linspace(-4, 4, 9)
    found = isinstance(node.op, Pointwise | Table) and torch.allclose(node.op.evaluate(probe), probe.sigmoid())
    return node.inputs[0] if found else None


def _source(output: Node) -> Node:
    while isinstance(output.op, Cast | Convert | Edge | Permute | Pin | Reshape):
        output = output.inputs[0]
    return output


def _holds_scores(batch: Tensor) -> bool:
    evidence = ScoreEvidence()
    rows = batch.ndim > 2 and evidence.add(batch.flatten(0, 1).cpu().numpy()) is not None
    return rows and (evidence.is_few_logits or evidence.is_peaked)
