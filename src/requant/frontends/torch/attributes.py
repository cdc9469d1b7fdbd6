"""Refuse state that one method leaves for another in a plain attribute. Export would freeze its present value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from requant.call import FORWARD
from requant.errors import UnsupportedError
from requant.frontends.torch.captured import Method
from requant.frontends.torch.stand_in import copies, copy_of, flat, held_tensors, run, stand_in
from requant.frontends.torch.weights import is_packed


def refuse_shared_attributes(model: nn.Module, methods: Mapping[str, Method]) -> None:
    """A method must give the same after the others have run, once the buffers are restored. A mere cache does."""
    calls = {method.name: method for method in methods.values()}
    for name, reader in calls.items() if len(calls) > 1 else ():
        before, probe = _results(_own_copy(model), reader), _own_copy(model)
        held = _attributes(probe)
        for writer in (x for x in calls.values() if x is not reader):
            # On other data, since the model may hold what the example itself left there.
            args, kwargs = pytree.tree_map_only(Tensor, _other, (writer.args, writer.kwargs))
            _results(probe, replace(writer, args=args, kwargs=kwargs))
        changed = [path for path, mark in _attributes(probe).items() if not _same(mark, held.get(path, ()))]
        _restore(probe, model)
        if (after := _results(probe, reader)) is not None and (before is None or not _close(before, after)):
            raise UnsupportedError(
                f"The method {name} reads what another has left in a plain attribute"
                f"{' (' + ', '.join(changed) + ')' if changed else ''}, which export cannot follow. "
                "Make that a tensor of a fixed shape with register_buffer, or pass it in and out and name it in state=."
            )


def _own_copy(model: nn.Module) -> nn.Module:
    return stand_in(model, copies(held_tensors(model)))


def _restore(probe: nn.Module, model: nn.Module) -> None:
    for name, tensor in (*model.named_buffers(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)):
        path, _, last = name.rpartition(".")
        if not is_packed(tensor):
            setattr(probe.get_submodule(path), last, copy_of(tensor))


def _other(x: Tensor) -> Tensor:
    return x / 2 + 0.25 if x.is_floating_point() else ~x if x.dtype is torch.bool else x // 2


def _results(model: nn.Module, method: Method) -> list[Tensor] | None:
    """None if the call fails. Export then says why."""
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        result = run(model if method.name == FORWARD else attrgetter(method.name)(model), method.args, method.kwargs)
        return [x.double() for x in pytree.tree_leaves((result, list(model.buffers()))) if isinstance(x, Tensor)]
    return None


def _close(first: list[Tensor], second: list[Tensor]) -> bool:
    pairs = zip(first, second, strict=False)
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-6, equal_nan=True) for a, b in pairs)


def _attributes(model: nn.Module) -> dict[str, list[tuple[Any, int]]]:
    """By path, what each plain attribute holds, with the count of writes into each tensor."""
    registered = vars(nn.Module()).keys()
    return {
        f"{path}.{name}".lstrip("."): [(x, x._version if isinstance(x, Tensor) else 0) for x in flat([value])]
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in registered
    }


def _same(first: Iterable[tuple[Any, int]], second: Iterable[tuple[Any, int]]) -> bool:
    return [(id(x), writes) for x, writes in first] == [(id(x), writes) for x, writes in second]
