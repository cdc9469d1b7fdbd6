"""What sound calibration took. It is saved with the program, so that `run` and `eval` take the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt

from requant.cli import picture_steps
from requant.data.files.dataset import Dataset
from requant.data.files.frames import counted_channels, shared_format
from requant.data.files.source import Source
from requant.errors import DataError
from requant.manifest import Port, Tensor
from requant.runtime.folder import json_bytes, parse

FILE = "sound.json"


class SoundSteps(BaseModel, frozen=True):
    sample_rate: PositiveInt
    channels: PositiveInt
    mono: bool | None = None
    full_scale: PositiveFloat | None = None
    feature_extractor: bool = False  # Which one is not kept: a saved folder never leads outside itself.


def check_one_format(sources: Sequence[Source]) -> None:
    """Calibration, evaluation and training must agree too."""
    if sounds := [source.sounds for source in sources if source.kind == "sounds"]:
        shared_format({file: x for own in sounds for file, x in own.headers.items()}, bool(sounds[0].reading.mono))


def sound_file(sources: Sequence[Source]) -> dict[str, bytes]:
    if not (source := next((source for source in sources if source.kind == "sounds"), None)):
        return {}
    sounds = source.sounds
    steps = SoundSteps(
        sample_rate=sounds.rate,
        channels=sounds.channels,
        mono=source.reading.mono,
        full_scale=source.reading.full_scale,
        feature_extractor=bool(sounds.extractor),
    )
    return {FILE: json_bytes(steps.model_dump())}


def with_saved_sound(source: Source, folder: Path, files: Mapping[str, bytes], *, named_processor: bool) -> Source:
    """The saved flags fill in those that the user leaves out."""
    given = source.given("sounds")
    if FILE not in files:
        if picture_steps.FILE in files:
            raise DataError(f"{folder} was calibrated on pictures or normalized arrays. Give it such data, not sound.")
        if "sample_rate" not in given and not source.sounds.extractor:
            click.echo(f"{folder} was not calibrated on sound, so only --sample-rate can check the rate.", err=True)
        return source
    steps = parse(SoundSteps, folder / FILE, files[FILE])
    if steps.feature_extractor and not source.by_feature_extractor:
        raise DataError(
            f"{folder} takes what a Hugging Face feature extractor gives. Name its model with --preprocessor"
            + (", and leave --full-scale out." if "full_scale" in given else ".")
        )
    saved = steps.model_dump(include={"sample_rate", "mono", "full_scale"} - given.keys())
    preprocessors = source.preprocessors if steps.feature_extractor or named_processor else None
    source = Source(source.path, replace(source.reading, **saved), preprocessors)
    if source.sounds.channels != steps.channels:
        raise DataError(
            f"{source.files[0]} gives {counted_channels(source.sounds.channels)}, and {folder} was calibrated on "
            f"{steps.channels}. " + ("--mono takes their mean." if steps.channels == 1 else "Give it as many.")
        )
    return source


def check_pcm(port: Port, source: Source) -> None:
    """With --raw, the file's own integers must be the sound's."""
    step = (source.reading.full_scale or 1) / 2**15
    from_sensor = isinstance(port, Tensor) and port.mean is not None
    as_pcm = port.scale is None or from_sensor or (np.isclose(port.scale, step, 1e-6, 0) and not port.zero_point)
    if port.dtype != "int16" or not as_pcm or source.sounds.extractor:
        raise DataError(
            f"The integers of {port.name} are not 16-bit PCM. Leave out --raw for sound, "
            f"or compile with --inputs and --outputs of int16,scale={step!r}."
        )


def describe_frames(dataset: Dataset) -> str:
    sounds = dataset.source.sounds
    slot = dataset.inputs.slots[sounds.lead(dataset.inputs)]
    length = sounds.layout(slot).length
    if sounds.extractor:
        form = "through the feature extractor"
    elif np.dtype(slot.dtype).kind != "f" and not slot.encoding:
        form = f"as {slot.dtype} PCM"
    elif scale := sounds.reading.full_scale:
        form = f"from -{scale:g} to {scale:g}"
    else:
        form = "from -1 to 1. --full-scale 32768 gives the numbers of 16-bit PCM"
    frames = f"frames of {length:,} samples ({1000 * length / sounds.rate:,.6g} ms)"
    return f"Sound: {sounds.rate:,} Hz, {counted_channels(sounds.channels)}, in {frames}, {form}."
