"""generation_config.json: the tokens that an answer starts with, and those that it may not hold."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from typing import Any

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveFloat

from requant.data.files import hub
from requant.errors import DataError
from requant.llm.layout import Conversation
from requant.numerics.encoding import Array

GENERATION = "generation_config.json"

# What changes transformers' own text and not ours, with the value that changes nothing.
_IGNORED = {
    "num_beams": 1,
    "do_sample": False,
    "return_timestamps": False,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
}

Start = Sequence[int | None]  # None stands for the language, where the model is to detect it.


class Generation(BaseModel, frozen=True):
    """The keys that are followed. They mean what they do in transformers."""

    decoder_start_token_id: NonNegativeInt
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[list[NonNegativeInt]] = []
    min_length: NonNegativeInt = 0
    min_new_tokens: NonNegativeInt = 0
    no_repeat_ngram_size: NonNegativeInt = 0
    repetition_penalty: PositiveFloat = 1.0
    # Whisper's.
    forced_decoder_ids: list[tuple[int, NonNegativeInt | None]] = []
    lang_to_id: dict[str, NonNegativeInt] = {}
    task_to_id: dict[str, NonNegativeInt] = {}
    no_timestamps_token_id: NonNegativeInt | None = None
    language: str | None = None
    task: str | None = None

    def start(self, language: str | None = None, task: str | None = None) -> Start:
        language, task = language or self.language, task or self.task
        if (language or task) and not self.lang_to_id:
            option = "language" if language else "task"
            raise DataError(f"This model has no tokens for languages or tasks. Leave {option} out.")
        forced = [token for _, token in self.forced_decoder_ids]
        if language or task:
            forced = [self._language(language) if language else None, self._task(task or "transcribe")]
        spoken = (forced[:1] or [None]) if self.lang_to_id else []
        start = [self.decoder_start_token_id, *spoken, *(x for x in forced[len(spoken) :] if x is not None)]
        return start if self.no_timestamps_token_id in (None, start[-1]) else [*start, self.no_timestamps_token_id]

    def answer(
        self, conversation: Conversation, start: Start, most: int, stops: Sequence[int], choose: Callable[[Array], int]
    ) -> Iterator[int]:
        """At most `most` new tokens. A stop token is the last."""
        languages, rules = list(self.lang_to_id.values()), self._rules(len(start), most, list(stops))
        logits = conversation.decode(self.decoder_start_token_id)
        for token in start[1:]:
            logits = conversation.decode(languages[logits[0, languages].argmax()] if token is None else token)
        for left in reversed(range(most)):
            yield (token := choose(rules(torch.tensor([conversation.tokens]), torch.tensor(logits))[0].numpy()))
            if token in stops or not left:
                return
            logits = conversation.decode(token)

    def _rules(self, start: int, most: int, stops: list[int]) -> Any:
        """In the order in which transformers applies them."""
        library, least = hub.library(), max(self.min_length, start + self.min_new_tokens)
        rules = library.LogitsProcessorList()
        if self.repetition_penalty != 1:
            rules.append(library.RepetitionPenaltyLogitsProcessor(self.repetition_penalty))
        if self.no_repeat_ngram_size:
            rules.append(library.NoRepeatNGramLogitsProcessor(self.no_repeat_ngram_size))
        if self.bad_words_ids:
            rules.append(library.NoBadWordsLogitsProcessor(self.bad_words_ids, stops))
        if least > start and stops:
            rules.append(library.MinLengthLogitsProcessor(least, stops))
        if self.forced_bos_token_id is not None:
            rules.append(library.ForcedBOSTokenLogitsProcessor(self.forced_bos_token_id))
        if self.forced_eos_token_id is not None:
            rules.append(library.ForcedEOSTokenLogitsProcessor(start + most, self.forced_eos_token_id))
        if self.suppress_tokens:
            rules.append(library.SuppressTokensLogitsProcessor(self.suppress_tokens))
        if self.begin_suppress_tokens:
            rules.append(library.SuppressTokensAtBeginLogitsProcessor(self.begin_suppress_tokens, start))
        return rules

    def _language(self, language: object) -> int:
        codes = importlib.import_module("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE
        known = {token.strip("<|>"): index for token, index in self.lang_to_id.items()}
        known |= {name: known[code] for name, code in codes.items() if code in known}
        if (name := str(language).strip("<|> ").lower()) not in known:
            nearest = ", ".join(get_close_matches(name, known, 3, 0))
            raise DataError(f"The model has no language {language!r}. Give a code or an English name: {nearest}, …")
        return known[name]

    def _task(self, task: str) -> int:
        if task not in list(self.task_to_id):
            raise DataError(f"The model has no task {task!r}. Use {' or '.join(self.task_to_id) or 'none'}.")
        return self.task_to_id[task]


def settings_of(model: Any) -> dict[str, Any]:
    """The model's whole generation_config, as it is saved."""
    given = {name: x for name, x in model.generation_config.to_diff_dict().items() if x is not None}
    starts = given.get(key := "decoder_start_token_id"), getattr(model.config, key, None), given.get("bos_token_id")
    if (start := next((token for token in starts if token is not None), None)) is None:
        raise DataError("The model has no decoder_start_token_id. Set it in its generation_config.")
    return given | {key: start}


def ignored(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={settings[key]}" for key, idle in _IGNORED.items() if settings.get(key, idle) != idle]
