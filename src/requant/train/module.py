"""A plan as an `nn.Module`, for the user's own training loop."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.amp import is_autocast_available
from torch.utils import _pytree as pytree

from requant.data.arguments import as_tensor, check_fixed, misfit
from requant.data.nesting import Nesting
from requant.errors import DataError, Error
from requant.ir import Graph
from requant.ir.evaluate import CPU
from requant.ir.program import Signature
from requant.train.network import Network
from requant.train.weights import Slot, Weights

_KINDS = "table", "weight", "bias"
_USUAL = 0.5, 4.0  # The norms of a row of weights that ordinary learning rates are meant for.


@dataclass(frozen=True, eq=False)
class Frame:
    """What training leaves as it is. Copies of a module share it."""

    weights: Weights
    signature: Signature
    nesting: Nesting
    batch: int | None  # The rows of one sample, where a larger batch means several.
    networks: dict[torch.device, Network] = field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class RoundingModule(nn.Module):
    """Called like the model, on a batch of any size. It rounds where the program does, in either mode."""

    def __init__(self, frame: Frame) -> None:
        super().__init__()
        self._frame, self._state = frame, dict[str, Tensor]()
        self._names = [f"{x.layers[0].name}.{_KINDS[x.index]}".replace(".", "/") for x in frame.weights.slots]
        for name, slot in zip(self._names, frame.weights.slots, strict=True):
            start = frame.weights.start(slot)
            unit = _unit(slot, start)
            self.register_parameter(name, nn.Parameter(start / unit))
            pruned = frame.weights.pruned(slot) if slot.index == 1 else torch.tensor(False)
            self.register_buffer(f"{name}/unit", unit * ~pruned if pruned.any() else unit, persistent=False)
        self.register_buffer("scales_digest", _digest(frame.weights.running))
        self.register_load_state_dict_pre_hook(_check_scales)  # type: ignore[no-untyped-call]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        frame, device = self._frame, self.get_buffer("scales_digest").device
        graph = frame.weights.running
        try:
            samples, rows, axes = self._samples(self._tensors(args, kwargs))
            samples |= self._carried(max(map(len, samples.values())))
        except DataError as error:
            raise DataError(f"This call cannot run: {error}. Pass inputs like the example, in any number.") from None
        if device not in frame.networks:
            frame.networks[device] = Network(graph, device)
        with torch.autocast(device.type, enabled=False) if is_autocast_available(device.type) else nullcontext():
            values = frame.networks[device](samples, frame.weights.bound(self._values()))
        outputs = {name: values[node] for name, node in graph.outputs.items()}
        self._state = {x.input: outputs[x.output].detach() for x in graph.state if x.initial is not None}
        along = {state.output: axes.get(state.input, 0) for state in graph.state}

        def result(name: str) -> Tensor:
            x, axis = outputs[name], along.get(name, 0)
            if rows is None:
                return x[0].clone()
            if x.shape[axis + 1 : axis + 2] == (frame.batch,):
                return x.movedim(0, axis).flatten(axis, axis + 1).narrow(axis, 0, rows).contiguous()
            return x.contiguous()  # The model drops its batch axis.

        leaves = [leaf.value if leaf.name is None else result(leaf.name) for leaf in frame.signature.outputs]
        return pytree.tree_unflatten(leaves, frame.signature.output_tree)

    def reset(self) -> None:
        """Restore the buffers that the model mutates to their starting values."""
        self._state = {}

    def trained_graph(self) -> Graph:
        """The plan's graph, with the codes of the parameters as they are now."""
        if broken := [name for name, x in self.named_parameters() if not x.isfinite().all()]:
            raise Error(f"The parameter {broken[0]} holds NaN or infinity. Train again, with a lower learning rate.")
        return self._frame.weights.written(self._values())

    def reference(self) -> Callable[..., Any]:
        """A copy on the host, with its buffers as they start, whose results have the model's own dtypes."""
        twin, signature = copy.deepcopy(self).to(CPU), self._frame.signature
        twin.reset()

        def call(*args: Any, **kwargs: Any) -> Any:
            pairs = zip(signature.outputs, pytree.tree_leaves(twin(*args, **kwargs)), strict=True)
            return pytree.tree_unflatten([x.own(y) if x.name else y for x, y in pairs], signature.output_tree)

        return call

    def _values(self) -> dict[Slot, Tensor]:
        pairs = zip(self._frame.weights.slots, self._names, strict=True)
        return {slot: getattr(self, name).float() * getattr(self, f"{name}/unit").float() for slot, name in pairs}

    def _tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        nesting, tensors = self._frame.nesting, {}
        given = nesting.leaves(nesting.bind(args, kwargs))
        for index, leaf in enumerate(self._frame.signature.inputs):
            if leaf.name is None:
                check_fixed(given.get(index, leaf.value), leaf.value)
            elif index not in given:
                raise DataError(f"it lacks {leaf.name}; the model is called with {nesting}")
            else:
                x = given[index] if isinstance(given[index], Tensor) else as_tensor(given[index], leaf.name)
                tensors[leaf.name] = leaf.real(x.cpu() if leaf.encoding else x)
        return tensors

    def _samples(self, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], int | None, dict[str, int]]:
        """With a leading axis of samples. For a batch of another size, also its rows and each tensor's axis of them."""
        graph, batch = self._frame.weights.running, self._frame.batch
        shapes = {name: [x if isinstance(x, int) else str(x) for x in graph.inputs[name].shape] for name in tensors}
        if (problem := misfit(tensors, shapes)) is None:
            return {name: x[None] for name, x in tensors.items()}, None, {}
        passed, axes = {state.input for state in graph.state}, {}
        for name, x in tensors.items():
            sizes = [*zip(shapes[name], x.shape, strict=False)][: None if name in passed else 1]  # An LSTM's is second.
            for axis in [at for at, (wanted, found) in enumerate(sizes) if wanted == batch != found][:1]:
                axes[name], shapes[name][axis] = axis, "batch size"
        if batch is None or not axes or (problem := misfit(tensors, shapes)) is not None:
            raise DataError(problem)
        if not (rows := max(tensors[name].shape[axis] for name, axis in axes.items())):
            raise DataError("its batch is empty")
        count = -(-rows // batch)

        def split(name: str, x: Tensor) -> Tensor:
            if (axis := axes.get(name)) is None:
                return x.expand(count, *x.shape)
            filled = x.index_select(axis, torch.arange(count * batch, device=x.device) % rows) if rows % batch else x
            return torch.unflatten(filled, axis, (count, batch)).movedim(axis, 0)

        return {name: split(name, x) for name, x in tensors.items()}, rows, axes

    def _carried(self, count: int) -> dict[str, Tensor]:
        """Each sample of a batch is a stream of its own."""
        if any(len(x) != count for x in self._state.values()):
            raise DataError("its batch differs in size from the last one, whose state the module holds until reset()")
        starts = {x.input: torch.tensor(x.initial) for x in self._frame.weights.running.state if x.initial is not None}
        held = {name: x.clone() for name, x in self._state.items()}  # Autograd refuses those from inference mode.
        return held or {name: x.expand(count, *x.shape) for name, x in starts.items()}


def _unit(slot: Slot, start: Tensor) -> Tensor:
    """A folded norm can make a row of weights very large or small. Its parameter is then a power of two away."""
    if slot.index != 1 or start.ndim == 1:
        return torch.tensor(1.0)
    norms = torch.linalg.vector_norm(start, dim=tuple(range(1, start.ndim)), keepdim=True)
    unit: Tensor = (norms / norms.clamp(*_USUAL)).log2().round().exp2().where(norms > 0, 1.0)
    return unit


def _digest(graph: Graph) -> Tensor:
    found = hashlib.sha256()
    for encoding in filter(None, (node.type.encoding for node in graph.nodes)):
        found.update(encoding.scales.tobytes() + encoding.zero_points.tobytes())
    return torch.tensor(list(found.digest()[:8]))


def _check_scales(module: RoundingModule, given: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    own = module.get_buffer("scales_digest").cpu()
    if not torch.equal(given.get(f"{prefix}scales_digest", own).cpu().to(own.dtype), own):
        raise Error(
            "These weights were trained under other scales than this module's. Call prepare_qat as you did then: "
            "with the same model, options and calibration samples, in the same order."
        )
