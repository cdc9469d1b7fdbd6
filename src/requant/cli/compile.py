"""`requant compile`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

import requant
from requant.cli import options
from requant.cli.arguments import arguments_of
from requant.cli.output import Result
from requant.compiled import Compiled
from requant.data.files import tables, texts
from requant.data.files.listing import data_files
from requant.data.files.reading import Reading
from requant.errors import DataError, Error
from requant.llm.compile import compile_llm
from requant.llm.model import LanguageModel
from requant.ranks import rank
from requant.runtime.folder import MANIFEST, check_destination, listed_files
from requant.runtime.formats import formats_in
from requant.search.recipe import Recipe, read_recipe
from requant.targets.base import Target
from requant.targets.registry import find_target

_LLM_FLAGS = inspect.signature(compile_llm).parameters.keys() & {*options.COMPILE, *options.LANGUAGE}
_READING = ("columns", "header", "delimiter", "encoding")


def compile_and_save(
    model: str, output: Path, formats: Sequence[Sequence[str]], name: str | None, llm: bool, **flags: Any
) -> Result:
    chosen = chosen_formats(formats)
    if flags["target"] is None and flags["recipe"] is None:
        raise Error("No target was given. Give --target, such as ethos-u55-128; `requant targets` lists them.")
    check_destination(output)
    debugs_inside = flags["debug"] and flags["debug"].resolve().is_relative_to(output.resolve())
    if debugs_inside and not (output / MANIFEST).exists():
        raise Error(f"--debug would write into {output}, which must stay empty until it is saved. Give another folder.")
    compiled: Compiled | LanguageModel
    if llm:
        compiled = _compile_llm(model, {**flags, "format": formats, "name": name})
        save = compiled.save
    else:
        stored = read_recipe(flags["recipe"], Recipe).options if flags["recipe"] else {}
        target = find_target(flags["target"] or stored.get("target", ""))
        check_formats(output, chosen, name, target, flags["inputs"] or stored.get("inputs", {}))
        if stray := [key for key in options.LANGUAGE if flags.pop(key) is not None]:
            raise Error(f"--{stray[0].replace('_', '-')} is for language models. Add --llm, or leave it out.")
        arguments = arguments_of(model, stored, flags)
        compiled = arguments.finished(requant.compile(**arguments.named))
        save = partial(compiled.save, formats=chosen, name=name)
    if rank():  # Under torchrun, only the first process saves and prints.
        raise click.exceptions.Exit
    save(output)
    click.echo(f"Saved in {output}", err=True)
    return Result(compiled.report.to_dict(), str(compiled.report))


def _compile_llm(model: str, flags: Mapping[str, Any]) -> LanguageModel:
    given = {name: value for name, value in flags.items() if value not in (None, (), {})}
    if unused := sorted(given.keys() - {*_LLM_FLAGS, *_READING, "calibration", "evaluation", "preprocessor"}):
        raise Error(f"--{unused[0].replace('_', '-')} does not apply with --llm. Leave it out.")
    if "calibration" not in given:
        raise DataError("--llm needs --calibration: a file or folder of text or sound like what the model will see.")
    reading = Reading(**{name: given[name] for name in _READING if name in given})
    calibration, evaluation = (
        given.get(name) and _prompts(given[name], reading) for name in ("calibration", "evaluation")
    )
    settings = {name: given[name] for name in _LLM_FLAGS if name in given}
    return compile_llm(model, calibration or (), evaluation=evaluation, tokenizer=flags["preprocessor"], **settings)


def _prompts(path: Path, reading: Reading) -> Iterator[str | Path]:
    """Texts, or the paths of sound files."""
    kind, files = data_files(path, None)
    if kind == "sounds":
        return iter(files)
    if kind != "texts":
        raise DataError(f"{path} holds {kind}, and a language model needs sound, or text: {', '.join(texts.SUFFIXES)}.")

    def read(file: Path) -> list[str]:
        if file.suffix.lower() == ".txt":  # Its line ends are part of the text.
            return tables.read_text(file, reading.encoding).splitlines(keepends=True)
        return [f"{text}\n" for passage in texts.passages(file, reading) for text in passage.texts]

    return (text for file in files for text in read(file))


def chosen_formats(given: Sequence[Sequence[str]]) -> list[str] | None:
    """From each --format. None keeps those that the folder has."""
    return list(dict.fromkeys(format for names in given for format in names)) if given else None


def check_formats(
    output: Path, chosen: Sequence[str] | None, name: str | None, target: Target, inputs: Mapping[str, Any]
) -> None:
    """`save` would refuse these too, but only after the long work."""
    written = formats_in(listed_files(output)) if chosen is None else {*chosen}
    if not written <= set(target.formats):
        raise Error(
            f"--format is for Ethos-U targets. Leave it out for {target.name}."
            if chosen
            else f"{output} holds the format {min(written)}, which is for Ethos-U targets. "
            "Save in another folder, or give --format none to delete its files."
        )
    if name is not None and "c" not in written:
        raise Error("--name names the C files, and none are written. Add --format c, or leave it out.")
    target.check_formats(written, name, {input: fields.get("dtype") for input, fields in inputs.items()})
