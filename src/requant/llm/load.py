"""`load`, which tells a language model's folder from any other program's."""

from __future__ import annotations

import os
from pathlib import Path

from requant import api
from requant.compiled import Compiled
from requant.errors import DataError
from requant.llm.encoder_decoder.generation import GENERATION
from requant.llm.encoder_decoder.model import EncoderDecoder
from requant.llm.layout import DECODE, ENCODE, LAYOUT, PREFILL, Layout
from requant.llm.model import LanguageModel
from requant.llm.report import Report
from requant.manifest import Entry, Manifest
from requant.runtime.folder import REPORT, parse, read_folder, read_manifest
from requant.runtime.runner import Runner


def load(folder: str | os.PathLike[str]) -> Compiled | LanguageModel:
    """Open a folder that `save` wrote. This runs no code from it, and reads nothing outside it."""
    path = Path(folder)
    if LAYOUT not in read_manifest(path).files:
        return api.load(path)
    manifest, files = read_folder(path)
    layout, has_encoder = parse(Layout, path / LAYOUT, files[LAYOUT]), ENCODE in manifest.entries
    if missing := [name for name in (*layout.tokenizer, *[GENERATION] * has_encoder) if name not in files]:
        raise DataError(f"{path} is damaged: its manifest lacks {missing[0]}. Copy it again, or compile again.")
    runner = Runner(manifest if manifest.entries else with_entries(manifest), files)
    loaded = (EncoderDecoder if has_encoder else LanguageModel)(runner, layout)
    loaded.report = parse(Report, path / REPORT, files[REPORT])
    return loaded


def with_entries(manifest: Manifest) -> Manifest:
    """A decoder's manifest of format 1 has only prefill's inputs and outputs. Its graphs have decode's."""

    def entry(name: str) -> Entry:
        graphs = [graph for graph in manifest.graphs if graph.entry == name]
        ports = {port.name: dict(port) for graph in graphs for port in (*graph.inputs, *graph.outputs)}
        inputs = tuple(x.model_copy(update=ports.get(x.name, {})) for x in manifest.inputs)
        outputs = tuple(x.model_copy(update=ports.get(getattr(x, "name", None), {})) for x in manifest.outputs)
        return Entry(inputs=inputs, outputs=outputs, nesting=manifest.nesting)

    return manifest.model_copy(update={"entries": {name: entry(name) for name in (PREFILL, DECODE)}})
