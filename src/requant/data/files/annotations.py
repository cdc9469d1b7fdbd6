"""Notice masks and other annotations that lie among the samples, and would be read as samples."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from requant.errors import DataError

ANNOTATIONS = {
    *("mask", "label", "annotation", "ann", "target", "gt", "groundtruth", "truth"),
    *("seg", "segmentation", "trimap", "depth"),
}
# The other words by which the paths of a sample and of its annotation differ.
_NEUTRAL = {"image", "img", "input", "photo", "picture", "frame", "rgb", "jpeg", "png", "data", "x", "ground", "class"}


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
