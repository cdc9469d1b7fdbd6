"""Sound files, in any format that libsndfile reads: WAV, FLAC, Ogg, MP3, AIFF and more."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from requant.data.files.reading import reading_of
from requant.errors import DataError
from requant.numerics.encoding import Array

SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf")
MOST_SAMPLES = 1 << 28  # Of all channels: 1 GiB as floats, or 4.6 hours of 16 kHz mono.


@dataclass(frozen=True)
class Sound:
    samples: Array  # float32[channels, frames]. Full scale is 1, whatever the file's width.
    rate: int  # In Hz.

    @property
    def channels(self) -> int:
        return len(self.samples)

    @property
    def mono(self) -> Array:
        """The mean of the channels."""
        mixed: Array = self.samples.mean(0)
        return mixed


def read_sound(path: Path, rate: int | None = None) -> Sound:
    """`rate` is the model's, if that is known. Nothing is resampled, so a file at another rate is refused."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise DataError(f"{path} {cause}. Give the path of a sound file.")
    with reading_of(path, "sound"), path.open("rb") as stream:
        try:
            file = soundfile.SoundFile(stream)
        except soundfile.LibsndfileError as error:
            raise DataError(
                f"{path} cannot be read as sound: {error.error_string.rstrip('.')}. Save it as WAV, FLAC, Ogg or MP3."
            ) from None
        with file:
            if rate is not None and file.samplerate != rate:
                raise DataError(
                    f"{path} is sampled at {file.samplerate:,} Hz, and the model takes {rate:,} Hz. "
                    f"Resample it, as with `ffmpeg -i IN -ar {rate} OUT.wav`."
                )
            if file.frames * file.channels > MOST_SAMPLES:
                raise DataError(f"{path} has more than {MOST_SAMPLES:,} samples. Cut it into shorter files.")
            sound = Sound(np.ascontiguousarray(file.read(dtype="float32", always_2d=True).T), file.samplerate)
    if not sound.samples.size:
        raise DataError(f"{path} holds no sound. Record or copy it again.")
    if not np.isfinite(sound.samples).all():
        raise DataError(f"{path} has samples that are NaN or infinite. Save it again without them.")
    return sound
