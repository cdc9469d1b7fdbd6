"""`requant compile`."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import requant
from requant.cli import options
from requant.cli.job import open_job
from requant.cli.language import compile_language_model
from requant.cli.output import Result
from requant.cli.picture_steps import steps_file
from requant.errors import Error
from requant.saved.folder import MANIFEST, check_destination
from requant.search.recipe import read_recipe
from requant.targets.registry import find_target
from requant.targets.tosa.devices import DEVICES


def compile_and_save(model: str, output: Path, formats: Sequence[Sequence[str]], llm: bool, **flags: Any) -> Result:
    chosen = list(dict.fromkeys(name for names in formats for name in names))
    if flags["target"] is None and flags["recipe"] is None:
        raise Error("No target was given. Give --target, such as ethos-u55-128; `requant targets` lists them.")
    # `save` would refuse these too, but only after the long work.
    target = flags["target"] or read_recipe(flags["recipe"]).options.get("target")
    if isinstance(target, str) and find_target(target).name not in DEVICES and chosen:
        raise Error(f"--format is for Ethos-U targets. Leave it out for {target}.")
    if "pte" in chosen and not find_spec("executorch"):
        raise Error('--format pte needs ExecuTorch. In requant\'s checkout, run: pip install ".[executorch]"')
    check_destination(output)
    if (
        flags["debug"]
        and flags["debug"].resolve().is_relative_to(output.resolve())
        and not (output / MANIFEST).exists()
    ):
        raise Error(f"--debug would write into {output}, which must stay empty until it is saved. Give another folder.")
    if llm:
        return compile_language_model(model, output, {**flags, "format": formats})
    if stray := [name for name in options.LANGUAGE if flags.pop(name) is not None]:
        raise Error(f"--{stray[0].replace('_', '-')} is for language models. Add --llm, or leave it out.")

    settings = {name: value for name in options.COMPILE if (value := flags.pop(name)) is not None}
    job = open_job(model, state=settings["state"], **flags)
    compiled = requant.compile(job.model, job.calibration, example=job.example, evaluation=job.evaluation, **settings)
    runner = compiled._runner
    runner.files = {**runner.files, **steps_file(job.calibration.dataset.source if job.calibration else None)}
    compiled.save(output, chosen)
    click.echo(f"Saved in {output}", err=True)
    return Result(compiled.report.to_dict(), str(compiled.report))
