"""One real sample at the inputs of every part, for a target that checks what it builds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from requant.ir.evaluate import Feed, Interpreter
from requant.ir.program import Part


def with_samples(parts: Sequence[Part], feed: Feed) -> Iterator[Part]:
    """`parts` run in order, and `feed` has the program's inputs, state too."""
    values = dict(feed)
    for part in parts:
        yield replace(part, sample={name: values[name].numpy() for name in part.graph.inputs})
        if part is not parts[-1]:
            values |= Interpreter(part.graph)(values)
