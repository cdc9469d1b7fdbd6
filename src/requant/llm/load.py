"""`load`, for either kind of folder."""

from __future__ import annotations

import os
from pathlib import Path

from requant import api
from requant.compiled import Compiled
from requant.llm.layout import LAYOUT
from requant.llm.model import LanguageModel
from requant.runtime.folder import read_folder, read_manifest
from requant.runtime.runner import Runner


def load(folder: str | os.PathLike[str]) -> Compiled | LanguageModel:
    """Open a folder that `save` wrote. This runs no code from it, and reads nothing outside it."""
    path = Path(folder)
    if LAYOUT not in read_manifest(path).files:
        return api.load(path)
    return LanguageModel._load(path, Runner(*read_folder(path)))
