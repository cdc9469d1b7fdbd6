"""`requant run`."""

from __future__ import annotations

import secrets
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
import torch

from requant.cli.output import Result, table
from requant.cli.program import Program
from requant.cli.sound_output import SoundOutput, destinations
from requant.data.files import sound
from requant.data.files.dataset import Dataset
from requant.data.files.frames import counted_channels
from requant.data.files.listing import KINDS, data_files
from requant.data.files.reading import first_line
from requant.data.files.source import Source
from requant.errors import Error
from requant.numerics.encoding import Array
from requant.progress import bar

Outputs = Mapping[str, Array]


def _write_npz(file: BinaryIO, outputs: Outputs) -> None:
    """As numpy.savez does, which cannot take an array named `file`."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


WRITERS: dict[str, Callable[[BinaryIO, Outputs], object]] = {
    ".npy": lambda file, outputs: np.save(file, next(iter(outputs.values()))),
    ".npz": _write_npz,
    ".pt": lambda file, outputs: torch.save({name: torch.from_numpy(array) for name, array in outputs.items()}, file),
    ".safetensors": lambda file, outputs: file.write(safetensors.numpy.save(dict(outputs))),
}


def run_program(
    folder: Path,
    data: Path,
    output: Path,
    raw: bool,
    engine: str | None,
    entry: str | None,
    preprocessor: str | None,
    **flags: Any,
) -> Result:
    suffix = output.suffix.lower()
    as_sound = suffix in sound.SUFFIXES or ((not suffix or output.is_dir()) and data_files(data)[0] == "sounds")
    if suffix not in WRITERS and not as_sound:
        raise Error(
            f"The result's name, {output}, must end in one of {', '.join(WRITERS)}. "
            "For sound it may also be a .wav, .flac, .ogg or .mp3 file, or a folder."
        )
    program = Program(folder, engine, entry, raw)
    if output.resolve() in {(folder / name).resolve() for name in program.manifest.files}:
        raise Error(f"{output} is part of the saved program. Choose another name.")
    dataset = replace(program.dataset(data, preprocessor, flags), from_start=True)
    if as_sound:
        return _run_to_sound(program, dataset, output)
    _check_apart([output], dataset.source)

    frames: Counter[str] = Counter()
    results, samples, lead = [], 0, next(iter(dataset.inputs.slots.values())).rows
    for batch in bar(dataset, "Running"):
        results.append(program.step(batch))
        samples += batch.rows
        frames.update(str(span.file) for span in batch.spans)
        if suffix == ".npy" and len(results[0]) > 1:
            raise Error(f"The program has {len(results[0])} outputs, and .npy holds one. Write to .npz instead.")

    def joined(pieces: list[Array]) -> Array:
        """Along the batch axis, where an output has one."""
        return np.concatenate(pieces) if program.manifest.batch or pieces[0].shape[:1] == (lead,) else np.stack(pieces)

    outputs = {name: joined([result[name] for result in results]) for name in results[0]}
    _write(output, lambda file: WRITERS[suffix](file, outputs))
    described = [{"name": name, "shape": list(a.shape), "dtype": a.dtype.name} for name, a in outputs.items()]
    saturation, rows = program.saturation()
    lines = [
        f"Wrote {output}: {samples} sample(s) on the {program.engine}",
        table(("", *entry.values()) for entry in described),
        *map("  ".join, rows),
    ]
    facts = {"file": str(output), "samples": samples, "engine": program.engine, "outputs": described}
    return Result(facts | saturation | ({"frames": dict(frames)} if frames else {}), "\n".join(lines))


def _run_to_sound(program: Program, dataset: Dataset, output: Path) -> Result:
    paths = destinations(output, dataset.source)
    _check_apart(paths.values(), dataset.source)
    written, lines = [], []
    for path, result, contents in SoundOutput(program, dataset).files(paths):
        _write(path, methodcaller("write", contents))
        channels, length = result.samples.shape
        written.append({"file": str(path), "sample_rate": result.rate, "channels": channels, "length": length})
        seconds = f"{length / result.rate:,.3f} s at {result.rate:,} Hz"
        lines.append(f"Wrote {path}: {seconds}, {counted_channels(channels)}, on the {program.engine}")
    saturation, rows = program.saturation()
    facts = {"file": str(output), "engine": program.engine, "sounds": written}
    return Result(facts | saturation, "\n".join([*lines, *map("  ".join, rows)]))


def _check_apart(outputs: Iterable[Path], source: Source) -> None:
    """Also through links, and where the file system ignores case."""

    def identity(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    data = {identity(file) for file in (*source.files, source.labels_file) if file}
    for output in outputs:
        if output.exists() and identity(output) in data:
            raise Error(f"Writing to {output} would replace the data. Choose another name, outside {source.path}.")
        if source.kind == KINDS.get(output.suffix.lower()) and output.resolve().is_relative_to(source.path.resolve()):
            warnings.warn(f"{output} lies in {source.path}, whose next reader will take it for samples.", stacklevel=1)


def _write(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Whole or not at all."""
    partial = path.parent / f".requant-{secrets.token_hex(8)}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                write(file)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise Error(
            f"Cannot write {path}: {cause}. Nothing was changed. Free space or choose another place."
        ) from error
