"""The tensors that a model holds."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, fx
from torch.export.graph_signature import InputKind

from requant.errors import DataError
from requant.frontends.torch.source import source_of

_WEIGHTED = ("conv", "linear", "norm", "embedding", "matmul", "mm.")


def is_packed(tensor: object) -> bool:
    """Whether it is a tensor subclass made of other tensors, as torchao's quantized weights are."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "__tensor_flatten__")


def checked_weight(name: str, tensor: Any, node: fx.Node, kind: InputKind) -> Any:
    if not isinstance(tensor, Tensor) or is_packed(tensor) or not node.users:
        return tensor
    if tensor.is_meta:
        raise DataError(f"The weight {name} is on the meta device and holds no numbers. Load the model's weights.")
    tensor = tensor.detach().cpu()
    if not tensor.is_floating_point() or not tensor.numel() or tensor.itemsize == 1:
        return tensor
    low, high = map(float, tensor.aminmax())
    # A mask holds -inf on purpose, and a literal in the code may hold either infinity. Neither is multiplied.
    multiplied = kind is InputKind.PARAMETER or any(w in str(user.target) for user in node.users for w in _WEIGHTED)
    infinite = (low == -math.inf and multiplied) or (high == math.inf and (multiplied or kind is InputKind.BUFFER))
    if math.isnan(high) or infinite:
        raise DataError(
            f"The weight {name}, read in {source_of(next(iter(node.users)))}, holds "
            f"{'infinity' if infinite else 'NaN'}. Load a checkpoint from before training diverged."
        )
    return tensor
