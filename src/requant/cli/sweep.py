"""`requant sweep`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import click

import requant
from requant.cli.arguments import arguments_of
from requant.cli.compile import check_formats, chosen_formats
from requant.cli.output import Result
from requant.compiled import Compiled
from requant.errors import Error
from requant.ranks import rank
from requant.runtime.folder import check_destination
from requant.search.recipe import Recipe, read_recipe
from requant.sweeps import matching_targets
from requant.targets.registry import find_target


def sweep_targets(
    model: str,
    targets: Sequence[Sequence[str]],
    output: Path | None,
    formats: Sequence[Sequence[str]],
    name: str | None,
    **flags: Any,
) -> Result:
    names = matching_targets(list(chain(*targets)))
    if output is None and (formats or name is not None):
        raise Error("--format and --name apply to what is saved. Give -o, or leave them out.")
    folders, chosen = {target: output / target for target in names} if output else {}, chosen_formats(formats)
    stored = read_recipe(flags["recipe"], Recipe).options if flags["recipe"] else {}
    for target, folder in folders.items():
        check_destination(folder)
        check_formats(folder, chosen, name, find_target(target), flags["inputs"] or stored.get("inputs", {}))
    arguments = arguments_of(model, stored, flags)
    swept = requant.sweep(targets=names, **arguments.named)
    if rank():  # Under torchrun, only the first process saves and prints.
        raise click.exceptions.Exit
    programs = {target: result for target, result in swept.items() if isinstance(result, Compiled)}
    for target, folder in folders.items():
        if target in programs:
            arguments.finished(programs[target]).save(folder, formats=chosen, name=name)
            click.echo(f"Saved in {folder}", err=True)
        elif folder.exists():
            click.echo(f"Warning: {target} was refused, so {folder} is as an earlier run left it.", err=True)
    return Result(swept.to_dict(), str(swept), int(not programs))
