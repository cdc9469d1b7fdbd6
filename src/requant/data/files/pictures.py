"""Photos, and the scaling of pixels, which arrays share."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from requant.data.files.deep_pictures import deep_pixels
from requant.data.files.reading import Reading, reading_of
from requant.errors import DataError
from requant.numerics.encoding import Array

SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
UNREADABLE = (".heic", ".heif", ".dng", ".jxl")  # From phones.
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
LUMA = 0.299, 0.587, 0.114  # ITU-R 601, as Pillow has it.
SUBFILE_TYPE = 254  # The TIFF tag whose lowest bit marks a preview.


@dataclass(frozen=True)
class Picture:
    pixels: Array  # [height, width, channels]: uint8, or int32 where the file has more than 8 bits.
    white: int = 255


def open_picture(path: Path, channels: int = 3) -> Picture:
    """Upright as the camera's tag says, with all its bits. Transparency is dropped, as torchvision does."""
    # Given a name, Pillow maps an uncompressed TIFF, and scrambles one that is turned by a quarter.
    with reading_of(path, "a picture"), path.open("rb") as stream, Image.open(stream) as file:
        if (count := _frames(path, file)) > 1:
            raise DataError(
                f"{path} holds {count} pages or frames, and a picture is one sample. "
                "Save each as a file of its own, or all as one .npy."
            )
        if deep := deep_pixels(path, file):
            return Picture(_with_channels(*deep, channels), deep[1])
        if file.mode in ("I", "F"):
            raise DataError(f"{path} has 32-bit pixels, whose range is not known. Scale them, and save them as .npy.")
        picture = ImageOps.exif_transpose(file)
        picture = (picture.convert("RGBA") if picture.mode == "P" else picture).convert(MODES[channels])
        return Picture(np.atleast_3d(np.asarray(picture)))


def _frames(path: Path, file: Image.Image) -> int:
    """Previews do not count, nor does what a phone appends to its JPEG."""
    if file.format == "MPO" or (count := getattr(file, "n_frames", 1)) == 1:
        return 1
    if file.format != "TIFF":
        return count
    with Image.open(path) as pages:
        return sum(not page.getexif().get(SUBFILE_TYPE, 0) & 1 for page in ImageSequence.Iterator(pages))


def _with_channels(values: Array, white: int, channels: int) -> Array:
    colour = np.broadcast_to(values[..., :3], (*values.shape[:2], 3))
    if channels == 1:
        return np.asarray(np.rint(colour @ LUMA), np.int32)[..., None]
    alpha = values[..., 3:] if values.shape[2] == 4 else np.full_like(values[..., :1], white)
    return np.dstack([colour, alpha])[..., :channels].astype(np.int32)


def fitted(picture: Picture, size: tuple[int, ...] | None, resize: tuple[int, ...], where: str) -> Array:
    """[1, channels, height, width]. `size` is the model's height and width, where that is known.

    One number in `resize` is the shorter side and two are the height and width; then the middle is cut out.
    """
    values = picture.pixels
    if resize:
        sides = values.shape[:2]
        high, wide = resize if len(resize) == 2 else (side * resize[0] // min(sides) for side in sides)
        eight_bits = values.dtype == np.uint8
        planes = [values.squeeze(2) if values.shape[2] == 1 else values] if eight_bits else values.transpose(2, 0, 1)
        resized = (Image.fromarray(plane).resize((wide, high), Image.Resampling.BILINEAR) for plane in planes)
        values = np.dstack([np.asarray(plane) for plane in resized])

    high, wide = values.shape[:2]
    height, width = size or (resize * 2)[:2] or (high, wide)
    spare = high - height, wide - width
    if min(spare) < 0 or (any(spare) and not resize):
        raise DataError(
            f"{where} is {high} high and {wide} wide{' after --resize' if resize else ''}, and the "
            f"model takes {height} by {width}. --resize {max(height, width)} scales the shorter side and cuts out the "
            f"middle; --resize {height},{width} stretches."
        )
    top, left = (round(extra / 2) for extra in spare)
    return values[None, top : top + height, left : left + width].transpose(0, 3, 1, 2)


def normalize(values: Array, reading: Reading, channel_axis: int, where: str, white: int | None = None) -> Array:
    """(values - mean) / std in float32. Pixels first go from 0..`white` to 0..`pixel_range`. uint8 is pixels."""
    real = values.astype(np.float32)
    if white := white or (255 if values.dtype == np.uint8 else None):
        if reading.pixel_range is None and max((0, *reading.mean, *reading.std)) > 1:
            raise DataError(
                f"{where}: --mean or --std is above 1, but pixels are scaled to 0..1 first. "
                f"Add --pixel-range {white} if they are meant for 0..{white}, or else --pixel-range 1."
            )
        real /= np.float32(white / (reading.pixel_range or 1))
    elif reading.pixel_range:
        raise DataError(f"{where} holds {values.dtype}, and --pixel-range is for pictures and uint8. Use --std.")

    def along_channels(flag: str, numbers: tuple[float, ...]) -> Array:
        if len(numbers) == 1:
            return np.asarray(numbers[0], np.float32)
        channels = real.shape[channel_axis] if real.ndim > 1 else 1
        if len(numbers) != channels:
            raise DataError(f"--{flag} has {len(numbers)} numbers, and {where} has {channels} channel(s).")
        return np.array(numbers, np.float32).reshape(-1, *[1] * (real.ndim - 1 - channel_axis % real.ndim))

    result: Array = (real - along_channels("mean", reading.mean or (0,))) / along_channels("std", reading.std or (1,))
    return result
