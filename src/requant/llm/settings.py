"""The arguments of `compile_llm` and its recipe, checked before any long work."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from pydantic import BaseModel

from requant.codegen.checks import check_options
from requant.errors import Error
from requant.ir import Graph
from requant.llm.export import WRAPPER, module_of
from requant.llm.sampling import check_count
from requant.options import Options
from requant.precision import Precision
from requant.quantize.executors import checked_device
from requant.quantize.precisions import check_overrides
from requant.search.recipe import Recipe, read_recipe
from requant.targets.base import Target
from requant.targets.registry import find_target

_CONTEXT, _SHORTEST_CONTEXT = 256, 8
_TOKENS, _NARROW_TOKENS = 2048, 8192  # GPTQ has more to make up for at 4 bits, and needs better Hessians.
_ENCODER_SHARE = 4  # With an encoder, tokens are calibrated one by one, so by default this many times fewer.


class Choices(BaseModel, frozen=True, extra="forbid"):
    context: int = _CONTEXT
    source_length: int | None = None
    cache_bits: int | None = None
    calibration_tokens: int | None = None
    layers_at_8_bits: tuple[str, ...] | None = None  # Where the others have 4. If None, sensitivity is measured.


class DecoderRecipe(BaseModel, frozen=True, extra="forbid"):
    format_version: Literal[1] = 1
    options: dict[str, Any]
    llm: Choices
    architecture: str | None = None


@dataclass(frozen=True)
class Settings:
    target: Target
    options: Options
    context: int
    cache_bits: int | None  # None for a float cache.
    calibration_tokens: int
    device: torch.device
    layers_at_8_bits: tuple[str, ...] | None
    architecture: str | None
    source_length: int | None = None  # Of an encoder that reads text. None stands for the context.
    trusts: bool = False  # The code in the model's repository.
    wider_cache: int | None = None  # What a measurement may choose in place of `cache_bits`.

    @property
    def chunk(self) -> int:
        """The tokens that prefill takes."""
        return min(self.target.decoder.chunk, self.context // 2)

    @property
    def precision(self) -> Precision:
        return Precision.parse(self.options.precision)

    @property
    def overrides(self) -> dict[str, str]:
        """As they match the exported graph's modules. An empty glob is the whole model."""
        return {f"{WRAPPER}.{x}" if x.strip("*") else f"{x}*": name for x, name in self.options.overrides.items()}

    @classmethod
    def checked(cls, arguments: Mapping[str, Any], *, has_encoder: bool = False) -> Settings:
        """An argument that is None leaves the recipe's value, or the default."""
        recipe = DecoderRecipe(options={}, llm=Choices())
        if arguments.get("recipe") is not None:
            recipe = read_recipe(arguments["recipe"], DecoderRecipe)
        if unknown := sorted(recipe.options.keys() - arguments.keys() - {"effort"}):
            raise Error(f"The recipe has the option {unknown[0]}, which a language model does not take. Delete it.")
        passed = {name: value for name, value in arguments.items() if value is not None}
        target, options = _options(recipe.options | {x: passed[x] for x in passed if x in Options.model_fields})

        allowed = [x for x in target.decoder.cache_bits if x <= (Precision.parse(options.precision).activations or 8)]
        bits = passed.get("cache_bits", recipe.llm.cache_bits if allowed else None)
        if bits is not None and not allowed:
            raise Error(f"On {target.name} the cache is float. Leave cache_bits out.")
        if bits not in (None, *allowed):
            choices = " or ".join(map(str, allowed))
            raise Error(f"cache_bits={bits!r}: on {target.name} at {options.precision} it must be {choices}.")
        context = passed.get("context", recipe.llm.context)
        if not isinstance(context, int) or context < _SHORTEST_CONTEXT:
            raise Error(f"context={context!r}: it must be a whole number of tokens, {_SHORTEST_CONTEXT} or more.")
        narrow = any(Precision.parse(x).weights == 4 for x in (options.precision, *options.overrides.values()))
        usual = (_NARROW_TOKENS if narrow else _TOKENS) // (_ENCODER_SHARE if has_encoder else 1)
        usual = max(recipe.llm.calibration_tokens or usual, context)
        tokens = passed.get("calibration_tokens", usual)
        if not isinstance(tokens, int) or tokens < context:
            raise Error(
                f"calibration_tokens={tokens!r}: it must be a whole number, and at least the context, {context}."
            )
        # Another target keeps another share of its layers at 8 bits.
        kept = recipe.llm.layers_at_8_bits if recipe.options.get("target") == options.target else None
        check_count("source_length", length := passed.get("source_length", recipe.llm.source_length), 2)
        wider = max(allowed) if bits is None and allowed[1:] and not has_encoder else None
        bits = bits or (max if has_encoder else min)(allowed, default=None)
        device, trusts = checked_device(arguments["device"]), bool(arguments.get("trust_remote_code"))
        return cls(target, options, context, bits, tokens, device, kept, recipe.architecture, length, trusts, wider)

    def check(self, exported: Graph) -> None:
        Recipe(options={}, architecture=self.architecture).check_architecture(exported)
        unwrapped = (replace(node, source=replace(node.source, module=module_of(node))) for node in exported.nodes)
        check_overrides(replace(exported, nodes=tuple(unwrapped)), self.options.overrides)

    def recipe(self, kept: tuple[str, ...], architecture: str) -> dict[str, Any]:
        """What recipe.json holds."""
        llm = Choices(
            context=self.context,
            source_length=self.source_length,
            cache_bits=self.cache_bits,
            calibration_tokens=self.calibration_tokens,
            layers_at_8_bits=kept if self.precision.weights == 4 else None,
        )
        recipe = DecoderRecipe(options=self.options.saved(), llm=llm, architecture=architecture)
        return recipe.model_dump(exclude=None if self.source_length else {"llm": {"source_length"}})


def _options(given: dict[str, Any]) -> tuple[Target, Options]:
    if "target" not in given:
        raise Error('No target was given. Pass one, such as target="htp-sm8650"; `requant targets` lists them.')
    options = Options.checked(**given)
    target = find_target(options.target)
    choices = target.decoder.precisions
    options = options if "precision" in given else options.model_copy(update={"precision": choices[0]})
    for name in (options.precision, *(x for x in options.overrides.values() if x != "float")):
        if name not in choices:
            raise Error(f"A language model on {target.name} has no precision {name!r}. Use {' or '.join(choices)}.")
    check_options(target, options)
    return target, options
