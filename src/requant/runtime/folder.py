"""Write a saved folder whole or not at all, and read one back without trusting it."""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from requant.errors import DataError, Error
from requant.manifest import FORMAT_VERSION, Checksum, Manifest
from requant.runtime.swap import recover, replace_files

MANIFEST, RECIPE, REPORT, PAGE = "manifest.json", "recipe.json", "report.json", "report.html"
EXAMPLE = "example.safetensors"

MAX_JSON_BYTES = 64 << 20
MAX_FOLDER_BYTES = 32 << 30

_TEXT_SUFFIXES = (".json", ".html", ".c", ".h")
_WAY_OUT = "Copy the folder again, or compile again."

Model = TypeVar("Model", bound=BaseModel)


def json_bytes(data: Any) -> bytes:
    """Indented JSON, with each list of numbers on one line."""
    text = re.sub(
        r"\[\n[-+.,e\d\s]+\]", lambda numbers: f"[{' '.join(numbers[0][1:-1].split())}]", json.dumps(data, indent=2)
    )
    return f"{text}\n".encode()


def write_folder(folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    checksums = {name: _checksum(files[name]) for name in sorted(files)}
    if RECIPE in manifest.files:  # A loaded recipe may have been edited, which the next save must still see.
        checksums[RECIPE] = manifest.files[RECIPE]
    listing = json_bytes(
        manifest.model_copy(update={"files": checksums, "format_version": manifest.oldest_version}).model_dump()
    )
    contents = {**files, MANIFEST: listing}
    _check_size(folder, {name: len(data) for name, data in contents.items()})
    try:
        folder = _expanded(folder).resolve()
        replace_files(folder, contents, MANIFEST, lambda: _own_files(folder, contents))
    except OSError as error:
        raise Error(
            f"Cannot save to {folder}: {error.strerror or error}. "
            "Nothing was changed. Free space or choose another folder."
        ) from error


def check_destination(folder: Path) -> None:
    """Refuse what `write_folder` is sure to."""
    if folder.exists():
        recover(folder, MANIFEST)
        _own_files(folder, {})
    elif not (parent := next(filter(Path.exists, folder.absolute().parents))).is_dir():
        raise Error(f"{parent} is a file. Save to a new or empty folder.")


def listed_files(folder: Path) -> list[str]:
    """The files of an earlier save there, if there is one."""
    try:
        return [name for name in read_manifest(folder).files if (_expanded(folder) / name).exists()]
    except DataError:
        return []


def read_folder(folder: Path) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest and every file that it lists, checked."""
    manifest = read_manifest(folder := _expanded(folder))
    for name in (REPORT, *(graph.file for graph in manifest.graphs)):
        if name not in manifest.files:
            raise DataError(f"{folder / MANIFEST} is damaged: it has no checksum for {name}. {_WAY_OUT}")
    _check_size(folder, {name: checksum.bytes for name, checksum in manifest.files.items()})
    files = {}
    for name, checksum in manifest.files.items():
        if name == RECIPE:  # It is there to be edited, and nothing runs from it.
            files[name] = _read(folder / name, MAX_JSON_BYTES)
            _json(folder / name, files[name])
        else:
            files[name] = _checked(folder / name, checksum)
    return manifest, files


def _checked(path: Path, checksum: Checksum) -> bytes:
    """Git on Windows gives text files other line ends, which changes nothing."""
    is_text = path.suffix in _TEXT_SUFFIXES
    changed = "it has changed since it was saved, and its checksum is not the manifest's"
    data = _read(path, checksum.bytes * (1 + is_text), changed)
    if is_text and len(data) > checksum.bytes:
        data = data.replace(b"\r\n", b"\n")
    if _checksum(data) != checksum:
        raise DataError(f"{path} is damaged: {changed}. {_WAY_OUT}")
    return data


def read_manifest(folder: Path) -> Manifest:
    recover(folder := _expanded(folder), MANIFEST)
    return _read_manifest(folder)


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not os.path.lexists(path):
        cause = f"it has no {MANIFEST}" if os.path.isdir(folder) else "there is no such folder"
        cause = "it is a file" if os.path.isfile(folder) else cause
        raise DataError(
            f"{folder} is not a saved program: {cause}. Give a folder that `save` or `requant compile` wrote."
        )
    data = _read(path, MAX_JSON_BYTES)
    fields = _json(path, data)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise DataError(f"{path} is not requant's: it has no valid format_version. Give a folder that requant wrote.")
    if version > FORMAT_VERSION:
        raise DataError(
            f"{folder} has format_version {version}, which is newer than this release reads ({FORMAT_VERSION}). "
            "Upgrade requant."
        )
    return parse(Manifest, path, data)


def parse(model: type[Model], path: Path, data: bytes) -> Model:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        where = "".join(f"{step}: " for step in problem["loc"][:4])
        raise DataError(f"{path} is damaged: {' '.join((where + problem['msg']).split())}. {_WAY_OUT}") from None


def _expanded(folder: Path) -> Path:
    """`Path.expanduser` raises for a name such as ~old."""
    return Path(os.path.expanduser(folder))


def _checksum(data: bytes) -> Checksum:
    return Checksum(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())


def _check_size(folder: Path, sizes: Mapping[str, int]) -> None:
    for name in (MANIFEST, REPORT):
        if sizes.get(name, 0) > MAX_JSON_BYTES:
            raise DataError(
                f"{folder / name} is over the limit of {MAX_JSON_BYTES >> 20} MiB. Compile a smaller model."
            )
    if sum(sizes.values()) > MAX_FOLDER_BYTES:
        raise DataError(f"{folder} is over the limit of {MAX_FOLDER_BYTES >> 30} GiB. Compile a smaller model.")


def _read(path: Path, limit: int, why: str = "") -> bytes:
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode):
            raise DataError(
                f"{path} is a link or a special file, which requant does not follow. Copy the file itself there."
            )
        if status.st_size > limit:
            why = why or f"it is larger than its limit of {limit:,} bytes"
            raise DataError(f"{path} is damaged: {why}. {_WAY_OUT}")
        return path.read_bytes()
    except FileNotFoundError:
        raise DataError(f"{path} is missing. {_WAY_OUT}") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. {_WAY_OUT}") from error


def _json(path: Path, data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is damaged: it is not JSON ({error}). {_WAY_OUT}") from None


def _own_files(folder: Path, contents: Mapping[str, bytes]) -> list[str]:
    """The files of an earlier save. Refuses if saving here would take anything else from the user."""
    if not folder.is_dir():
        raise Error(f"{folder} is a file. Save to a new or empty folder.")
    present = sorted(name for name in os.listdir(folder) if not name.startswith("."))  # Such as .gitkeep.
    if not present:
        return []
    try:
        listed = _read_manifest(folder).files
    except DataError:
        raise Error(
            f"{folder} is not empty, and has no manifest that requant can read. Save to a new or empty folder."
        ) from None
    own = [name for name in present if name in {*listed, MANIFEST} and not (folder / name).is_dir()]
    if clashes := [name for name in present if name in contents and name not in own]:
        raise Error(f"{folder / clashes[0]} is not requant's, and saving would replace it. Move it, or save elsewhere.")
    for name in own:
        if name in listed and _loses_an_edit(folder / name, listed[name], contents):
            raise Error(
                f"{folder / name} has changed since it was saved, and saving would lose that. "
                "Move it out of the folder or delete it, or save elsewhere."
            )
    return own


def _loses_an_edit(path: Path, checksum: Checksum, contents: Mapping[str, bytes]) -> bool:
    with suppress(DataError):
        _checked(path, checksum)
        return False
    if path.name != RECIPE:
        return True
    if not contents:  # Whether the new recipe keeps the edit is not known yet.
        return False
    try:
        edited, new = _read(path, MAX_JSON_BYTES), contents.get(RECIPE, b"{}")
        fields = _json(path, edited)
    except DataError:
        return True
    replayed = _checksum(new) != checksum and _within(fields, json.loads(new)) and "options" in fields
    return edited != new and not replayed


def _within(part: Any, whole: Any) -> bool:
    """Whether the JSON data `whole` says all that `part` does. An empty list or mapping says nothing."""
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(_within(x, whole[key]) if key in whole else x in ([], {}) for key, x in part.items())
    return bool(part == whole)
