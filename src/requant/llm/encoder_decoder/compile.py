"""An encoder-decoder model through the compiler's own stages, calibrated on the float model's own answers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from requant import memory
from requant.codegen.build import build
from requant.codegen.describe import Interface, describe
from requant.data.dataset import Dataset, Sample
from requant.errors import DataError, Error, UnsupportedError
from requant.ir import Graph
from requant.ir.entries import tie_constants
from requant.ir.evaluate import Feed
from requant.ir.graph import tagged
from requant.ir.trace import Trace
from requant.llm import source as opening
from requant.llm.encoder_decoder.export import check, conversation_with, eager_logits, export
from requant.llm.encoder_decoder.generation import GENERATION, Generation, ignored, settings_of
from requant.llm.encoder_decoder.model import EncoderDecoder
from requant.llm.encoder_decoder.sources import EXTRACTOR, Clips, Source, Texts
from requant.llm.layout import DECODE, ENCODE, LAYOUT, SOURCE, SOURCE_KEEP, Layout
from requant.llm.quantize import LIMITS, plan_notes, refuse_operators
from requant.llm.report import Accuracy, Report
from requant.llm.settings import Settings
from requant.llm.widths import layer_names, named_layers, pin_cache, precisions_for
from requant.numerics.encoding import Array
from requant.ops import Linear
from requant.pipeline import simplified
from requant.progress import bar, step
from requant.quantize.executors import BySample
from requant.quantize.plan import Plan, make_plan
from requant.quantize.ranges import RangePolicy
from requant.quantize.statistics import Statistics, calibrate
from requant.recover.rounding import fit, with_rounded
from requant.reset import RESET
from requant.runtime.folder import RECIPE, json_bytes
from requant.runtime.runner import Runner
from requant.search.recipe import architecture

_HELD_OUT, _EVALUATED, _FEW = 2, 16, 4  # Sources.
_LEAST_TOKENS = 16  # What a source counts for, however short its answer is: its encoder has to run.


@dataclass(frozen=True)
class _Answer:
    source: Source
    tokens: list[int]  # From the start token to the last that the float model chose.
    cache: dict[str, Array]


def compile_encoder_decoder(
    model: Any, sources: object, evaluation: object, preprocessor: Any, settings: Settings, trace: Trace
) -> EncoderDecoder:
    """`preprocessor` is the tokenizer as the user gave it."""
    target, context = settings.target, settings.context
    tokenizer = opening.open_tokenizer(getattr(preprocessor, "tokenizer", preprocessor), model, settings.trusts)
    reader, rules = _reader(model, tokenizer, preprocessor, settings), settings_of(model)
    generation = Generation.model_validate(rules)
    if len(start := generation.start()) >= context:
        raise Error(f"context={context} leaves no room after the {len(start)} tokens that start an answer. Raise it.")
    given = _some(reader.samples(sources, "calibration"), "calibration")
    unseen = None if evaluation is None else _some(reader.samples(evaluation, "evaluation"), "evaluation")

    with step("Exporting"):
        captured, layout = export(model, first := next(given), context)
        settings.check(captured.graph)
        graph, *_ = simplified(captured.graph, None, target, settings.options, trace)
        graph = tie_constants(trace.run(target.legalize, graph))
        refuse_operators(model, graph, settings)
        check(graph, layout, model, first)
    files = opening.tokenizer_files(tokenizer)
    layout = layout.model_copy(update={"stop_tokens": opening.stop_tokens(model, tokenizer), "tokenizer": tuple(files)})
    answers = partial(_answers, graph, layout, generation)
    rest = answers(chain([first], given))
    calibration = list(_up_to(bar(rest, "Running the float model"), settings.calibration_tokens))
    if unseen is not None:
        scored, measured_on = list(answers(islice(unseen, _EVALUATED))), "evaluation"
    else:
        everything = [*calibration, *islice(answers(given), _HELD_OUT)]
        held = min(max(len(everything) // 4, len(everything) - len(calibration)), _HELD_OUT)
        calibration, scored = everything[: len(everything) - held], everything[-held:][:_HELD_OUT]
        measured_on = "held-out" if held else "calibration"

    samples = Dataset(partial(_samples, graph, layout, calibration), stateful=True, entries=2)
    plan, kept, integers = _planned(graph, layout, samples, settings, trace)
    memory.release()
    with step("Building"):
        # With more effort a target would try other schedules, and each try compiles all the weights again.
        options = settings.options.model_copy(update={"effort": "fast", "quantized_io": integers, "overrides": {}})
        feeds = {graph.entry_called_with(x): graph.untag(x) for x in islice(samples.feeds(), 2)}
        artifact = build(plan, target, options, trace, feeds)
    interfaces = {entry: replace(Interface.of(x), example=None) for entry, x in captured.feeders.items()}
    files |= {EXTRACTOR: reader.settings} if isinstance(reader, Clips) else {}
    recipe = settings.recipe(kept, architecture(captured.graph))
    files |= {LAYOUT: json_bytes(layout.model_dump()), GENERATION: json_bytes(rules), RECIPE: json_bytes(recipe)}
    compiled = EncoderDecoder(Runner(describe(artifact, interfaces), files | artifact.files), layout)

    def compared(answer: _Answer) -> tuple[Tensor, Tensor, Tensor]:
        source, read, chosen = answer.source, answer.tokens[:-1], slice(len(start) - 1, None)
        expected, found = torch.from_numpy(eager_logits(model, source, read)), compiled.forced(source, read)
        return torch.tensor(answer.tokens[chosen]), expected[chosen], found[chosen]

    accuracy = Accuracy.of(map(compared, bar(scored, "Measuring accuracy")))
    notes = list(plan_notes(plan, settings))
    if measured_on == "calibration":
        notes.append(f"No sample could be held out, so others will do worse. Give {2 * _FEW} or more.")
    if measured_on == "held-out" and accuracy.tokens < context:
        notes.append(f"Only {accuracy.tokens} tokens were held out, so the figures are rough. Pass evaluation=.")
    if unused := ignored(rules):
        notes.append(f"Generation leaves out the model's {', '.join(unused)}, so transformers' text may differ.")
    facts = {"measured_on": measured_on, "calibration_tokens": sum(len(x.tokens) - 1 for x in calibration)}
    facts |= {"source_shape": first[SOURCE].shape, "rewrites": (), "layers_at_8_bits": kept}
    compiled.report = Report.gathered(model, settings, layout, artifact, accuracy, notes, **facts)
    return compiled


def _reader(model: Any, tokenizer: Any, preprocessor: Any, settings: Settings) -> Texts | Clips:
    name, length = type(model).__name__, settings.source_length
    if model.config.model_type == "whisper":
        if length is not None:
            raise Error("source_length is for text. Whisper was trained on clips of one length: leave it out.")
        return Clips.of(model, preprocessor)
    if model.main_input_name != "input_ids":
        raise UnsupportedError(
            f"{name} reads {model.main_input_name}, and an encoder must read text, or be Whisper's. "
            "Compile its parts with requant.compile and entries=."
        )
    opening.check_positions(model, "source_length", length := length or settings.context, "max_position_embeddings")
    return Texts(tokenizer, length, len(model.get_input_embeddings().weight))


def _some(sources: Iterator[Source], role: str) -> Iterator[Source]:
    if (first := next(sources, None)) is None:
        raise DataError(f"The {role} data is empty. Give a few dozen samples like those that the model will see.")
    return chain([first], sources)


def _answers(graph: Graph, layout: Layout, generation: Generation, sources: Iterable[Source]) -> Iterator[_Answer]:
    start = generation.start()
    for source in sources:
        conversation, most = conversation_with(graph, layout, source), layout.context - len(start)
        *_, last = generation.answer(conversation, start, most, layout.stop_tokens, lambda x: int(x.argmax()))
        yield _Answer(source, [*conversation.tokens, last], conversation.cache)


def _up_to(answers: Iterable[_Answer], tokens: int) -> Iterator[_Answer]:
    """A few at least, since one long answer has only one source."""
    for index, answer in enumerate(answers, 1):
        yield answer
        if (tokens := tokens - max(len(answer.tokens) - 1, _LEAST_TOKENS)) <= 0 and index >= _FEW:
            return


def _samples(graph: Graph, layout: Layout, answers: Sequence[_Answer]) -> Iterator[Sample]:
    """The calls that made the answers. Each step gets the last cache, of which its mask hides the later slots."""

    def tensors(arrays: Source, entry: str) -> Feed:
        return graph.tag({name: torch.from_numpy(x) for name, x in arrays.items()}, entry)

    for answer in answers:
        yield tensors(answer.source, ENCODE)
        keep = {name: x for name, x in answer.source.items() if name == SOURCE_KEEP}
        for position, token in enumerate(answer.tokens[:-1]):
            yield tensors(layout.feed([token], position) | answer.cache | keep, DECODE)
        yield RESET


def _planned(
    graph: Graph, layout: Layout, samples: Dataset, settings: Settings, trace: Trace
) -> tuple[Plan, tuple[str, ...], tuple[str, ...]]:
    """With rounded weights. Also the layers that keep 8 bits beside 4, and the tensors that cross as integers."""
    bits, scheme = settings.cache_bits, settings.target.decoder_scheme(settings.cache_bits)
    kept: set[str] = set()
    if settings.precision.weights == 4 and settings.layers_at_8_bits is not None:
        kept = named_layers(graph, settings.layers_at_8_bits)
    elif settings.precision.weights == 4:
        kept = {[node for node in graph.views[DECODE].operations if isinstance(node.op, Linear)][-1].name}
    statistics: dict[str, Statistics] = {}

    def plan(graph: Graph) -> Plan:
        return make_plan(graph, precisions_for(graph, settings, kept), statistics, scheme, RangePolicy())

    pairs = [(tagged(x.input, DECODE), tagged(x.output, DECODE)) for x in layout.cache]
    pairs += [(state.input, state.output) for state in graph.state]
    if (draft := plan(graph)).uncalibrated:
        narrow = any(x.activations == 8 for x in draft.precisions.values())
        thinned = {node.name for node in graph.nodes} - {graph.outputs[new].name for _, new in pairs}
        statistics = calibrate(BySample(graph, samples, settings.device), thinned=() if narrow else thinned)
    if bits is not None:
        graph, statistics = pin_cache(graph, pairs, statistics, scheme, bits)
        trace("pin_cache", graph)
    exact = plan(graph)
    fitted = fit(exact, BySample(graph, samples, settings.device), limits=replace(LIMITS, moment_bytes=1 << 30))
    names = tuple(name for node, name in layer_names(graph).items() if node in kept)
    integers = tuple(graph.untagged(name) for pair in pairs for name in pair) if bits else ()
    return plan(trace.run(with_rounded, exact, fitted)), names, integers
