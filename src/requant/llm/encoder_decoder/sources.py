"""What the encoder reads: a text as padded tokens, or a clip as log-mel features."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from requant.data.files import hub
from requant.data.files.sound import read_sound
from requant.errors import DataError
from requant.llm.layout import SOURCE, SOURCE_KEEP
from requant.llm.texts import encode
from requant.numerics.encoding import Array

EXTRACTOR = "preprocessor_config.json"
_LOUDEST = 16  # Float sound may pass full scale a little. Far past it, the numbers are integer samples.
_FRAMES_A_SECOND = 100  # In every Whisper.

# The inputs of `encode`, by name.
Source = Mapping[str, Array]


@dataclass(frozen=True)
class Texts:
    tokenizer: Any
    length: int
    vocabulary: int

    def read(self, text: object) -> Source:
        if len(tokens := self._tokens(text, "The prompt")) > self.length:
            raise DataError(
                f"The prompt has {len(tokens)} tokens, and the encoder takes {self.length}. "
                "Shorten it, or compile with a larger source_length."
            )
        return self._padded(tokens)

    def samples(self, texts: object, role: str) -> Iterator[Source]:
        """A text that is too long loses its end."""
        for index, text in enumerate(_items(texts, isinstance(texts, str), role)):
            if str(text := text.strip() if isinstance(text, str) else text):
                tokens = self._tokens(text, f"Item {index} of the {role} data")
                yield self._padded(tokens[:-1][: self.length - 1] + tokens[-1:])

    def _tokens(self, text: object, name: str) -> list[int]:
        if not isinstance(text, str):
            raise DataError(f"{name} is a {type(text).__name__}, and this model reads text. Pass a string.")
        if not (text.strip() and (tokens := encode(self.tokenizer, text))):
            raise DataError(f"{name} is empty. Give at least one token.")
        if max(tokens) >= self.vocabulary:
            raise DataError(
                f"The tokenizer gives the token {max(tokens)}, and the model has only {self.vocabulary}. "
                "Pass its own tokenizer."
            )
        return tokens

    def _padded(self, tokens: list[int]) -> Source:
        keep = np.arange(self.length) < len(tokens)
        # The mask hides the padding. It repeats the text, so that its rows calibrate as real ones do.
        return {SOURCE: np.resize(np.array(tokens, np.int32), (1, self.length)), SOURCE_KEEP: keep[None, None, None]}


@dataclass(frozen=True)
class Clips:
    extractor: Any
    frames: int

    @classmethod
    def saved(cls, settings: bytes, frames: int) -> Clips:
        with hub.loading("saved", "feature extractor", "Copy the folder again, or compile again.") as library:
            return cls(library.WhisperFeatureExtractor.from_dict(json.loads(settings)), frames)

    @classmethod
    def of(cls, model: Any, preprocessor: Any) -> Clips:
        """`preprocessor` is a processor, an id or a folder. Without one, the settings are those of every Whisper."""
        config, way_out = model.config, "Pass the model's processor as tokenizer= (--preprocessor)."
        frames, extractor = 2 * config.max_source_positions, getattr(preprocessor, "feature_extractor", None)
        origin = preprocessor if isinstance(preprocessor, str | os.PathLike) else model.name_or_path
        with hub.loading("feature extractor of", str(origin), way_out) as library:
            kind, seconds = library.WhisperFeatureExtractor, math.ceil(frames / _FRAMES_A_SECOND)
            if extractor is None and origin:
                extractor = kind.from_pretrained(origin)
            extractor = extractor or kind(feature_size=config.num_mel_bins, chunk_length=seconds)
        if extractor.feature_size != config.num_mel_bins:
            raise DataError(
                f"The feature extractor gives {extractor.feature_size} mel bins, and the model takes "
                f"{config.num_mel_bins}. {way_out}"
            )
        return cls(extractor, frames)

    @property
    def settings(self) -> bytes:
        return str(self.extractor.to_json_string()).encode()

    def read(self, clip: object) -> Source:
        if len(samples := self._samples(clip, "The clip")) > self._window:
            rate = self.extractor.sampling_rate
            raise DataError(
                f"The clip lasts {len(samples) / rate:,.2f} seconds at {rate:,} Hz, and the model hears "
                f"{self._window / rate:g} at a time. Cut it, best at its pauses."
            )
        return self._features(samples)

    def samples(self, clips: object, role: str) -> Iterator[Source]:
        """A long clip is cut into several."""
        alone = isinstance(clips, str | os.PathLike) or getattr(clips, "ndim", None) == 1
        for index, clip in enumerate(_items(clips, alone, role)):
            samples = self._samples(clip, f"Item {index} of the {role} data")
            yield from (self._features(samples[at : at + self._window]) for at in range(0, len(samples), self._window))

    @property
    def _window(self) -> int:
        return int(self.frames * self.extractor.hop_length)

    def _samples(self, clip: object, name: str) -> Array:
        rate = self.extractor.sampling_rate
        if isinstance(clip, str | os.PathLike):
            return read_sound(Path(clip), rate).mono
        way_out = f"Pass one axis of floats from -1 to 1 at {rate:,} Hz, or the path of a sound file."
        if isinstance(clip, torch.Tensor):
            clip = (clip.float() if clip.is_floating_point() else clip).numpy(force=True)
        if not isinstance(clip, np.ndarray):
            raise DataError(f"{name} is a {type(clip).__name__}, and this model reads sound. {way_out}")
        if clip.ndim != 1 or clip.dtype.kind != "f" or not clip.size:
            raise DataError(f"{name} is {clip.dtype}{list(clip.shape)}. {way_out}")
        if not (peak := np.abs(clip).max()) <= _LOUDEST:
            raise DataError(f"{name} holds {peak:g}. {way_out}")
        return clip.astype(np.float32)

    def _features(self, samples: Array) -> Source:
        rate = self.extractor.sampling_rate
        found = self.extractor(samples, sampling_rate=rate, max_length=self._window, return_tensors="np")
        return {SOURCE: found["input_features"].astype(np.float32)}


def _items(given: object, alone: bool, role: str) -> Iterable[object]:
    if alone:
        return [given]
    if not isinstance(given, Iterable):
        raise DataError(f"The {role} data is a {type(given).__name__}. Pass an iterable of samples.")
    return given
