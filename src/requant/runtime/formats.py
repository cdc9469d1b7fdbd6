"""Which of the firmware's formats a save writes, and under which name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from requant.errors import Error
from requant.runtime.example import drawn, from_bytes, to_bytes, tried
from requant.runtime.folder import EXAMPLE, listed_files
from requant.runtime.runner import Runner

FORMATS = "pte", "tflite", "c"
_SUFFIXES = {".pte": "pte", ".tflite": "tflite", ".c": "c", ".h": "c"}
_DEFAULT_NAME = "model"


def formats_in(files: Iterable[str]) -> set[str]:
    return {format for file in files if (format := _format_of(file))}


def with_formats(
    runner: Runner, files: Mapping[str, bytes], folder: Path, formats: Iterable[str] | None, name: str | None
) -> dict[str, bytes]:
    """`files`, and those of `formats`: by default, of the formats that `folder` has. A loaded program keeps its own."""
    there = listed_files(folder)
    if formats is None:
        wanted = formats_in(there) - formats_in(files)
    else:
        wanted = {formats} if isinstance(formats, str) else set(formats)
    if unknown := wanted - set(FORMATS):
        raise Error(f"There is no format {min(unknown, key=str)!r}. The formats are {', '.join(FORMATS)}.")
    own = _c_name(files)
    if name is not None and own is None and "c" not in wanted:
        raise Error(f'name={name!r} names the C files, and none are written. Add formats=["c"], or leave it out.')
    name = (_c_name(there) or own or _DEFAULT_NAME) if name is None else name
    if own not in (None, name):
        wanted.add("c")
    result = {file: data for file, data in files.items() if _format_of(file) not in wanted}
    if "c" in wanted and EXAMPLE in files and not runner.manifest.synthetic_example:  # Keep it out of the firmware.
        files = {**files, EXAMPLE: to_bytes(tried(runner, drawn(runner.manifest, from_bytes(files[EXAMPLE]))))}
    for format in sorted(wanted):
        try:
            result |= runner.target.export(format, runner.manifest, files, name)
        except Error as error:
            if formats is not None or format not in formats_in(there):
                raise
            raise type(error)(
                f"{folder} holds the format {format!r}, which cannot be written again. {error} "
                "Save to another folder, or delete that format's files first, as formats=[] does."
            ) from error
    return result


def _format_of(file: str) -> str | None:
    return _SUFFIXES.get(Path(file).suffix)


def _c_name(files: Iterable[str]) -> str | None:
    """The name under which a saved folder has the C format, if it does."""
    return next((Path(file).stem for file in files if _format_of(file) == "c"), None)
