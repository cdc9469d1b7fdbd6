"""The largest model that is compiled. A larger one is refused from its shapes alone, before it runs on real tensors."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from requant.errors import UnsupportedError

MOST_ELEMENTS = 1 << 28  # In one tensor: 1 GiB of floats. Weights may have more.
MOST_TENSORS = 30_000  # That one call makes.
MOST_RECURRENT_STEPS = 10_000  # In all layers and directions.

_RECURRENT = "lstm", "gru", "rnn_tanh", "rnn_relu"


class LimitError(UnsupportedError):
    """The model is past one of these limits."""


def check_shape(subject: str, shape: Sequence[int], allowed: int = 0) -> None:
    """Up to `allowed` elements pass in any case."""
    if math.prod(shape) > max(MOST_ELEMENTS, allowed):
        raise LimitError(
            f"{subject} has the shape {list(shape)}. The limit for one tensor is {MOST_ELEMENTS:,} elements. "
            "Compile for a smaller batch, or for a part of the input."
        )


def check_steps(steps: int) -> None:
    if steps > MOST_RECURRENT_STEPS:
        raise LimitError(
            f"Recurrent layers are unrolled, and the model's take {steps:,} steps. The limit is "
            f"{MOST_RECURRENT_STEPS:,}. Compile for a shorter stretch, and carry the hidden state with state=."
        )


def check_tensors(tensors: int) -> None:
    if tensors > MOST_TENSORS:
        raise LimitError(
            f"Loops are unrolled, and one call of the model makes more than {MOST_TENSORS:,} tensors, which is "
            "the limit. Compile one step of the loop, and carry its values with state=."
        )


def check_call(model: nn.Module, args: Any, kwargs: Any) -> None:
    """Call `model`, which may be changed, on tensors that hold no data. That is many times quicker than export."""
    from torch._export.utils import _compiling_state_context
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    tally = _Tally([*model.parameters(), *model.buffers()])
    tally.check_sizes("An input", (args, kwargs))
    log = logging.getLogger("torch._subclasses.fake_tensor")  # It prints a traceback for a call that fails.
    disabled, log.disabled = log.disabled, True
    try:
        # Told that it is traced, a model keeps these tensors out of its caches.
        with (
            _compiling_state_context(),
            torch.no_grad(),
            FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()),
        ):
            args, kwargs = pytree.tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype), (args, kwargs))
            with _Counting(tally):
                model(*args, **kwargs)
    except LimitError:
        raise
    except Exception:  # Whatever else fails here, export reports.
        return
    finally:
        log.disabled = disabled


def check_program(program: ExportedProgram) -> None:
    tally = _Tally([*program.state_dict.values(), *program.constants.values()])
    graphs = (module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        name = getattr(node.target, "__name__", node.name).partition(".")[0]
        if node.op == "placeholder":
            tally.check_sizes(f"The input {name}", node.meta.get("val"))
        elif node.op == "call_function" and name != "getitem":
            tally.add_call(name, fx.node.map_arg(node.args, lambda operand: operand.meta.get("val")), node.kwargs)
            tally.add_result(name, node.meta.get("val"))


class _Tally:
    def __init__(self, weights: Iterable[Any]) -> None:
        self._largest_weight = max((x.numel() for x in weights if isinstance(x, Tensor)), default=0)
        self._tensors = self._steps = 0

    def add_call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """For the operators that take long even without data."""
        if name in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):
            x, _, _, _, layers, _, _, bidirectional, batch_first = args
            self._steps += _size(x.shape[int(batch_first)]) * layers * (1 + bidirectional)
            check_steps(self._steps)
        elif name in ("unbind", "split", "chunk", "tensor_split"):
            x, *rest = args
            count = 1 if name == "unbind" else rest.pop(0) if rest else None
            if isinstance(count, int) and count > 0:
                length = _size(x.shape[rest[0] if rest else kwargs.get("dim", 0)])
                check_tensors(length // count if name in ("unbind", "split") else min(count, length))

    def add_result(self, name: str, result: Any) -> None:
        self._tensors += self.check_sizes(f"The result of {name}", result)
        check_tensors(self._tensors)

    def check_sizes(self, subject: str, value: Any) -> int:
        """Gives the number of tensors."""
        tensors = [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor)]
        for x in tensors:
            check_shape(subject, [_size(size) for size in x.shape], self._largest_weight)
        return len(tensors)


class _Counting(TorchFunctionMode):
    """A loop repeats its calls, so each distinct one is worked out once."""

    def __init__(self, tally: _Tally) -> None:
        super().__init__()
        self._tally = tally
        self._results: dict[Hashable, Any] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        self._tally.add_call(name, args, kwargs)
        operands = (args[0], _from_zero(args[1]), *args[2:]) if name in ("__getitem__", "__setitem__") else args
        key = func, _described((operands, tuple(kwargs.items())))
        if (result := self._results.get(key)) is None:
            result = func(*args, **kwargs)
            if isinstance(result, Tensor | tuple):
                self._results[key] = result
        self._tally.add_result(name, args[0] if name == "__setitem__" else result)
        return result


def _described(value: Any) -> Hashable:
    """Equal for arguments that give a result of the same type. A number that may steer a loop equals nothing."""
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, Tensor) and getattr(value, "constant", None) is None:
        return value.dtype, _described(tuple(value.shape))
    return repr(value) if isinstance(value, int | float | str | slice | torch.dtype | None) else object()


def _from_zero(index: Any) -> Any:
    """An index that selects as many elements, wherever a loop has moved it."""
    match index:
        case tuple():
            return tuple(map(_from_zero, index))
        case slice(start=int(start), stop=int(stop)) if 0 <= start <= stop:
            return slice(0, stop - start, index.step)
    return 0 if type(index) is int else index


def _size(size: Any) -> int:
    """The example's size for a free axis, and 1 for one that depends on data."""
    return int(size if isinstance(size, int) else size.node.hint or 1)
