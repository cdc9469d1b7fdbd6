"""`requant sweep`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import click

import requant
from requant.cli.arguments import arguments_of
from requant.cli.output import Result
from requant.compiled import Compiled
from requant.ranks import rank
from requant.runtime.folder import check_destination
from requant.search.recipe import Recipe, read_recipe
from requant.sweeps import matching_targets


def sweep_targets(model: str, targets: Sequence[Sequence[str]], output: Path | None, **flags: Any) -> Result:
    names = matching_targets(list(chain(*targets)))
    folders = {name: output / name for name in names} if output else {}
    for folder in folders.values():
        check_destination(folder)
    arguments = arguments_of(model, read_recipe(flags["recipe"], Recipe).options if flags["recipe"] else {}, flags)
    swept = requant.sweep(targets=names, **arguments.named)
    if rank():  # Under torchrun, only the first process saves and prints.
        raise click.exceptions.Exit
    programs = {name: result for name, result in swept.items() if isinstance(result, Compiled)}
    for name, folder in folders.items():
        if name in programs:
            arguments.finished(programs[name]).save(folder)
            click.echo(f"Saved in {folder}", err=True)
        elif folder.exists():
            click.echo(f"Warning: {name} was refused, so {folder} is as an earlier run left it.", err=True)
    return Result(swept.to_dict(), str(swept), int(not programs))
