"""PyTorch models exported to ONNX, beside the models themselves; and a published ONNX file on the HTP's emulator."""

import tempfile
from pathlib import Path

import click
import torch

import requant
from benchmarks import harness, hugging_face, measures, subjects
from benchmarks.chips import U85
from benchmarks.harness import Figure
from requant.targets.onnx.runtime import onnxruntime

PRECISIONS = {"resnet18": "a8w8", "distilbert": "a16w8"}
EXPORTERS = {"TorchScript, opset 14": {"dynamo": False, "opset_version": 14}, "torch.export": {"dynamo": True}}
EVALUATED = 32
MINILM = "Xenova/all-MiniLM-L6-v2"


def exported(subject):
    """The second exporter needs onnxscript."""
    settings = {**U85.options, "precision": PRECISIONS[subject.name], "evaluation": subject.evaluation[:1]}
    own = subjects.Program(subject, settings)
    cycles, sqnr = own.compiled.report.cycles, measures.worst_sqnr(own)
    for exporter, options in EXPORTERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            torch.onnx.export(subject.model, subject.calibration[0], path := Path(scratch) / "model.onnx", **options)
            twin = subjects.Subject(subject.name, path, subject.calibration, subject.evaluation)
            twin.outputs = subject.outputs
            program = subjects.Program(twin, settings)
        where = f"{settings['precision']}, {exporter}"
        yield Figure.against(f"cycles, {where}", program.compiled.report.cycles, cycles, "PyTorch", 1.02)
        yield Figure(f"SQNR, {where}, dB", measures.worst_sqnr(program), sqnr - 1, None, sqnr, "PyTorch")


def minilm(data):
    """Of the sentences' embeddings: the mean over their tokens."""
    from huggingface_hub import hf_hub_download

    path, samples = hf_hub_download(MINILM, "onnx/model.onnx"), hugging_face.text(MINILM, data)
    scored, calibration = samples[: hugging_face.SCORED], samples[hugging_face.SCORED :]
    compiled = requant.compile(path, calibration, "htp-sm8650", precision="a16w8")
    session = onnxruntime().InferenceSession(path)
    for engine in "onnxruntime", "htp":
        cosines = []
        for sample in scored:
            exact = torch.from_numpy(session.run(None, {name: x.numpy() for name, x in sample.items()})[0])
            mask = sample["attention_mask"][..., None]
            pooled = ((y * mask).sum(1) for y in (exact, compiled.run(**sample, engine=engine)))
            cosines.append(torch.cosine_similarity(*pooled))
        yield Figure(f"1 - mean cosine to float, a16w8, {engine}", 1 - torch.cat(cosines).mean().item(), at_most=1e-3)


@click.command(help=f"{__doc__}\n\nWORKLOADS is a folder with workloads.py and data/sst2.")
@click.argument("workloads", type=click.Path(exists=True, file_okay=False, path_type=Path))
@harness.choices("model", [*PRECISIONS, "minilm"])
@harness.outputs
def main(workloads, models, json_file, markdown_file):
    def rows():
        loaded = subjects.from_workloads(workloads, [name for name in models if name in PRECISIONS], EVALUATED, None)
        yield from harness.measure_all(loaded, {"exported": exported}, ["exported"])
        if "minilm" in models:
            yield from (("minilm", x) for x in harness.attempt("cosine", lambda: minilm(workloads / "data")))

    harness.publish(rows(), json_file, markdown_file)


if __name__ == "__main__":
    main()
