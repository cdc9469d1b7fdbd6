"""Hugging Face models and their preprocessors, by id or from a folder. A repository's code never runs unasked."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from requant.data.files import arrays
from requant.data.files.features import Extractor
from requant.data.files.reading import first_line
from requant.data.files.sentence_model import WAY_OUT, SentenceModel, after_transformer
from requant.errors import DataError, Error

DEFAULT_TOKENS = 128
_SENTENCE_SETTINGS = "config_sentence_transformers.json"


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
        with patch.dict(os.environ, USE_HUB_KERNELS="NO"):  # Some layers would fetch a kernel as they are built.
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
        raise DataError(f"{source} needs code from its repository, which requant never runs. {WAY_OUT}") from None


def whole_model(kind: Any, source: str, config: Any, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """In float32 and in plain PyTorch, with no weight left random but those that start with one of `unused`."""
    if getattr(config, "quantization_config", None):  # Its loader may fetch kernels from the Hub, which are code.
        raise DataError(f"{source} was quantized for another runtime. Give the float model that it came from.")
    # A config may name a kernel on the Hub, which is code. None replaces that by PyTorch's own.
    options |= {"attn_implementation": None, "experts_implementation": None, "use_kernels": False}
    model, loaded = kind.from_pretrained(
        source, config=config, dtype=torch.float32, output_loading_info=True, **options
    )
    if missing := sorted(name for name in loaded["missing_keys"] if not name.startswith(unused)):
        raise DataError(f"{source} has no weights for {missing[0]}, which would be random. Save the whole model.")
    return model


def load_model(source: str) -> Any:
    """With the head that it was saved with, or the modules that its modules.json lists, and keeping no cache."""
    way_out = "A model is a .pt2 file, file.py:name, package.module:name, or a Hugging Face id or folder."
    with loading("Hugging Face model", source, way_out) as transformers:
        modules, folder = _sentence_modules(source)
        config_in = partial(_json, source, "config.json")
        after = after_transformer(modules, config_in, partial(_weights, source)) if modules else None
        options: dict[str, Any] = {"subfolder": folder, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(source, **options)
        config.use_cache = False
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        if after is None:
            return whole_model(kind, source, config, **options)

        if not kind.__name__.endswith("EncoderModel"):  # T5's has no decoder.
            kind = transformers.AutoModel
        transformer = whole_model(kind, source, config, ("pooler.",), **options)
        return SentenceModel(transformer, *after, _json(source, _SENTENCE_SETTINGS).get("truncate_dim")).eval()


def _file(source: str, name: str, folder: str) -> Path | None:
    found = library().utils.cached_file(source, name, subfolder=folder, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _json(source: str, name: str, folder: str = "") -> Any:
    return json.loads(file.read_bytes()) if (file := _file(source, name, folder)) else {}


def _weights(source: str, folder: str) -> Any:
    if file := _file(source, "model.safetensors", folder) or _file(source, "pytorch_model.bin", folder):
        return arrays.load(file)
    raise DataError(f"{source} has no weights in {folder}, which would be random. Save the whole model.")


def _sentence_modules(source: str) -> tuple[list[Any], str]:
    """What modules.json lists, if that is more than a transformer, and the transformer's folder."""
    modules = _json(source, "modules.json") or [{"path": "", "type": "Transformer"}]
    if outside := [path for module in modules if (path := Path(module["path"])).is_absolute() or ".." in path.parts]:
        raise DataError(f"The modules.json of {source} names {outside[0]}, which is outside the model. Correct it.")
    alone = len(modules) == 1 and modules[0]["type"].endswith("Transformer")
    return [] if alone else modules, modules[0]["path"]


def load_tokenizer(source: str, way_out: str, trust_remote_code: bool | None = None, folder: str = "") -> Any:
    """`trust_remote_code` is None where the user has no such option."""
    with loading("tokenizer of", source, way_out, may_trust=trust_remote_code is not None) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, subfolder=folder, trust_remote_code=bool(trust_remote_code)
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # What a folder without its files gives.
        raise DataError(f"{source} has no tokenizer. {way_out}")
    return tokenizer


class Tokenizer:
    """Gives texts one length. A sentence-transformers model also has its own limit, case and prompt."""

    def __init__(self, source: str) -> None:
        way_out = "Name one with --preprocessor."
        with loading("tokenizer of", source, way_out):
            modules, folder = _sentence_modules(source)
            text = _json(source, "sentence_bert_config.json", folder) if modules else {}
            settings = _json(source, _SENTENCE_SETTINGS) if modules else {}
            self._prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
            if self._prompt and not _json(source, "config.json", modules[1]["path"]).get("include_prompt", True):
                raise DataError(f"{source} leaves its prompt out of the pooling, which requant does not. {WAY_OUT}")
        self._tokenizer = load_tokenizer(source, way_out, folder=folder)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        if modules:
            self._tokenizer.padding_side = "right"
        self._lower = text.get("do_lower_case", False)
        self.usual_length = min(DEFAULT_TOKENS, text.get("max_seq_length") or self._tokenizer.model_max_length)

    def __call__(self, texts: Sequence[str], length: int) -> tuple[Any, bool]:
        """The tokens, and whether some were cut off."""
        texts = [text.lower() if self._lower else text for text in (self._prompt + texts[0], *texts[1:])]
        cut = len(self._tokenizer(*texts, verbose=False)["input_ids"]) > length
        return self._tokenizer(*texts, padding="max_length", truncation=True, max_length=length), cut


class Preprocessors:
    def __init__(self, source: str) -> None:
        self.source = source

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.source)

    @cached_property
    def feature_extractor(self) -> Extractor:
        way_out = "Name another with --preprocessor, or give --full-scale 1 for the samples as they are."
        with loading("feature extractor of", self.source, way_out) as transformers:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(self.source, trust_remote_code=False)
        return Extractor(extractor, self.source)

    @cached_property
    def image_processor(self) -> Any:
        way_out = "Name another with --preprocessor, or give --resize, --mean and --std."
        with loading("image processor of", self.source, way_out) as transformers:
            return transformers.AutoImageProcessor.from_pretrained(self.source, trust_remote_code=False)
