"""Top-1 accuracy against the labels in data files: for `eval`, and as the metric behind `--max-drop`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from requant.cli.job import Samples, call
from requant.data.files.classes import class_indices
from requant.data.files.dataset import Dataset
from requant.data.files.reading import Span
from requant.errors import DataError
from requant.numerics.encoding import Array
from requant.runtime.convert import array_of
from requant.runtime.validator import LabelError, Metric


def top_one(
    outputs: list[Array],
    labels: Sequence[Any],
    spans: Sequence[Span],
    dataset: Dataset,
    classes: Sequence[str],
    way_out: str,
) -> tuple[float, Sequence[str]]:
    """The share that is right, and the classes' order. The first output is a score for each class, or the class."""
    scores = np.concatenate([np.atleast_1d(output) for output in outputs])
    if spans and not next(iter(dataset.inputs.slots.values())).batched:
        scores = np.stack(outputs)
    width = scores.size // len(labels)
    if scores.dtype.kind != "f" and scores.size == len(labels):
        decisions, width = scores.ravel(), len(classes) or None
        votes = None
    elif width > 1 and len(scores) == len(labels) and width in scores.shape[1:]:
        decisions = (votes := scores.reshape(-1, width)).argmax(1)
    else:
        raise DataError(
            f"The first output, {list(outputs[0].shape)}, is not a score for each class, so labels cannot score it. "
            + way_out
        )
    if clips := clips_of(spans, dataset):
        lengths = np.array([span.length for span in spans])
        decisions = np.array([_pooled(decisions[rows], votes, rows, lengths) for rows in clips])
        labels = [labels[rows[0]] for rows in clips]
    indices, order = class_indices(labels, width, classes, dataset.source.class_folders)
    return float(np.mean(decisions == indices)), order


def clips_of(spans: Sequence[Span], dataset: Dataset) -> list[list[int]]:
    """The frames that decide each sound file's class. With state that is the last, which has heard the others."""
    if isinstance(dataset.source.listed_labels, list):  # Each frame has its own label.
        return []
    clips = (list(rows) for _, rows in groupby(range(len(spans)), key=lambda row: spans[row].file))
    return [rows[-1:] if dataset.stateful else rows for rows in clips]


def _pooled(decisions: Array, scores: Array | None, rows: list[int], lengths: Array) -> Any:
    """Each frame counts by its samples, so that a last one of mostly silence decides nothing."""
    if scores is not None:
        return (lengths[rows] @ scores[rows].astype(np.float64)).argmax()
    return max(np.unique(decisions), key=lambda decision: lengths[rows][decisions == decision].sum())


def class_names(model: Any) -> list[str]:
    """Those of a Hugging Face model."""
    config = getattr(model, "config", None)
    names = [name for _, name in sorted((getattr(config, "id2label", None) or {}).items())]
    return [] if names[:1] == ["LABEL_0"] else names  # Those are placeholders.


def top_one_metric(data: Mapping[str | None, Samples], classes: Sequence[str]) -> Metric:
    """In percent. `data` is by entry, or under None for a program that has no entries."""
    labels = {entry: _labels(samples) for entry, samples in data.items()}

    def right(function: Callable[..., Any], entry: str | None) -> float:
        samples, outputs, spans = data[entry], [], []
        for batch in samples.dataset:
            result = call(function, pytree.tree_map_only(np.ndarray, torch.tensor, samples.arrange(batch.arrays)))
            first = next((array_of(x) for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)), np.empty(0))
            filled = batch.rows < next(iter(samples.dataset.inputs.slots.values())).rows
            spans += list(batch.spans)
            outputs.append(np.atleast_1d(first)[: batch.rows if filled else None].copy())
        way_out = "Give --min-sqnr in place of --max-drop."
        try:
            share, _ = top_one(outputs, labels[entry], spans, samples.dataset, classes, way_out)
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
