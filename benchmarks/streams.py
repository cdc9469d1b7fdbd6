"""Saved command streams, run by the interpreter, against Arm's reference model."""

import random
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import click
import numpy as np
import torch

import requant
from benchmarks import chips, harness, resources, subjects
from benchmarks.harness import Figure
from benchmarks.peers.shared import cpu_seconds
from requant.errors import TooLargeError, ToolError
from requant.targets.ethos_u import target as ethos_u
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.registry import find_target
from requant.targets.tosa.deserialize import deserialize
from tests.support.integer_graphs import one_by_one, samples
from tests.support.random_cnns import random_cnn
from tests.support.random_models import random_graph
from tests.support.reference_model import run_reference

KINDS = {"graph": random_graph, "cnn": random_cnn}
TINY, LARGE = (chips.U55, chips.U85_TINY), (chips.U85,)
CHIPS = {
    **dict.fromkeys(("ds_cnn", "resnet8", "mobilenet_v1", "autoencoder"), TINY),
    **{"resnet18": (chips.U55, *LARGE)} | dict.fromkeys(("resnet50", "distilbert", "vit"), LARGE),
}


def differences(compiled, seed):
    """Of the saved stream from the reference model, on two inputs that the compile's own check did not see."""
    with tempfile.TemporaryDirectory() as scratch:
        compiled.save(folder := Path(scratch) / "program")
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
    inputs = samples(deserialize(files["model.tosa"]), 2, seed + 1)
    inputs = {name: np.stack([x[0], x[1] // 8]) for name, x in inputs.items()}
    found = find_target(compiled.report.target).open("model.tosa", files, "stream")(inputs)
    expected = run_reference(files["model.tosa"], one_by_one(inputs) or [{}])
    return sum(int(np.count_nonzero(found[name] != np.stack([x[name] for x in expected]))) for name in found)


@click.group(help=__doc__)
def main():
    warnings.simplefilter("ignore")


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@harness.outputs
def cases(file, json_file, markdown_file):
    """FILE is as for hard_cases, and its WRONG_WITH has each case's options."""
    sys.path.insert(0, str(file.parent))
    module = runpy.run_path(str(file))

    def measure(name):
        model, make_inputs = module["CASES"][name]()
        torch.manual_seed(0)
        compiled = requant.compile(model, [make_inputs() for _ in range(32)], **module["WRONG_WITH"][name])
        yield Figure("integers unlike the reference model's", differences(compiled, 0), at_most=0)

    rows = ((name, x) for name in module["CASES"] for x in harness.attempt("compile", partial(measure, name)))
    harness.publish(rows, json_file, markdown_file)


def _has_layer(model, glob):
    """Another step may compute nothing, and an override of that is refused."""
    return bool(list(model.get_submodule(glob.rstrip("*")).parameters()))


def outcome(kind, seed):
    """What becomes of one random model, on a random chip, width and memory mode."""
    choose = random.Random(f"{kind} {seed}")
    case, device = KINDS[kind](choose), choose.choice(list(DEVICES.values()))
    dedicated = ["Dedicated_Sram", "Dedicated_Sram_384KB"] * (device.family != "u55")
    options = {
        "memory_mode": choose.choice(["Shared_Sram", "Sram_Only", *dedicated]),
        "precision": case.precision,
        "overrides": {glob: name for glob, name in case.overrides.items() if _has_layer(case.model, glob)},
        "channels_last": choose.choice([False, True]),
        "effort": "fast",
    }
    try:
        # A tight limit makes Vela cascade.
        for limit in [choose.choice([12_000, 40_000])] * (choose.random() < 0.25) + [None]:
            try:
                compiled = requant.compile(case.model, case.samples(4), device.name, max_sram=limit, **options)
                break
            except TooLargeError:
                if limit is None:
                    raise
        if differences(compiled, seed):
            return "wrong streams saved", ""
    except ToolError as error:
        return "refused for a mismatch" if "miscompiles" in str(error) else "refused by Vela", str(error)
    except requant.Error as error:
        return "wrong streams saved" if "command stream" in str(error) else "refused otherwise", str(error)
    rebuilt = compiled.report.to_dict()["stream_check"]["rebuilt"]
    return ("right once built again", "; ".join(rebuilt)) if rebuilt else ("right at once", "")


@main.command()
@click.argument("kind", type=click.Choice(list(KINDS)))
@click.option("--count", type=click.IntRange(1), default=100)
@click.option("--seed", type=int, default=0, help="The first model's. Each model has its own.")
@harness.outputs
def fuzz(kind, count, seed, json_file, markdown_file):
    """Random models, over all chips, widths and memory modes."""
    counts = Counter({"wrong streams saved": 0, "refused for a mismatch": 0})
    for each in range(seed, seed + count):
        result, details = outcome(kind, each)
        counts[result] += 1
        if result != "right at once":
            click.echo(f"--seed {each}: {result}. {harness.show(details[-400:])}", err=True)
    bounds = {"wrong streams saved": 0, "refused for a mismatch": 0.005 * count}
    rows = ((f"{count:,} {kind}s", Figure(name, n, at_most=bounds.get(name))) for name, n in counts.items())
    harness.publish(rows, json_file, markdown_file)


def checked(subject, share, **options):
    """The stream against the simulator on evaluation samples, the cycles, and what the compile's own check adds."""
    for chip in CHIPS.get(subject.name, LARGE):
        spent, real = [], ethos_u.verified

        def timed(*arguments, spent=spent, real=real):
            start = cpu_seconds()
            try:
                return real(*arguments)
            finally:
                spent.append(cpu_seconds() - start)

        resources.warm_up(chip)
        with mock.patch.object(ethos_u, "verified", timed):
            start, compiled = cpu_seconds(), subject.compile(**chip.options, **options)
            rest = cpu_seconds() - start - sum(spent)
        pairs = (
            zip(*(subjects.arrays(compiled.run(*x, engine=engine)) for engine in ("stream", "simulator")), strict=True)
            for x in subject.evaluation[:2]
        )
        wrong = sum(int(np.count_nonzero(a != b)) for pair in pairs for a, b in pair)
        label = f"{options.get('precision', 'no options')}, {chip.name}"
        yield Figure(f"stream's values unlike the simulator's, {label}", wrong, at_most=0)
        yield Figure(f"cycles, {label}", compiled.report.cycles)
        yield Figure.against(f"check, CPU s, {label}", sum(spent), rest, "the rest", share)


FIGURES = {
    "fast": partial(checked, share=0.5, precision="a8w8", channels_last=True),
    "default": partial(checked, share=0.25, effort="normal"),
}
main.add_command(subjects.benchmark("The check on real models, and its cost.", list(CHIPS), FIGURES), "models")

if __name__ == "__main__":
    main()
