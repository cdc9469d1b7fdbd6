"""From the flags of `compile` and `sweep` to the arguments of the Python call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from requant.cli import options
from requant.cli.job import Job, open_job
from requant.cli.models import load_loss
from requant.cli.picture_steps import steps_file
from requant.cli.sound_steps import check_one_format, describe_frames, sound_file
from requant.cli.top_one import class_names, top_one_metric
from requant.compiled import Compiled
from requant.errors import DataError, Error
from requant.reset import RESET


@dataclass(frozen=True)
class Arguments:
    named: dict[str, Any]
    job: Job

    def finished(self, compiled: Compiled) -> Compiled:
        """With the file that tells `run` and `eval` how the data was prepared."""
        compiled.runner.files = {**compiled.runner.files, **steps_file(self.job), **sound_file(self.job.sources)}
        return compiled


def arguments_of(model: str, stored: Mapping[str, Any], flags: dict[str, Any]) -> Arguments:
    """`stored` are the recipe's options."""
    # Only what was passed, since that overrides a recipe. click gives an empty collection for a repeatable flag.
    named = {key: value for key in options.COMPILE if (value := flags.pop(key, None)) not in (None, (), {})}
    for key, off in options.OFF.items():
        if flags.pop(f"no_{key}") and named.setdefault(key, off) != off:
            raise Error(f"--{key.replace('_', '-')} and --no-{key.replace('_', '-')} contradict each other. Give one.")
    classes, given = flags.pop("classes"), {**stored, **named}
    if classes and "max_drop" not in named:
        raise Error("--classes orders the labels for --max-drop. Give that too, or leave it out.")
    if given.get("max_drop") is not None and "max_drop" not in named:  # It may be in another metric's units.
        raise Error(
            f"The recipe has the budget max_drop={given['max_drop']}, which needs its metric. "
            'Give --max-drop again, with labelled data, or delete "max_drop" from the recipe.'
        )
    if (loss := flags.pop("loss")) is not None:
        named["loss"] = load_loss(loss)

    opened = partial(open_job, model, state=given.get("state") or (), cut_at=given.get("cut_at") or ())
    if entries := flags.pop("entries"):
        jobs = _entry_jobs(opened, entries, flags)
        samples = [job.calibration or () for job in jobs.values()]
        examples = (next(sample for sample in own if sample is not RESET) for own in samples)
        named |= {"calibration": chain(*samples), "entries": dict(zip(entries, examples, strict=True))}
    else:
        jobs = {None: (job := opened(**flags))}
        named |= {"calibration": job.calibration, "example": job.example, "evaluation": job.evaluation}
        if job.training is not None:
            named["training"] = job.training.labelled() if loss else job.training
    first = next(iter(jobs.values()))
    check_one_format([source for job in jobs.values() for source in job.sources])
    for job in jobs.values():
        if job.calibration and job.calibration.dataset.source.kind == "sounds":
            click.echo(describe_frames(job.calibration.dataset), err=True)
    if "max_drop" in named:
        scored = {entry: data for entry, job in jobs.items() if (data := job.evaluation or job.calibration)}
        if not scored:
            raise DataError("--max-drop needs labelled samples. Give them with --evaluation.")
        named["metric"] = top_one_metric(scored, classes or class_names(first.model))
    return Arguments({"model": first.model, **named}, first)


def _entry_jobs(
    opened: Callable[..., Job], entries: Mapping[str, Path], flags: Mapping[str, Any]
) -> dict[str | None, Job]:
    if others := [name for name in ("calibration", "evaluation", "training", "example", "shape") if flags[name]]:
        raise Error(f"--entries gives each entry its data and its shapes. Leave out --{others[0]}.")
    return {name: opened(**{**flags, "calibration": path}) for name, path in entries.items()}
