"""Transformers on Ethos-U85: accuracy at a16w8, and cycles and compile time at a8w8 beside ExecuTorch's."""

from benchmarks import measures, resources
from benchmarks.chips import U85
from benchmarks.harness import Figure
from benchmarks.subjects import benchmark

LEAST_SQNR = {"distilbert": 30, "vit": 25}
LEAST_AGREEMENT = {"distilbert": 99, "vit": 97}
CYCLE_RATIO = {"distilbert": 0.9, "vit": 0.6}


def wide(subject):
    return subject.program(**U85.options, precision="a16w8")


def placement(subject):
    yield measures.off_npu(wide(subject), U85)


def identity(subject):
    yield measures.identity(wide(subject), "a16w8", samples=1)


def accuracy(subject):
    name, where = subject.name, f"a16w8, {len(subject.evaluation)} samples"
    yield Figure(f"SQNR, {where}, dB", measures.worst_sqnr(wide(subject)), at_least=LEAST_SQNR.get(name, 20))
    yield Figure(f"decisions as in float, {where}, %", measures.agreement(wide(subject)), LEAST_AGREEMENT.get(name))


def cycles(subject):
    value = subject.program(**U85.options, precision="a8w8").estimate(U85).cycles
    peer = measures.executorch_cycles(subject, U85)
    yield Figure.against("cycles, a8w8, U85", value, peer, "ExecuTorch", CYCLE_RATIO.get(subject.name))


def compile_time(subject):
    yield resources.compile_time(subject, U85, 1 / 5)


def memory(subject):
    weights = sum(parameter.nbytes for parameter in subject.model.parameters())
    peak = resources.peak_mib(subject, len(subject.calibration), **U85.options, precision="a16w8")
    yield Figure("peak memory of a compile, a16w8, MiB", peak, at_most=(6 * weights + 1e9) / 2**20)


FIGURES = (placement, identity, accuracy, cycles, compile_time, memory)
main = benchmark(__doc__, list(LEAST_SQNR), {measure.__name__: measure for measure in FIGURES})

if __name__ == "__main__":
    main()
