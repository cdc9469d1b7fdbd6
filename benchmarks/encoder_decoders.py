"""Whisper and T5 with the default options: KL, texts, and what a compile costs.

The program is scored on samples that did not calibrate it, against transformers' greedy `generate`. KL is over the
float model's own tokens. Each compile runs in a fresh process, whose peak memory includes the vendor's compiler.
"""

import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import click
import numpy as np
import torch
import transformers

import requant
from benchmarks import harness
from benchmarks.chips import U85
from benchmarks.harness import Figure
from benchmarks.resources import memory_with_children, own_peak_mib, timed
from requant.data.files.sound import SUFFIXES, read_sound
from requant.llm.layout import DECODE, LOGITS
from requant.llm.report import Accuracy

HTP, UNSEEN = "htp-sm8650", 4
SENTENCES = """The house is small, but the garden is beautiful.
We will meet at the station at seven o'clock.
My brother works in a hospital near the river.
Could you tell me how much this book costs?
The committee approved the new budget on Tuesday.
It rained all night, and the streets are still wet.
Children should drink more water in the summer.
She has been learning to play the piano for three years.
The train to Berlin leaves in twenty minutes.
I would like a cup of coffee with milk, please.
Scientists have found a new species of fish.
Nobody knew why the lights had gone out.
The museum is closed on Mondays.
He forgot his keys in the car again.
Our company sells furniture in twelve countries.
Please close the window before you leave.
The weather will be better tomorrow morning.
They bought an old farm in the mountains.
This question is harder than I thought.
The doctor told her to stay in bed for a week.""".splitlines()


class Subject:
    """The last samples are not calibrated on."""

    def __init__(self, name, folder, samples, **options):
        self.source, self.name, self.folder, self.options = name, Path(name).name, folder, options
        self.calibration, self.unseen = samples[:-UNSEEN], samples[-UNSEEN:]
        self.hears = isinstance(samples[0], Path)
        self.asked = {"max_new_tokens": 40} | ({"language": "en"} if self.hears else {})

    @cached_property
    def answers(self):
        """For each unseen sample: the float model's tokens, its logits, and its text."""
        auto = transformers.AutoModelForSpeechSeq2Seq if self.hears else transformers.AutoModelForSeq2SeqLM
        model, reader = auto.from_pretrained(self.source), transformers.AutoProcessor.from_pretrained(self.source)
        found = []
        for sample in self.unseen:
            given = {"audio": read_sound(sample).mono, "sampling_rate": 16_000} if self.hears else {"text": sample}
            source = reader(**given, return_tensors="pt")[model.main_input_name]
            tokens = model.generate(source, **self.asked, num_beams=1, return_dict_in_generate=True).sequences
            with torch.no_grad():
                logits = model(source, decoder_input_ids=tokens[:, :-1]).logits[0]
            found.append((tokens[0], logits, reader.decode(tokens[0], skip_special_tokens=True)))
        return found

    def compile(self, target):
        """The program, and what its compile cost. A folder that is already there is used as it is."""
        folder = self.folder / f"{self.name}-{target}"
        if not (costs := folder / "costs.json").exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                job = pool.submit(_compile, self.source, self.calibration, folder, target=target, **self.options)
                costs_found = job.result()
            costs.write_text(json.dumps(costs_found))
        return requant.load(folder), json.loads(costs.read_text())


def _compile(name, samples, folder, **options):
    compile_llm = requant.compile_llm
    with memory_with_children() as held:
        seconds = timed(lambda: compile_llm(name, samples, **options).save(folder))
    return {"seconds": seconds, "peak": max(own_peak_mib(), *held)}


def common(subject, target):
    llm, costs = subject.compile(target)
    pairs, forced = list(zip(subject.unseen, subject.answers, strict=True)), 3 * subject.hears
    found = Accuracy.of(
        (tokens[forced:], logits[forced:], llm.logits(tokens[None, :-1], source=sample)[0, forced:])
        for sample, (tokens, logits, _) in pairs
    )
    same = sum(llm.generate(sample, **subject.asked) == text for sample, (_, _, text) in pairs)
    yield Figure(f"{target}: KL on {found.tokens} forced tokens", found.kl, at_most=0.01 if subject.hears else None)
    yield Figure(f"{target}: texts of {UNSEEN} that are the float model's", same, at_least=3)
    yield Figure(f"{target}: compile, CPU s", costs["seconds"], at_most=600)
    yield Figure(f"{target}: peak MiB", costs["peak"], at_most=4096)
    if cycles := llm.report.cycles_per_token:
        yield Figure(f"{target}: cycles to encode", cycles.encode)
        yield Figure(f"{target}: cycles for a token", cycles.decode)


def emulator(subject):
    text = subject.compile(HTP)[0].generate(subject.unseen[-1], **subject.asked, engine="htp")
    yield Figure("the emulator gives the float model's text", int(text == subject.answers[-1][2]), at_least=1)


def stream(subject):
    """The last step of an answer, after the simulator has run the encoder and the earlier steps."""
    llm, (*earlier, last, _) = subject.compile(U85.target)[0], subject.answers[-1][0].tolist()
    runner = llm._runner
    conversation = llm._conversation(None, runner).after(llm._sources.read(subject.unseen[-1]))
    for token in earlier:
        conversation.decode(token)
    feed = {**llm._layout.feed([last], len(earlier)), **conversation.cache, **conversation._constant}
    expected, found = (runner.views[DECODE]({k: x[None] for k, x in feed.items()}, 1, x) for x in (None, "stream"))
    names = [LOGITS, *(x.output for x in llm._layout.cache)]
    differing = sum(int(np.count_nonzero(expected[name] != found[name])) for name in names)
    yield Figure("a decoder step: integers of the command stream unlike the simulator's", differing, at_most=0)


FIGURES = {
    "cpu": partial(common, target="cpu"),
    "htp": partial(common, target=HTP),
    "u85": partial(common, target=U85.target),
    "emulator": emulator,
    "stream": stream,
}


@click.command(help=f"{__doc__}\n\nSPEECH is a folder of English clips at 16 kHz, eight or more.")
@click.argument("speech", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", "models", multiple=True, default=["openai/whisper-tiny", "google-t5/t5-small"])
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Keep programs here, and reuse them.")
@harness.choices("figure", FIGURES)
@harness.outputs
def main(speech, models, keep, figures, json_file, markdown_file):
    clips = sorted(file for file in speech.iterdir() if file.suffix.lower() in SUFFIXES)
    prompts = [f"translate English to German: {sentence}" for sentence in SENTENCES]

    def subject(name, folder):
        if transformers.AutoConfig.from_pretrained(name).model_type == "whisper":
            return Subject(name, folder, [*clips[::2], *clips[1::2]], context=64)
        return Subject(name, folder, prompts, context=48, source_length=48)

    with tempfile.TemporaryDirectory() as scratch:
        subjects = (subject(name, keep or Path(scratch)) for name in models)
        harness.publish(harness.measure_all(subjects, FIGURES, figures), json_file, markdown_file)


if __name__ == "__main__":
    main()
