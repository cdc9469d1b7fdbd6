"""The HTP and cpu targets. HTP figures come from Qualcomm's compiler and emulator, not from a device."""

import copy
import runpy
import statistics
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import click
import numpy as np
import onnx
import torch
from torch import nn

from benchmarks import hard_cases, harness, measures, oracles
from benchmarks.harness import Figure
from benchmarks.subjects import Program, Subject, arrays, benchmark, call, sqnr
from requant.targets.onnx.runtime import onnxruntime
from requant.targets.tosa.deserialize import deserialize

HTP = "htp-sm8650"
LEAST_SQNR = {"resnet18": 31, "resnet50": None, "distilbert": 35, "vit": 30}
TIMED = ("resnet18", "distilbert")
PEER_WEIGHTS = ("unsigned 8-bit", "7-bit")  # Those that are right on every processor.
EMULATED_SAMPLES = 2
TIMING_ROUNDS = 30
TIMING_NOISE = 1.03
HTP_MAY_REFUSE = 2


def program_for(subject, target, precision):
    """The compile's own report scores one sample only: the figures here are taken from the saved folder."""
    if (target, precision) not in subject.cache:
        settings = {"target": target, "precision": precision, "evaluation": subject.evaluation[:1]}
        subject.cache[target, precision] = Program(subject, settings)
    return subject.cache[target, precision]


def wide(subject):
    return program_for(subject, HTP, "a16w8")


def first_outputs(function, samples):
    return np.stack([arrays(call(function, sample))[0] for sample in samples])


def placement(subject):
    kinds = [node.op_type for node in onnx.load(wide(subject).folder / "model_ctx.onnx").graph.node]
    yield Figure("HTP partitions", kinds.count("EPContext"), at_most=1)
    yield Figure("operators on the CPU", len(kinds) - kinds.count("EPContext"), at_most=0)
    yield Figure("hidden fp16 reported", int("fp16" in str(wide(subject).compiled.report)), at_most=0)


def accuracy(subject):
    name = f"SQNR, a16w8, {len(subject.evaluation)} samples, dB"
    yield Figure(name, measures.worst_sqnr(wide(subject)), at_least=LEAST_SQNR.get(subject.name, 20))


def emulator(subject):
    compiled, samples = wide(subject).compiled, subject.evaluation[:EMULATED_SAMPLES]
    score = sqnr(first_outputs(compiled, samples), first_outputs(partial(compiled.run, engine="htp"), samples))
    yield Figure(f"emulator against compiled(x), a16w8, {len(samples)} samples, dB", score, at_least=30)


def peer_files(subject, folder, names):
    """The float model, and what onnxruntime's static quantizer makes of it with each safe setting."""
    onnxruntime()
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.feeds = (dict(zip(names, arrays(sample), strict=True)) for sample in subject.calibration)

        def get_next(self):
            return next(self.feeds, None)

    exported, source = folder / "exported.onnx", folder / "float.onnx"
    torch.onnx.export(
        subject.model, subject.calibration[0], exported, input_names=names, opset_version=20, dynamo=False
    )
    quantization.quant_pre_process(exported, source, skip_symbolic_shape=True)
    yield "float", source
    convolutional = any(node.op_type == "Conv" for node in onnx.load(source).graph.node)
    for index, kind in enumerate(PEER_WEIGHTS):
        path = folder / f"{index}.onnx"
        quantization.quantize_static(
            source,
            path,
            Reader(),
            op_types_to_quantize=None if convolutional else ["MatMul", "Gemm"],
            per_channel=True,
            reduce_range=kind == "7-bit",
            weight_type=quantization.QuantType.QUInt8 if kind == "unsigned 8-bit" else quantization.QuantType.QInt8,
            activation_type=quantization.QuantType.QUInt8,
        )
        yield f"onnxruntime's, {kind} weights", path


