"""Each layer's cycles at a8w8, against a floor from its multiplications and bytes. Cycles are Vela's estimates.

A SOURCE is a Python file whose CASES maps a name to a function that returns (model, make_inputs), or a folder whose
workloads.py has `load(name)`. With none, the cases are the common layers of benchmarks/common_layers.py.
"""

import runpy
import sys
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import click
import torch
from torch import nn

import requant
from benchmarks import common_layers, harness
from benchmarks.chips import U55, U85, Chip
from benchmarks.harness import Figure
from benchmarks.subjects import Subject, from_workloads
from requant.errors import UnsupportedError
from requant.frontends.torch import capture
from requant.ir import DType, Node
from requant.ir.graph import owner
from requant.recover.work import multiplications
from requant.simplify import simplify

CHIPS = {chip.name: chip for chip in (U55, U85)}
WORKLOADS = ("ds_cnn", "resnet8", "mobilenet_v1", "autoencoder", "resnet18", "resnet50", "distilbert", "vit")
MOST_TIMES, LEAST_SHARE = 10, 0.05  # A layer is a waste if it is over both.
SAMPLES = 8
SETTINGS = {"precision": "a8w8", "effort": "fast", "channels_last": True}


@dataclass(frozen=True)
class Rates:
    """In cycles: for the smallest layer, a multiplication, a byte read or written, and a byte of weights."""

    start: float
    product: float
    byte: float
    weight: float

    def floor(self, node: Node) -> float:
        """The chip computes, moves tensors and fetches weights at the same time."""
        weights = sum(size_of(x) for x in node.inputs if x.is_constant)
        tensors = sum(size_of(x) for x in (node, *node.inputs) if not x.is_constant)
        return self.start + max(multiplications(node) * self.product, tensors * self.byte, weights * self.weight)


def size_of(node: Node) -> int:
    return node.type.size * (1 if node.dtype in (DType.FLOAT, DType.BOOL) else 4)


class Larger(nn.Module):
    def forward(self, a, b):
        return torch.maximum(a, b)


@cache
def rates(chip: Chip) -> Rates:
    """Measured on the layers that the chip is best at. Tensors count as if they all lay in SRAM."""

    def cycles(model, *shapes, chip=chip):
        samples = [tuple(map(torch.randn, shapes)) for _ in range(SAMPLES)]
        return requant.compile(model.eval(), samples, **chip.options, **SETTINGS).report.cycles

    torch.manual_seed(0)
    picture = (1, 16, 64, 64)
    return Rates(
        start=cycles(nn.Linear(8, 8), (1, 8)),
        product=1 / int(chip.target.rpartition("-")[2]),
        byte=cycles(Larger(), picture, picture, chip=replace(chip, memory_mode="Shared_Sram")) / (3 * 16 * 64 * 64),
        weight=cycles(nn.Linear(512, 512), (1, 512)) / 512**2,
    )


def against_floors(subject: Subject, chip: Chip, every_layer: bool = False):
    """The layers are the simplified model's, so all that a target makes of one counts toward it."""
    try:
        report = subject.compile(**chip.options, **SETTINGS).report
    except UnsupportedError:
        yield Figure(f"refused, {chip.name}", 1)
        return
    layers = {node.name: node for node in simplify(capture(subject.model, subject.calibration[0], {}).graph).operations}
    floors = {name: rates(chip).floor(node) for name, node in layers.items()}
    cycles = Counter()
    for layer in report.layers:
        cycles[owner(layer.node, layers)] += layer.cycles or 0
    yield Figure.against(f"cycles, {chip.name}", report.cycles, sum(floors.values()), "floors", None)
    for name, spent in cycles.most_common():
        floor = floors.get(name, rates(chip).start)
        bound = MOST_TIMES if spent > LEAST_SHARE * report.cycles else None
        if every_layer or (bound and spent > bound * floor):
            kind = layers[name].op.kind if name in layers else "added"
            yield Figure.against(f"cycles of {name} ({kind}), {chip.name}", spent, floor, "floor", bound)


def subjects(source: Path | None, names):
    if source and source.is_dir():
        yield from from_workloads(source, [name for name in WORKLOADS if name in (names or WORKLOADS)], 1, None)
        return
    if source:
        sys.path.insert(0, str(source.parent))
    for name, build in (runpy.run_path(str(source))["CASES"] if source else common_layers.CASES).items():
        if not names or name in names:
            torch.manual_seed(0)
            model, make_inputs = build()
            yield Subject(name, model, [make_inputs() for _ in range(SAMPLES)], [])


def rows(sources, names, chips, every_layer):
    measures = {name: partial(against_floors, chip=CHIPS[name], every_layer=every_layer) for name in chips}
    measured = set()
    for source in sources or [None]:
        for row in harness.measure_all(subjects(source, names), measures, chips):
            measured.add(row[0])
            yield row
    yield from ((name, Figure("cycles", "no source has this model")) for name in names if name not in measured)


@click.command(help=__doc__)
@click.argument("sources", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--model", "names", multiple=True, help="Only these cases and workloads. Repeatable.")
@harness.choices("chip", CHIPS)
@click.option("--every-layer", is_flag=True, help="Also list the layers that are within their bound.")
@harness.outputs
def main(sources, names, chips, every_layer, json_file, markdown_file):
    harness.publish(rows(sources, names, chips, every_layer), json_file, markdown_file)


if __name__ == "__main__":
    main()
