"""Sound files cut into a model's frames, and a model's frames joined into sound."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from requant.data.files.features import Extractor
from requant.data.files.fitting import Inputs, Slot
from requant.data.files.reading import Reading, Span
from requant.data.files.sound import Header, read_header, read_sound, to_pcm
from requant.errors import DataError
from requant.numerics.encoding import Array

LONGEST_CLIP = 30  # In seconds. A file that is longer is not taken for one frame.
MOST_CHANNELS = 16  # An axis of more is taken for features.


@dataclass(frozen=True)
class Layout:
    """Where a tensor of sound has its time, its longest axis. What is neither that nor the batch is the channels."""

    shape: tuple[int, ...]  # Of one frame, so with a batch of 1.
    time: int
    batched: bool

    @classmethod
    def of(cls, shape: tuple[int, ...], channels: int) -> Layout:
        """The first axis is the batch, unless it is the time or the only axis that can hold these channels."""
        shape = shape or (1,)
        time = max(reversed(range(len(shape))), key=shape.__getitem__)
        batched = time > 0 and not (shape[0] == channels > 1 and math.prod(shape) == channels * shape[time])
        return cls((1, *shape[1:]) if batched else shape, time, batched)

    @property
    def length(self) -> int:
        return self.shape[self.time]

    @property
    def channels(self) -> int:
        return math.prod(self.shape) // self.length

    @property
    def holds_sound(self) -> bool:
        return self.channels <= MOST_CHANNELS and sum(size > 1 for size in self.shape) <= 2

    def frame(self, samples: Array) -> Array:
        """From [channels, up to `length`]. Silence fills the rest."""
        filled = np.pad(samples, ((0, 0), (0, self.length - samples.shape[1])))
        return np.moveaxis(filled.reshape(*self.shape[: self.time], *self.shape[self.time + 1 :], -1), -1, self.time)

    def samples(self, frame: Array) -> Array:
        return np.moveaxis(frame.reshape(self.shape), self.time, -1).reshape(-1, self.length)


def counted_channels(count: int) -> str:
    return f"{count} channel{'s' * (count > 1)}"


class Sounds:
    """Files of one rate and one number of channels."""

    def __init__(self, files: Sequence[Path], reading: Reading, extractor: Extractor | None) -> None:
        self.reading, self.extractor = reading, extractor
        if extractor and reading.sample_rate not in (None, extractor.rate):
            raise DataError(f"The feature extractor takes {extractor.rate:,} Hz. Leave --sample-rate out.")
        rate = extractor.rate if extractor else reading.sample_rate
        self.headers = {file: read_header(file, rate) for file in files}
        self.rate, self.channels = shared_format(self.headers, bool(reading.mono))
        self._read = lru_cache(1)(read_sound)

    def lead(self, inputs: Inputs) -> str:
        """The input that takes the sound."""
        if self.extractor and self.extractor.name in inputs.names:
            return self.extractor.name
        if inputs.required[1:] and not self.extractor:
            raise DataError(
                f"A sound file gives one input, and the model takes {', '.join(inputs.required)}. "
                "Name its state with --state, or save all its inputs as arrays."
            )
        return (inputs.required or inputs.names)[0]

    def usual_shapes(self) -> list[tuple[int, ...]]:
        """For a model that states none. Three axes come first, since Conv1d would take a batch for channels."""
        channels, length = self.channels, self._longest()
        return [(1, channels, length), (channels, length), (1, length, channels), *[(length,)] * (channels == 1)]

    def layout(self, slot: Slot | None) -> Layout:
        """Of the samples that go to the model, or to its feature extractor."""
        if self.extractor:
            shape: tuple[int, ...] = (1, 1, self.extractor.window(slot.shape if slot else None) or self._longest())
        elif slot:
            shape = slot.shape
        else:
            shape = (1, self.channels, self._longest()) if self.channels > 1 else (1, self._longest())
        if not (layout := Layout.of(shape, self.channels)).holds_sound:
            raise DataError(
                f"The model takes {list(shape)}, which is not a frame of sound. If it takes features, name their "
                "Hugging Face extractor with --preprocessor, or save them as arrays."
            )
        if layout.channels != self.channels:
            raise DataError(
                f"{next(iter(self.headers))} has {counted_channels(self.channels)}, "
                f"and the model takes {counted_channels(layout.channels)}. "
                + ("--mono takes their mean." if layout.channels == 1 else "Give files that have as many.")
            )
        return layout

    def spans(self, file: Path, layout: Layout) -> Iterator[Span]:
        length = self.headers[file].length
        return (Span(file, start, min(layout.length, length - start)) for start in range(0, length, layout.length))

    def arrays(self, span: Span, layout: Layout, inputs: Inputs) -> dict[str | int, Array]:
        """One frame, by input name."""
        sound, lead = self._read(span.file), self.lead(inputs)
        samples = sound.samples[:, span.start : span.start + span.length]
        samples = samples.mean(0, keepdims=True) if self.reading.mono else samples
        slot = inputs.slots.get(lead)
        if self.extractor:
            return dict(self.extractor(samples[0], layout.length, lead, inputs).items())
        if slot is None or slot.encoding or np.dtype(slot.dtype).kind == "f":
            return {lead: layout.frame(samples) * np.float32(self.reading.full_scale or 1)}
        return {lead: to_pcm(layout.frame(samples), slot.dtype, full_scale(slot.dtype, self.reading, lead))}

    def _longest(self) -> int:
        file = max(self.headers, key=lambda file: self.headers[file].length)
        if (length := self.headers[file].length) > LONGEST_CLIP * self.rate:
            raise DataError(
                f"{file} lasts {length / self.rate:,.0f} seconds, and the model does not say how much it takes at a "
                f"time. Give the --shape of one frame, such as 1,{self.rate}."
            )
        return length


def full_scale(dtype: str, reading: Reading, name: str) -> float:
    """Of an integer tensor. PCM of up to 16 bits fills its type, and a wider type may hold any."""
    if dtype in ("int8", "uint8", "int16", "uint16"):
        return float(2 ** (np.iinfo(dtype).bits - 1))
    if reading.full_scale is None or np.dtype(dtype).kind != "i":
        raise DataError(f"{name} is {dtype}, whose full scale is not known. For 16-bit PCM, give --full-scale 32768.")
    return reading.full_scale


def shared_format(headers: Mapping[Path, Header], mono: bool) -> tuple[int, int]:
    """The files' rate and number of channels. One that differs from most is refused."""
    ((rate, _),) = Counter(header.rate for header in headers.values()).most_common(1)
    ((channels, _),) = Counter(header.channels for header in headers.values()).most_common(1)
    for file, header in headers.items():
        if header.rate != rate:
            usual = next(other for other in headers if headers[other].rate == rate)
            raise DataError(
                f"{file} is sampled at {header.rate:,} Hz, and {usual} at {rate:,} Hz. "
                f"Resample to the model's rate, as with `ffmpeg -i IN -ar {rate} OUT.wav`."
            )
        if header.channels != channels and not mono:
            usual = next(other for other in headers if headers[other].channels == channels)
            raise DataError(
                f"{file} has {counted_channels(header.channels)}, and {usual} has {channels}. "
                "Give files that have as many, or --mono, which takes the mean of each file's channels."
            )
    return rate, 1 if mono else channels
