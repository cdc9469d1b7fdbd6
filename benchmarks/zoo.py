"""Real ONNX and TFLite files with default options, against their own runtimes and against Vela on the file itself.

ZOO is a folder whose zoo.py has `MODELS` and `load(name)`.
"""

import importlib
import statistics
import sys
import warnings
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

import requant
from benchmarks import chips, harness, oracles, resources
from benchmarks.harness import Figure
from benchmarks.peers.shared import cpu_seconds
from benchmarks.subjects import sqnr

HTP = "htp-sm8650"
CHIPS = {chip.target: chip for chip in (chips.U55, chips.U85_TINY)}
FLOAT_TARGETS = (chips.U85.target, HTP)
MOST_SECONDS, STREAMED = 300, 3
ENOUGH_DB, MARGIN_DB = 30, 3


def compiled_in_time(model, target, **options):
    resources.warm_up(chips.U55)
    start = cpu_seconds()
    compiled = requant.compile(model.path, model.calibration, target=target, state=model.state or None, **options)
    return compiled, Figure(f"compile, {target}, CPU s", cpu_seconds() - start, at_most=MOST_SECONDS)


def placement(model, compiled, target):
    graphs = compiled.runner.manifest.graphs
    yield Figure(f"parts off the chip, {target}", sum(graph.device != "npu" for graph in graphs), at_most=0)
    if target != HTP:
        runs = []
        for engine in "stream", "simulator":
            compiled.reset()
            runs.append(model.run(partial(compiled.run, engine=engine), STREAMED))
        wrong = sum(int((a != b).sum()) for a, b in zip(*runs, strict=True))
        yield Figure(f"stream's values unlike the simulator's, {target}", wrong, at_most=0)
    compiled.reset()


def outputs_and_state(model, function):
    """Each is stacked over the evaluation samples."""
    states = []

    def recording(*inputs):
        results = function(*inputs)
        states.append([results[index].clone() for index in model.state.values()])
        return results

    return model.run(recording), [torch.stack(column) for column in zip(*states, strict=True)]


def float_file(model, target, effort):
    compiled, seconds = compiled_in_time(model, target, effort=effort)
    yield seconds
    yield from placement(model, compiled, target)
    # Only XNNPACK has MediaPipe's operators.
    runs = (outputs_and_state(model, function) for function in (model.reference("AUTO"), compiled))
    outputs, state = ([sqnr(a.numpy(), b.numpy()) for a, b in zip(*x, strict=True)] for x in zip(*runs, strict=True))
    yield Figure(f"SQNR of the worst output{' but the state' * bool(state)}, {target}, dB", min(outputs), at_least=20)
    if state:  # It is only fed back, so it has no bound.
        clamped = ", clamped" * ("state:clamp" in compiled.report.techniques)
        yield Figure(f"SQNR of the worst state{clamped}, {target}, dB", min(state))
    if compiled.report.cycles:
        yield Figure(f"cycles, {target}", compiled.report.cycles)


def integer_file(model, target, effort, ratios):
    chip = CHIPS[target]
    compiled, seconds = compiled_in_time(model, **chip.options, effort=effort)
    yield seconds
    yield from placement(model, compiled, target)
    exact = model.run(model.reference())
    zero_points = [entry.model_zero_point for entry in compiled.runner.manifest.outputs]

    def closeness(outputs):
        triples = zip(exact, outputs, zero_points, strict=True)
        return min(sqnr(a.double().numpy() - zero, b.double().numpy() - zero) for a, b, zero in triples)

    peer = closeness(model.run(model.reference("AUTO")))
    name, least = f"against LiteRT's reference kernels, {target}, dB", min(peer - MARGIN_DB, ENOUGH_DB)
    baseline = {"baseline": peer, "baseline_name": "XNNPACK"} if np.isfinite(peer) else {}
    yield Figure(name, closeness(model.run(compiled)), at_least=least, **baseline)

    # Vela's figure leaves out the operators that it leaves on the CPU, so it bounds nothing for such a file.
    own, whole = oracles.vela_on_tflite(model.path, chip)
    whole = whole and oracles.vela_on_tflite(model.path, chips.U55)[1]
    ratios += [compiled.report.cycles / own.cycles] * whole
    source = "Vela on the file" + " without its CPU operators" * (not whole)
    yield Figure.against(f"cycles, {target}", compiled.report.cycles, own.cycles, source, 1.02 if whole else None)


def overlaps(first, second):
    """The intersection over union of each pair of boxes, which are corners."""
    low, high = torch.maximum(first[:, None, :2], second[:, :2]), torch.minimum(first[:, None, 2:], second[:, 2:])
    shared = (high - low).clamp(min=0).prod(-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (first, second)]
    return shared / (areas[0][:, None] + areas[1] - shared)


def detections(scores, boxes, least=0.7, most_overlap=0.3):
    """Of one picture, by non-maximum suppression with UltraFace's own thresholds."""
    order = scores[:, 1].argsort(descending=True, stable=True)
    kept = boxes[:0]
    for box in boxes[order][scores[order, 1] > least][:, None]:
        kept = kept if (overlaps(box, kept) > most_overlap).any() else torch.cat([kept, box])
    return kept


def detector_in_sram(model, effort):
    options = {**chips.U55.options, "channels_last": True, "max_sram": 400 * 1024, "effort": effort}
    compiled, seconds = compiled_in_time(model, **options)
    yield seconds
    yield from placement(model, compiled, chips.U55.target)
    yield Figure("cycles in 400 KiB, U55", compiled.report.cycles, at_most=3_600_000)
    runs = (model.run(function) for function in (model.reference(), compiled))
    exact, actual = ([detections(scores[0], boxes[0]) for scores, boxes in zip(*run, strict=True)] for run in runs)
    found = torch.cat([(overlaps(a, b) >= 0.75).any(1) for a, b in zip(exact, actual, strict=True)])
    yield Figure(f"of {len(found)} faces, found at IoU 0.75, %", 100 * found.double().mean().item(), at_least=95)


def rows(zoo, names, targets, effort):
    ratios = {target: [] for target in CHIPS}
    for name in names:
        model = zoo.load(name)
        for target in targets:
            if model.calibration is None and target in CHIPS:
                measure = partial(integer_file, model, target, effort, ratios[target])
            elif model.calibration is not None and target in FLOAT_TARGETS:
                measure = partial(float_file, model, target, effort)
            elif name.startswith("ultraface"):
                measure = partial(detector_in_sram, model, effort)
            else:
                continue
            yield from ((name, figure) for figure in harness.attempt(target, measure))
    for target, found in ratios.items():
        if len(found) > 1:
            mean = Figure(f"geometric mean of those ratios, {target}", statistics.geometric_mean(found), at_most=0.9)
            yield f"{len(found)} integer files", mean


@click.command(help=__doc__)
@click.argument("folder", metavar="ZOO", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", "names", multiple=True, help="Only the files whose names start so. Repeatable.")
@harness.choices("target", [*CHIPS, HTP])
@click.option("--effort", default="normal", show_default=True)
@harness.outputs
def main(folder, names, targets, effort, json_file, markdown_file):
    warnings.simplefilter("ignore")
    sys.path[:0] = [str(folder), str(folder.parent / "workloads")]
    zoo = importlib.import_module("zoo")
    chosen = [name for name in zoo.MODELS if name.startswith(names or "")]
    harness.publish(rows(zoo, chosen, targets, effort), json_file, markdown_file)


if __name__ == "__main__":
    main()
