"""Programs with several entries: what a second shape costs, methods that share a buffer, and a decoder's key bias.

Every figure is from a saved and loaded folder, on samples that did not calibrate it. HTP results are onnxruntime's on
the Q/DQ graph, and its sizes are those of the context binary.
"""

import tempfile
from functools import partial
from pathlib import Path

import click
import torch
from torch import nn
from torch.nn import functional

import requant
from benchmarks import harness
from benchmarks.chips import U55
from benchmarks.harness import Figure
from benchmarks.subjects import from_workloads, sqnr

HTP, MINILM, LENGTHS, SENTENCES = "htp-sm8650", "sentence-transformers/all-MiniLM-L6-v2", (32, 128), 16


def reloaded(compiled):
    with tempfile.TemporaryDirectory() as scratch:
        compiled.save(folder := Path(scratch, "program"))
        return requant.load(folder)


def decibels(expected, found):
    return sqnr(*(torch.cat([x.flatten() for x in side]).numpy() for side in (expected, found)))


class SentenceEmbedder(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        tokens, kept = self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask[..., None].float()
        return functional.normalize((tokens * kept).sum(1) / kept.sum(1).clamp(min=1e-9))


def minilm(workloads):
    from transformers import AutoModel, AutoTokenizer

    model, tokenize = SentenceEmbedder(AutoModel.from_pretrained(MINILM)).eval(), AutoTokenizer.from_pretrained(MINILM)
    lines = [x.rsplit("\t", 1)[0] for x in (workloads / "data/sst2/calibration.tsv").read_text("utf-8").splitlines()]
    half = len(lines) // 2

    def samples(lines, length):
        """A longer text joins more sentences."""
        texts = (" ".join(lines[index : index + length // 32]) for index in range(0, 2 * SENTENCES, 2))
        settings = {"padding": "max_length", "truncation": True, "max_length": length, "return_tensors": "pt"}
        return [(x.input_ids, x.attention_mask) for x in (tokenize(text, **settings) for text in texts)]

    short, long = (samples(lines[:half], length) for length in LENGTHS)
    alone = requant.compile(model, long, HTP, precision="a16w8", effort="fast").report.flash_bytes
    both = requant.compile(model, short + long, HTP, precision="a16w8", entries={"short": short[0], "long": long[0]})
    size, loaded = both.report.flash_bytes, reloaded(both)
    yield Figure("context binary, MB", size / 1e6, at_most=25)
    yield Figure.against("context binary, bytes", size, alone, "128 tokens alone", 1.15)
    for length in LENGTHS:
        cosines = [functional.cosine_similarity(model(*x), loaded(*x)) for x in samples(lines[half:], length)]
        yield Figure(f"1 - mean cosine to float, {length} tokens", 1 - float(torch.cat(cosines).mean()), at_most=0.0005)
    sample = samples(lines[half:], LENGTHS[0])[0]
    cosine = float(functional.cosine_similarity(model(*sample), loaded.run(*sample, engine="htp")))
    yield Figure("1 - cosine to float, one sentence on the emulator", 1 - cosine)


def second_shape(workloads):
    """At a8w8 and the default effort. The second shape is a crop. Probabilities need all samples for a steady SQNR."""
    (subject,) = from_workloads(workloads, ["resnet8"], None, None)
    model, (large, unseen) = subject.model, ([x for (x,) in each] for each in (subject.calibration, subject.evaluation))
    small = [x[..., 4:-4, 4:-4].contiguous() for x in large]
    expected = model(unseen := torch.cat(unseen))
    weights = sum(x.numel() for x in model.parameters() if x.ndim > 1)
    for target in U55.target, HTP, "cpu":
        alone = requant.compile(model, large, target, precision="a8w8")
        both = requant.compile(model, large + small, target, precision="a8w8", entries={"a": large[0], "b": small[0]})
        before, after = (decibels([expected], [reloaded(x)(unseen)]) for x in (alone, both))
        yield Figure(f"{target}: SQNR, dB", after, at_least=before - 0.5, baseline=before, baseline_name="one shape")
        if target != U55.target:
            yield Figure.against(f"{target}: bytes of weights", _weight_bytes(both), weights, "the model's count", 1.05)
            sizes = both.report.flash_bytes, alone.report.flash_bytes
            yield Figure.against(f"{target}: bytes in all", *sizes, "one shape", None)


def _weight_bytes(compiled):
    """Of the kernels and matrices in all Q/DQ files. One place in the external data counts once."""
    import onnx

    places = {}
    for graph in compiled.runner.manifest.graphs:
        for x in onnx.load_from_string(compiled.runner.files[graph.file]).graph.initializer:
            if len(x.dims) > 1:
                places[str(x.external_data or (graph.file, x.name))] = torch.Size(x.dims).numel()
    return sum(places.values())


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
        self.register_buffer("template", torch.zeros(1, 16, 1, 1))

    def remember(self, patch):
        self.template.copy_(self.features(patch).mean((2, 3), keepdim=True))

    def find(self, frame):
        return (self.features(frame) * self.template).sum(1)


def methods(_):
    def track():
        colour = torch.randn(1, 3, 1, 1)
        frames = (requant.Call("find", torch.randn(1, 3, 16, 16) + colour) for _ in range(3))
        return [requant.Call("remember", torch.randn(1, 3, 8, 8) + colour), *frames]

    def scores(method_of):
        return [x for call in unseen if (x := method_of(call.method)(*call.args)) is not None]

    torch.manual_seed(0)
    model, calls = Tracker().eval(), [x for _ in range(24) for x in (*track(), requant.RESET)]
    unseen = [x for _ in range(8) for x in track()]
    for target in U55.target, HTP, "cpu":
        loaded = reloaded(requant.compile(model, calls, target, entries={"remember": calls[0], "find": calls[1]}))
        found = decibels(scores(partial(getattr, model)), scores(loaded.entries.get))
        model.template.zero_()
        yield Figure(f"{target}: SQNR, dB", found, at_least=20)


def key_bias(_):
    """A random Qwen2 of two layers, whose key biases are 50 times the keys' spread."""
    from tests.support import decoders

    model = decoders.with_key_bias(decoders.decoder("qwen2"), 50)
    for target in HTP, "ethos-u85-256":
        compiled = partial(decoders.compiled, target, model, evaluation=decoders.texts(8, seed=5))
        chosen, wide = compiled().report.kl, compiled(cache_bits=16).report.kl
        yield Figure.against(f"{target}: KL", chosen, wide, "cache_bits=16", 2)


MODELS = {"minilm": minilm, "resnet8": second_shape, "tracker": methods, "qwen2": key_bias}


@click.command(help=f"{__doc__}\n\nWORKLOADS is a folder with workloads.py and data/sst2.")
@click.argument("workloads", type=click.Path(exists=True, file_okay=False, path_type=Path))
@harness.choices("model", MODELS)
@harness.outputs
def main(workloads, models, json_file, markdown_file):
    rows = ((name, x) for name in models for x in harness.attempt(name, partial(MODELS[name], workloads)))
    with torch.no_grad():
        harness.publish(rows, json_file, markdown_file)


if __name__ == "__main__":
    main()
