"""A Hugging Face decoder at context 256: accuracy, speed, and what its compile costs.

Accuracy is over passages of 128 tokens, through `llm.logits` on the saved folder. HTP results are the emulator's, and
cycles are Vela's estimates. Each precision is compiled in a fresh process, whose peak memory is reported
together with that of the vendor's compiler.
"""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import requant
from benchmarks import harness, oracles
from benchmarks.chips import U85
from benchmarks.harness import Figure
from benchmarks.resources import memory_with_children, own_peak_mib, timed
from requant.ir.trace import Trace
from requant.llm import source
from requant.llm.compile import _build, _manifest_of
from requant.llm.export import export
from requant.llm.layout import DECODE
from requant.llm.model import LanguageModel
from requant.llm.quantize import simplified
from requant.llm.report import Accuracy
from requant.llm.rows import as_rows
from requant.options import Options
from requant.precision import FLOAT
from requant.quantize.materialize import materialize
from requant.quantize.plan import make_plan
from requant.quantize.ranges import RangePolicy
from requant.runtime.runner import Runner
from requant.targets.registry import find_target

CONTEXT, CHUNK, PASSAGE, HTP = 256, 64, 128, "htp-sm8650"


class Decoder:
    def __init__(self, name, calibration, evaluation, passages, folder):
        self.source, self.name, self.calibration, self.folder = name, Path(name).name, calibration, folder
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = source.open_tokenizer(None, self.model, False)(evaluation.read_text("utf-8"), verbose=False)
        self.passages = torch.tensor(tokens["input_ids"]).split(PASSAGE)[:passages]

    def compile(self, target, precision, shards=1):
        """The saved program's folder, and what the compile cost. A folder that is already there is used as it is."""
        folder = self.folder / f"{self.name}-{target}-{precision}-{shards}"
        if not (costs := folder / "costs.json").exists():
            settings = {"target": target, "precision": precision, "shards": shards}
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                measured = pool.submit(_compile, self.source, self.calibration, folder, settings).result()
            costs.write_text(json.dumps(measured))
        return folder, json.loads(costs.read_text())


def _compile(name, calibration, folder, settings):
    decoder = source.open_decoder(name, False)
    lines = calibration.read_text("utf-8").splitlines(keepends=True)
    with memory_with_children() as held:
        seconds = timed(lambda: requant.compile_llm(decoder, lines, context=CONTEXT, **settings).save(folder))
    peak = max(own_peak_mib(), *held)
    return {"seconds": seconds, "peak": peak, "exports": sum(export_seconds(decoder, n) for n in (CHUNK, 1))}


