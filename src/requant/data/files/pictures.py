"""Photos, and the scaling of pixels, which arrays share."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from requant.data.files.reading import Reading, reading_of
from requant.errors import DataError
from requant.numerics.encoding import Array

SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
UNREADABLE = (".heic", ".heif", ".dng", ".jxl")  # From phones.
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
LUMA = 0.299, 0.587, 0.114  # ITU-R 601, as Pillow has it.
SUBFILE_TYPE = 254  # The TIFF tag whose lowest bit marks a preview.
BITS_PER_SAMPLE, PLANAR_CONFIGURATION, SAMPLE_FORMAT = 258, 284, 339  # TIFF's tags.
OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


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
        if deep := _deep_pixels(path, file):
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


def _deep_pixels(path: Path, file: Any) -> tuple[Array, int] | None:
    """The file's own values as [height, width, channels], and that of white. None unless it has 9 to 16 bits.

    Pillow keeps all of those only for grey PNG and TIFF.
    """
    if file.format == "PPM":
        return _netpbm(path, file)
    if file.format == "TIFF":
        bits = int(np.max(file.tag_v2.get(BITS_PER_SAMPLE, 1)))
        signed = np.max(file.tag_v2.get(SAMPLE_FORMAT, 1)) == 2
    else:
        bits, signed = 16 if file.format == "PNG" and ";16" in _raw_mode(file.tile[0]) else 8, False
    if not 8 < bits <= 16:
        return None
    white = 2 ** (bits - int(signed)) - 1
    if len(file.getbands()) == 1:
        return _upright(file), white

    # Pillow keeps each value's high byte. Told the other byte order, it keeps the low one.
    mode = _raw_mode(file.tile[0])
    if mode == "LA;16B":  # Both bytes of the grey and of the alpha fit four channels.
        return _upright(file, "RGBA").view(">u2")[..., [0, 0, 0, 1]], white
    planar = file.format == "TIFF" and file.tag_v2.get(PLANAR_CONFIGURATION) == 2
    if planar or not re.fullmatch("RGB[AX]?;16[BLN]", mode):
        raise DataError(f"{path} has 16 bits in planes, in CMYK or premultiplied. Save it as a 16-bit PNG, or as .npy.")
    with path.open("rb") as stream, Image.open(stream) as again:
        return _upright(file).astype(np.uint16) << 8 | _upright(again, mode[:-1] + OTHER_BYTE[mode[-1]]), white


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else str(tile.args[0])


def _upright(file: Any, raw_mode: str | None = None) -> Array:
    if raw_mode:
        file.tile = [
            tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:]))
            for tile in file.tile
        ]
    values: Array = np.atleast_3d(np.asarray(ImageOps.exif_transpose(file)))
    return values


def _netpbm(path: Path, file: Any) -> tuple[Array, int] | None:
    """Pillow reads the header. It would stretch the values, which a sensor's program needs as they are."""
    (tile,) = file.tile
    stated = tile.codec_name.startswith("ppm") and not isinstance(tile.args, str)
    white = tile.args[-1] if stated else 65535 if file.mode == "I" else 255
    if white <= 255:
        return None
    body, shape = path.read_bytes()[tile.offset :], (file.height, file.width, len(file.getbands()))
    if tile.codec_name == "ppm_plain":
        return np.array(re.sub(rb"#.*", b"", body).split()).astype(np.uint16).reshape(shape), white
    return np.frombuffer(body, ">u2", int(np.prod(shape))).reshape(shape), white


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
