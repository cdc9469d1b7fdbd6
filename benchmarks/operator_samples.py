"""PyTorch's own samples of its operators and modules, in float32, at a16w8.

Every tensor of an operator's sample arrives at run time. Each program is calibrated on its sample and on three copies
that are up to a tenth smaller, and is then run on the sample. It is right at 30 dB, with integers equal. A refusal is
listed if docs/reference/refusals.md quotes each of its reasons.
"""

import fnmatch
import json
import math
import multiprocessing
import re
import signal
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path

import click
import torch
from torch import nn
from torch.utils import _pytree as pytree

import requant
from benchmarks import harness
from benchmarks.harness import Figure
from requant.errors import ToolError

LEAST_SQNR = 30
LARGEST_SAMPLE = 4096  # Elements, in all of its tensors.
MOST_SECONDS = 60  # Of CPU time, for one sample.
SAMPLES_READ = 48
# Their results are whatever the memory held.
UNINITIALIZED = re.compile(r"(new_)?empty.*|resize_.*")
DROPS = "dropout is off"  # The warning for a sample that is random in PyTorch.
REFUSALS = Path(__file__).parents[1] / "docs" / "reference" / "refusals.md"
VERDICTS = {
    "right": "right",
    "refused": "refused for a listed reason",
    "warned": "wrong, with a warning",
    "unlisted": "refused for another reason",
    "wrong": "wrong without a warning",
    "crashed": "crashed",
}
FAULTS = "unlisted", "wrong", "crashed"


class Call(nn.Module):
    """`function(*args, **kwargs)` as a model of the tensors among those arguments."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function = function
        leaves, self.tree = pytree.tree_flatten((tuple(args), dict(kwargs)))
        self.places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.inputs = tuple(leaves[place].detach().clone() for place in self.places)
        self.leaves = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def forward(self, *tensors):
        given = dict(zip(self.places, tensors, strict=True))
        args, kwargs = self.tree.unflatten([given.get(place, leaf) for place, leaf in enumerate(self.leaves)])
        results = [x for x in pytree.tree_leaves(self.function(*args, **kwargs)) if isinstance(x, torch.Tensor)]
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]


def operator_calls(info):
    # The database wraps random operators in a function that seeds the generator, which cannot be exported.
    for sample in info.sample_inputs("cpu", torch.float32):
        yield Call(info.op, (sample.input, *sample.args), sample.kwargs)


def module_calls(info):
    for sample in info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=False):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        yield Call(module, sample.forward_input.args, sample.forward_input.kwargs)


@cache
def sources():
    """By name, a function that yields the samples."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    operators = (info for info in op_db if torch.float32 in info.supported_dtypes("cpu"))
    found = {info.full_name: partial(operator_calls, info) for info in operators}
    found |= {info.name: partial(module_calls, info) for info in module_db}
    return {name: calls for name, calls in found.items() if not UNINITIALIZED.fullmatch(name)}


def finite_results(model, inputs):
    """None if PyTorch itself fails, or gives nothing that a program could."""
    with suppress(Exception), torch.no_grad():
        results = model(*(x.clone() for x in inputs))
        if results and all(x.numel() and x.isfinite().all() for x in results):
            return results
    return None


