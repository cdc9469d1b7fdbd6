"""`requant compile --llm` and `requant generate`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import requant
from requant.cli import options
from requant.cli.output import Streamed
from requant.data.files import tables, texts
from requant.data.files.listing import data_files
from requant.data.files.reading import Reading
from requant.errors import DataError, Error
from requant.llm.compile import compile_llm

_PASSED = inspect.signature(compile_llm).parameters.keys() & {*options.COMPILE, *options.LANGUAGE}
_READING = ("columns", "header", "delimiter", "encoding")


def compile_language_model(model: str, flags: Mapping[str, Any]) -> requant.LanguageModel:
    given = {name: value for name, value in flags.items() if value not in (None, (), {})}
    if unused := sorted(given.keys() - {*_PASSED, *_READING, "calibration", "evaluation", "preprocessor"}):
        raise Error(f"--{unused[0].replace('_', '-')} does not apply with --llm. Leave it out.")
    if "calibration" not in given:
        raise DataError("--llm needs --calibration: a file or folder of text like what the model will see.")
    reading = Reading(**{name: given[name] for name in _READING if name in given})
    calibration, evaluation = (
        given.get(name) and _texts(given[name], reading) for name in ("calibration", "evaluation")
    )
    settings = {name: given[name] for name in _PASSED if name in given}
    return compile_llm(model, calibration or (), evaluation=evaluation, tokenizer=flags["preprocessor"], **settings)


def _texts(path: Path, reading: Reading) -> Iterator[str]:
    kind, files = data_files(path, None)
    if kind != "texts":
        raise DataError(f"{path} holds {kind}, and a language model needs text: {', '.join(texts.SUFFIXES)}.")

    def read(file: Path) -> list[str]:
        if file.suffix.lower() == ".txt":  # Its line ends are part of the text.
            return tables.read_text(file, reading.encoding).splitlines(keepends=True)
        return [f"{text}\n" for passage in texts.passages(file, reading) for text in passage.texts]

    return (text for file in files for text in read(file))


def generate_text(folder: Path, prompt: str, **flags: Any) -> Streamed:
    llm = requant.load(folder)
    if not isinstance(llm, requant.LanguageModel):
        raise Error(f"{folder} is not a language model. Compile one with --llm, or use `requant run`.")
    return Streamed(llm.stream(prompt, **{name: value for name, value in flags.items() if value is not None}))
