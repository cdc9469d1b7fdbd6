"""A compiled encoder-decoder model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from requant.errors import DataError
from requant.llm.encoder_decoder.generation import GENERATION, Generation, Start
from requant.llm.encoder_decoder.sources import EXTRACTOR, Clips, Source, Texts
from requant.llm.layout import ENCODE, SOURCE, Layout
from requant.llm.model import LanguageModel, token_ids
from requant.llm.sampling import Sampler, check_count
from requant.runtime.folder import parse
from requant.runtime.runner import Runner


class EncoderDecoder(LanguageModel):
    """Its prompt is what the encoder reads: a text, or for a speech model a clip or the path of a sound file."""

    def __init__(self, runner: Runner, layout: Layout) -> None:
        super().__init__(runner, layout)
        self._generation = parse(Generation, Path(GENERATION), runner.files[GENERATION])

    def logits(
        self, input_ids: Any, *, source: Any = None, prefill: int | None = None, engine: str | None = None
    ) -> Tensor:
        """[1, n] tokens of the decoder to [1, n, vocabulary] logits, one by one, given the text or clip `source`."""
        if source is None or prefill is not None:
            raise DataError("An encoder-decoder model has no prefill, and needs its encoder's input. Pass source=.")
        return self.forced(self._sources.read(source), self._checked(token_ids(input_ids), 0), engine)[None]

    def forced(self, source: Source, tokens: list[int], engine: str | None = None) -> Tensor:
        """The logits after each token, from the inputs of `encode`."""
        return torch.from_numpy(np.concatenate(list(map(self._conversation(engine).after(source).decode, tokens))))

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        language: str | None = None,
        task: str | None = None,
        chat: bool = False,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = 0,
        engine: str | None = None,
    ) -> Iterator[str]:
        """The answer, piece by piece. The other arguments are as for a decoder.

        Args:
            language: Whisper. What is spoken, such as "en" or "german". By default the model detects it.
            task: Whisper. "transcribe", or "translate" into English.
        """
        choose, start = Sampler(temperature, top_k, top_p, seed), self._generation.start(language, task)
        check_count("max_new_tokens", max_new_tokens, 0)
        if chat:
            raise DataError("An encoder-decoder model has no chat template. Leave chat out.")
        if (max_new_tokens or 0) > (room := self._layout.context - len(start)):
            raise DataError(
                f"max_new_tokens={max_new_tokens} outgrows the context of {self._layout.context}, which has room for "
                f"{room}. Ask for fewer, or compile with a larger one."
            )
        return self._pieces([], self._answer(self._sources.read(prompt), start, max_new_tokens, choose, engine))

    @cached_property
    def _sources(self) -> Texts | Clips:
        length = next(int(x.shape[-1]) for x in self._runner.manifest.views[ENCODE].tensors if x.label == SOURCE)
        if EXTRACTOR in self._runner.files:
            return Clips.saved(self._runner.files[EXTRACTOR], length)
        return Texts(self.tokenizer, length, self._layout.vocabulary)

    def _answer(
        self, source: Source, start: Start, asked: int | None, choose: Sampler, engine: str | None
    ) -> Iterator[int]:
        layout, last = self._layout, self._generation.no_timestamps_token_id
        conversation, most = self._conversation(engine).after(source), layout.context - len(start)
        for token in self._generation.answer(
            conversation, start, most if asked is None else asked, layout.stop_tokens, choose
        ):
            if token not in layout.stop_tokens and not (last and last < token and self._is_time(token)):
                yield token
        if asked is None and len(conversation.tokens) == layout.context - 1:
            warnings.warn(
                f"The answer fills the context of {layout.context} tokens, so it may be cut off. "
                "Compile with a larger one.",
                stacklevel=2,
            )

    def _is_time(self, token: int) -> bool:
        """Whisper's own tokenizer leaves these out of a text."""
        return str(self.tokenizer.convert_ids_to_tokens(token)).startswith("<|")
