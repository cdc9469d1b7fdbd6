"""Find the samples whose inputs are far quieter than the rest. A pooled SQNR says nothing of them."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from requant.data.dataset import Dataset, Sample
from requant.ir import Graph
from requant.ir.evaluate import Feed
from requant.numerics.encoding import Array
from requant.quantize.statistics import SATURATED
from requant.reset import RESET

# In dB against the mean power. Below silence, 16 bits would not hold a signal either.
QUIET_INPUT_DB, SILENT_DB = -15.0, -60.0
_MOST_SAMPLES, _RUN = 16, 8


def signals(feed: Feed, graph: Graph) -> list[Array]:
    """The real inputs that are not state."""
    carried = {state.input for state in graph.state}
    names = (name for name, node in graph.inputs.items() if node.is_real and name in feed and name not in carried)
    return [feed[name].detach().float().numpy() for name in names]


def row_powers(x: Array, rows: int) -> Array:
    """The mean square of each of `rows` indices along axis 0. If that axis has another size, all get the tensor's."""
    x = np.where(np.abs(x) < SATURATED, x, 0).reshape(rows if x.shape[:1] == (rows,) else 1, -1)
    return np.broadcast_to(np.square(x, dtype=np.float64).sum(1) / max(x.shape[1], 1), rows)


def levels(powers: Array, mean: Array | float) -> Array:
    """In dB. Zero is far below silence."""
    decibels: Array = 10 * np.log10(np.maximum(powers / np.maximum(mean, 1e-200), 1e-30))
    return decibels


def quiet_level(inputs: Array) -> Array:
    """From levels as [sample, input], that of each sample's quietest input that is quiet and not silent, or else 0."""
    level: Array = inputs.min(1, initial=0.0, where=(inputs > SILENT_DB) & (inputs < QUIET_INPUT_DB))
    return level


def quiet_samples(samples: Dataset, graph: Graph) -> list[Sample]:
    """A few, spread over the quiet levels. With state they are short runs, each of which starts a sequence."""
    by_entry: dict[str, dict[int, list[float]]] = defaultdict(dict)
    for index, feed in enumerate(samples.feeds()):
        by_entry[graph.entry_called_with(feed)][index] = [row_powers(x, 1)[0] for x in signals(feed, graph)]
    level = np.zeros(sum(map(len, by_entry.values())))
    for rows in by_entry.values():
        powers = np.array(list(rows.values()))
        level[list(rows)] = quiet_level(levels(powers, powers.mean(0)))
    quiet = np.argsort(level, kind="stable")[: np.count_nonzero(level)]
    if not len(quiet):
        return []
    run, count = (_RUN, _MOST_SAMPLES // 4) if graph.state else (1, _MOST_SAMPLES)
    starts = quiet[np.linspace(0, len(quiet) - 1, count).astype(int)]
    chosen = set(np.intersect1d(starts[:, None] + np.arange(run), quiet).tolist())
    kept: list[Sample] = []
    index, follows = 0, False
    for sample in samples:
        if sample is not RESET and index in chosen:
            kept += [RESET, sample] if graph.state and not follows else [sample]
        follows = sample is not RESET and index in chosen
        index += sample is not RESET
    return kept
