"""Which of the firmware's formats a save writes, and under which name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from requant.errors import Error
from requant.runtime.example import drawn, from_bytes, to_bytes, tried
from requant.runtime.folder import EXAMPLE, listed_files
from requant.runtime.runner import Runner
from requant.targets.ethos_u.deploy import DEFAULT_NAME, c_name, export, format_of, refusal


def with_formats(
    runner: Runner, files: Mapping[str, bytes], folder: Path, formats: Iterable[str] | None, name: str | None
) -> dict[str, bytes]:
    """`files`, and those of `formats`: by default, of the formats that `folder` has. A loaded program keeps its own."""
    described, there = runner.manifest.model_dump(mode="json"), listed_files(folder)
    if formats is None:
        wanted = {format for file in there if (format := format_of(file))} - set(map(format_of, files))
        if wanted and (why := refusal(min(wanted), described)):
            raise Error(
                f"{folder} holds the format {min(wanted)!r}, which cannot be written again. {why} "
                "Save to another folder, or delete that format's files first, as formats=[] does."
            )
    else:
        wanted = {formats} if isinstance(formats, str) else set(formats)
    own = c_name(files)
    if name is not None and own is None and "c" not in wanted:
        raise Error(f'name={name!r} names the C files, and none are written. Add formats=["c"], or leave it out.')
    name = (c_name(there) or own or DEFAULT_NAME) if name is None else name
    if own not in (None, name):
        wanted.add("c")
    result = {file: data for file, data in files.items() if format_of(file) not in wanted}
    if "c" in wanted and EXAMPLE in files and not runner.manifest.synthetic_example:  # Keep it out of the firmware.
        files = {**files, EXAMPLE: to_bytes(tried(runner, drawn(runner.manifest, from_bytes(files[EXAMPLE]))))}
    for format in sorted(wanted, key=str):
        result |= export(format, described, files, name)
    return result
