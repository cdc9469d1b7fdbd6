"""language_model.json: how a host feeds the prefill and decode graphs, and keeps the cache between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt, model_validator

from requant.ir.evaluate import Feed
from requant.numerics.encoding import Array

LAYOUT = "language_model.json"
PREFILL, DECODE, ENCODE = "prefill", "decode", "encode"
TOKENS, POSITIONS, LOGITS = "tokens", "positions", "logits"
SOURCE, SOURCE_KEEP = "source", "source_keep"  # What an encoder reads, and where that is no padding.

# Runs an entry on its tensors, by name.
Step = Callable[[str, Mapping[str, Array]], Mapping[str, Array]]


class Cached(BaseModel, frozen=True):
    """One layer's keys, [1, heads, width, slots], or values, [1, heads, slots, width]."""

    input: str
    output: str  # The new entries alone.
    axis: Literal[2, 3]  # Of the slots.
    heads: PositiveInt
    width: PositiveInt

    def shape(self, slots: int) -> tuple[int, ...]:
        return (1, self.heads, slots, self.width) if self.axis == 2 else (1, self.heads, self.width, slots)

    def slots(self, start: int, stop: int) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(start, stop))


class Layout(BaseModel, frozen=True):
    """A graph of n tokens reads `context` - n slots, so each token always faces `context` keys."""

    context: PositiveInt
    chunk: PositiveInt  # The tokens that prefill takes. With an encoder there is no prefill, and it is 1.
    vocabulary: PositiveInt
    masks: dict[str, PositiveInt]  # For each mask input: how many tokens, its own included, a token sees.
    cache: tuple[Cached, ...]
    stop_tokens: tuple[NonNegativeInt, ...] = ()
    tokenizer: tuple[str, ...] = ()  # Its files.

    @model_validator(mode="after")
    def _chunk_fits(self) -> Self:
        if self.chunk >= self.context:
            raise ValueError("the chunk is not shorter than the context")
        return self

    def feed(self, tokens: Sequence[int], start: int) -> dict[str, Array]:
        """All inputs but the cache, for tokens at positions from `start` on."""
        positions = np.arange(start, start + len(tokens), dtype=np.int32)
        slots = np.arange(self.context - len(tokens))
        ages = positions[:, None] - np.concatenate([np.where(slots < start, slots, self.context), positions])
        masks = {name: ((ages >= 0) & (ages < window))[None, None] for name, window in self.masks.items()}
        return {TOKENS: np.array([tokens], np.int32), POSITIONS: positions[None], **masks}

    def first_feed(self, tokens: Sequence[int]) -> Feed:
        """All inputs of a float graph, for the first tokens of a text."""
        empty = {x.input: torch.zeros(x.shape(self.context - len(tokens))) for x in self.cache}
        return {name: torch.from_numpy(x) for name, x in self.feed(tokens, 0).items()} | empty


class Conversation:
    """The tokens so far and their cache. `zeros` has what stands for 0 in each cache input that is not float."""

    def __init__(self, layout: Layout, step: Step, zeros: Mapping[str, Array]) -> None:
        self.tokens: list[int] = []
        self._layout, self._step = layout, step
        self._constant: Mapping[str, Array] = {}  # The inputs that are the same in every step.
        # Nothing reads the last token's entry. Without its slot, decode takes these arrays with no copy.
        slots = layout.context - 1
        self._cache = {x: np.full(x.shape(slots), zeros.get(x.input, np.float32(0))) for x in layout.cache}

    @property
    def cache(self) -> dict[str, Array]:
        """As decode takes it."""
        return {x.input: held for x, held in self._cache.items()}

    def after(self, source: Mapping[str, Array]) -> Self:
        """Run the encoder, which leaves its keys and values in the program's buffers."""
        self._step(ENCODE, source)
        self._constant = {name: x for name, x in source.items() if name != SOURCE}
        return self

    def prefill(self, tokens: Sequence[int]) -> Array:
        """The logits of at most one chunk of tokens."""
        chunk, known = self._layout.chunk, len(self.tokens)
        self.tokens += tokens
        start = min(known, self._layout.context - chunk)  # At the context's end, a chunk overlaps the one before.
        given = self.tokens[start:]
        return self._run(PREFILL, given + given[-1:] * (chunk - len(given)), start)[known - start : len(given)]

    def read(self, tokens: Sequence[int]) -> Array:
        """The logits of any number of tokens."""
        chunk = self._layout.chunk
        return np.concatenate([self.prefill(tokens[at : at + chunk]) for at in range(0, len(tokens), chunk)])

    def decode(self, token: int) -> Array:
        """The logits of one token, as one row."""
        self.tokens.append(token)
        return self._run(DECODE, [token], len(self.tokens) - 1)

    def _run(self, entry: str, tokens: Sequence[int], start: int) -> Array:
        context = self._layout.context
        past = {x.input: held[x.slots(0, context - len(tokens))] for x, held in self._cache.items()}
        outputs = self._step(entry, {**self._layout.feed(tokens, start), **past, **self._constant})
        stop = min(len(self.tokens), context - 1)
        for x, held in self._cache.items():
            held[x.slots(start, stop)] = outputs[x.output][x.slots(0, stop - start)]
        logits: Array = outputs[LOGITS][0]
        return logits
