"""`compile_llm`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from requant import memory
from requant.codegen.boundary import Boundary
from requant.codegen.build import Artifact, build_entries
from requant.codegen.describe import Interface, describe
from requant.data.nesting import Container, Nesting
from requant.errors import AccuracyWarning, Error
from requant.ir import Graph
from requant.ir.program import Leaf
from requant.ir.trace import Trace
from requant.llm import source
from requant.llm.encoder_decoder.compile import compile_encoder_decoder
from requant.llm.export import eager_logits
from requant.llm.layout import DECODE, LAYOUT, PREFILL, Layout
from requant.llm.model import LanguageModel
from requant.llm.quantize import quantize
from requant.llm.report import Accuracy, Report
from requant.llm.resize import decode_graph
from requant.llm.settings import Settings
from requant.llm.texts import Passage, as_chat, filled, passages, read_tokens
from requant.manifest import Manifest
from requant.options import Options
from requant.progress import bar, step
from requant.runtime.folder import RECIPE, json_bytes
from requant.runtime.runner import Runner
from requant.targets.base import Target

_HELD_OUT, _EVALUATED = 2, 16  # Passages.


def compile_llm(
    model: nn.Module | str | os.PathLike[str],
    texts: Iterable[Any],
    target: str | None = None,
    *,
    precision: str | None = None,
    overrides: Mapping[str, str] | None = None,
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    context: int | None = None,
    source_length: int | None = None,
    shards: int | None = None,
    tokenizer: Any = None,
    evaluation: Iterable[Any] | None = None,
    cache_bits: int | None = None,
    calibration_tokens: int | None = None,
    device: str | torch.device = "cpu",
    trust_remote_code: bool = False,
    system_config: str | None = None,
    memory_mode: str | None = None,
    vela_config: str | os.PathLike[str] | None = None,
    vtcm_mb: int | None = None,
    debug: str | os.PathLike[str] | None = None,
) -> LanguageModel:
    """Compile a Hugging Face decoder or encoder-decoder model, and measure it against the float model.

    Args:
        model: The model, or its Hugging Face id or folder. It is never modified.
        texts: Strings like those that the model will see. For Whisper, clips: one axis of floats at the model's sample
            rate, or paths of sound files.
        target: The chip or runtime, such as "htp-sm8650". `requant targets` lists them.
        precision: "a16w8" by default, or "a16w4". On cpu, "a8w8" by default, or "a8w4".
        overrides: Globs of modules, such as "*.down_proj", to precisions or "float". The last match wins.
        recipe: A language model's recipe.json, or its folder, to replay. An argument that is passed wins over it.
        context: The most tokens that a prompt and its answer have together. The default is 256.
            With an encoder, it is the most tokens of an answer, with those that start it.
        source_length: The most tokens that an encoder of text reads. The default is `context`.
        shards: Cut each entry into this many graphs.
        tokenizer: A tokenizer or Whisper's processor, or its id or folder, for a model that was not loaded by name.
        evaluation: Text on which accuracy is measured, up to 16 contexts. By default some of `texts` is held out.
        cache_bits: On an NPU, 8 or 16. By default 8, unless that measures much worse, and 16 with an encoder.
            On cpu the cache is float.
        calibration_tokens: How much of `texts` is used. The default is 2,048 tokens, or 8,192 for 4-bit weights.
            With an encoder, it counts the float model's answers, and is a quarter of that.
        device: Where to calibrate and round, such as "cuda". One block at a time is there.
        trust_remote_code: Run the code in the model's repository.
        system_config: Ethos-U. Vela's system configuration.
        memory_mode: Ethos-U. Vela's memory mode.
        vela_config: Ethos-U. The path of a Vela `.ini` file that defines those two.
        vtcm_mb: HTP. The MB of VTCM to compile for. The default is the chip's own, or a generation's smallest.
        debug: A folder that receives the graph after every pass.

    Raises:
        requant.Error: For every refusal, with its cause and a way out.

    Warns:
        requant.AccuracyWarning: If the program is far from the float model.
    """
    Settings.checked(arguments := dict(locals()))  # Before the model is fetched.
    opened = source.open_decoder(model, trust_remote_code)
    settings = Settings.checked(arguments, has_encoder=(has_encoder := opened.config.is_encoder_decoder))
    for key in "max_position_embeddings", "max_target_positions":
        source.check_positions(opened, "context", settings.context, key)
    compile_kind = compile_encoder_decoder if has_encoder else _compile_decoder
    llm = compile_kind(opened, texts, evaluation, tokenizer, settings, Trace(None if debug is None else Path(debug)))
    if llm.report.warning:
        warnings.warn(llm.report.warning, AccuracyWarning, stacklevel=2)
    return llm


def _compile_decoder(
    decoder: Any, texts: Any, evaluation: Any, tokenizer: Any, settings: Settings, trace: Trace
) -> LanguageModel:
    if settings.source_length is not None:
        raise Error(f"source_length is for an encoder, and {source.name_of(decoder)} has none. Leave it out.")
    context = settings.context
    tokenizer = source.open_tokenizer(tokenizer, decoder, settings.trusts)
    vocabulary = len(decoder.get_input_embeddings().weight)

    def read(given: Iterable[str], most: int, role: str) -> list[Passage]:
        return [x for x in passages(read_tokens(given, tokenizer, most, vocabulary, role), tokenizer, context) if x[1:]]

    calibration = read(texts, settings.calibration_tokens + _HELD_OUT * context * (evaluation is None), "calibration")
    if evaluation is not None:
        scored, measured_on = read(evaluation, _EVALUATED * context, "evaluation"), "evaluation"
    elif held := min(max(len(calibration) // 4, len(calibration) - settings.calibration_tokens // context), _HELD_OUT):
        calibration, scored, measured_on = calibration[:-held], calibration[-held:], "held-out"
    else:
        scored, measured_on = calibration, "calibration"

    chat = as_chat(calibration[0], tokenizer, context)
    quantized = quantize(decoder, filled(calibration + chat, context), settings, trace)
    settings = replace(settings, cache_bits=quantized.cache_bits)
    memory.release()
    files = source.tokenizer_files(tokenizer)
    ends = source.stop_tokens(decoder, tokenizer)
    layout = quantized.layout.model_copy(update={"stop_tokens": ends, "tokenizer": tuple(files)})
    with step("Building"):
        artifact = _build(quantized.graph, layout, settings.target, settings.options, calibration[0], trace)
    saved = settings.recipe(quantized.kept, quantized.architecture)
    files |= {LAYOUT: json_bytes(layout.model_dump()), RECIPE: json_bytes(saved)}
    llm = LanguageModel(Runner(_manifest_of(artifact), files | artifact.files), layout)

    accuracy = Accuracy.of(
        (torch.tensor(passage), torch.from_numpy(eager_logits(decoder, passage)), llm.logits([passage])[0])
        for passage in bar(scored, "Measuring accuracy")
    )
    notes = list(quantized.notes)
    if measured_on == "calibration":
        notes.append(f"No text could be held out, so other text will do worse. Give {4 * context:,} tokens or more.")
    if measured_on == "held-out" and accuracy.tokens < context:
        notes.append(f"Only {accuracy.tokens} tokens were held out, so the figures are rough. Give more text.")
    if tokenizer.chat_template and not chat:
        notes.append("The chat template refuses a lone user's message, so no chat was calibrated. Put some in texts.")
    facts = {"measured_on": measured_on, "calibration_tokens": sum(map(len, calibration))}
    facts |= {"rewrites": quantized.rewrites, "layers_at_8_bits": quantized.kept}
    llm.report = Report.gathered(decoder, settings, layout, artifact, accuracy, notes, **facts)
    return llm


def _build(prefill: Graph, layout: Layout, target: Target, options: Options, text: Passage, trace: Trace) -> Artifact:
    """The files of both entries. The target's own check reads the start of `text`."""
    entries = {PREFILL: prefill, DECODE: trace.run(decode_graph, prefill, layout)}
    counts = {PREFILL: layout.chunk, DECODE: 1}
    feeds = {entry: layout.first_feed(np.resize(text, count).tolist()) for entry, count in counts.items()}
    cache = [name for x in layout.cache for name in (x.input, x.output) if prefill.inputs[x.input].type.encoding]
    # With more effort a target would try other schedules, and each try compiles all the weights again.
    options = options.model_copy(update={"effort": "fast"})
    boundary = Boundary(integers=frozenset(cache))
    return build_entries({entry: (x, boundary) for entry, x in entries.items()}, target, options, trace, feeds)


def _manifest_of(artifact: Artifact) -> Manifest:
    """Both entries have the same inputs and outputs, but for their sizes."""
    read = {name for built in artifact.built for name in built.inputs if name not in built.unread}
    inputs = [Leaf(name, node.dtype.value) for name, node in artifact.quantized.inputs.items() if name in read]
    outputs = [Leaf(name, node.dtype.value) for name, node in artifact.quantized.outputs.items()]
    nesting = Nesting(
        arguments={str(x.name): index for index, x in enumerate(inputs)},
        positions=tuple(str(x.name) for x in inputs),
        result=Container(kind="dict", items=tuple(range(len(outputs))), keys=tuple(artifact.quantized.outputs)),
    )
    return describe(artifact, dict.fromkeys((PREFILL, DECODE), Interface(inputs, outputs, nesting)))