def open_file(path):
    """Every file runs on one thread, with no other option."""
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime().InferenceSession(path, options)
    names = [value.name for value in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(session.run(None, dict(zip(names, arrays(inputs), strict=True)))[0])


def latency(subject):
    """Our file is held to the time and SQNR of the quantizer's most accurate one. All take turns."""
    if subject.name in LEAST_SQNR and subject.name not in TIMED:
        return
    with tempfile.TemporaryDirectory() as scratch:
        names = [f"input_{index}" for index in range(len(subject.calibration[0]))]
        runs = {name: open_file(path) for name, path in peer_files(subject, Path(scratch), names)}
    peers = list(runs)[1:]
    for precision in ("a8w8", "dynamic"):
        program = program_for(subject, "cpu", precision)
        runs[f"ours, {precision}"] = open_file(program.folder / "model.onnx")

    exact = np.stack([outputs[0] for outputs in subject.outputs])
    scores = {name: sqnr(exact, first_outputs(run, subject.evaluation)) for name, run in runs.items()}
    times = {name: [] for name in runs}
    for _, (name, run) in product(range(TIMING_ROUNDS), runs.items()):
        start = time.process_time()
        run(*subject.evaluation[0])
        times[name].append(1000 * (time.process_time() - start))
    medians, best = {name: statistics.median(taken) for name, taken in times.items()}, max(peers, key=scores.get)
    for name in runs:
        held = name == "ours, a8w8"
        peer = best if held else "float"
        yield Figure.against(f"cpu ms, {name}", medians[name], medians[peer], peer, TIMING_NOISE if held else None)
        if name != "float":
            yield Figure(f"cpu SQNR, {name}, dB", scores[name], at_least=scores[best] if held else None)
    for precision in ("a8w8", "dynamic"):
        gap = scores[f"ours, {precision}"] - measures.worst_sqnr(program_for(subject, "cpu", precision))
        yield Figure(f"cpu SQNR, plain session against compiled(x), {precision}, dB apart", abs(gap), at_most=1)


def converted(model, samples, train=False):
    """The model after torchao's PT2E flow, with signed activations and per-channel weights."""
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e import quantize_pt2e, quantizer

    def specification(low, scheme, observer, **more):
        factory = pt2e.FakeQuantize.with_args(observer=observer) if train else observer
        return quantizer.QuantizationSpec(torch.int8, factory, low, 127, scheme, **more)

    activations = specification(-128, torch.per_tensor_affine, pt2e.MinMaxObserver)
    weights = specification(-127, torch.per_channel_symmetric, pt2e.PerChannelMinMaxObserver, ch_axis=0)
    aten = torch.ops.aten
    weighted, rectifiers = (aten.conv2d.default, aten.linear.default), (aten.relu.default, aten.relu_.default)

    class Layers(quantizer.Quantizer):
        def annotate(self, graph_module):
            for node in graph_module.graph.nodes:
                if node.target in (*weighted, aten.add.Tensor, aten.add_.Tensor, aten.adaptive_avg_pool2d.default):
                    specs = {x: activations for x in node.args[:2] if isinstance(x, torch.fx.Node)}
                    specs |= {node.args[1]: weights} if node.target in weighted else {}
                    last = next((user for user in node.users if user.target in rectifiers), node)
                    node.meta["quantization_annotation"] = quantizer.QuantizationAnnotation(specs)
                    last.meta.setdefault("quantization_annotation", quantizer.QuantizationAnnotation())
                    last.meta["quantization_annotation"].output_qspec = activations
            return graph_module

        def validate(self, graph_module):
            pass

    prepare = quantize_pt2e.prepare_qat_pt2e if train else quantize_pt2e.prepare_pt2e
    prepared = prepare(torch.export.export(copy.deepcopy(model), samples[0]).module(), Layers())
    optimizer = torch.optim.SGD(prepared.parameters(), 0.01)
    for sample in samples:
        with torch.set_grad_enabled(train):
            result = prepared(*sample)
        if train:
            optimizer.zero_grad()
            nn.functional.mse_loss(result, call(model, sample)).backward()
            optimizer.step()
    return quantize_pt2e.convert_pt2e(prepared)


def imported_figures(name, model, subject, train):
    quantized = converted(model, subject.calibration, train)
    imported = Subject(
        name, torch.export.export(quantized, subject.calibration[0]), subject.calibration, subject.evaluation[:16]
    )
    dequantizers = [node for node in quantized.graph.nodes if "dequantize_per" in str(node.target)]
    weights = [node.args[:2] for node in dequantizers if "channel" in str(node.target)]
    wanted = {quantized.get_buffer(x.target).numpy().tobytes() for pair in weights for x in pair}
    wanted |= {np.float32(node.args[1]).tobytes() for node in dequantizers if "tensor" in str(node.target)}
    for target in (HTP, "cpu"):
        program = program_for(imported, target, "a8w8")
        held = {tensor.raw_data for tensor in onnx.load(program.folder / "model.onnx").graph.initializer}
        yield Figure(f"{name}: weights and scales changed, {target}", len(wanted - held), at_most=0)
        yield Figure(f"{name}: against PyTorch's, {target}, dB", measures.worst_sqnr(program), at_least=28)

    # TOSA holds weights in another order, and of the scales only their ratios and those of the inputs and outputs.
    program = program_for(imported, "tosa", "a8w8")
    constants = [
        node.data for node in deserialize((program.folder / "model.tosa").read_bytes()).nodes if node.is_constant
    ]
    held = {np.sort(data[data != 0]).tobytes() for data in constants}
    codes = [quantized.get_buffer(weight.target).numpy() for weight, _ in weights]
    manifest = oracles.read_manifest(program.folder)
    changed = sum(np.sort(data[data != 0]).tobytes() not in held for data in codes)
    changed += sum(
        np.float32(port["scale"]).tobytes() not in wanted for port in manifest["inputs"] + manifest["outputs"]
    )
    yield Figure(f"{name}: weights and boundary scales changed, tosa", changed, at_most=0)
    yield Figure(f"{name}: against PyTorch's, tosa, dB", measures.worst_sqnr(program), at_least=28)


def quantized_already(subject):
    if subject.name == "resnet18":
        yield from imported_figures("PT2E", subject.model, subject, train=False)
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 7, 8), nn.ReLU(), nn.Conv2d(8, 8, 3, 4), nn.ReLU(), nn.Flatten(), nn.Linear(392, 10)
        small = nn.Sequential(*layers).eval()
        yield from imported_figures("a small QAT network on its pictures", small, subject, train=True)


