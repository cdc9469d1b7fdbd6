"""A compiled program with its report, which can be saved."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch.utils import _pytree as pytree

from requant.report.report import Report, page
from requant.runtime.example import examples_file, examples_in, tried
from requant.runtime.folder import EXAMPLE, PAGE, REPORT, json_bytes, write_folder
from requant.runtime.formats import with_formats
from requant.runtime.integer_model import IntegerModel
from requant.runtime.runner import Runner


class Compiled(IntegerModel):
    """What `requant.compile` and `requant.load` return. It runs the very files that `save` writes."""

    def __init__(
        self, runner: Runner, report: Report, result_trees: Mapping[str, pytree.TreeSpec] | None = None
    ) -> None:
        super().__init__(runner, result_trees)
        self.report = report

    def save(
        self, folder: str | os.PathLike[str], formats: Iterable[str] | None = None, name: str | None = None
    ) -> None:
        """Write the program, its manifest and its report, all or nothing.

        The folder must be new, empty or from an earlier save. Other files in it stay as they are.

        Args:
            formats: Ethos-U. Also write the program for ExecuTorch ("pte"), TensorFlow Lite Micro ("tflite")
                or bare metal ("c"). The default is the formats that the folder has.
            name: Of the C files, and the prefix of their names. The default is the one in the folder, or "model".
        """
        files = dict(self._runner.files)
        if not self._manifest.files:  # It was never saved.
            examples = examples_in(self._manifest, files[EXAMPLE])
            views = self._runner.views.items()
            files[EXAMPLE] = examples_file(self._manifest, {name: tried(x, examples[name]) for name, x in views})
        files = with_formats(self._runner, files, Path(folder), formats, name)
        files[REPORT] = json_bytes(self.report.to_dict())
        files[PAGE] = page(self.report).encode()
        write_folder(Path(folder), self._manifest, files)

    def __repr__(self) -> str:
        return f"<requant.Compiled for {self._manifest.target}: ({', '.join(self.report.arguments)})>"
