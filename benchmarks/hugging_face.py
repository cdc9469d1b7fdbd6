"""Pretrained Hugging Face models for text, pictures and speech, loaded as they are, at a16w8: whole, and at 20 dB."""

import shutil
import subprocess
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from benchmarks import harness, measures, oracles
from benchmarks.harness import Figure
from benchmarks.subjects import Subject

SAMPLES, SCORED = 12, 4
TOKENS, RATE = 32, 16_000


def sentences(data):
    lines = (data / "sst2" / "calibration.tsv").read_text("utf-8").splitlines()
    return [line.rsplit("\t", 1)[0] for line in lines[:SAMPLES]]


def text(repo, data, **more):
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(repo)
    tokenize.pad_token = tokenize.pad_token or tokenize.eos_token
    settings = {"padding": "max_length", "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
    return [{**tokenize(sentence, **settings), **more} for sentence in sentences(data)]


def text_to_text(repo, data):
    return [{**sample, "decoder_input_ids": sample["input_ids"][:, :8]} for sample in text(repo, data, use_cache=False)]


def pictures(repo, data):
    paths = sorted((data / "imagenet" / "calibration").glob("*.jpg"))[:SAMPLES]
    pixels = (torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)[None] / 255 for path in paths)
    return [{"pixel_values": (x.contiguous() - 0.45) / 0.225} for x in pixels]


def larger_pictures(repo, data):
    return [
        {"pixel_values": functional.interpolate(x["pixel_values"], 320, mode="bilinear")} for x in pictures(repo, data)
    ]


def speech(repo, data):
    """The sentences, spoken by espeak-ng."""
    from transformers import AutoFeatureExtractor

    if not shutil.which("espeak-ng"):
        raise click.UsageError("The speech models need espeak-ng.")
    extract, samples = AutoFeatureExtractor.from_pretrained(repo), []
    for sentence in sentences(data):
        wave = subprocess.run(["espeak-ng", "--stdout", "--stdin"], input=sentence.encode(), capture_output=True).stdout
        sound = torch.frombuffer(bytearray(wave[44:]), dtype=torch.int16)[None, None] / 2**15
        sound = functional.interpolate(sound, scale_factor=RATE / 22_050, mode="linear")[0, 0]
        sound = functional.pad(sound, (0, RATE - len(sound))) + 1e-3 * torch.randn(RATE)
        samples.append(dict(extract(sound.numpy(), sampling_rate=RATE, return_tensors="pt")))
    return samples


def speech_to_text(repo, data):
    prompt = torch.tensor([[50258, 50259, 50359, 50363]])
    return [{**sample, "decoder_input_ids": prompt, "use_cache": False} for sample in speech(repo, data)]


MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", text),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "AutoModel", text),
    "roberta": ("FacebookAI/roberta-base", "AutoModel", text),
    "bert_ner": ("dslim/bert-base-NER", "AutoModelForTokenClassification", text),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModel", lambda *source: text(*source, use_cache=False)),
    "t5": ("google-t5/t5-small", "AutoModel", text_to_text),
    "dinov2": ("facebook/dinov2-small", "AutoModel", pictures),
    "detr": ("facebook/detr-resnet-50", "AutoModelForObjectDetection", larger_pictures),  # It needs timm.
    "wav2vec2": ("facebook/wav2vec2-base-960h", "AutoModelForCTC", speech),
    "whisper": ("openai/whisper-tiny", "AutoModel", speech_to_text),
}


def subject_of(name, data):
    import transformers

    torch.manual_seed(0)
    repo, kind, read = MODELS[name]
    samples = read(repo, data)
    return Subject(name, getattr(transformers, kind).from_pretrained(repo).eval(), samples[SCORED:], samples[:SCORED])


@click.command(help=f"{__doc__}\n\nWORKLOADS is a folder with data/sst2 and data/imagenet.")
@click.argument("workloads", type=click.Path(exists=True, file_okay=False, path_type=Path))
@harness.choices("model", MODELS)
@harness.choices("target", ["ethos-u85-256", "htp-sm8650"])
@click.option("--effort", default="normal", show_default=True)
@harness.outputs
def main(workloads, models, targets, effort, json_file, markdown_file):
    def measure_on(target):
        def measure(subject):
            program = subject.program(target=target, precision="a16w8", effort=effort)
            graphs = oracles.read_manifest(program.folder)["graphs"]
            yield Figure(f"parts, {target}", len(graphs), at_most=1)
            yield Figure(f"SQNR of the worst output, {target}, dB", measures.worst_sqnr(program), at_least=20)

        return measure

    subjects = (subject_of(name, workloads / "data") for name in models)
    rows = harness.measure_all(subjects, {target: measure_on(target) for target in targets}, targets)
    harness.publish(rows, json_file, markdown_file)


if __name__ == "__main__":
    main()