def chosen(calls, count):
    """Evenly spread over the small samples with finite results. Those of one element come last."""
    torch.manual_seed(0)
    usable = [
        call.eval()
        for call in islice(calls(), SAMPLES_READ)
        if call.inputs
        and all(x.numel() and x.layout == torch.strided and x.isfinite().all() for x in call.inputs)
        and sum(x.numel() for x in call.inputs) <= LARGEST_SAMPLE
        and finite_results(call.eval(), call.inputs)
    ]
    usable = [call for call in usable if call.inputs[0].numel() > 1] or usable
    return [
        usable[index] for index in sorted({len(usable) * (2 * n + 1) // (2 * count) for n in range(count)}) if usable
    ]


def compiled_results(model, target):
    def shrunk(x):
        return x * torch.empty(x.shape).uniform_(0.9, 1).to(x.dtype) if x.is_floating_point() else x

    copies = [tuple(map(shrunk, model.inputs)) for _ in range(3)]
    samples = [model.inputs, *(copy for copy in copies if finite_results(model, copy))]
    compiled = requant.compile(model, samples, target, example=model.inputs, precision="a16w8", effort="fast")
    return compiled(*model.inputs)


def sqnr(exact, found):
    """Integers must be equal. A result of zeros is measured against 1."""
    if exact.shape != found.shape:
        return -math.inf
    if not exact.is_floating_point():
        return math.inf if torch.equal(exact, found) else -math.inf
    noise = (exact.double() - found.double()).square().mean()
    return float((10 * ((exact.double().square().mean() or 1) / noise).log10()).nan_to_num(-math.inf, math.inf))


def outcome(model, target):
    """One of "right", "warned", "wrong", "refused" and "crashed", and what more there is to say."""
    torch.manual_seed(0)
    exact = finite_results(model, model.inputs)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            found = compiled_results(model, target)
        except ToolError as error:
            return "crashed", str(error)
        except requant.Error as error:
            return "refused", str(error)
        except Exception:
            return "crashed", traceback.format_exc(-3)
    worst = min(sqnr(*pair) for pair in zip(exact, found, strict=True))
    warned = [str(x.message) for x in caught if x.category is requant.AccuracyWarning or DROPS in str(x.message)]
    return "right" if worst >= LEAST_SQNR else "warned" if warned else "wrong", " ".join([f"{worst:.1f} dB", *warned])


def outcomes(name, count, target):
    found = []
    with warnings.catch_warnings(action="ignore"):
        for model in chosen(sources()[name], count):
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            found.append(outcome(model, target))
            signal.setitimer(signal.ITIMER_PROF, 0)
    return found


def isolated(names, count, target):
    """In one other process, which is replaced if it dies."""
    pool = None
    for name in names:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            yield name, pool.submit(outcomes, name, count, target).result()
        except BrokenProcessPool:
            pool = None
            yield name, [("crashed", "The process died, or ran out of time.")]


def is_listed(refusal):
    quotes = re.findall(r"^\| `(.+?)` \|", REFUSALS.read_text("utf-8"), re.MULTILINE)
    reasons = re.findall(r"^  \S+: (.*)", refusal, re.MULTILINE) if "cannot run these" in refusal else [refusal]
    return all(any(quote in reason for quote in quotes) for reason in reasons)


def verdict(status, detail):
    return "unlisted" if status == "refused" and not is_listed(detail) else status


def rows(names, count, target, kept):
    known = json.loads(kept.read_text("utf-8")) if kept and kept.exists() else {}
    settled = {name for name, found in known.items() if all(verdict(*x) in ("right", "refused") for x in found)}
    for name, found in isolated([name for name in names if name not in settled], count, target):
        known[name] = found
        if kept:
            kept.write_text(json.dumps(known, indent=1), "utf-8")
    verdicts = [(name, verdict(*x), x[1]) for name in names for x in known[name]]
    yield from ((name, Figure(status, detail)) for name, status, detail in verdicts if status in FAULTS)
    counts, subject = Counter(status for _, status, _ in verdicts), f"{len({name for name, *_ in verdicts})} operators"
    for status, meaning in VERDICTS.items():
        yield subject, Figure(f"samples {meaning}", counts[status], at_most=0 if status in FAULTS else None)


@click.command(help=__doc__)
@click.option("--name", "patterns", multiple=True, default=["*"], help="Only these, such as 'nn.*'. Repeatable.")
@click.option("--samples", default=1, show_default=True, help="For each operator.")
@click.option("--target", default="ethos-u85-256", show_default=True)
@click.option(
    "--keep",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A JSON file of every outcome. What it has as right, or as a listed refusal, is not run again.",
)
@harness.outputs
def main(patterns, samples, target, keep, json_file, markdown_file):
    names = [name for name in sources() if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
    harness.publish(rows(names, samples, target, keep), json_file, markdown_file)


if __name__ == "__main__":
    main()
