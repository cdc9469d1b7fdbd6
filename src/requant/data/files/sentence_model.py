"""A sentence-transformers model, built from its modules.json with none of that library's code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from requant.errors import DataError

WAY_OUT = "Build the model in a file of your own, and give that as file.py:name."
# Older folders have a switch for each mode. The results are joined in this order.
SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class Pooling(nn.Module):
    """Texts are padded on the right."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        switched = [mode for switch, mode in SWITCHES.items() if config.get(f"pooling_mode_{switch}")]
        modes = config.get("pooling_mode") or switched or "mean"
        self.modes = [modes] if isinstance(modes, str) else list(modes)
        if unknown := set(self.modes) - set(SWITCHES.values()):
            raise DataError(f"requant does not know the pooling mode {min(unknown)!r}. {WAY_OUT}")

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        mask = mask.to(tokens.dtype)[..., None]
        return torch.cat([_pool(mode, tokens, mask) for mode in self.modes], -1)


def _pool(mode: str, tokens: Tensor, mask: Tensor) -> Tensor:
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":  # The first token stands in for the padding: a huge constant would take the whole range.
        return torch.where(mask > 0, tokens, tokens[:, :1]).amax(1)
    if mode == "lasttoken":
        return (tokens * (mask - nn.functional.pad(mask[:, 1:], (0, 0, 0, 1)))).sum(1)
    if mode == "weightedmean":
        mask = mask * torch.arange(1, mask.shape[1] + 1, dtype=mask.dtype)[:, None]
    count = mask.sum(1).clamp(min=1)
    return (tokens * mask).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


class Dense(nn.Module):
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        function = config.get("activation_function", "torch.nn.Tanh")
        activation = function.rpartition(".")[2]
        if not function.startswith("torch.") or activation not in ACTIVATIONS or config.get("use_residual"):
            raise DataError(f"requant does not build a Dense module with a residual or with {function}. {WAY_OUT}")
        self.linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        self.activation = getattr(nn, activation)()
        self.load_state_dict(weights)

    def forward(self, x: Tensor) -> Any:
        return self.activation(self.linear(x))


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class SentenceModel(nn.Module):
    main_input_name = "input_ids"

    def __init__(self, transformer: Any, pooling: Pooling, head: Sequence[nn.Module], dimensions: int | None) -> None:
        super().__init__()
        self.transformer, self.pooling, self.head = transformer, pooling, nn.Sequential(*head)
        self.config, self.dimensions = transformer.config, dimensions

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Any:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        has_types = token_type_ids is not None and bool(getattr(self.config, "type_vocab_size", None))
        types = {"token_type_ids": token_type_ids} if has_types else {}
        tokens = self.transformer(input_ids=input_ids, attention_mask=mask, **types)[0]
        return self.head(self.pooling(tokens, mask))[:, : self.dimensions]


def after_transformer(
    modules: Sequence[Mapping[str, Any]],
    config_in: Callable[[str], Mapping[str, Any]],
    weights_in: Callable[[str], Mapping[str, Tensor]],
) -> tuple[Pooling, list[nn.Module]]:
    """The two functions read a module's folder."""
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    configs = [config_in(module["path"]) for module in modules[1:]]
    operands = {config.get(f"module_{end}_name") for config in configs for end in ("input", "output")}
    if (
        not all(module["type"].startswith("sentence_transformers.") for module in modules)
        or kinds[:2] != ["Transformer", "Pooling"]
        or not {*kinds[2:]} <= {"Dense", "Normalize", "Dropout"}
        or not operands <= {None, "sentence_embedding"}
    ):
        listed = ", ".join(module["type"] for module in modules)
        raise DataError(
            f"The model's modules.json lists {listed}. requant builds a Transformer, a Pooling, "
            f"then Dense and Normalize modules on the sentence's embedding. {WAY_OUT}"
        )
    return Pooling(configs[0]), [
        Dense(config, weights_in(module["path"])) if kind == "Dense" else Normalize()
        for kind, module, config in zip(kinds[2:], modules[2:], configs[1:], strict=True)
        if kind != "Dropout"
    ]
