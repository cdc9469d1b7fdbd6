"""Copies of the user's model that can be traced and run without changing it. Weights are never copied."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from requant.call import FORWARD
from requant.errors import Error
from requant.frontends.torch.weights import is_packed


def stand_in(model: nn.Module, replacements: Mapping[int, Tensor]) -> nn.Module:
    """A copy in eval mode that shares the model's tensors, except those whose id has a replacement."""
    attributes = list(flat(vars(module) for module in model.modules()))
    shared = {id(leaf): leaf for leaf in attributes if isinstance(leaf, Tensor)} | dict(replacements)
    with warnings.catch_warnings(action="ignore"):
        try:
            result = copy.deepcopy(model, dict(shared))
        except Exception:  # It holds something like a lock or an open file, so share all but its structure.
            others = {id(leaf): leaf for leaf in attributes if not isinstance(leaf, nn.Module | MethodType | partial)}
            result = copy.deepcopy(model, others | shared)
    for module in result.modules():
        module.training = False  # Not eval(): an override of it may write to the weights, or refuse.
    return result


def held_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Parameters, buffers and plain attributes."""
    return (leaf for leaf in flat(vars(module) for module in model.modules()) if isinstance(leaf, Tensor))


def copies(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """The replacements that keep a stand-in's writes from these tensors."""
    return {id(tensor): copy_of(tensor) for tensor in tensors if not is_packed(tensor)}


def copy_of(tensor: Tensor) -> Tensor:
    clone = tensor.detach().clone()
    return nn.Parameter(clone, requires_grad=False) if isinstance(tensor, nn.Parameter) else clone


def with_own(model: nn.Module, names: Collection[str]) -> nn.Module:
    """A stand-in with its own copy of the named tensors."""
    tensors = [attrgetter(name)(model) for name in names]
    return stand_in(model, {id(t): copy.deepcopy(t) if t.is_leaf else t.detach().clone() for t in tensors})


def with_forward(model: nn.Module, method: str) -> nn.Module:
    """A shallow copy whose `forward` is that method or submodule, since export traces no other."""
    if method == FORWARD:
        return model
    try:
        target = attrgetter(method)(model)
        signature = inspect.signature(target.forward if isinstance(target, nn.Module) else target)
    except (AttributeError, TypeError, ValueError):
        raise Error(
            f"{type(model).__name__} has no method {method!r}. Name one of its methods or submodules."
        ) from None

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        replaced = vars(self).pop(FORWARD)  # The method may call the real one.
        try:
            return attrgetter(method)(self)(*args, **kwargs)
        finally:
            vars(self)[FORWARD] = replaced

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = signature.replace(parameters=[own, *signature.parameters.values()])
    result = copy.copy(model)
    vars(result)[FORWARD] = MethodType(forward, result)
    return result


def run(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call it on copies, since it may write to its arguments."""
    with inference():
        args, kwargs = copied((args, kwargs))
        return model(*args, **kwargs)


def copied(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, torch.clone, tree)


@contextmanager
def inference() -> Iterator[None]:
    """No gradients, and none of nn.Transformer's shortcuts, which look at a mask's data to choose a kernel."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), patch.object(nn.modules.transformer, "_detect_is_causal_mask", _as_stated):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _as_stated(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    return bool(is_causal)


def flat(items: Iterable[Any]) -> Iterator[Any]:
    """The items of nested dicts, lists and tuples, and of their subclasses, which pytree would not open."""
    for item in items:
        if isinstance(item, dict | list | tuple):
            yield from flat(item.values() if isinstance(item, dict) else item)
        else:
            yield item
