"""A program's files, called like the model that it came from."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from requant import manifest as saved
from requant.call import FORWARD
from requant.data.arguments import as_tensor, batched, check_fixed, converted, is_array, misfit, rows_of
from requant.data.nesting import fill
from requant.errors import AccuracyWarning, DataError
from requant.numerics.encoding import Array
from requant.ops import Join
from requant.runtime.convert import array_of, exactly, from_file, from_model, to_file, to_model
from requant.runtime.runner import Runner
from requant.runtime.saturation import Range, far_message


class IntegerModel:
    """This is what a user's metric gets."""

    def __init__(self, runner: Runner, result_trees: Mapping[str, pytree.TreeSpec] | None = None) -> None:
        """`result_trees` has each entry's own containers, which a folder does not keep."""
        self._runner = runner
        self._manifest = runner.manifest
        self._entries = {name: Entry(view, (result_trees or {}).get(name)) for name, view in runner.views.items()}

    @property
    def entries(self) -> Mapping[str, Entry]:
        """Each is called like its method of the model. A program that was given no entries has one, "main"."""
        return dict(self._entries)

    @property
    def runner(self) -> Runner:
        """The manifest and the files, for requant's own command line."""
        return self._runner

    @property
    def saturation(self) -> dict[str, tuple[int, int]]:
        """For each input of real numbers, over all calls: (values outside the calibrated range, values seen)."""
        return {
            self._manifest.tagged(label, name): counts
            for name, entry in self._entries.items()
            for label, counts in entry.saturation.items()
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the program on the model's arguments, and return the model's result. Their shapes pick the entry."""
        return self._entry_for(args, kwargs, raw=False).call(args, kwargs, raw=False, engine=None)

    def run(self, /, *inputs: Any, raw: bool = False, engine: str | None = None, **named: Any) -> Any:
        """Like a call, with choices. The tensors may also come one by one, in the manifest's order.

        Args:
            raw: Take and return the file's own tensors: its dtypes and its axis order, as the manifest gives them.
                An output in parts comes back as a tuple.
            engine: What runs the file, such as "htp". The default is the one that the report names.
        """
        return self._entry_for(inputs, named, raw).call(inputs, named, raw=raw, engine=engine)

    def reset(self) -> None:
        """Restore the buffers that the model mutates to their starting values."""
        self._runner.reset()

    def _entry_for(self, args: Sequence[Any], kwargs: Mapping[str, Any], raw: bool) -> Entry:
        """The entry's own shapes come before a batch of another size, and forward before other methods."""
        if len(self._entries) == 1:
            return next(iter(self._entries.values()))
        methods = {name: entry.method for name, entry in self._manifest.entries.items()}
        ranks, problems = {}, []
        for name, entry in self._entries.items():
            try:
                ranks[name] = entry.fits_exactly(args, kwargs, raw), methods[name] == FORWARD
            except DataError as error:
                problems.append(f"for {name}, {error}")
        if not ranks:
            raise DataError(f"This call fits no entry: {'; '.join(problems)}. Pass inputs like an entry's example.")
        best = [name for name, rank in ranks.items() if rank == max(ranks.values())]
        if len({methods[name] for name in best}) > 1:
            raise DataError(f"This call fits {' and '.join(best)}. Choose one, as in entries[{best[0]!r}](...).")
        return self._entries[best[0]]


class Entry:
    """One way to call a program."""

    def __init__(self, runner: Runner, result_tree: pytree.TreeSpec | None) -> None:
        self._runner, self._manifest, self._result_tree = runner, runner.manifest, result_tree
        self._ranges = {entry: span for entry in self._manifest.tensors if (span := Range.of(entry))}
        self.saturation = {entry.label: (0, 0) for entry in self._ranges}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs, raw=False, engine=None)

    def run(self, /, *inputs: Any, raw: bool = False, engine: str | None = None, **named: Any) -> Any:
        """As the program's own `run`."""
        return self.call(inputs, named, raw=raw, engine=engine)

    def fits_exactly(self, args: Sequence[Any], kwargs: Mapping[str, Any], raw: bool) -> bool:
        """Otherwise it is a batch of another size. A call that is neither raises a clause."""
        return self._samples(self._tensors(self._leaves(args, kwargs, raw), raw), raw)[1] is None

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, raw: bool, engine: str | None) -> Any:
        try:
            tensors = self._tensors(self._leaves(args, kwargs, raw), raw)
            samples, rows = self._samples(tensors, raw)
        except DataError as error:
            raise DataError(
                f"This call cannot run: {error}. Pass inputs like the example, or compile for these."
            ) from None
        encode = exactly if raw else to_file
        inputs = {
            entry.name: encode(entry, samples[entry.label])
            for entry in self._manifest.tensors
            if entry.name is not None
        }
        values = self._runner(inputs, max(map(len, samples.values()), default=1), engine)
        self._count_saturation(tensors, samples, raw)
        leaves = [_result(entry, values, rows, raw) for entry in self._manifest.outputs]
        if raw or self._result_tree is None:
            return fill(self._manifest.nesting.result, leaves)
        return pytree.tree_unflatten(leaves, self._result_tree)

    def _count_saturation(self, tensors: Mapping[str, Tensor], samples: Mapping[str, Array], raw: bool) -> None:
        for entry, span in self._ranges.items():
            values = array_of(tensors[entry.label])  # Without the rows that fill the last sample.
            outside = 0 if raw and entry.scale is not None else int(span.outside(values).sum())
            before, seen = self.saturation[entry.label]
            self.saturation[entry.label] = before + outside, seen + values.size
            if outside and span.is_far_from(samples[entry.label]):
                warnings.warn(far_message(entry, span), AccuracyWarning, stacklevel=4)

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any], raw: bool) -> dict[int, Any]:
        """The arguments' leaves, by their index in the manifest."""
        nesting, inputs = self._manifest.nesting, self._manifest.inputs
        tensors = {index: entry for index, entry in enumerate(inputs) if isinstance(entry, saved.Tensor)}
        nested = not all(isinstance(nest, int) for nest in nesting.arguments.values())
        if (raw or nested) and not kwargs and all(map(is_array, args)):
            read = [index for index, entry in tensors.items() if entry.name is not None]
            order = read if raw and len(args) == len(read) else list(tensors)
            if len(args) == len(order):
                return dict(zip(order, args, strict=True))
        leaves = nesting.leaves(nesting.bind(args, kwargs))
        if missing := [entry.label for index, entry in tensors.items() if index not in leaves]:
            raise DataError(f"it lacks {missing[0]}; the program takes {nesting}")
        return leaves

    def _tensors(self, leaves: Mapping[int, Any], raw: bool) -> dict[str, Tensor]:
        tensors = {}
        for index, value in leaves.items():
            entry = self._manifest.inputs[index]
            if isinstance(entry, saved.Fixed):
                check_fixed(value, entry.value)
            elif not raw:
                own = converted(value, entry.label, getattr(torch, entry.model_dtype))
                tensors[entry.label] = torch.from_numpy(from_model(entry, array_of(own)))
            elif entry.name is not None:
                if entry.scale is not None and as_tensor(value, entry.label).is_floating_point():
                    raise DataError(f"{entry.label} holds floats, but with raw=True it is the file's {entry.dtype}")
                tensors[entry.label] = converted(value, entry.label, getattr(torch, entry.dtype))
        return tensors

    def _samples(self, tensors: Mapping[str, Tensor], raw: bool) -> tuple[dict[str, Array], int | None]:
        """The tensors with a leading axis of samples; and the number of rows, for a batch of another size."""
        shapes = {entry.label: entry.file_shape if raw else entry.shape for entry in self._manifest.tensors}
        arrays = {name: array_of(tensor) for name, tensor in tensors.items()}
        if (problem := misfit(tensors, shapes)) is None:
            return {name: array[None] for name, array in arrays.items()}, None
        batch = self._manifest.batch
        if batch is None or not (rows := rows_of(tensors, shapes, batch)):
            raise DataError(problem)
        picks = np.arange(rows + -rows % batch).reshape(-1, batch) % rows  # The first rows fill the last sample.
        cut = batched(shapes, batch)
        return {name: x[picks] if name in cut else np.stack([x] * len(picks)) for name, x in arrays.items()}, rows


def _result(
    entry: saved.Tensor | saved.Joined | saved.Fixed, values: Mapping[str | None, Array], rows: int | None, raw: bool
) -> Any:
    if isinstance(entry, saved.Fixed):
        return entry.value
    parts = []
    for port in saved.ports_of(entry):
        samples = values[port.name] if raw else to_model(entry, from_file(port, values[port.name]))
        array = samples[0] if rows is None else np.concatenate(samples)[:rows]
        parts.append(torch.from_numpy(np.array(array, order="C")))  # A copy: an engine may reuse its arrays.
    if raw:
        return tuple(parts) if isinstance(entry, saved.Joined) else parts[0]
    whole = Join(entry.axis, entry.order).evaluate(*parts) if isinstance(entry, saved.Joined) else parts[0]
    return whole.to(getattr(torch, entry.model_dtype))
