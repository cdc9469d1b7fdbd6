"""A compiled language model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from requant.errors import DataError
from requant.llm.layout import DECODE, ENCODE, LOGITS, Conversation, Layout
from requant.llm.report import Report
from requant.llm.sampling import Sampler, check_count
from requant.llm.source import saved_tokenizer
from requant.llm.texts import encode, encode_chat
from requant.numerics.encoding import Array
from requant.runtime.convert import from_file, to_file
from requant.runtime.folder import PAGE, REPORT, json_bytes, write_folder
from requant.runtime.formats import with_formats
from requant.runtime.runner import Runner

Prompt = str | Sequence[Mapping[str, str]]


class LanguageModel:
    """What `requant.compile_llm` returns, and `requant.load` for its folder. It runs the files that `save` writes."""

    report: Report

    def __init__(self, runner: Runner, layout: Layout) -> None:
        self._runner, self._layout = runner, layout

    @cached_property
    def tokenizer(self) -> Any:
        """The saved tokenizer."""
        return saved_tokenizer({name: self._runner.files[name] for name in self._layout.tokenizer})

    def logits(self, input_ids: Any, *, prefill: int | None = None, engine: str | None = None) -> Tensor:
        """[1, n] tokens to [1, n, vocabulary] logits, through prefill and the cache.

        Args:
            prefill: Only so many tokens go through prefill. The rest are decoded one by one.
            engine: What runs the files, such as "htp". The default is the one that the report names.
        """
        check_count("prefill", prefill, 1)
        tokens, conversation = self._checked(token_ids(input_ids), 0), self._conversation(engine)
        rows = [conversation.read(tokens[:prefill]), *map(conversation.decode, tokens[prefill or len(tokens) :])]
        return torch.from_numpy(np.concatenate(rows)[None])

    def generate(self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any) -> str:
        """The new text. It takes the arguments of `stream`."""
        return "".join(self.stream(prompt, max_new_tokens, **options))

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = 0,
        engine: str | None = None,
    ) -> Iterator[str]:
        """The new text, piece by piece, up to a stop token.

        Args:
            prompt: A text to continue, or a chat as a list of messages with "role" and "content".
            max_new_tokens: The default is all the room that the context has.
            chat: Put a text in the model's chat template, as the user's message.
            temperature: 0 takes the likeliest token. Anything higher samples.
            top_k: Sample among so many of the likeliest tokens.
            top_p: Sample among the likeliest tokens that together have this probability.
            seed: The same seed gives the same samples. None gives new ones each time.
            engine: What runs the files, such as "htp".
        """
        choose = Sampler(temperature, top_k, top_p, seed)
        check_count("max_new_tokens", max_new_tokens, 0)
        if isinstance(prompt, str) and not chat:
            tokens = encode(self.tokenizer, prompt)
            lead = tokens  # Whether a token starts with a space depends on the text before it.
        else:
            tokens, lead = self._chat(prompt), []
        self._checked(tokens, 1 if max_new_tokens is None else max_new_tokens)
        count = self._layout.context - len(tokens) if max_new_tokens is None else max_new_tokens
        return self._pieces(lead, self._continued(tokens, count, choose, engine))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the program, its tokenizer, its manifest and its report, all or nothing."""
        report = {REPORT: json_bytes(self.report.to_dict()), PAGE: self.report.page().encode()}
        files = with_formats(self._runner, self._runner.files, Path(folder), None, None)  # It refuses to drop any.
        write_folder(Path(folder), self._runner.manifest, files | report)

    def __repr__(self) -> str:
        return f"<requant.LanguageModel for {self._runner.manifest.target}, context {self._layout.context}>"

    def _chat(self, prompt: Prompt) -> list[int]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(messages, Sequence) and messages and isinstance(messages[0], Mapping)):
            raise DataError(
                f"The prompt is {prompt!r:.60}. Pass one text, or a list of messages with role and content."
            )
        if not self.tokenizer.chat_template:
            raise DataError("The model has no chat template. Pass a text to continue, without chat.")
        for message in messages:  # A template would print nothing, or "None", in its place.
            if isinstance(message, Mapping) and message.get("content") is None and "tool_calls" not in message:
                raise DataError(f"The message {message!r:.60} has no content. Give each a role and content.")
        return encode_chat(self.tokenizer, messages)

    def _checked(self, tokens: list[int], more: int) -> list[int]:
        context, vocabulary = self._layout.context, self._layout.vocabulary
        if not tokens:
            raise DataError("The prompt is empty. Give at least one token.")
        if len(tokens) + more > context:
            wanted = f"The prompt's {len(tokens)} tokens" + f" and {more} more to generate" * bool(more)
            fewer = ", ask for fewer new tokens" * (len(tokens) < context)
            raise DataError(
                f"{wanted} outgrow the context of {context}. Shorten the prompt{fewer}, or compile with a larger one."
            )
        if strange := [token for token in tokens if not 0 <= token < vocabulary]:
            raise DataError(
                f"The token {strange[0]} is outside the vocabulary of {vocabulary}. Use the model's tokenizer."
            )
        return tokens

    def _conversation(self, engine: str | None, runner: Runner | None = None) -> Conversation:
        """Unless `runner` is given, it has buffers of its own."""
        views = (runner or self._runner.from_reset()).views
        manifest = views[DECODE].manifest
        logits = next(port for port in manifest.results if port.name == LOGITS)

        def step(entry: str, feed: Mapping[str, Array]) -> dict[str, Array]:
            given = {name: x[None] for name, x in feed.items()}
            if entry == ENCODE:
                views[entry]({x.label: to_file(x, given[x.label]) for x in views[entry].manifest.tensors}, 1, engine)
                return {}
            values = views[entry](given, 1, engine)
            outputs = {x.output: values[x.output][0] for x in self._layout.cache}
            return outputs | {LOGITS: from_file(logits, values[LOGITS])[0]}

        zeros = {port.label: np.array(port.zero_point or 0, port.dtype) for port in manifest.tensors}
        return Conversation(self._layout, step, zeros)

    def _continued(self, tokens: list[int], count: int, choose: Sampler, engine: str | None) -> Iterator[int]:
        conversation, chunk = self._conversation(engine), self._layout.chunk
        steps = [tokens[at : at + chunk] for at in range(0, len(tokens), chunk)]
        for _ in range(count):
            for step in steps:
                logits = conversation.prefill(step) if step[1:] else conversation.decode(step[0])
            if (token := choose(logits[-1])) in self._layout.stop_tokens:
                return
            yield token
            steps = [[token]]

    def _pieces(self, lead: list[int], tokens: Iterator[int]) -> Iterator[str]:
        def text_of(ids: list[int]) -> str:
            return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

        known = list(lead)
        text = text_of(known)
        given = len(text)
        for token in tokens:
            known.append(token)
            text = text_of(known)
            whole = len(text.rstrip("\N{REPLACEMENT CHARACTER}"))  # A character may take several tokens.
            if whole > given:
                yield text[given:whole]
                given = whole
        if text[given:]:
            yield text[given:]


def token_ids(input_ids: Any) -> list[int]:
    try:
        ids = np.asarray(input_ids.cpu() if isinstance(input_ids, Tensor) else input_ids)
    except ValueError:
        raise DataError("input_ids has rows of several lengths. Pass integers of the shape [1, n].") from None
    if ids.ndim != 2 or len(ids) != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise DataError(f"input_ids is {ids.dtype}{list(ids.shape)}. Pass integers of the shape [1, n].")
    return list(ids[0].tolist())
