"""Export any Hugging Face decoder with its own modelling code, as one graph of a chunk of tokens.

transformers lets a caller supply the attention function. Ours joins the new keys and values to the cached ones,
records them, and masks with a boolean input. Query heads that share keys become rows of one product, so the cache is
never repeated. A model that needs more than this differs from its eager self, and `check` refuses it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from requant.data.files import hub
from requant.data.files.reading import first_line
from requant.errors import DataError, Error, UnsupportedError
from requant.frontends.torch import capture
from requant.ir import Graph, Node
from requant.ir.evaluate import Interpreter
from requant.llm.layout import DECODE, LOGITS, PREFILL, Cached, Conversation, Layout
from requant.llm.resize import resized
from requant.llm.source import not_a_decoder, with_attention
from requant.numerics.encoding import Array

_ATTENTION = "requant"
_DECODED = 3  # Tokens of the check.
_TOLERANCE = 1e-3  # Of a token's logits. Float32 sums in another order stay far below it.

# Takes the new keys and values, and the sliding window. Gives all keys, transposed, all values, and the mask.
Join = Callable[[Tensor, Tensor, int | None], tuple[Tensor, Tensor, Tensor]]
_join: ContextVar[Join] = ContextVar("join")


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any) -> tuple[Tensor, None]:
    keys, values, keep = _join.get()(key.transpose(2, 3), value, given.get("sliding_window"))
    (heads, tokens, width), groups = query.shape[1:], key.shape[1]
    rows = (query * (given.get("scaling") or width**-0.5)).reshape(1, groups, -1, width)
    scores = (rows @ keys).reshape(1, heads, tokens, -1)
    if cap := given.get("softcap"):
        scores = (scores / cap).tanh() * cap
    weights = torch.where(keep, scores, -math.inf).softmax(-1)
    mixed = weights.reshape(1, groups, -1, weights.shape[3]) @ values
    return mixed.reshape(1, heads, tokens, -1).transpose(1, 2).contiguous(), None


def _logits(model: Any, tokens: Tensor, positions: Tensor, join: Join) -> Tensor:
    previous = _join.set(join)
    try:
        logits: Tensor = model(input_ids=tokens, position_ids=positions, use_cache=False, return_dict=True).logits
    finally:
        _join.reset(previous)
    return logits


class _Chunk(nn.Module):
    def __init__(self, model: nn.Module, windows: Sequence[int]) -> None:
        super().__init__()
        self.model, self.mask_of = model, [sorted(set(windows)).index(window) for window in windows]

    def forward(
        self, tokens: Tensor, positions: Tensor, keep: list[Tensor], keys: list[Tensor], values: list[Tensor]
    ) -> dict[str, Any]:
        new_keys: list[Tensor] = []
        new_values: list[Tensor] = []

        def join(key: Tensor, value: Tensor, _: int | None) -> tuple[Tensor, Tensor, Tensor]:
            layer = len(new_keys)
            new_keys.append(key)
            new_values.append(value)
            return torch.cat([keys[layer], key], 3), torch.cat([values[layer], value], 2), keep[self.mask_of[layer]]

        return {LOGITS: _logits(self.model, tokens, positions, join), "new_keys": new_keys, "new_values": new_values}


WRAPPER = "model"  # What `_Chunk` calls the decoder, and so the start of each module's path in the graph.


def module_of(node: Node) -> str:
    """As the decoder itself names it."""
    return node.source.module.removeprefix(WRAPPER).removeprefix(".")


def eager_logits(decoder: Any, tokens: Sequence[int]) -> Array:
    try:
        with torch.no_grad():
            logits: Array = decoder(input_ids=torch.tensor([tokens]), use_cache=False, return_dict=True).logits.numpy()
    except Exception as error:
        raise UnsupportedError(
            f"{type(decoder).__name__} does not run on {len(tokens)} tokens alone: {first_line(error)}. "
            "Give a decoder of text, and a context that it can hold."
        ) from error
    return logits.reshape(len(tokens), -1)


def cannot_export(decoder: Any, why: str) -> Error:
    return UnsupportedError(
        f"{type(decoder).__name__} cannot be exported with a cache: {why}. "
        "Choose a decoder whose layers are all softmax attention, or a shorter context."
    )


def export(decoder: Any, context: int, chunk: int) -> tuple[Graph, Layout]:
    """The prefill graph, for `chunk` tokens."""
    first, second = (eager_logits(decoder, [0, 1, 2, last]) for last in (3, 4))
    if distance(first[:3], second[:3]) > 1e-5:
        raise not_a_decoder(type(decoder).__name__, "its tokens see later ones")
    hub.library().AttentionInterface.register(_ATTENTION, _attend)
    model = with_attention(decoder, _ATTENTION, {})
    for module in model.modules():
        # These change only past some length, by a branch that cannot be traced. `check` tells if it is reached.
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            module.rope_type = "default"
    layers: list[tuple[Tensor, Tensor, int]] = []

    def note(key: Tensor, value: Tensor, window: int | None) -> tuple[Tensor, Tensor, Tensor]:
        layers.append((key, value, min(window or context, context)))
        return key, value, torch.tensor(True)

    try:
        with torch.no_grad():
            _logits(model, torch.tensor([[0, 1]]), torch.tensor([[0, 1]]), note)
    except Exception as error:
        raise cannot_export(decoder, f"it fails under another attention function ({first_line(error)})") from error
    if not layers:
        raise cannot_export(decoder, "it does not attend through the AttentionInterface of transformers")

    windows = [window for _, _, window in layers]
    example = (
        *(torch.arange(chunk, dtype=torch.int32)[None] * step for step in (0, 1)),
        [torch.ones(1, 1, chunk, context, dtype=torch.bool) for _ in set(windows)],
        [torch.zeros(*key.shape[:3], context - chunk) for key, _, _ in layers],
        [torch.zeros(*value.shape[:2], context - chunk, value.shape[3]) for _, value, _ in layers],
    )
    try:
        captured = capture(_Chunk(model, windows).eval(), example, {})
    except DataError:
        raise
    except Error as error:
        raise cannot_export(decoder, str(error).split(". ")[0]) from error
    inputs = [str(leaf.name) for leaf in captured.signature.inputs[2:]]
    outputs = [str(leaf.name) for leaf in captured.signature.outputs[1:]]
    forms = [{"axis": 3, "heads": key.shape[1], "width": key.shape[2]} for key, _, _ in layers]
    forms += [{"axis": 2, "heads": value.shape[1], "width": value.shape[3]} for _, value, _ in layers]
    cache = zip(inputs[-len(forms) :], outputs, forms, strict=True)
    return captured.graph, Layout(
        context=context,
        chunk=chunk,
        vocabulary=first.shape[1],
        masks=dict(zip(inputs, sorted(set(windows)), strict=False)),
        cache=tuple(Cached.model_validate({"input": past, "output": new, **form}) for past, new, form in cache),
    )


def evaluate(graph: Graph, feed: Mapping[str, Array | Tensor]) -> dict[str, Array]:
    with torch.no_grad():
        outputs = Interpreter(graph)({name: torch.as_tensor(array) for name, array in feed.items()})
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def distance(expected: Array, found: Array) -> float:
    """The largest relative error of any token's logits."""
    return float((np.linalg.norm(found - expected, axis=-1) / (np.linalg.norm(expected, axis=-1) + 1e-30)).max())


def agree(expected: Array, found: Array) -> bool:
    return distance(expected, found) <= _TOLERANCE


def check(graph: Graph, layout: Layout, decoder: Any, passage: Sequence[int]) -> None:
    """Prefill and decode must give the eager model's logits through the whole context, past any sliding window."""
    graphs = {PREFILL: graph, DECODE: resized(graph, layout, 1)}
    conversation = Conversation(layout, lambda entry, feed: evaluate(graphs[entry], feed), {})
    found = np.concatenate([conversation.read(passage[:-_DECODED]), *map(conversation.decode, passage[-_DECODED:])])
    if not agree(expected := eager_logits(decoder, passage), found):
        raise cannot_export(
            decoder, f"its logits then differ from the eager model's by {distance(expected, found):.1%}"
        )
