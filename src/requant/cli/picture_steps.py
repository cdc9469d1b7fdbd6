"""How pictures were prepared for calibration. It is saved with the program, so that `run` and `eval` do the same."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, PositiveInt

from requant.data.files.source import Source
from requant.errors import DataError
from requant.saved.folder import json_bytes, parse

FILE = "pictures.json"


class PictureSteps(BaseModel, frozen=True):
    resize: tuple[PositiveInt, ...] = Field(default=(), max_length=2)
    pixel_range: PositiveFloat | None = None
    mean: tuple[FiniteFloat, ...] = ()
    std: tuple[PositiveFloat, ...] = ()
    image_processor: bool = False  # Which one is not kept: a saved folder never leads outside itself.


def steps_file(calibration: Source | None) -> dict[str, bytes]:
    if calibration is None or calibration.kind != "pictures":
        return {}
    given = calibration.given("pictures")
    steps = PictureSteps(image_processor=calibration.by_image_processor, **given)
    return {FILE: json_bytes(steps.model_dump())} if steps != PictureSteps() else {}


def with_saved_steps(source: Source, folder: Path, files: Mapping[str, bytes], *, raw: bool) -> Source:
    """The saved flags fill in those that the user leaves out. Raw pixels are only resized."""
    if source.kind != "pictures" or source.by_image_processor or FILE not in files:
        return source
    steps, given = parse(PictureSteps, folder / FILE, files[FILE]), source.given("pictures")
    if steps.image_processor and not given:
        raise DataError(
            f"{folder} was calibrated through a Hugging Face image processor. Name its model with --preprocessor, "
            "or give --resize, --mean and --std."
        )
    saved = steps.model_dump(
        exclude_defaults=True, include={"resize"} if raw else None, exclude={"image_processor", *given}
    )
    if not saved:
        return source
    shown = " ".join(
        f"--{name.replace('_', '-')} {','.join(map(str, np.ravel(value)))}" for name, value in saved.items()
    )
    click.echo(f"Preparing pictures as for calibration: {shown}", err=True)
    return Source(source.path, replace(source.reading, **saved))
