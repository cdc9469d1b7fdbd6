"""Samples for fine-tuning: their labels, and the share of them that is held out to judge."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from requant.data.dataset import Dataset, Sample
from requant.data.samples import Feeder
from requant.errors import DataError, Error
from requant.ir.evaluate import Feed
from requant.reset import RESET

LABEL = "<label>"  # Its key in a feed. No input has this name.
Loss = Callable[[Any, Any], Tensor]

_LABEL_KEYS = "label", "labels", "target", "targets", "y"
_FEWEST, _FEW_HELD, _MOST_HELD, _MOST_CALIBRATING = 4, 16, 512, 512  # Feeds.


def check_loss(loss: Loss | None, training: object) -> None:
    if loss is not None and not callable(loss):
        raise Error(f"loss is a {type(loss).__name__}. Pass a function that takes the model's output and a label.")
    if loss is not None and training is None:
        raise Error("loss needs training: samples that each have a label after the model's arguments.")


class LabelledFeeder(Feeder):
    """Its feeds also hold the item that follows the model's arguments, cut into batches as they are."""

    def _feed(self, sample: Any) -> Feed:
        feed, label = super()._feed(sample), self._label(sample)
        if self.batch is None:
            return {**feed, LABEL: label}
        rows = max(len(feed[name]) for name in super()._batched)
        if rows == 1 and label.shape[:1] != (1,):
            label = label[None]
        if label.shape[:1] != (rows,):
            raise DataError(f"it has {rows} rows, and its label has the shape {list(label.shape)}")
        return {**feed, LABEL: label}

    @property
    def _batched(self) -> list[str]:
        return [*super()._batched, LABEL]

    def _label(self, sample: Any) -> Tensor:
        if isinstance(sample, Mapping):
            others = {key: item for key, item in sample.items() if key not in self.nesting.arguments}
            found = [others[key] for key in _LABEL_KEYS if key in others][:1] or list(others.values())
        else:
            found = list(sample[len(self._named(sample)) :]) if isinstance(sample, tuple | list) else []
        if len(found) != 1:
            raise DataError(f"loss needs one label beside the model's arguments, and it has {len(found) or 'none'}")
        try:
            return torch.as_tensor(found[0]).detach().cpu()
        except (TypeError, ValueError, RuntimeError):
            raise DataError(f"its label is a {type(found[0]).__name__}, not a tensor or a number") from None


@dataclass(frozen=True)
class TrainingSet:
    """With a `loss`, feeds hold their labels. Those of evaluation data do not."""

    samples: Dataset
    held: Dataset  # Nothing is trained or calibrated on these.
    loss: Loss | None
    batch: int | None  # The rows of a feed, if it has a batch axis.

    @classmethod
    def of(cls, samples: Dataset, evaluation: Dataset | None, loss: Loss | None, batch: int | None) -> TrainingSet:
        """Without evaluation data, an eighth of the samples is held out, or a quarter of a few."""
        held = evaluation.spread(_MOST_HELD) if evaluation is not None else _held_out(samples)
        kept = _without(samples, held if evaluation is None else evaluation, batch)
        if not kept:
            raise DataError(
                "Every training sample is also among those that are held out to judge the result. "
                "Pass training samples that differ from each other and from the evaluation data."
            )
        return cls(kept, held, loss, batch)

    @property
    def unlabelled(self) -> Dataset:
        return without_labels(self.samples)

    def unseen_by(self, calibration: Dataset | None, held: Dataset) -> Dataset:
        """Calibration data that leaves the `held` samples unseen. Users often pass the same samples for both."""
        others = calibration and _without(calibration, held, self.batch)
        return others or self.unlabelled.spread(_MOST_CALIBRATING)


def without_labels(samples: Dataset) -> Dataset:
    def read() -> Iterator[Sample]:
        return (x if x is RESET else {name: x[name] for name in x if name != LABEL} for x in samples)

    return Dataset(read, samples.stateful)


def _held_out(samples: Dataset) -> Dataset:
    if (total := len(samples)) < _FEWEST:
        raise DataError(
            f"The training data has {total} sample{'s' * (total != 1)}, and some must be held out. "
            "Pass a few hundred, or leave training out."
        )
    count = min(max(total // 8, min(total // 4, _FEW_HELD)), _MOST_HELD)

    def read() -> Iterator[Sample]:
        index = 0
        for sample in samples:
            if sample is RESET:
                if index > total - count:
                    yield sample
                continue
            # A feed with state follows from those before it. Other data is often sorted by class.
            if index >= total - count if samples.stateful else (index + 1) * count % total < count:
                yield sample
            index += 1

    return Dataset(read, samples.stateful)


def _without(samples: Dataset, others: Dataset, batch: int | None) -> Dataset:
    """The feeds that have no row in common with `others`."""
    rows = partial(_row_digests, batch=batch)
    taken = {digest for feed in others.feeds() for digest in rows(feed)}
    kept = [sample is RESET or taken.isdisjoint(rows(sample)) for sample in samples]
    return Dataset(lambda: (sample for sample, keep in zip(samples, kept, strict=True) if keep), samples.stateful)


def _row_digests(feed: Feed, batch: int | None) -> Iterator[bytes]:
    for row in range(batch or 1):
        digest = hashlib.blake2b(digest_size=16)
        for name in sorted(feed.keys() - {LABEL}):
            digest.update((feed[name][row] if feed[name].shape[:1] == (batch,) else feed[name]).numpy().tobytes())
        yield digest.digest()
