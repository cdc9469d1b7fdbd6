"""CNNs at a8w8 on Ethos-U, beside the TFLite route and ExecuTorch. Cycles and memory are Vela's estimates."""

import statistics

from benchmarks import baselines, measures, oracles, resources
from benchmarks.chips import U55, U85, U85_TINY, Chip
from benchmarks.harness import Figure
from benchmarks.subjects import Program, Subject, arrays, benchmark, call

TINY_CNNS = ("ds_cnn", "resnet8", "mobilenet_v1")
LEAST_SQNR = {"ds_cnn": 27.5, "resnet8": 20, "mobilenet_v1": 28, "autoencoder": 36, "resnet18": 29, "resnet50": 23}


def chips(subject: Subject) -> list[Chip]:
    if subject.name == "resnet50":
        return [U85]
    return [U55, U85_TINY if subject.name in (*TINY_CNNS, "autoencoder") else U85]


def program(subject: Subject, chip: Chip | None = None, channels_last: bool = True) -> Program:
    return subject.program(**(chip or chips(subject)[0]).options, precision="a8w8", channels_last=channels_last)


def placement(subject):
    for chip in chips(subject):
        yield measures.off_npu(program(subject, chip), chip)
        operators = oracles.Reference(program(subject, chip).folder).operators
        yield Figure(f"transposes, NHWC input, {chip.name}", operators["TRANSPOSE"], at_most=0)


def identity(subject):
    for chip in chips(subject):
        yield measures.identity(program(subject, chip), chip.name, samples=3)


def cycles(subject):
    for chip in chips(subject):
        name, value = f"cycles, NHWC input, {chip.name}", program(subject, chip).estimate(chip).cycles
        if subject.name in TINY_CNNS:
            yield Figure.against(name, value, baselines.TFLITE_CYCLES[chip.name][subject.name], "TFLite", 1.0)
        else:
            ratio = 1.01 if subject.name == "autoencoder" else 0.95
            yield Figure.against(name, value, measures.executorch_cycles(subject, chip), "ExecuTorch", ratio)


def cycles_nchw(subject):
    for chip in chips(subject):
        value = program(subject, chip, channels_last=False).estimate(chip).cycles
        peer, ratio = measures.executorch_cycles(subject, chip), 1.0 if subject.name in TINY_CNNS else None
        yield Figure.against(f"cycles, NCHW input, {chip.name}", value, peer, "ExecuTorch", ratio)
        if chip.name == "U85" and subject.name in ("resnet18", "mobilenet_v1"):
            nhwc = program(subject, chip).estimate(chip).cycles
            yield Figure.against("cycles, NCHW against NHWC input, U85", value, nhwc, "NHWC", 1.15)


def memory(subject):
    if U55 in chips(subject):
        estimate, name = program(subject, U55).estimate(U55), subject.name
        ratio = 1.05 if name in TINY_CNNS else None
        yield Figure.against("SRAM, U55, KiB", estimate.sram_kib, baselines.TFLITE_SRAM_KIB.get(name), "TFLite", ratio)
        yield Figure.against(
            "flash, U55, KiB", estimate.flash_kib, baselines.TFLITE_FLASH_KIB.get(name), "TFLite", None
        )


def sqnr(subject):
    yield Figure(
        f"SQNR on {len(subject.evaluation)} samples, dB",
        measures.worst_sqnr(program(subject)),
        at_least=LEAST_SQNR.get(subject.name),
        baseline=baselines.EXECUTORCH_SQNR.get(subject.name),
        baseline_name="ExecuTorch",
    )


def compile_time(subject):
    ratio = 1 / 3 if subject.name in ("resnet18", "mobilenet_v1") else None
    yield resources.compile_time(subject, chips(subject)[0], ratio)


def simulator(subject):
    """Both take one sample at a time. The median leaves out the call that compiles the kernels."""
    compiled, reference = program(subject).compiled, oracles.Reference(program(subject).folder)
    sample = subject.evaluation[0]

    def seconds(work, repeats):
        return statistics.median(resources.timed(work) for _ in range(repeats))

    ours, theirs = seconds(lambda: call(compiled, sample), 30), seconds(lambda: reference(arrays(sample)), 3)
    ratio = 1 / 30 if subject.name == "resnet18" else None
    yield Figure.against("simulator, CPU ms a sample", 1000 * ours, 1000 * theirs, "reference model", ratio)


def streaming(subject):
    if subject.name in ("resnet18", "resnet50"):  # Their own memory would hide any growth.
        return
    few, many = (resources.peak_mib(subject, n, **chips(subject)[0].options, precision="a8w8") for n in (100, 1000))
    yield Figure.against("peak memory, 1,000 streamed samples, MiB", many, few, "100 samples", 1.1)


FIGURES = (placement, identity, cycles, cycles_nchw, memory, sqnr, compile_time, simulator, streaming)
main = benchmark(__doc__, list(LEAST_SQNR), {measure.__name__: measure for measure in FIGURES})

if __name__ == "__main__":
    main()
