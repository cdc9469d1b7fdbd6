"""Hugging Face models and their preprocessors, by id or from a folder. A repository's own code is never run."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from requant.data.files.reading import first_line
from requant.errors import DataError, Error


@contextmanager
def _loading(what: str, source: str, way_out: str = "Check the id or the folder.") -> Iterator[Any]:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        raise Error(
            f'Reading {source} from Hugging Face needs transformers: in a checkout, pip install ".[transformers]".'
        ) from None
    try:
        yield transformers
    except Error:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise DataError(
                f"{source} needs code from its repository, which requant never runs. "
                "Build the model in a file of your own, and give that as file.py:name."
            ) from None
        raise DataError(f"Cannot load the {what} {source}: {first_line(error)}. {way_out}") from error


def load_model(source: str) -> Any:
    """With the head that it was saved with, in float32, and keeping no cache."""
    way_out = "A model is a .pt2 file, file.py:name, package.module:name, or a Hugging Face id or folder."
    with _loading("Hugging Face model", source, way_out) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        config.use_cache = False
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        model, loaded = kind.from_pretrained(
            source, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(loaded["missing_keys"]):
        raise DataError(f"{source} has no weights for {missing[0]}, which would be random. Save the whole model.")
    return model


class Preprocessors:
    def __init__(self, source: str) -> None:
        self.source = source

    @cached_property
    def tokenizer(self) -> Any:
        with _loading("tokenizer of", self.source, "Name another with --preprocessor.") as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # What a folder without its files gives.
            raise DataError(f"{self.source} has no tokenizer. Name one with --preprocessor.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    @cached_property
    def image_processor(self) -> Any:
        way_out = "Name another with --preprocessor, or give --resize, --mean and --std."
        with _loading("image processor of", self.source, way_out) as transformers:
            return transformers.AutoImageProcessor.from_pretrained(self.source, trust_remote_code=False)
