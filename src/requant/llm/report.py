"""`llm.report`: how close the saved program is to the float model, and what a token costs."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from requant.codegen.build import Artifact
from requant.llm.layout import DECODE, PREFILL, Layout
from requant.llm.settings import Settings
from requant.llm.source import name_of
from requant.ops import Linear
from requant.targets.base import StreamCheck

_WORST_KL = 0.25


class Accuracy(BaseModel, frozen=True):
    perplexity: float
    float_perplexity: float
    kl: float  # From the float model's distribution to the program's, in nats a token.
    top_token_agreement: float
    tokens: int

    @classmethod
    def of(cls, passages: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Accuracy:
        """Each passage is its tokens, the float model's logits and the program's. Its last token may have none."""
        sums, count, predicted = torch.zeros(4, dtype=torch.float64), 0, 0
        for tokens, *logits in passages:
            exact, found = (x.log_softmax(1) for x in logits)
            losses = [-x.gather(1, tokens[1:, None]).sum() for x in (found, exact)]
            agreed = (exact.argmax(1) == found.argmax(1)).sum()
            sums += torch.stack([*losses, (exact.exp() * (exact - found)).sum(), agreed])
            count, predicted = count + len(exact), predicted + len(tokens) - 1
        own, reference, kl, agreement = sums.tolist()
        return cls(
            perplexity=math.exp(min(own / predicted, 700)),
            float_perplexity=math.exp(min(reference / predicted, 700)),
            kl=max(kl / count, 0.0),
            top_token_agreement=agreement / count,
            tokens=count,
        )


class Cycles(BaseModel, frozen=True):
    """Vela's estimates for one token."""

    prefill: int | None = None
    encode: int | None = None  # For a whole source.
    decode: int
    floor: int  # Reading the linear layers' weights once, at the full rate of their memory.

    @classmethod
    def of(cls, artifact: Artifact, chunk: int) -> Cycles | None:
        cost = artifact.costs[0]
        if not (cost.cycles and cost.milliseconds):
            return None
        cycles = {x: sum(built.cost.cycles or 0 for _, built in artifact.parts_of(x)) for x in artifact.boundaries}
        layers = artifact.quantized.views.get(DECODE, artifact.quantized).operations
        weights = [node.inputs[1] for node in layers if isinstance(node.op, Linear)]
        bits = sum(x.data.size * (x.encoding.codes.high - x.encoding.codes.low).bit_length() for x in weights)
        seconds = bits / 8 / cost.figures["weight_bytes_per_second"]
        floor = round(seconds * 1000 * cost.cycles / cost.milliseconds)
        return cls(**{entry: x // (chunk if entry == PREFILL else 1) for entry, x in cycles.items()}, floor=floor)


class Report(Accuracy, frozen=True):
    """Print it, or read its fields."""

    model: str
    target: str
    precision: str
    context: int
    chunk: int
    source_shape: tuple[int, ...] | None = None  # Of what the encoder reads.
    cache_bits: int | None
    engine: str
    measured_on: Literal["evaluation", "held-out", "calibration"]
    calibration_tokens: int
    rewrites: tuple[str, ...]
    layers_at_8_bits: tuple[str, ...]  # Where the others have fewer.
    cycles_per_token: Cycles | None
    files: dict[str, int]
    notes: tuple[str, ...]
    warning: str | None

    @classmethod
    def gathered(
        cls,
        model: Any,
        settings: Settings,
        layout: Layout,
        artifact: Artifact,
        accuracy: Accuracy,
        notes: Iterable[str],
        **facts: Any,
    ) -> Report:
        """`facts` are the fields that the rest does not give."""
        checks = [f"Each command stream {check}."] if (check := StreamCheck.of(artifact.built)) else []
        warning = (
            f"The program is far from the float model: its KL is {accuracy.kl:.2f}. "
            "Use wider activations, weights or cache, or calibrate on more text."
        )
        return cls(
            **dict(accuracy),
            **facts,
            model=name_of(model),
            target=settings.target.name,
            precision=str(settings.precision),
            context=layout.context,
            chunk=layout.chunk,
            cache_bits=settings.cache_bits,
            engine=next(iter(settings.target.engines.values())),
            cycles_per_token=Cycles.of(artifact, layout.chunk),
            files={file: len(data) for file, data in sorted(artifact.files.items())},
            notes=tuple(dict.fromkeys((*notes, *artifact.notes, *checks))),
            warning=None if accuracy.kl <= _WORST_KL else warning,
        )

    def to_dict(self) -> dict[str, Any]:
        """Every fact, as plain JSON data."""
        return self.model_dump(mode="json")

    def __str__(self) -> str:
        cache = f"{self.cache_bits}-bit" if self.cache_bits else "float"
        change = self.perplexity / self.float_perplexity - 1
        first = (
            f"encoder input {list(self.source_shape)}"
            if self.source_shape
            else f"prefill {self.chunk} tokens at a time"
        )
        lines = [
            f"{self.model} for {self.target} at {self.precision}",
            f"Context {self.context}, {first}, {cache} cache",
            f"Calibrated on {self.calibration_tokens:,} tokens",
            "",
            f"On {self.tokens:,} {self.measured_on} tokens, run by {self.engine}:",
            f"  Perplexity           {self.perplexity:.3f} (float {self.float_perplexity:.3f}, {change:+.2%})",
            f"  KL to float          {self.kl:.4f}",
            f"  Top token agreement  {self.top_token_agreement:.1%}",
            "",
        ]
        if cycles := self.cycles_per_token:
            other = f"{cycles.prefill:,} in prefill" if cycles.encode is None else f"after {cycles.encode:,} to encode"
            lines += [
                f"Cycles a token, by Vela's estimate: {cycles.decode:,} in decode, {other}",
                f"The bandwidth bound, for reading the weights once: {cycles.floor:,} cycles",
            ]
        lines += [f"Rewrites: {', '.join(self.rewrites) or 'none'}"]
        lines += [f"Layers kept at 8 bits: {len(self.layers_at_8_bits)}"] * bool(self.layers_at_8_bits)
        lines += [f"  {name}: {size:,} bytes" for name, size in self.files.items()]
        lines += [f"Note: {note}" for note in self.notes] + [f"Warning: {self.warning}"] * bool(self.warning)
        return "\n".join(lines)

    __repr__ = __str__

    def page(self) -> str:
        head = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>requant report</title>'
        return f"{head}\n<pre>{html.escape(str(self))}</pre>\n</html>\n"
