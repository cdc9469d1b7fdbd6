"""Pictures with more than 8 bits for each channel. Pillow keeps all of them only for grey PNG and TIFF."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from requant.errors import DataError
from requant.numerics.encoding import Array

BITS_PER_SAMPLE, PLANAR_CONFIGURATION, SAMPLE_FORMAT = 258, 284, 339  # TIFF's tags.
OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def deep_pixels(path: Path, file: Any) -> tuple[Array, int] | None:
    """The file's own values as [height, width, channels], and that of white. None unless it has 9 to 16 bits."""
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
