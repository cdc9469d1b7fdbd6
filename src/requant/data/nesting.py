"""How a model's arguments and result nest, as JSON.

A leaf is its index in the manifest's `inputs` or `outputs`. A container is `{"kind": ..., "items": [...]}`,
with `keys` if it is a dict. Any other container is saved as the dict or tuple that it is most like.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

import torch
from pydantic import BaseModel, NonNegativeInt, model_validator
from torch.utils import _pytree as pytree

from requant.errors import DataError
from requant.ir.program import Signature


class Container(BaseModel, frozen=True):
    kind: Literal["tuple", "list", "dict"]
    items: tuple[Nest, ...]
    keys: tuple[str | int, ...] = ()

    @model_validator(mode="after")
    def _one_key_for_each_item(self) -> Self:
        if self.kind == "dict" and len(self.keys) != len(self.items):
            raise ValueError("a dict needs one key for each item")
        return self


Nest: TypeAlias = NonNegativeInt | Container
Container.model_rebuild()


class Nesting(BaseModel, frozen=True):
    arguments: dict[str, Nest]  # By parameter name.
    positions: tuple[str, ...]  # The parameter that each position fills, whether or not the program takes it.
    result: Nest

    @classmethod
    def of(cls, signature: Signature, positions: Sequence[str] = ()) -> Nesting:
        """`positions` are the parameters of `forward` that can be passed by position, where those are known."""
        args, kwargs = _numbered(signature.input_tree)
        arguments = {**dict(zip(signature.parameters, args, strict=True)), **kwargs}
        return cls(
            arguments={name: _nest(value) for name, value in arguments.items()},
            positions=(*signature.parameters, *(positions[len(args) :] if positions else kwargs)),
            result=_nest(_numbered(signature.output_tree)),
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name. Where they are all tensors, they may come as one sample: a tuple or a dict."""
        if len(args) == 1 and not kwargs and all(isinstance(nest, int) for nest in self.arguments.values()):
            (sample,) = args
            if isinstance(sample, Mapping):
                args, kwargs = (), sample
            elif isinstance(sample, tuple):
                args = sample
        if len(args) > len(self.positions):
            raise DataError(f"it has {len(args)} arguments, but the program takes {self}")
        named = dict(zip(self.positions, args, strict=False))
        if twice := [name for name in kwargs if name in named]:
            raise DataError(f"it gives {twice[0]!r} both by position and by name")
        return {**named, **kwargs}

    def leaves(self, named: Mapping[str, Any]) -> dict[int, Any]:
        """The leaves of those arguments that are given, by their index."""
        if unknown := [name for name, value in named.items() if name not in self.arguments and value is not None]:
            raise DataError(f"it has the argument {unknown[0]!r}, but the program takes {self}")
        return {
            index: leaf
            for name, nest in self.arguments.items()
            if name in named
            for index, leaf in _match(nest, named[name], name)
        }

    def __str__(self) -> str:
        return f"({', '.join(self.arguments)})"


def fill(nest: Nest, leaves: Sequence[Any]) -> Any:
    """The containers of `nest` around `leaves`."""
    if isinstance(nest, int):
        return leaves[nest]
    items = [fill(item, leaves) for item in nest.items]
    if nest.kind == "dict":
        return dict(zip(nest.keys, items, strict=True))
    return items if nest.kind == "list" else tuple(items)


def indices(nest: Nest) -> list[int]:
    return [nest] if isinstance(nest, int) else [index for item in nest.items for index in indices(item)]


def _numbered(tree: pytree.TreeSpec) -> Any:
    # The numbers are tensors because some containers check what they are given.
    return pytree.tree_unflatten([torch.tensor(index) for index in range(tree.num_leaves)], tree)


def _children(value: Any) -> Mapping[Any, Any] | Sequence[Any] | None:
    if isinstance(value, Mapping | list | tuple):
        return value
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {name: child for name, child in fields.items() if child is not None}
    return None if pytree.tree_is_leaf(value) else pytree.tree_leaves(value, is_leaf=lambda child: child is not value)


def _nest(value: Any) -> Nest:
    children = _children(value)
    if children is None:
        return int(value)
    if isinstance(children, Mapping):
        keys = tuple(key if isinstance(key, int) else str(key) for key in children)
        return Container(kind="dict", keys=keys, items=tuple(map(_nest, children.values())))
    return Container(kind="list" if isinstance(value, list) else "tuple", items=tuple(map(_nest, children)))


def _match(nest: Nest, value: Any, path: str) -> Iterator[tuple[int, Any]]:
    if isinstance(nest, int):
        yield nest, value
        return
    children = _children(value)
    if nest.kind == "dict":
        if not isinstance(children, Mapping) or set(map(str, children)) != set(map(str, nest.keys)):
            raise DataError(f"{path} must be a dict with the keys {list(nest.keys)}")
        by_text = {str(key): child for key, child in children.items()}
        for key, item in zip(nest.keys, nest.items, strict=True):
            yield from _match(item, by_text[str(key)], f"{path}[{key!r}]")
    else:
        if not isinstance(children, Sequence) or len(children) != len(nest.items):
            raise DataError(f"{path} must be a {nest.kind} of {len(nest.items)}")
        for position, (item, child) in enumerate(zip(nest.items, children, strict=True)):
            yield from _match(item, child, f"{path}[{position}]")
