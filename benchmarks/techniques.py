"""What the techniques that cost no cycles gain on Ethos-U55: the default effort beside effort="fast"."""

import copy
import warnings
from dataclasses import replace

from torch import nn

import requant
from benchmarks import measures, resources
from benchmarks.chips import U55
from benchmarks.harness import Figure
from benchmarks.subjects import Program, Subject, benchmark

LEAST_SQNR = {
    "a8w8": {"autoencoder": 41, "ds_cnn": 29.5, "resnet8": 23.5, "mobilenet_v1": 32, "resnet18": 34},
    "a16w8": {"ds_cnn": 42, "resnet8": 34, "mobilenet_v1": 42, "resnet18": 42},
    "a8w6": {"autoencoder": 37},
    "a8w4": {"resnet18": 19.5},
}
LEAST_AGREEMENT = {"resnet18": 88}


def program(subject: Subject, precision: str, effort: str = "normal") -> Program:
    return subject.program(**U55.options, precision=precision, effort=effort, channels_last=True)


def sqnr(subject: Subject, precision: str) -> Figure:
    return Figure(
        f"SQNR at {precision} on {len(subject.evaluation)} samples, dB",
        measures.worst_sqnr(program(subject, precision)),
        at_least=LEAST_SQNR[precision].get(subject.name),
        baseline=measures.worst_sqnr(program(subject, precision, "fast")),
        baseline_name="fast",
    )


def a8w8(subject):
    yield sqnr(subject, "a8w8")
    cycles, fast = (program(subject, "a8w8", effort).estimate(U55).cycles for effort in ("normal", "fast"))
    yield Figure.against("cycles at a8w8", cycles, fast, "fast", 1.02)


def a16w8(subject):
    yield sqnr(subject, "a16w8")


def a8w6(subject):
    yield sqnr(subject, "a8w6")


def a8w4(subject):
    yield sqnr(subject, "a8w4")
    if subject.name in LEAST_AGREEMENT:
        agreement = measures.agreement(program(subject, "a8w4"))
        yield Figure("decisions as in float at a8w4, %", agreement, at_least=LEAST_AGREEMENT[subject.name])


def blame(subject):
    """Give the first, a middle and the last layer 4 bits or an outlier in turn, and see whether the report finds it."""
    names = [name for name, layer in subject.model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    chosen = names[0], names[len(names) // 2], names[-1]

    def report(model, **options):
        with warnings.catch_warnings(action="ignore", category=requant.AccuracyWarning):
            changed = replace(subject, model=model)
            return changed.compile(target="tosa", precision="a8w8", effort="fast", **options).report

    def with_outlier(name):
        model = copy.deepcopy(subject.model)
        weights = model.get_submodule(name).weight.data
        weights[(0,) * weights.ndim] = 100 * weights.abs().max()
        return model

    narrow = sum(report(subject.model, overrides={name: "a8w4"}).worst_layers[0].module == name for name in chosen)
    yield Figure("layers at 4 bits that are named first, of 3", narrow, at_least=3)
    # An outlier often costs no accuracy, so it need not rank first.
    noted = sum(any(f"of {name} has" in note for note in report(with_outlier(name)).notes) for name in chosen)
    yield Figure("outliers that the notes name, of 3", noted, at_least=3)


def compile_time(subject):
    resources.warm_up(U55)
    seconds = resources.timed(lambda: subject.compile(**U55.options, precision="a8w8", effort="normal"))
    peer, ratio = resources.executorch(subject, U55), 1.5 if subject.name == "resnet18" else None
    yield Figure.against("compile at a8w8, CPU s", seconds, peer and peer.seconds, "ExecuTorch", ratio)


FIGURES = (a8w8, a16w8, a8w6, a8w4, blame, compile_time)
main = benchmark(__doc__, list(LEAST_SQNR["a8w8"]), {measure.__name__: measure for measure in FIGURES})

if __name__ == "__main__":
    main()
