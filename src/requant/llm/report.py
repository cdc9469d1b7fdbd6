"""`llm.report`: how close the saved program is to the float model, and what a token costs."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor


class Accuracy(BaseModel, frozen=True):
    perplexity: float
    float_perplexity: float
    kl: float  # From the float model's distribution to the program's, in nats a token.
    top_token_agreement: float
    tokens: int

    @classmethod
    def of(cls, passages: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Accuracy:
        """Each passage is its tokens, the float model's logits and the program's."""
        sums, count, passed = torch.zeros(4, dtype=torch.float64), 0, 0
        for tokens, *logits in passages:
            exact, found = (x.log_softmax(1) for x in logits)
            losses = [-x[:-1].gather(1, tokens[1:, None]).sum() for x in (found, exact)]
            agreed = (exact.argmax(1) == found.argmax(1)).sum()
            sums += torch.stack([*losses, (exact.exp() * (exact - found)).sum(), agreed])
            count, passed = count + len(tokens), passed + 1
        own, reference, kl, agreement = sums.tolist()
        return cls(
            perplexity=math.exp(min(own / (count - passed), 700)),
            float_perplexity=math.exp(min(reference / (count - passed), 700)),
            kl=max(kl / count, 0.0),
            top_token_agreement=agreement / count,
            tokens=count,
        )


class Cycles(BaseModel, frozen=True):
    """Vela's estimates for one token."""

    prefill: int
    decode: int
    floor: int  # Reading the linear layers' weights once, at the full rate of their memory.


class Report(Accuracy, frozen=True):
    """Print it, or read its fields."""

    model: str
    target: str
    precision: str
    context: int
    chunk: int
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

    def to_dict(self) -> dict[str, Any]:
        """Every fact, as plain JSON data."""
        return self.model_dump(mode="json")

    def __str__(self) -> str:
        cache = f"{self.cache_bits}-bit" if self.cache_bits else "float"
        change = self.perplexity / self.float_perplexity - 1
        lines = [
            f"{self.model} for {self.target} at {self.precision}",
            f"Context {self.context}, prefill {self.chunk} tokens at a time, {cache} cache",
            f"Calibrated on {self.calibration_tokens:,} tokens",
            "",
            f"On {self.tokens:,} {self.measured_on} tokens, run by {self.engine}:",
            f"  Perplexity           {self.perplexity:.3f} (float {self.float_perplexity:.3f}, {change:+.2%})",
            f"  KL to float          {self.kl:.4f}",
            f"  Top token agreement  {self.top_token_agreement:.1%}",
            "",
        ]
        if cycles := self.cycles_per_token:
            lines += [
                f"Cycles a token, by Vela's estimate: {cycles.decode:,} in decode, {cycles.prefill:,} in prefill",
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
