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
from requant.targets.ethos_u.vela_settings import ROWS_AT_ONCE
from requant.targets.htp.target import HtpTarget
from requant.targets.registry import find_target
from requant.targets.tosa.target import Tosa

_SHORTEST_CONTEXT, _CHUNK = 8, 64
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
        """The tokens that prefill takes. With more, Ethos-U needs weight buffers, and Vela can hardly pack its SRAM."""
        return min(ROWS_AT_ONCE if isinstance(self.target, Tosa) else _CHUNK, self.context // 2)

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
        chip, on_cpu = find_target(target), target == "cpu"
        choices = ("a8w8", "a8w4") if on_cpu else ("a16w8", "a16w4", "a8w8", "a8w4")
        if (precision := precision or choices[0]) not in choices:
            raise Error(f"A language model on {target} has no precision {precision!r}. Use {' or '.join(choices)}.")
        options = Options.checked(target=target, precision=precision, **more)
        check_options(chip, options)
        widths = Precision.parse(precision)
        if on_cpu and cache_bits is not None:
            raise Error("On cpu the cache is float. Leave cache_bits out.")
        wide = widths.activations == 16 and (not isinstance(chip, HtpTarget) or chip.chip.has_wide_products)
        if cache_bits not in (None, 8, 16 if wide else 8):
            raise Error(f"cache_bits={cache_bits!r}: on {target} at {precision} it must be 8{' or 16' * wide}.")
        if not isinstance(context, int) or context < _SHORTEST_CONTEXT:
            raise Error(f"context={context!r}: it must be a whole number of tokens, {_SHORTEST_CONTEXT} or more.")
        tokens = max(_TOKENS[widths.weights or 8], context) if calibration_tokens is None else calibration_tokens
        if not isinstance(tokens, int) or tokens < context:
            raise Error(
                f"calibration_tokens={tokens!r}: it must be a whole number, and at least the context, {context}."
            )
        return cls(chip, options, widths, context, None if on_cpu else cache_bits or 8, tokens, checked_device(device))