class Cached(torch.nn.Module):
    """The usual way to export a decoder, with nothing of requant's."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, positions, mask, past):
        cache = DynamicCache(past)
        logits = self.model(tokens, position_ids=positions, attention_mask=mask, past_key_values=cache).logits
        return logits, [x[:, :, -tokens.shape[1] :] for layer in cache.layers for x in (layer.keys, layer.values)]


def export_seconds(model, count):
    tokens = torch.arange(CONTEXT)[None]
    with torch.no_grad():
        past = [(x.keys, x.values) for x in model(tokens[:, :-count], use_cache=True).past_key_values.layers]
    example = tokens[:, :count].clone(), tokens[:, -count:].clone(), torch.zeros(1, 1, count, CONTEXT), past
    return timed(lambda: torch.export.export(Cached(model), example))


def common(subject, target, precision, kl, perplexity=None, agreement=None, exports=None):
    folder, costs = subject.compile(target, precision)
    llm, label = requant.load(folder), f"{target} {precision}"
    with torch.no_grad():
        found = Accuracy.of((x, subject.model(x[None]).logits[0], llm.logits(x[None])[0]) for x in subject.passages)
    yield Figure(f"{label}: KL on {len(subject.passages)} passages", found.kl, at_most=kl)
    yield Figure.against(f"{label}: perplexity", found.perplexity, found.float_perplexity, "float", perplexity)
    yield Figure(f"{label}: top token agreement", found.top_token_agreement, at_least=agreement)
    yield Figure.against(f"{label}: compile, CPU s", costs["seconds"], costs["exports"], "two exports", exports)
    weights = sum(weight.nbytes for weight in subject.model.parameters()) / 2**20
    yield Figure(f"{label}: peak MiB", costs["peak"], at_most=5 * weights + 1e9 / 2**20)


def float_onnx(subject):
    """The same two graphs with float weights, and none of the rewrites."""
    graph, layout = export(source.open_decoder(subject.model, False), CONTEXT, CHUNK)
    cpu = find_target("cpu")
    graph = cpu.legalize(as_rows(simplified(graph, layout, Trace())))
    graph = materialize(make_plan(graph, dict.fromkeys(graph.nodes, FLOAT), {}, cpu.scheme, RangePolicy()))
    artifact = _build(graph, layout, cpu, Options(target="cpu"), [0], Trace())
    return LanguageModel(Runner(_manifest_of(artifact), artifact.files), layout)


def cpu(subject, precision, kl, speed, exports=None):
    yield from common(subject, "cpu", precision, kl, exports=exports)
    models = requant.load(subject.compile("cpu", precision)[0]), float_onnx(subject)
    conversations, seconds = [model._conversation(None) for model in models], [[], []]
    for token in subject.passages[0][:48].tolist():
        for conversation, times in zip(conversations, seconds, strict=True):
            start = time.process_time()
            conversation.decode(token)
            times.append(time.process_time() - start)
    own, usual = (1 / float(np.median(times)) for times in seconds)
    yield Figure(f"cpu {precision}: tokens a second", own, speed * usual, baseline=usual, baseline_name="float ONNX")


def emulator(subject):
    llm, tokens = requant.load(subject.compile(HTP, "a16w8")[0]), subject.passages[0][None, :36]
    expected, found = llm.logits(tokens), llm.logits(tokens, prefill=32, engine="htp")
    for name, rows in ("one prefill", slice(32)), ("four decode steps", slice(32, None)):
        ratio = expected[0, rows].square().sum() / (found - expected)[0, rows].square().sum()
        yield Figure(f"emulator against llm.logits, {name}, dB", 10 * float(ratio.log10()), at_least=25)


def shards(subject):
    whole, cut = (requant.load(subject.compile(HTP, "a16w8", count)[0]) for count in (1, 3))
    tokens = subject.passages[0][None]
    yield Figure("3 shards: logits that differ", int((whole.logits(tokens) != cut.logits(tokens)).sum()), at_most=0)
    sizes = [size for name, size in cut.report.files.items() if name.endswith(".data")]
    yield Figure("3 shards: the largest share of the weights", max(sizes) / sum(sizes), at_most=0.45)


def u85(subject):
    yield from common(subject, U85.target, "a16w8", 0.015, exports=12)
    cycles = requant.load(subject.compile(U85.target, "a16w8")[0]).report.cycles_per_token
    yield Figure.against("cycles for a decoded token", cycles.decode, cycles.floor, "reading the weights", None)
    yield Figure("cycles for a prefilled token", cycles.prefill)


def reference(subject):
    folder, _ = subject.compile(U85.target, "a16w8")
    llm, tokens = requant.load(folder), subject.passages[0].tolist()
    conversation = llm._conversation(None)
    conversation.read(tokens[:16])
    feed = llm._layout.feed(tokens[16:17], 16) | conversation.cache
    found = llm._runner.views[DECODE]({name: x[None] for name, x in feed.items()})
    expected = oracles.Reference(folder, "decode.tosa").run(feed)
    differing = sum(int(np.count_nonzero(x.ravel() != found[name].ravel())) for name, x in expected.items())
    yield Figure("a decode step: integers unlike the reference model's", differing, at_most=0)


FIGURES = {
    "cpu-a8w8": partial(cpu, precision="a8w8", kl=0.006, speed=1.7, exports=12),
    "htp-a16w8": partial(common, target=HTP, precision="a16w8", kl=0.01, perplexity=1.015, agreement=0.93, exports=12),
    "emulator": emulator,
    "shards": shards,
    "u85": u85,
    "reference": reference,
    "htp-a16w4": partial(common, target=HTP, precision="a16w4", kl=0.09, perplexity=1.07, exports=25),
    "cpu-a8w4": partial(cpu, precision="a8w4", kl=0.1, speed=2.1, exports=25),
}
TEXT = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=f"{__doc__}\n\nThe bounds are for the default model on WikiText-2.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--calibration", type=TEXT, required=True)
@click.option("--evaluation", type=TEXT, required=True)
@click.option("--passages", type=click.IntRange(1), default=16, show_default=True)
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Keep programs here, and reuse them.")
@harness.choices("figure", FIGURES)
@harness.outputs
def main(model, calibration, evaluation, passages, keep, figures, json_file, markdown_file):
    with tempfile.TemporaryDirectory() as scratch:
        subject = Decoder(model, calibration, evaluation, passages, keep or Path(scratch))
        harness.publish(harness.measure_all([subject], FIGURES, figures), json_file, markdown_file)


if __name__ == "__main__":
    main()
