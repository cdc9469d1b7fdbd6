"""Texts become passages that fill the context, so that no statistic sees padding or an empty cache slot."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import date
from itertools import cycle, islice
from typing import Any

from requant.data.files.reading import first_line
from requant.errors import DataError

Passage = list[int]

_FEWEST_TOKENS = 32


def encode(tokenizer: Any, text: str, special: bool = True) -> list[int]:
    if stray := re.search(r"[\ud800-\udfff]", text):  # What Python makes of bytes that it cannot decode.
        raise DataError(f"The text is not valid Unicode at character {stray.start()}. Give it in UTF-8.")
    return list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])


def encode_chat(tokenizer: Any, messages: Any, **variables: Any) -> list[int]:
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
    except Exception as error:  # A template may raise anything.
        raise DataError(
            f"The chat template cannot take the prompt: {first_line(error)}. Check its roles and contents."
        ) from error
    return encode(tokenizer, text, special=False)


def read_tokens(texts: Iterable[str], tokenizer: Any, most: int, vocabulary: int, role: str) -> list[int]:
    """The texts one after another. No more are read than `most` tokens need."""
    if not isinstance(texts, Iterable):
        raise DataError(f"The {role} text is a {type(texts).__name__}. Pass an iterable of strings.")
    tokens: list[int] = []
    for index, text in enumerate([texts] if isinstance(texts, str) else texts):
        if not isinstance(text, str):
            raise DataError(f"Item {index} of the {role} text is a {type(text).__name__}. Pass strings.")
        tokens += encode(tokenizer, text, special=False) if text.strip() else []
        if len(tokens) >= most:
            break
    if len(tokens) < min(_FEWEST_TOKENS, most):
        cause = f"too short: {len(tokens)} tokens, where {_FEWEST_TOKENS} is the least" if tokens else "empty"
        raise DataError(f"The {role} text is {cause}. Give a few thousand words like those that the model will see.")
    if max(tokens) >= vocabulary:
        raise DataError(
            f"The tokenizer gives the token {max(tokens)}, and the model has only {vocabulary}. Pass its own tokenizer."
        )
    return tokens[:most]


def passages(tokens: list[int], tokenizer: Any, context: int) -> list[Passage]:
    """Each starts as the tokenizer starts a text. The last may be short."""
    start = [token for token in encode(tokenizer, "a")[:1] if token == tokenizer.bos_token_id]
    length = context - len(start)
    return [start + tokens[at : at + length] for at in range(0, len(tokens), length)]


def as_chat(passage: Passage, tokenizer: Any, context: int) -> list[Passage]:
    """Its opening as a user's message, if the template takes that. The first tokens of a chat are extreme ones."""
    opening = tokenizer.decode(passage[: context // 4], skip_special_tokens=True)
    today = date(2025, 1, 1).strftime  # Some templates print it, and the program must not depend on it.
    try:
        return [encode_chat(tokenizer, [{"role": "user", "content": opening}], strftime_now=today)]
    except DataError:
        return []


def filled(given: list[Passage], context: int) -> list[Passage]:
    """Passages of `context` tokens."""
    return [(passage + list(islice(cycle(given[0][1:]), context)))[:context] for passage in given]
