"""`requant eval`: top-1 accuracy against labels, and each output against the float model."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.export import ExportedProgram

from requant.cli.models import load_model
from requant.cli.output import Result, table
from requant.cli.program import Program, Stepper
from requant.cli.top_one import class_names, clips_of, top_one
from requant.data.files.reading import Span, first_line
from requant.errors import DataError
from requant.frontends.file import ModelFile, capture_file
from requant.frontends.file_example import file_example
from requant.frontends.torch.stand_in import with_forward
from requant.manifest import Fixed, Manifest, pieces_of
from requant.numerics.encoding import Array
from requant.progress import bar
from requant.recover.tally import Tallies
from requant.runtime.convert import from_model

_NO_SCORES = "Give --model and data without labels, or write the outputs with `requant run`."


def score_program(
    folder: Path,
    data: Path,
    model: str | None,
    weights: Path | None,
    classes: Sequence[str] | None,
    engine: str | None,
    entry: str | None,
    preprocessor: str | None,
    min_accuracy: float | None,
    min_sqnr: float | None,
    **flags: Any,
) -> Result:
    if min_sqnr is not None and not model:
        raise DataError("--min-sqnr compares with the float model. Give --model too.")
    if min_accuracy is not None and 0 < min_accuracy <= 1:
        warnings.warn(
            f"--min-accuracy is in percent. For {min_accuracy:.0%}, give {100 * min_accuracy:g}.", stacklevel=1
        )
    program = Program(folder, engine, entry)
    manifest, reference, hub_model = program.manifest, None, None
    if model:
        loaded, from_hub = load_model(model, weights, program.cut_at)
        if isinstance(loaded, nn.Module):
            reference = _float_model(with_forward(loaded, program.method), manifest)
        elif isinstance(loaded, ExportedProgram):
            reference = _float_model(loaded, manifest)
        else:
            reference = _file_runtime(loaded, manifest)
        if from_hub:
            hub_model, classes = model, classes or class_names(loaded)
    elif weights:
        raise DataError("--weights is for the float model. Give --model too.")

    if not (leaves := [leaf for leaf in manifest.outputs if not isinstance(leaf, Fixed)]):
        raise DataError(f"The entry {entry} returns no tensor, so there is nothing to score. Choose another.")
    carried = {name for state in manifest.state for name in (state.input, state.output) if name}
    tallies = Tallies(carried, None)
    scores: dict[str, list[Array]] = defaultdict(list)
    labels: list[Any] = []
    dataset = program.dataset(data, preprocessor, flags, hub_model)
    spans: list[Span] = []
    # Sound is often kept in a folder for each speaker. Those are no classes of a model that returns sound.
    returns_sound = (
        dataset.source.kind == "sounds" and leaves[0].shape == next(iter(dataset.inputs.slots.values())).shape
    )
    unlabelled = returns_sound and reference is not None and not flags["labels"] and min_accuracy is None
    for batch in bar(dataset, "Scoring"):
        labels += [None] * batch.rows if unlabelled else batch.labels
        spans += batch.spans
        if labels[0] is None and (reference is None or flags["labels"] or min_accuracy is not None):
            raise DataError(
                f"{data} has no labels, one for each sample. Use class folders, or name an array, a column or a file "
                "with --labels; or compare with the float model by giving --model alone."
            )
        results = {"accuracy": program.step(batch)} | ({"float_accuracy": reference(batch)} if reference else {})
        for key, outputs in results.items():
            if labels[0] is not None:
                scores[key].append(outputs[leaves[0].label])
        signals = [x for name, x in batch.arrays.items() if x.dtype.kind == "f" and name not in carried]
        signals = [batch.own(x) if manifest.batch else x for x in signals]
        for leaf in leaves if reference else ():
            actual, expected = (from_model(leaf, outputs[leaf.label]) for outputs in results.values())
            if actual.shape != expected.shape:
                raise DataError(
                    f"{model} returns {list(expected.shape)}, and the program {list(actual.shape)}. Check --model."
                )
            parts = zip(pieces_of(leaf, expected), pieces_of(leaf, actual), strict=True)
            tallies.add(leaf.label, list(parts), signals)

    saturation, saturated = program.saturation()
    facts: dict[str, Any] = {"samples": len(labels), "engine": program.engine, **saturation}
    rows: list[tuple[str, object]] = [("Samples", len(labels)), ("Engine", program.engine), *saturated]
    if scores:
        if any(label is None for label in labels):
            raise DataError(f"Some samples in {data} have no label. Give each one, or leave those out.")
        if clips := clips_of(spans, dataset):
            facts["files"] = len(clips)
            how = "its last frame" if dataset.stateful else "the mean of its frames"
            rows.append((f"Files, each scored by {how}", len(clips)))
        for key, title in zip(scores, ("Top-1 accuracy", "Top-1 accuracy in float"), strict=False):
            facts[key], order = top_one(scores[key], labels, spans, dataset, classes or (), _NO_SCORES)
            rows.append((title, f"{facts[key]:.2%}"))
        if order and not classes:
            facts["classes"] = list(order)
            rows.append(("Classes, taken in sorted order", ", ".join(order[:10]) + ", ..." * (len(order) > 10)))
    if outputs_ := tallies.results():
        facts["sqnr"] = min((output.sqnr for output in outputs_ if output.sqnr is not None), default=None)
        facts["outputs"] = [output.model_dump() for output in outputs_]
        for output in outputs_:
            figures = (output.sqnr, "SQNR", "{:.2f} dB"), (output.agreement, "Decisions as in float", "{:.2%}")
            for value, title, form in (*figures, (output.exact, "Integers as in float", "{:.2%}")):
                rows += [] if value is None else [(f"{title}, {output.title}", form.format(value))]
            rows += [(f"SQNR, {output.title}: {words}", f"{sqnr:.2f} dB") for words, sqnr in output.weakest.items()]
    if marks := _marks(facts, min_accuracy, min_sqnr):
        facts["passed"] = all(reached for _, reached in marks)
        rows += [(words, "passed" if reached else "FAILED") for words, reached in marks]
    return Result(facts, table(rows), int(not facts.get("passed", True)))


def _marks(facts: dict[str, Any], min_accuracy: float | None, min_sqnr: float | None) -> list[tuple[str, bool]]:
    """Each pass mark in words, and whether it was reached."""
    marks = []
    if min_accuracy is not None:  # A share's last bits must not decide.
        marks.append((f"Top-1 accuracy of at least {min_accuracy:g}%", 100 * facts["accuracy"] + 1e-9 >= min_accuracy))
    if min_sqnr is not None:
        if facts.get("sqnr") is None:
            raise DataError("--min-sqnr needs an output of real numbers, and there is none. Give --min-accuracy.")
        marks.append((f"SQNR of at least {min_sqnr:g} dB", facts["sqnr"] >= min_sqnr))
    return marks


def _file_runtime(file: ModelFile, manifest: Manifest) -> Stepper:
    if list(manifest.nesting.arguments) != [port.name for port in file.inputs]:
        names = ", ".join(port.name for port in file.inputs)
        raise DataError(f"{file.path} takes ({names}), and the program {manifest.nesting}. Check --model.")
    sample = [
        x.value if isinstance(x, Fixed) else np.zeros(tuple(map(int, x.shape)), x.model_dtype) for x in manifest.inputs
    ]
    captured = capture_file(file, file_example(file, sample), {})
    runtime = captured.reference()

    def reset() -> None:
        nonlocal runtime
        runtime = captured.reference()

    return Stepper(manifest, lambda named: runtime(**named), reset)


def _float_model(model: nn.Module | ExportedProgram, manifest: Manifest) -> Stepper:
    nesting = manifest.nesting
    positional = list(takewhile(nesting.arguments.__contains__, nesting.positions))
    if isinstance(model, ExportedProgram):  # It must be called exactly as it was exported.
        positional = positional[: model.call_spec.in_spec.child(0).num_children]
    module = model.module() if isinstance(model, ExportedProgram) else model

    def call(named: dict[str, Any]) -> Any:
        try:
            return module(*[named.pop(name) for name in positional], **named)
        except Exception as error:
            raise DataError(
                f"The float model fails on the program's inputs: {first_line(error)}. Check --model."
            ) from error

    start = {name: buffer.clone() for name, buffer in module.named_buffers()} if manifest.buffers else {}

    def reset() -> None:
        for name, value in start.items():
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, value.clone())

    return Stepper(manifest, call, reset)