def case_figures(subject, target):
    program = subject.program(target=target, precision="a8w8" if target == "cpu" else "a16w8")
    if target == HTP:
        program.compiled.reset()
        program.outputs = [arrays(program.compiled.run(*sample, engine="htp")) for sample in subject.evaluation]
    pairs = program.pooled()
    if any(exact.dtype.kind == "f" for exact, _ in pairs):
        least = hard_cases.LEAST_SQNR.get(subject.name, 30)
        yield Figure(f"SQNR, {target}, dB", measures.worst_sqnr(program), at_least=least)
    if wrong := [int(np.count_nonzero(exact != actual)) for exact, actual in pairs if exact.dtype.kind != "f"]:
        yield Figure(f"wrong integer outputs, {target}", sum(wrong), at_most=0)


def case_rows(cases, targets):
    for target in targets:
        passed = 0
        for name, build in cases.items():
            figures = list(harness.attempt(target, partial(case_figures, hard_cases.subject_of(name, build), target)))
            passed += all(figure.met for figure in figures)
            yield from ((name, figure) for figure in figures)
        least = len(cases) - (HTP_MAY_REFUSE if target == HTP else 0)
        yield f"all {len(cases)}", Figure(f"passed, {target}", passed, at_least=least)


@click.group(help=__doc__)
def main():
    pass


@main.command(help="Small hard graphs: cpu at a8w8, the emulator at a16w8. FILE is as for benchmarks.hard_cases.")
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@harness.choices("target", ("cpu", HTP))
@harness.outputs
def cases(file, targets, json_file, markdown_file):
    harness.publish(case_rows(runpy.run_path(file)["CASES"], targets), json_file, markdown_file)


FIGURES = (placement, accuracy, emulator, latency, quantized_already)
main.add_command(benchmark(__doc__, list(LEAST_SQNR), {measure.__name__: measure for measure in FIGURES}), "models")

if __name__ == "__main__":
    main()
