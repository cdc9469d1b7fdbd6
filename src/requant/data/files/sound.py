"""Sound files, in any format that libsndfile reads: WAV, FLAC, Ogg, MP3, AIFF and more."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from requant.data.files.reading import reading_of
from requant.errors import DataError
from requant.numerics.encoding import Array

SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf")
UNREADABLE = (".m4a", ".aac", ".wma", ".amr", ".webm")
MOST_SAMPLES = 1 << 28  # Of all channels: 1 GiB as floats, or 4.6 hours of 16 kHz mono.

_UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe states this many bytes, or more.
_MP3_SLACK = 3 * 1152  # Three of its frames: without a header, an MP3's length is estimated from its size.
_BLOCK = 1 << 14  # The Vorbis encoder overflows the stack on a long write.
_FORMATS = {".wave": "WAV", ".oga": "OGG", ".opus": "OGG", ".aif": "AIFF"}
_WIDTHS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32, "FLOAT": None, "DOUBLE": None}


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


@dataclass(frozen=True)
class Header:
    rate: int
    channels: int
    length: int  # In samples of one channel.
    subtype: str  # libsndfile's name for the samples' type, such as PCM_24.


def read_header(path: Path, rate: int | None = None) -> Header:
    """It refuses what `read_sound` does, as far as a header shows that."""
    with _opened(path, rate) as file:
        length = _samples(path, file).shape[1] if file.format == "MP3" else file.frames  # An MP3's may be an estimate.
        return Header(file.samplerate, file.channels, length, file.subtype)


def read_sound(path: Path, rate: int | None = None) -> Sound:
    """`rate` is the model's, if that is known. Nothing is resampled, so a file at another rate is refused."""
    with _opened(path, rate) as file:
        return Sound(_samples(path, file), file.samplerate)


@contextmanager
def _opened(path: Path, rate: int | None) -> Iterator[soundfile.SoundFile]:
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "does not exist"
        raise DataError(f"{path} {cause}. Give the path of a sound file.")
    if not path.stat().st_size:
        raise DataError(f"{path} is empty. Record or copy it again.")
    with reading_of(path, "sound"), path.open("rb") as stream:
        try:
            file = soundfile.SoundFile(stream)
        except soundfile.LibsndfileError as error:
            raise DataError(
                f"{path} cannot be read as sound: {error.error_string.rstrip('.')}. Save it as WAV, FLAC, Ogg or MP3."
            ) from None
        with file:
            if _is_cut_off(file.extra_info):
                raise _cut_off(path)
            if not file.frames:
                raise DataError(f"{path} holds no sound. Record or copy it again.")
            if rate is not None and file.samplerate != rate:
                raise DataError(
                    f"{path} is sampled at {file.samplerate:,} Hz, and the model takes {rate:,} Hz. "
                    f"Resample it, as with `ffmpeg -i IN -ar {rate} OUT.wav`."
                )
            if file.frames * file.channels > MOST_SAMPLES:
                raise DataError(f"{path} has more than {MOST_SAMPLES:,} samples. Cut it into shorter files.")
            yield file


def _is_cut_off(log: str) -> bool:
    """libsndfile reads what is left of such a file, and says so only in its log."""
    sizes = re.findall(r"(?:data|SSND|Data Size|Riff size) *: (\d+) \(should be (\d+)\)", log)
    inside_page = "lacks an end-of-stream bit" in log and "Junk after the last page" in log
    return inside_page or any(int(held) + 1 < int(stated) < _UNKNOWN_SIZE for stated, held in sizes)


def _cut_off(path: Path) -> DataError:
    return DataError(
        f"{path} is truncated or damaged: it ends before its header says. "
        "Copy it again, or keep what is left with `ffmpeg -i IN OUT.wav`."
    )


def _samples(path: Path, file: soundfile.SoundFile) -> Array:
    try:
        samples = np.ascontiguousarray(file.read(dtype="float32", always_2d=True).T)
    except soundfile.LibsndfileError:
        raise _cut_off(path) from None
    if samples.shape[1] < max(file.frames - _MP3_SLACK * (file.format == "MP3"), 1):
        raise _cut_off(path)
    if not np.isfinite(samples).all():
        raise DataError(f"{path} has samples that are NaN or infinite. Save it again without them.")
    return samples


def to_pcm(samples: Array, dtype: str, full_scale: float) -> Array:
    """Rounds to the nearest code, and saturates. An unsigned type has silence in its middle."""
    limits, codes = np.iinfo(dtype), np.rint(samples.astype(np.float64) * full_scale)
    pcm: Array = np.clip(codes + full_scale * (limits.min == 0), limits.min, limits.max).astype(dtype)
    return pcm


def from_pcm(codes: Array, full_scale: float) -> Array:
    samples: Array = (codes / full_scale - (codes.dtype.kind == "u")).astype(np.float32)
    return samples


def encoded(sound: Sound, path: Path, subtype: str) -> bytes:
    """The contents of a file of that name. Its samples are of `subtype` if its format has that, or else the usual."""
    suffix = path.suffix.lower()
    format = _FORMATS.get(suffix, suffix[1:].upper())
    if subtype not in _WIDTHS or not soundfile.check_format(format, subtype):  # Others round the length up.
        subtype = "OPUS" if suffix == ".opus" else soundfile.default_subtype(format)
    samples = sound.samples.T
    if subtype not in ("FLOAT", "DOUBLE"):
        if clipped := np.count_nonzero(np.abs(samples) > 1):
            warnings.warn(f"{clipped:,} samples of {path} lay beyond full scale, and were clipped.", stacklevel=1)
        samples = np.clip(samples, -1, 1)
    if bits := _WIDTHS.get(subtype):  # libsndfile would round down. It keeps an int32's top bits.
        samples = np.minimum(to_pcm(samples, "int32", 2 ** (bits - 1)), 2 ** (bits - 1) - 1) << (32 - bits)
    try:
        with soundfile.SoundFile(data := io.BytesIO(), "w", sound.rate, sound.channels, subtype, format=format) as file:
            for start in range(0, len(samples), _BLOCK):
                file.write(samples[start : start + _BLOCK])
    except soundfile.LibsndfileError:
        raise DataError(
            f"{path} cannot be written: its format does not hold {sound.channels} channel(s) at {sound.rate:,} Hz. "
            "Write to .wav instead."
        ) from None
    return data.getvalue()
