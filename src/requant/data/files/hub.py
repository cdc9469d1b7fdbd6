"""Hugging Face models and their preprocessors, by id or from a folder. A repository's code never runs unasked."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from requant.data.files.reading import first_line
from requant.errors import DataError, Error


def library() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        raise Error('Hugging Face models need transformers: in a checkout, pip install ".[transformers]".') from None


@contextmanager
def loading(
    what: str, source: str, way_out: str = "Check the id or the folder.", *, may_trust: bool = False
) -> Iterator[Any]:
    """Gives transformers. `may_trust` says that the caller takes `trust_remote_code`."""
    transformers = library()
    try:
        yield transformers
    except Error:
        raise
    except Exception as error:
        if "trust_remote_code" not in str(error):
            raise DataError(f"Cannot load the {what} {source}: {first_line(error)}. {way_out}") from error
        if may_trust:
            raise DataError(
                f"{source} needs remote code from its repository, which was not run. "
                "Read that code, and if you trust it pass trust_remote_code=True (--trust-remote-code)."
            ) from None
        raise DataError(
            f"{source} needs code from its repository, which requant never runs. "
            "Build the model in a file of your own, and give that as file.py:name."
        ) from None


def whole_model(kind: Any, source: str, **options: Any) -> Any:
    """In float32, with no weight left random."""
    model, loaded = kind.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **options)
    if missing := sorted(loaded["missing_keys"]):
        raise DataError(f"{source} has no weights for {missing[0]}, which would be random. Save the whole model.")
    return model


def load_model(source: str) -> Any:
    """With the head that it was saved with, and keeping no cache."""
    way_out = "A model is a .pt2 file, file.py:name, package.module:name, or a Hugging Face id or folder."
    with loading("Hugging Face model", source, way_out) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        config.use_cache = False
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        return whole_model(kind, source, config=config, trust_remote_code=False)


def load_tokenizer(source: str, way_out: str, trust_remote_code: bool | None = None) -> Any:
    """`trust_remote_code` is None where the user has no such option."""
    with loading("tokenizer of", source, way_out, may_trust=trust_remote_code is not None) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=bool(trust_remote_code))
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # What a folder without its files gives.
        raise DataError(f"{source} has no tokenizer. {way_out}")
    return tokenizer


class Preprocessors:
    def __init__(self, source: str) -> None:
        self.source = source

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self.source, "Name one with --preprocessor.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    @cached_property
    def image_processor(self) -> Any:
        way_out = "Name another with --preprocessor, or give --resize, --mean and --std."
        with loading("image processor of", self.source, way_out) as transformers:
            return transformers.AutoImageProcessor.from_pretrained(self.source, trust_remote_code=False)
