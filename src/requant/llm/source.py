"""The user's decoder and tokenizer. A repository's own code runs only if the user asks for it."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from requant.data.files import hub
from requant.errors import DataError, Error, UnsupportedError
from requant.frontends.torch.stand_in import stand_in


def not_a_decoder(name: str, why: str) -> Error:
    return UnsupportedError(
        f"{name} is not a decoder-only language model, nor an encoder-decoder one: {why}. "
        "Give one that generates text, or compile this one with requant.compile."
    )


def open_decoder(model: object, trust_remote_code: bool) -> Any:
    """A float32 stand-in on the CPU, with plain attention. The user's own model is never changed."""
    if isinstance(model, str | os.PathLike):
        model = _load(os.fspath(model), trust_remote_code)
    name = type(model).__name__
    if not isinstance(model, nn.Module) or not hasattr(model, "can_generate"):
        raise not_a_decoder(name, "it is neither a Hugging Face model nor the id or folder of one")
    given: Any = model
    if not given.can_generate():
        raise not_a_decoder(name, "it has no head that predicts the next token")

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)
        return nn.Parameter(moved, requires_grad=False) if isinstance(tensor, nn.Parameter) else moved

    if any(tensor.is_meta for tensor in model.parameters()):
        raise DataError(f"{name} has weights on the meta device. Load it whole, with no device_map.")
    return with_attention(model, "eager", {id(x): plain(x) for x in (*model.parameters(), *model.buffers())})


def with_attention(model: nn.Module, attention: str, replacements: Mapping[int, torch.Tensor]) -> Any:
    """A stand-in with its own configs. It would share them if the model holds something that cannot be copied."""
    configs: dict[int, Any] = {id(x.config): x.config for x in model.modules() if hasattr(x, "can_generate")}
    result: Any = stand_in(model, {**replacements, **copy.deepcopy(configs)})
    for module in result.modules():
        if hasattr(module, "can_generate"):  # T5's encoder and decoder each have a copy of the config.
            module.config._attn_implementation = attention
    return result


def name_of(model: Any) -> str:
    return Path(model.name_or_path).name or type(model).__name__


def check_positions(model: Any, option: str, length: int, key: str) -> None:
    """`key` is where the model's config states its limit."""
    if length > (longest := getattr(model.config, key, None) or length):
        raise Error(
            f"{option}={length} is more than the {longest} positions that {name_of(model)} has. "
            f"Ask for {longest} or less."
        )


def open_tokenizer(tokenizer: Any, decoder: Any, trust_remote_code: bool) -> Any:
    source = decoder.name_or_path if tokenizer is None else tokenizer
    if isinstance(source, str | os.PathLike):
        if not source:
            raise DataError("The model was not loaded by name, so its tokenizer is not known. Pass tokenizer=.")
        return hub.load_tokenizer(os.fspath(source), "Pass tokenizer= (--preprocessor).", trust_remote_code)
    if not hasattr(tokenizer, "save_pretrained"):
        raise DataError(f"tokenizer is a {type(tokenizer).__name__}. Pass one of transformers, or its id or folder.")
    return tokenizer


def stop_tokens(decoder: Any, tokenizer: Any) -> tuple[int, ...]:
    ends = getattr(decoder.generation_config, "eos_token_id", None)
    tokens = {*(ends if isinstance(ends, list | tuple) else [ends]), tokenizer.eos_token_id}
    return tuple(sorted(token for token in tokens if token is not None and token >= 0))  # -1 stands for none.


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = sorted(Path(folder).iterdir())
        return {path.name: path.read_bytes() for path in paths if path.is_file() and path.suffix != ".py"}


def saved_tokenizer(files: Mapping[str, bytes]) -> Any:
    way_out = "Copy the folder again, or compile again."
    with tempfile.TemporaryDirectory() as folder, hub.loading("saved", "tokenizer", way_out) as library:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        # tokenizer.json says all that it does, whichever class wrote it.
        kind = library.PreTrainedTokenizerFast if "tokenizer.json" in files else library.AutoTokenizer
        return kind.from_pretrained(folder, trust_remote_code=False)


def _load(source: str, trust_remote_code: bool) -> Any:
    with hub.loading("model", source, may_trust=True) as library:
        config = library.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        kind = getattr(library, (config.architectures or [""])[0], None)
        if kind is not None and not kind.can_generate():
            raise not_a_decoder(source, f"it is a {kind.__name__}")
        if config.is_encoder_decoder:
            return hub.whole_model(
                kind or library.AutoModelForSeq2SeqLM, source, config, trust_remote_code=trust_remote_code
            )
        return hub.whole_model(library.AutoModelForCausalLM, source, config, trust_remote_code=trust_remote_code)
