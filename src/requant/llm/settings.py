"""The arguments of `compile_llm`, checked before any long work."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from requant.codegen.checks import check_options
from requant.errors import Error
from requant.options import Options
from requant.precision import Precision
from requant.quantize.executors import checked_device
from requant.targets.base import Target
from requant.targets.registry import find_target

_SHORTEST_CONTEXT = 8
_TOKENS = {8: 2048, 4: 8192}  # GPTQ has more to make up for at 4 bits, and needs better Hessians.


@dataclass(frozen=True)
class Settings:
    target: Target
    options: Options
    precision: Precision
    context: int
    cache_bits: int | None  # None for a float cache.
    calibration_tokens: int
    device: torch.device

    @property
    def chunk(self) -> int:
        """The tokens that prefill takes."""
        return min(self.target.decoder.chunk, self.context // 2)

    @classmethod
    def checked(
        cls,
        target: str | None,
        precision: str | None,
        context: int,
        cache_bits: int | None,
        calibration_tokens: int | None,
        device: str | torch.device,
        **more: Any,
    ) -> Settings:
        if target is None:
            raise Error('No target was given. Pass one, such as target="htp-sm8650"; `requant targets` lists them.')
        chip = find_target(target)
        choices = chip.decoder.precisions
        if (precision := precision or choices[0]) not in choices:
            raise Error(f"A language model on {target} has no precision {precision!r}. Use {' or '.join(choices)}.")
        options = Options.checked(target=target, precision=precision, **more)
        check_options(chip, options)
        widths = Precision.parse(precision)
        allowed = [bits for bits in chip.decoder.cache_bits if bits <= (widths.activations or 8)]
        if cache_bits is not None and not allowed:
            raise Error(f"On {target} the cache is float. Leave cache_bits out.")
        if cache_bits not in (None, *allowed):
            raise Error(
                f"cache_bits={cache_bits!r}: on {target} at {precision} it must be {' or '.join(map(str, allowed))}."
            )
        if not isinstance(context, int) or context < _SHORTEST_CONTEXT:
            raise Error(f"context={context!r}: it must be a whole number of tokens, {_SHORTEST_CONTEXT} or more.")
        tokens = max(_TOKENS[widths.weights or 8], context) if calibration_tokens is None else calibration_tokens
        if not isinstance(tokens, int) or tokens < context:
            raise Error(
                f"calibration_tokens={tokens!r}: it must be a whole number, and at least the context, {context}."
            )
        return cls(
            chip, options, widths, context, cache_bits or min(allowed, default=None), tokens, checked_device(device)
        )
