"""How data was prepared for calibration. It is saved with the program, so that `run` and `eval` do the same."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, PositiveInt

from requant.cli.job import Job
from requant.data.files.fitting import Inputs
from requant.data.files.shapes import first_arrays
from requant.data.files.source import FLAGS, Source
from requant.errors import DataError
from requant.runtime.folder import json_bytes, parse

FILE = "pictures.json"


class PictureSteps(BaseModel, frozen=True):
    resize: tuple[PositiveInt, ...] = Field(default=(), max_length=2)
    pixel_range: PositiveFloat | None = None
    mean: tuple[FiniteFloat, ...] = ()
    std: tuple[PositiveFloat, ...] = ()
    image_processor: bool = False  # Which one is not kept: a saved folder never leads outside itself.
    arrays: bool = False  # Whether calibration normalized arrays that are not pixels.


def steps_file(job: Job) -> dict[str, bytes]:
    if not (sources := [source for source in job.sources if source.kind != "texts"]):
        return {}
    samples = job.calibration or job.evaluation
    inputs = samples.dataset.inputs if samples else None
    takes_pictures = sources[0].kind == "pictures" or (inputs is not None and "pixel_values" in inputs.slots)
    given = sources[0].given("pictures")
    steps = PictureSteps(
        image_processor=takes_pictures and sources[0].by_image_processor,
        arrays=bool(given.keys() & {"mean", "std"}) and inputs is not None and not _holds_pixels(sources[0], inputs),
        **given,
    )
    return {FILE: json_bytes(steps.model_dump())} if steps != PictureSteps() else {}


def _holds_pixels(source: Source, inputs: Inputs) -> bool:
    return source.kind == "pictures" or any(a.dtype == np.uint8 for a in first_arrays(source, inputs)[0].values())


def with_saved_steps(
    source: Source, inputs: Inputs, folder: Path, files: Mapping[str, bytes], *, raw: bool, named_processor: bool
) -> Source:
    """The saved flags fill in those that the user leaves out. Raw pixels are only resized."""
    if source.kind == "texts" or FILE not in files:
        return source
    steps, given = parse(PictureSteps, folder / FILE, files[FILE]), source.given("pictures")
    usable = FLAGS[source.kind] & ({"resize"} if raw else FLAGS["pictures"])
    saved = steps.model_dump(exclude_defaults=True, include=usable - given.keys())
    if source.kind == "pictures":
        if source.by_image_processor and (named_processor or not saved):
            return source
        if steps.image_processor and not given:
            raise DataError(
                f"{folder} takes what a Hugging Face image processor gives. Name its model with --preprocessor, "
                "or give --resize, --mean and --std."
            )
    if not saved:
        return source
    shown = " ".join(
        f"--{name.replace('_', '-')} {','.join(map(str, np.ravel(value)))}" for name, value in saved.items()
    )
    if not steps.arrays and not _holds_pixels(source, inputs):
        click.echo(f"Taking {source.path} as prepared already. Pixels get {shown}.", err=True)
        return source
    click.echo(f"Preparing {source.kind} as for calibration: {shown}", err=True)
    return Source(source.path, replace(source.reading, **saved))
