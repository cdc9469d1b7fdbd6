"""Top-1 accuracy against the labels in data files: for `eval`, and as the metric behind `--max-drop`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from requant.cli.job import Samples, call
from requant.data.files.classes import class_indices
from requant.errors import DataError
from requant.numerics.encoding import Array
from requant.runtime.convert import array_of
from requant.runtime.validator import LabelError, Metric


def top_one(
    outputs: list[Array], labels: Sequence[Any], classes: Sequence[str], folders: set[str], way_out: str
) -> tuple[float, Sequence[str]]:
    """The share that is right, and the classes' order. The first output is a score for each class, or the class."""
    scores = np.concatenate([np.atleast_1d(output) for output in outputs])
    width = scores.size // len(labels)
    if scores.dtype.kind != "f" and scores.size == len(labels):
        decisions, width = scores.ravel(), len(classes) or None
    elif width > 1 and len(scores) == len(labels) and width in scores.shape[1:]:
        decisions = scores.reshape(-1, width).argmax(1)
    else:
        raise DataError(
            f"The first output, {list(outputs[0].shape)}, is not a score for each class, so labels cannot score it. "
            + way_out
        )
    indices, order = class_indices(labels, width, classes, folders)
    return float(np.mean(decisions == indices)), order


def class_names(model: Any) -> list[str]:
    """Those of a Hugging Face model."""
    config = getattr(model, "config", None)
    names = [name for _, name in sorted((getattr(config, "id2label", None) or {}).items())]
    return [] if names[:1] == ["LABEL_0"] else names  # Those are placeholders.


def top_one_metric(data: Mapping[str | None, Samples], classes: Sequence[str]) -> Metric:
    """In percent. `data` is by entry, or under None for a program that has no entries."""
    labels = {entry: _labels(samples) for entry, samples in data.items()}

    def right(function: Callable[..., Any], entry: str | None) -> float:
        samples, outputs = data[entry], []
        for batch in samples.dataset:
            result = call(function, pytree.tree_map_only(np.ndarray, torch.tensor, samples.arrange(batch.arrays)))
            first = next((array_of(x) for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)), np.empty(0))
            filled = batch.rows < len(next(iter(batch.arrays.values())))
            outputs.append(np.atleast_1d(first)[: batch.rows if filled else None].copy())
        folders = samples.dataset.source.class_folders
        try:
            share, _ = top_one(outputs, labels[entry], classes, folders, "Give --min-sqnr in place of --max-drop.")
        except DataError as error:
            raise LabelError(str(error)) from None
        return share * len(labels[entry])

    def metric(model: Any) -> float:
        total = sum(right(model if entry is None else model.entries[entry], entry) for entry in data)
        return 100 * total / sum(map(len, labels.values()))

    return metric


def _labels(samples: Samples) -> list[Any]:
    if samples.dataset.stateful:
        raise DataError("--max-drop scores each sample by itself, and this model has state. Give --min-sqnr instead.")
    labels = [label for batch in samples.dataset for label in batch.labels]
    if any(label is None for label in labels):
        raise DataError(
            f"--max-drop needs a label for each sample of {samples.dataset.source.path}. "
            "Use class folders, or name an array, a column or a file with --labels; or give --min-sqnr instead."
        )
    return labels
