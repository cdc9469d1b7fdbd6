"""Pillow writes no 16-bit colour, so those files are put together here, from their specifications."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import requant
from requant.data.files.dataset import Dataset
from requant.data.files.fitting import Inputs, Slot
from requant.data.files.reading import Reading
from requant.data.files.source import Source

COLOUR = np.random.default_rng(0).integers(0, 1024, (4, 6, 4)).astype(np.uint16)


def png(values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", 6, 4, 16, {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = values.astype(">u2").view(np.uint8).reshape(4, -1)
    filtered = np.hstack([np.full((4, 1), 2, np.uint8), np.diff(rows, axis=0, prepend=np.uint8(0))])
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(filtered.tobytes()), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def tiff(values, order="<", deflate=False):
    body, channels = values.astype(f"{order}u2").tobytes(), values.shape[2]
    body = zlib.compress(body) if deflate else body
    tags = {256: 6, 257: 4, 258: 16, 259: 8 if deflate else 1, 262: 1 + (channels > 1), 273: 122}
    tags |= {277: channels, 278: 4, 279: len(body)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, 9) + entries + bytes(4) + body


def netpbm(values, white, plain=False):
    body = " ".join(map(str, values.ravel())).encode() if plain else values.astype(">u2").tobytes()
    return f"P{(2 if plain else 5) + (values.shape[2] > 1)}\n# sensor\n6 4\n{white}\n".encode() + body


def read(path, shape, dtype="float32", **flags):
    (batch,) = Dataset(Source(path, Reading(**flags)), Inputs(("x",), ("x",), {"x": Slot(shape, dtype)}))
    return batch.arrays["x"][0]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "white", "write"),
    [
        ("a.png", 65535, png),
        ("alpha.png", 65535, lambda values: png(np.dstack([values, COLOUR[..., 3]]))),
        ("a.tif", 65535, tiff),
        ("big-endian.tif", 65535, lambda values: tiff(values, ">")),
        ("deflated.tif", 65535, lambda values: tiff(values, deflate=True)),
        ("a.pgm", 65535, lambda values: netpbm(values, 65535)),
        ("ten.pgm", 1023, lambda values: netpbm(values, 1023)),
        ("plain.pgm", 1023, lambda values: netpbm(values, 1023, plain=True)),
    ],
)
def test_a_deep_picture_keeps_all_its_bits(tmp_path, name, white, write, channels):
    values, shape = COLOUR[..., :channels], (1, channels, 4, 6)
    (file := tmp_path / name).write_bytes(write(values))
    expected = values.transpose(2, 0, 1)
    np.testing.assert_array_equal(read(file, shape, "uint16"), expected)
    np.testing.assert_allclose(read(file, shape), expected / white, rtol=1e-6)
    np.testing.assert_array_equal(read(file, shape, pixel_range=white, resize=(4,)), expected)


def test_a_deep_picture_is_resized_with_all_its_bits_and_cut_to_8_only_on_request(tmp_path):
    Image.fromarray(np.full((8, 12), 1001, np.uint16)).save(file := tmp_path / "a.png")
    assert (read(file, (1, 3, 4, 6), "int16", resize=(4,)) == 1001).all()
    with pytest.raises(requant.Error, match="--pixel-range 255 scales"):
        read(file, (1, 1, 8, 12), "uint8")
    assert (read(file, (1, 1, 8, 12), "uint8", pixel_range=255) == 4).all()


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png"])
def test_a_file_of_several_pages_is_refused(tmp_path, suffix):
    first, *others = (Image.new("L", (6, 4), 40 * page) for page in range(5))
    first.save(file := tmp_path / f"a{suffix}", save_all=True, append_images=others)
    with pytest.raises(requant.Error, match="holds 5 pages"):
        read(file, (1, 1, 4, 6))


def test_a_phones_jpeg_with_a_second_picture_is_one_sample(tmp_path):
    Image.new("RGB", (6, 4), "white").save(
        tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (6, 4))]
    )
    assert (read(tmp_path / "a.jpg", (1, 3, 4, 6)) == 1).all()


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_turned_grey_picture_is_upright(tmp_path, name, dtype):
    values, turned = COLOUR[..., 0].astype(dtype), Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(values).transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=turned)
    np.testing.assert_array_equal(read(tmp_path / name, (1, 1, 4, 6), dtype)[0], values)
