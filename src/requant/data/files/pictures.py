"""Photos, and the scaling of pixels, which arrays share."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from requant.data.files.reading import Reading, reading_of
from requant.errors import DataError
from requant.numerics.encoding import Array

SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
UNREADABLE = (".heic", ".heif", ".dng", ".jxl")  # From phones.
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def open_picture(path: Path, channels: int = 3) -> Image.Image:
    """Upright as the camera's tag says, with 8 bits for each channel. Transparency is dropped, as torchvision does."""
    with reading_of(path, "a picture"), Image.open(path) as file:
        picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith("I;16"):  # Pillow would clip these at 255.
            picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
        if picture.mode in ("I", "F"):
            raise DataError(f"{path} has 32-bit pixels, whose range is not known. Scale them, and save them as .npy.")
        return (picture.convert("RGBA") if picture.mode == "P" else picture).convert(MODES[channels])


def pixels(path: Path, channels: int, size: tuple[int, ...] | None, resize: tuple[int, ...]) -> Array:
    """uint8 [1, channels, height, width]. `size` is the model's height and width, where that is known.

    One number in `resize` is the shorter side and two are the height and width; then the middle is cut out.
    """
    picture = open_picture(path, channels)
    if len(resize) == 1:
        width, height = (side * resize[0] // min(picture.size) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BILINEAR)
    elif resize:
        picture = picture.resize((resize[1], resize[0]), Image.Resampling.BILINEAR)

    height, width = size or (resize * 2)[:2] or (picture.height, picture.width)
    spare = picture.height - height, picture.width - width
    if min(spare) < 0 or (any(spare) and not resize):
        raise DataError(
            f"{path} is {picture.height} high and {picture.width} wide{' after --resize' if resize else ''}, and the "
            f"model takes {height} by {width}. --resize {max(height, width)} scales the shorter side and cuts out the "
            f"middle; --resize {height},{width} stretches."
        )
    top, left = (round(extra / 2) for extra in spare)
    cut = np.asarray(picture.crop((left, top, left + width, top + height)))
    return cut.reshape(1, height, width, channels).transpose(0, 3, 1, 2)


def normalize(values: Array, reading: Reading, channel_axis: int, where: str) -> Array:
    """(values - mean) / std in float32. uint8 values are pixels, and first go from 0..255 to 0..`pixel_range`."""
    real = values.astype(np.float32)
    if values.dtype == np.uint8:
        if reading.pixel_range is None and max((0, *reading.mean, *reading.std)) > 1:
            raise DataError(
                f"{where}: --mean or --std is above 1, but pixels are scaled to 0..1 first. "
                "Add --pixel-range 255 if they are meant for 0..255, or else --pixel-range 1."
            )
        real /= np.float32(255 / (reading.pixel_range or 1))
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
