"""Which files a path stands for. Masks and other annotations among them must not be read as samples."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from requant.data.files import arrays, pictures, sound, texts
from requant.errors import DataError

Kind = Literal["arrays", "pictures", "sounds", "texts"]
SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "arrays": arrays.SUFFIXES,
    "pictures": pictures.SUFFIXES,
    "sounds": sound.SUFFIXES,
    "texts": texts.SUFFIXES,
}
KINDS = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes}
FORMATS = (
    f"Data is {', '.join((*arrays.SUFFIXES, *texts.SUFFIXES))}, a picture such as .jpg or .png, "
    "sound such as .wav, .flac, .ogg or .mp3, or a folder of those."
)
ANNOTATIONS = {
    *("mask", "label", "annotation", "ann", "target", "gt", "groundtruth", "truth"),
    *("seg", "segmentation", "trimap", "depth"),
}
# The other words by which the paths of a sample and of its annotation differ.
_NEUTRAL = {"image", "img", "input", "photo", "picture", "frame", "rgb", "jpeg", "png", "data", "x", "ground", "class"}


def data_files(path: Path, besides: Path | None = None) -> tuple[Kind, list[Path]]:
    """The file itself, or a folder's files of its commonest kind, at any depth, with 2 before 10."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    files = list(_files_in(path)) if path.is_dir() else [path]
    if photos := [file for file in files if file.suffix.lower() in pictures.UNREADABLE]:
        warnings.warn(
            f"Leaving out {len(photos)} photo(s) that Pillow cannot read, such as {photos[0]}. Convert them to JPEG.",
            stacklevel=1,
        )
    if recordings := [file for file in files if file.suffix.lower() in sound.UNREADABLE]:
        warnings.warn(
            f"Leaving out {len(recordings)} file(s) that libsndfile cannot read, such as {recordings[0]}. "
            "Convert them, as with `ffmpeg -i IN OUT.wav`.",
            stacklevel=1,
        )
    skipped = besides and besides.resolve()
    kinds = {
        file: KINDS[suffix] for file in files if (suffix := file.suffix.lower()) in KINDS and file.resolve() != skipped
    }
    if not kinds:
        raise DataError(f"{path} holds no data that requant reads. {FORMATS}")

    counts = Counter(kinds.values())
    # Text beside tensors or pictures is a README or a list of labels.
    kind = max(counts, key=lambda kind: (kind != "texts", counts[kind], kind == "arrays"))
    if others := sorted(file for file in kinds if kinds[file] not in (kind, "texts")):
        warnings.warn(
            f"Reading the {kind} in {path}, and not {len(others)} other file(s), such as {others[0]}.", stacklevel=1
        )
    return kind, sorted((file for file in kinds if kinds[file] == kind), key=_natural)


def _files_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Its files that are not hidden. A link to a folder is followed, unless it leads in a circle."""
    if (real := folder.resolve()) not in above:
        for entry in sorted(folder.iterdir()):
            if not entry.name.startswith((".", "__")):
                yield from _files_in(entry, above | {real}) if entry.is_dir() else [entry] * entry.is_file()


def _natural(path: Path) -> tuple[list[str | int], Path]:
    pieces = re.split(r"(\d+)", path.as_posix())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path


def check_no_annotations(root: Path, files: Sequence[Path]) -> None:
    """Refuses `masks/` beside `images/`, and `1_mask.png` beside `1.png`. `mask/` beside `no_mask/` are classes."""
    names = {file: file.relative_to(root).with_suffix("") for file in files if file != root}
    for paths in {file.parent: name.parent for file, name in names.items()}, names:
        words = {path: _words(name) for path, name in paths.items()}
        samples = {_rest(found): path for path, found in words.items() if ANNOTATIONS.isdisjoint(found)}
        for path, found in words.items():
            if not ANNOTATIONS.isdisjoint(found) and (sample := samples.get(_rest(found))):
                raise DataError(
                    f"{path} looks like the annotation of {sample}, and both would be read as samples. "
                    "Give a folder that holds only the model's inputs."
                )


def _words(name: Path) -> list[str]:
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", str(name))
    return [re.sub("(?<!s)s$", "", word.casefold()) for word in re.findall(r"\d+|[^\W\d_]+", parted)]


def _rest(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(word for word in words if word not in ANNOTATIONS and word not in _NEUTRAL)
