"""A Hugging Face feature extractor, made to give every frame of sound one shape."""

from __future__ import annotations

from bisect import bisect_right
from functools import cache
from typing import Any

import numpy as np

from requant.data.files.fitting import Inputs
from requant.data.files.reading import first_line
from requant.errors import DataError
from requant.numerics.encoding import Array

MASK = "attention_mask"
LONGEST_WINDOW = 60  # In seconds.


class Extractor:
    def __init__(self, extractor: Any, source: str) -> None:
        if not getattr(extractor, "sampling_rate", None):
            raise DataError(f"{source} has no feature extractor for sound. Name another with --preprocessor.")
        self._extractor, self._source = extractor, source
        self.rate, self.name = int(extractor.sampling_rate), str(extractor.model_input_names[0])
        self._size = cache(lambda length: self._extract(np.zeros(length, np.float32))[self.name].size)
        self._is_spectrogram_transformer = type(extractor).__name__ == "ASTFeatureExtractor"
        self._is_whisper = hasattr(extractor, "n_samples") and hasattr(extractor, "hop_length")
        self._is_waveform = extractor.feature_size == 1 and not self._is_spectrogram_transformer

    def window(self, shape: tuple[int, ...] | None) -> int | None:
        """How many samples give features of that shape. None if neither it nor the extractor sets a length."""
        extractor, second = self._extractor, self.rate
        if self._is_whisper:
            return int(shape[-1] * extractor.hop_length if shape else extractor.n_samples)
        if self._is_spectrogram_transformer:  # Its windows are 400 samples long, and 160 apart.
            return int(400 + 160 * (extractor.max_length - 1))
        if shape is None:
            return None
        if self._is_waveform:
            return shape[-1]
        if self._size(second) == self._size(2 * second):
            raise DataError(
                f"The feature extractor of {self._source} cuts sound to a length that requant does not know. "
                "Save its features as arrays."
            )
        lengths = range(second // 10, LONGEST_WINDOW * second)
        return lengths[max(bisect_right(lengths, int(np.prod(shape[1:])), key=self._size) - 1, 0)]

    def __call__(self, samples: Array, window: int, lead: str, inputs: Inputs) -> dict[str, Array]:
        """The features as `lead`, with the others that the model takes."""
        mask = next((name for name in inputs.names if name == MASK or name.casefold() == "mask"), None)
        options: dict[str, Any] = {"return_attention_mask": True} if mask in inputs.required else {}
        if self._is_waveform or self._is_whisper:
            found = self._extract(samples, padding="max_length", max_length=window, **options)
        else:  # These count `max_length` in other units, and need a few windows of sound.
            found = self._extract(np.pad(samples, (0, max(self.rate // 10 - len(samples), 0))), **options)
            if slot := inputs.slots.get(lead):
                found = {name: self._filled(name, x, slot.shape[1]) for name, x in found.items()}
        names = {self.name: lead, MASK: mask}
        return {name: array for key, array in found.items() if (name := names.get(key, key)) in inputs.names and name}

    def _filled(self, name: str, array: Array, length: int) -> Array:
        if array.ndim < 2:
            return array
        widths = [(0, max(length - size, 0) * (axis == 1)) for axis, size in enumerate(array.shape)]
        return np.pad(array, widths, constant_values=self._extractor.padding_value if name == self.name else 0)

    def _extract(self, samples: Array, **options: Any) -> dict[str, Array]:
        try:
            return dict(self._extractor(samples, sampling_rate=self.rate, return_tensors="np", **options))
        except Exception as error:
            raise DataError(
                f"The feature extractor of {self._source} fails: {first_line(error)}. Save its features as arrays."
            ) from error
