"""Capture an encoder-decoder model with its own modelling code, as the entries `encode` and `decode`.

`encode` leaves each decoder layer's cross-attention keys and values in buffers. `decode` reads those, and is otherwise
called as a decoder-only model's is. Both run the whole model under an attention function of ours, and what an entry
does not need is dead code. A model that needs more than this differs from its eager self, and `check` refuses it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from requant.call import Call
from requant.data.files import hub
from requant.data.files.reading import first_line
from requant.data.samples import Model
from requant.errors import DataError, Error, UnsupportedError
from requant.frontends.entries import model_with_entries
from requant.ir import Graph
from requant.ir.evaluate import Interpreter
from requant.llm.encoder_decoder.sources import Source
from requant.llm.export import agree, distance
from requant.llm.layout import DECODE, ENCODE, LOGITS, SOURCE, SOURCE_KEEP, Cached, Conversation, Layout
from requant.llm.source import with_attention
from requant.numerics.encoding import Array

_ATTENTION = "requant_encoder_decoder"
_TOKEN = 3  # Where any will do. Some models give padding, which is among the first, no position.

# Takes the scaled queries, the new keys and values, and any bias of relative positions. Gives the heads' results.
_Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
_attention: ContextVar[_Attention] = ContextVar("attention")


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any) -> tuple[Tensor, None]:
    scaled = query * (given.get("scaling") or query.shape[3] ** -0.5)
    return _attention.get()(scaled, key, value, given.get("position_bias")).transpose(1, 2).contiguous(), None


def _under(attention: _Attention, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    previous = _attention.set(attention)
    try:
        return module(*args, **kwargs, return_dict=True)
    finally:
        _attention.reset(previous)


def _decoded(attention: _Attention, model: nn.Module, encoded: Tensor, tokens: Tensor) -> Tensor:
    outputs = hub.library().modeling_outputs.BaseModelOutput(last_hidden_state=encoded)
    logits: Tensor = _under(attention, model, encoder_outputs=outputs, decoder_input_ids=tokens, use_cache=False).logits
    return logits


def _mixed(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, keep: Tensor | None) -> Tensor:
    scores = query @ keys if bias is None else query @ keys + bias
    return (scores if keep is None else torch.where(keep, scores, -math.inf)).softmax(-1) @ values


@dataclass
class _Decoder:
    """What one run through the whole context shows. All that depends on a position becomes a table of rows."""

    encoded: Tensor  # One position of the encoder's output.
    length: int  # The positions that the encoder gives.
    vocabulary: int = 0
    own: list[tuple[int, int]] = field(default_factory=list)  # The heads and their width, in each self-attention.
    cross: list[tuple[int, int]] = field(default_factory=list)
    biases: list[Tensor | None] = field(default_factory=list)  # [context, heads * context], for each self-attention.
    positions: Tensor | None = None  # [context, width], if they are added to the tokens.

    @classmethod
    def of(cls, model: Any, source: Tensor, context: int) -> _Decoder:
        encoded = _under(lambda query, *_: query, model.get_encoder(), source).last_hidden_state
        found, tables = cls(torch.zeros_like(encoded[:, :1]), encoded.shape[1]), dict[Tensor, Tensor]()

        def note(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
            (found.own if key.shape[2] == context else found.cross).append((key.shape[1], key.shape[3]))
            if key.shape[2] == context:
                found.biases.append(None if bias is None else tables.setdefault(bias, _by_position(bias[0])))
            return query

        if (embedding := getattr(model.get_decoder(), "embed_positions", None)) is not None:
            embedding.register_forward_hook(lambda _, __, rows: setattr(found, "positions", rows.reshape(context, -1)))
        found.vocabulary = _decoded(note, model, found.encoded, torch.full((1, context), _TOKEN)).shape[2]
        return found


def _by_position(bias: Tensor) -> Tensor:
    """From [heads, queries, keys]. A step faces the cache's slots, and then itself."""
    rows = torch.cat([bias[..., :-1], bias.diagonal(0, 1, 2)[..., None]], 2)
    return rows.transpose(0, 1).flatten(1).contiguous()


class _Rows(nn.Module):
    """In the place of a decoder's position embedding, which would count the tokens in a cache."""

    current: ContextVar[Tensor] = ContextVar("rows")

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self.current.get()


