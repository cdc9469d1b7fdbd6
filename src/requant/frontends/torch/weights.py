"""The tensors that a model holds."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, fx

from requant.errors import DataError
from requant.frontends.torch.source import source_of

_WEIGHTED = ("conv", "linear", "norm", "embedding", "matmul", "mm.")


def is_packed(tensor: object) -> bool:
    """Whether it is a tensor subclass made of other tensors, as torchao's quantized weights are."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "__tensor_flatten__")


def checked_weight(name: str, tensor: Any, node: fx.Node) -> Any:
    if not isinstance(tensor, Tensor) or is_packed(tensor) or not node.users:
        return tensor
    if tensor.is_meta:
        raise DataError(f"The weight {name} is on the meta device and holds no numbers. Load the model's weights.")
    tensor = tensor.detach().cpu()
    if not tensor.is_floating_point() or not tensor.numel() or tensor.itemsize == 1:
        return tensor
    low, high = map(float, tensor.aminmax())
    # Masks and invalid anchors are infinite on purpose, and are never multiplied.
    multiplied = any(word in str(user.target) for user in node.users for word in _WEIGHTED)
    infinite = multiplied and (low == -math.inf or high == math.inf)
    if math.isnan(high) or infinite:
        raise DataError(
            f"The weight {name}, read in {source_of(next(iter(node.users)))}, holds "
            f"{'infinity' if infinite else 'NaN'}. Load a checkpoint from before training diverged."
        )
    return tensor
