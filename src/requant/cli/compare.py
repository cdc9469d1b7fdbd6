"""`requant compare`: a board's output integers against those of the saved program, for one call from reset."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from requant.cli.output import Result, table
from requant.cli.program import chosen_entry
from requant.data.files import arrays, tables
from requant.errors import DataError
from requant.llm.layout import LAYOUT
from requant.manifest import Port
from requant.numerics.encoding import Array
from requant.runtime.example import examples_in
from requant.runtime.folder import EXAMPLE, read_folder
from requant.runtime.runner import Runner

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".log", ".json")


def compare_outputs(
    folder: Path,
    device_output: Path,
    device_input: Path | None,
    tolerance: int,
    entry: str | None = None,
    encoding: str | None = None,
) -> Result:
    manifest, files = read_folder(folder)
    if LAYOUT in manifest.files:
        raise DataError(f"{folder} is a language model, whose graphs cannot be compared. Use `requant generate`.")
    whole, manifest = manifest, manifest.views[entry := chosen_entry(manifest, entry)]
    if device_input is None and whole.entries:
        inputs = examples_in(whole, files[EXAMPLE])[entry]
    else:
        ports = [port for port in manifest.tensors if port.name]
        inputs = {name: x[None] for name, x in read_tensors(device_input or folder / EXAMPLE, ports, encoding).items()}
    values = Runner(manifest, files)(inputs)
    found = read_tensors(device_output, [*manifest.results, *manifest.taps], encoding)

    outputs = [_compared(name, actual, values[name][0], tolerance) for name, actual in found.items()]

    def row(output: dict[str, Any]) -> tuple[object, ...]:
        first = output["first"]
        where = first and f"{list(first['index'])}: {first['device']}, not {first['expected']}"
        return output["name"], output["elements"], output["different"], f"{output['largest_difference']:g}", where

    match = not any(output["different"] for output in outputs)
    verdict = "The board's output matches." if match else "The board's output DIFFERS."
    differing = {output["name"] for output in outputs if output["different"]}
    layer = next((tap.module for tap in manifest.taps if tap.name in differing), None)
    if manifest.taps and not match:
        verdict += f" The first tapped layer that differs is {layer}." if layer else " Every tapped layer matches."
    rows = [("Output", "Elements", "Different", "Largest difference", "First"), *map(row, outputs)]
    return Result(
        {"match": match, "outputs": outputs, "first_different_layer": layer},
        f"{verdict}\n{table(rows)}",
        status=int(not match),
    )


def _compared(name: str, actual: Array, expected: Array, tolerance: int) -> dict[str, Any]:
    expected = expected.reshape(actual.shape)
    gaps = np.abs(actual.astype(np.float64) - expected)
    wrong, first = np.argwhere(gaps > tolerance), None
    if len(wrong):
        index = tuple(wrong[0].tolist())
        first = {"index": index, "device": actual[index].item(), "expected": expected[index].item()}
    largest = float(gaps.max(initial=0))
    return {"name": name, "elements": gaps.size, "different": len(wrong), "largest_difference": largest, "first": first}


def read_tensors(path: Path, ports: Sequence[Port], encoding: str | None = None) -> dict[str, Array]:
    """The program file's own tensors: arrays by name or in order, or all their elements as text or raw bytes."""
    if any(isinstance(size, str) for port in ports for size in port.shape):
        raise DataError("This program has free axes. Run it with `requant run --raw`, and compare the arrays.")
    shapes = [tuple(map(int, port.file_shape)) for port in ports]
    sizes = [math.prod(shape) for shape in shapes]
    wanted = ", ".join(f"{port.name} {port.dtype}{list(shape)}" for port, shape in zip(ports, shapes, strict=True))

    def cut(flat: Any, lengths: Sequence[int], unit: str) -> list[Any]:
        if len(flat) != sum(lengths):
            raise DataError(f"{path} holds {len(flat)} {unit}, not the {sum(lengths)} of {wanted}. Give those alone.")
        return [flat[end - length : end] for length, end in zip(lengths, np.cumsum(lengths), strict=True)]

    if path.suffix.lower() in arrays.SUFFIXES:
        held = {key: array for record in arrays.records(path) for key, array in record.arrays.items()}
        pieces = [held.get(str(port.name), held.get(index)) for index, port in enumerate(ports)]
        pieces = list(held.values()) if len(held) == len(ports) == 1 else pieces
    elif path.suffix.lower() in TEXT_SUFFIXES:
        pieces = list(map(_from_words, cut(_words(path, encoding), sizes, "numbers"), ports))
    else:
        dtypes = [np.dtype(port.dtype).newbyteorder("<") for port in ports]
        chunks = cut(path.read_bytes(), [n * dtype.itemsize for n, dtype in zip(sizes, dtypes, strict=True)], "bytes")
        pieces = list(map(np.frombuffer, chunks, dtypes))

    tensors = {}
    for port, shape, piece in zip(ports, shapes, pieces, strict=True):
        # Flat is fine. Another arrangement of the same size is another order of axes.
        if piece is None or np.squeeze(piece).shape not in (tuple(n for n in shape if n != 1), (math.prod(shape),)):
            raise DataError(f"{path} does not hold {port.name} in the file's shape. It must hold {wanted}.")
        with np.errstate(invalid="ignore"):
            cast = piece.astype(port.dtype)
        if cast.dtype.kind != "f" and not np.array_equal(cast, piece):
            raise DataError(
                f"{path} holds values that are not {port.dtype}. Give {port.name}'s own integers, unscaled."
            )
        tensors[str(port.name)] = cast.reshape(shape)
    return tensors


def _words(path: Path, encoding: str | None) -> list[str]:
    lines = tables.lines(tables.read_text(path, encoding))
    words = [(number, word) for number, line in lines for word in re.findall(r"""[^\s,;{}\[\]"']+""", line)]
    for number, word in words:
        if not re.fullmatch(r"0[xX][\da-fA-F]{1,16}|[-+]?\d{1,18}(\.\d*)?([eE][-+]?\d+)?", word):
            raise DataError(
                f"{path}, line {number}: {word!r} is not a number. Keep only the values, in decimal or 0x hex."
            )
    return [word for _, word in words]


def _from_words(words: Sequence[str], port: Port) -> Array:
    """Hex is the bit pattern, as printf shows it: 0xff, and 0xffffffff, are -1 in int8."""

    def value(word: str) -> float:
        if word[:2].lower() != "0x":
            return float(word)
        code = int(word, 16)
        widths = [bits for bits in (8 * np.dtype(port.dtype).itemsize, 32) if code >> (bits - 1) == 1]
        return code - (1 << widths[0]) if widths and port.dtype.startswith("int") else code

    return np.array([value(word) for word in words])