class _Entries(nn.Module):
    def __init__(self, model: Any, decoder: _Decoder) -> None:
        super().__init__()
        self.model, self.decoder = model, decoder
        if decoder.positions is not None:
            model.get_decoder().embed_positions = _Rows()
        for layer, (heads, width) in enumerate(decoder.cross):
            self.register_buffer(f"cross_keys_{layer}", torch.zeros(1, heads, width, decoder.length))
            self.register_buffer(f"cross_values_{layer}", torch.zeros(1, heads, decoder.length, width))

    def encode(self, source: Tensor, source_keep: Tensor | None = None) -> None:
        def within(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
            return _mixed(query, key.transpose(2, 3), value, bias, source_keep)

        def store(query: Tensor, key: Tensor, value: Tensor, _: Tensor | None) -> Tensor:
            if key.shape[2] > 1:
                keys, values = self._cross(next(layers))
                keys.copy_(key.transpose(2, 3))
                values.copy_(value)
            return query

        layers, encoded = count(), _under(within, self.model.get_encoder(), source).last_hidden_state
        self._step(store, encoded, torch.tensor([[_TOKEN]]), torch.tensor([[0]]))

    def decode(
        self,
        tokens: Tensor,
        positions: Tensor,
        keep: list[Tensor],
        keys: list[Tensor],
        values: list[Tensor],
        source_keep: Tensor | None = None,
    ) -> dict[str, Any]:
        new_keys: list[Tensor] = []
        new_values: list[Tensor] = []

        def attend(query: Tensor, key: Tensor, value: Tensor, _: Tensor | None) -> Tensor:
            if key.shape[2] > 1:
                return _mixed(query, *self._cross(next(layers)), None, source_keep)
            layer, heads = len(new_keys), key.shape[1]
            # Not a transpose, which Qualcomm's provider would move out of its Q/DQ.
            new_keys.append(key := key.reshape(1, heads, -1, 1))
            new_values.append(value)
            table = self.decoder.biases[layer]
            bias = None if table is None else nn.functional.embedding(positions, table).reshape(1, heads, 1, -1)
            return _mixed(query, torch.cat([keys[layer], key], 3), torch.cat([values[layer], value], 2), bias, keep[0])

        layers = count()
        logits = self._step(attend, self.decoder.encoded.expand(1, 2, -1), tokens, positions)
        return {LOGITS: logits, "new_keys": new_keys, "new_values": new_values}

    def _cross(self, layer: int) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"cross_keys_{layer}"), self.get_buffer(f"cross_values_{layer}")

    def _step(self, attention: _Attention, encoded: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        table = self.decoder.positions
        previous = _Rows.current.set(positions if table is None else nn.functional.embedding(positions, table))
        try:
            return _decoded(attention, self.model, encoded, tokens)
        finally:
            _Rows.current.reset(previous)


def cannot_export(model: Any, why: str) -> Error:
    return UnsupportedError(
        f"{type(model).__name__} cannot be exported as an encoder and a decoder step: {why}. "
        "Choose a model of the Whisper, T5 or BART families."
    )


def export(eager: Any, example: Source, context: int) -> tuple[Model, Layout]:
    hub.library().AttentionInterface.register(_ATTENTION, _attend)
    model, source = with_attention(eager, _ATTENTION, {}), {name: torch.tensor(x) for name, x in example.items()}
    try:
        with torch.no_grad():
            decoder = _Decoder.of(model, source[SOURCE], context)
    except Exception as error:
        raise cannot_export(eager, f"it fails under another attention function ({first_line(error)})") from error
    if not (decoder.own and decoder.cross):
        raise cannot_export(eager, "it does not attend through the AttentionInterface of this transformers")
    kinds: dict[str, Literal[2, 3]] = {"keys": 3, "values": 2}
    cache = [
        Cached(input=f"{kind}_{layer}", output=f"new_{kind}_{layer}", axis=axis, heads=heads, width=width)
        for kind, axis in kinds.items()
        for layer, (heads, width) in enumerate(decoder.own)
    ]
    layout = Layout(
        context=context, chunk=1, vocabulary=decoder.vocabulary, masks={"keep_0": context}, cache=tuple(cache)
    )
    tokens, positions, keep, *past = layout.first_feed([_TOKEN]).values()
    step = tokens, positions, [keep], past[: len(decoder.own)], past[len(decoder.own) :]
    masks = [source[SOURCE_KEEP]] if SOURCE_KEEP in source else []
    entries = {ENCODE: Call(ENCODE, *source.values()), DECODE: Call(DECODE, *step, *masks)}
    try:
        return model_with_entries(_Entries(model, decoder).eval(), entries, {}), layout
    except DataError:
        raise
    except Error as error:
        raise cannot_export(eager, str(error).split(". ")[0]) from error


def eager_logits(model: Any, source: Source, tokens: Sequence[int]) -> Array:
    """The model's own, for the source without its padding."""
    given = torch.tensor(source[SOURCE])
    given = given[:, : source[SOURCE_KEEP].sum()].long() if SOURCE_KEEP in source else given
    with torch.no_grad():
        result = model(given, decoder_input_ids=torch.tensor([tokens]), use_cache=False, return_dict=True)
    logits: Array = result.logits[0].numpy()
    return logits


def conversation_with(graph: Graph, layout: Layout, source: Source) -> Conversation:
    """With the float graph."""
    interpreter = Interpreter(graph)
    buffers = {state.input: torch.from_numpy(np.asarray(state.initial)) for state in graph.state}

    def step(entry: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        with torch.no_grad():
            outputs = interpreter(graph.tag({name: torch.as_tensor(x) for name, x in feed.items()}, entry) | buffers)
        buffers.update({state.input: outputs[state.output] for state in graph.views[entry].state})
        return {name: x.numpy() for name, x in graph.untag(outputs).items()}

    return Conversation(layout, step, {}).after(source)


def check(graph: Graph, layout: Layout, model: Any, source: Source) -> None:
    """The entries must give the eager model's logits through the whole context."""
    tokens = np.random.default_rng(0).integers(_TOKEN, layout.vocabulary, layout.context).tolist()
    found = np.concatenate(list(map(conversation_with(graph, layout, source).decode, tokens)))
    if not agree(expected := eager_logits(model, source, tokens), found):
        raise cannot_export(model, f"its logits then differ from the eager model's by {distance(expected, found):.1%}")
