"""Write docs/reference/operators.md: `python -m tools.operator_table`.

Each row is a PyTorch expression. It is captured, simplified and legalized as in a compile, and each target is asked
what it does not support, so the table says what a compile would. The lists for ONNX and TFLite come from the readers'
tables of converters.
"""

from pathlib import Path

import onnx
import torch
from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator
from torch import nn
from torch.nn import functional as F  # noqa: N812

from requant.codegen.checks import unsupported
from requant.frontends import onnx as onnx_reader
from requant.frontends import tflite as tflite_reader
from requant.frontends.onnx.bodies import has_body
from requant.frontends.torch import capture
from requant.ops.pointwise import FUNCTIONS, Pointwise
from requant.precision import Precision
from requant.simplify import simplify
from requant.targets.registry import find_target

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "operators.md"
TARGETS = {
    "ethos-u55-128": "U55, U65",
    "ethos-u85-256": "U85",
    "tosa": "tosa",
    "htp-v68": "HTP v68, v69",
    "htp-v75": "HTP v73+",
    "cpu": "cpu",
}

# x and y are [1, 4, 8, 8]; i holds integers in that shape.
OPERATORS = {
    "conv1d, conv2d: grouped, depthwise, dilated, any stride": nn.Conv2d(4, 4, 3, 4, 2, 2, 2),
    "conv3d": nn.Conv3d(1, 2, 3),
    "conv_transpose": nn.ConvTranspose2d(4, 2, 3, 2),
    "linear": nn.Linear(8, 4),
    "batch_norm": nn.BatchNorm2d(4),
    "matmul, bmm, einsum": lambda x, y, i: x @ y,
    "scaled_dot_product_attention, with masks": lambda x, y, i: F.scaled_dot_product_attention(x, y, y, i > 0),
    "LSTM, GRU, RNN": lambda x, y, i: torch.gru_cell(x[0, 0], y[0, 0], torch.eye(24, 8), torch.eye(24, 8)),
    "stft, and its magnitude": lambda x, y, i: torch.stft(
        x.flatten(), 16, window=torch.ones(16), return_complex=True
    ).abs(),
    "max_pool": nn.MaxPool2d(3, 2, 1),
    "avg_pool, adaptive_avg_pool": nn.AvgPool2d(3, 2, 1),
    "interpolate: nearest": nn.Upsample(scale_factor=2),
    "interpolate: bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "add, sub, mul": lambda x, y, i: (x + y) * y - x,
    "div": lambda x, y, i: x / y,
    "relu, clamp, maximum, minimum": lambda x, y, i: x.relu().maximum(y),
    "prelu": nn.PReLU(4),
    "comparisons, logic, where, masked_fill": lambda x, y, i: torch.where((x > y) & (i != 0), x, y),
    "casts": lambda x, y, i: (x.long(), i.float(), x.bool()),
    "integer add, sub, mul": lambda x, y, i: i * i + 1,
    "integer division": lambda x, y, i: i // 3,
    "softmax": nn.Softmax(-1),
    "log_softmax": nn.LogSoftmax(-1),
    "layer, group and instance norm": nn.GroupNorm(2, 4),
    "rms_norm, normalize": nn.RMSNorm(8),
    "sum, mean": lambda x, y, i: (x.sum(1), x.mean((2, 3))),
    "amax, amin": lambda x, y, i: (x.amax(1), x.amin(2)),
    "amax of integers": lambda x, y, i: i.amax(1),
    "argmax, argmin": lambda x, y, i: x.argmax(1),
    "cumsum": lambda x, y, i: (x.cumsum(2), i.cumsum(2)),
    "vector_norm": lambda x, y, i: x.norm(dim=1),
    "reshape, permute, slice, cat, expand, flip, roll": lambda x, y, i: torch.cat([x.mT, y.roll(1, 2).flip(3)], 1),
    "pad: constant, reflect, replicate": lambda x, y, i: F.pad(F.pad(x, (1, 1), value=1.0), (1, 1, 1, 1), "reflect"),
    "pixel_shuffle, unfold": lambda x, y, i: F.unfold(F.pixel_shuffle(x, 2), 2),
    "embedding, index_select at run time": lambda x, y, i: F.embedding(i, torch.eye(8)),
    "gather at run time": lambda x, y, i: x.gather(3, i),
    "index_copy at run time": lambda x, y, i: x.index_copy(2, i[0, 0, 0, :1], y[:, :, :1]),
    "scatter, scatter_reduce, index_add, index_put": lambda x, y, i: x.scatter_reduce(3, i, y, "amax"),
    "masked_scatter": lambda x, y, i: x.masked_scatter(i > 0, y),
    "embedding_bag": lambda x, y, i: F.embedding_bag(i[0, 0], torch.eye(8)),
    "grid_sample": lambda x, y, i: F.grid_sample(x, y[..., :2], align_corners=True),
    "max_pool's indices, max_unpool": lambda x, y, i: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "cumprod, cummax, cummin, logcumsumexp": lambda x, y, i: (x.cumprod(2), x.cummax(2), x.logcumsumexp(2)),
    "median, kthvalue, quantile": lambda x, y, i: x.median(2),
    "searchsorted, bucketize, isin, histc": lambda x, y, i: (torch.bucketize(x, torch.arange(3.0)), torch.isin(i, 2)),
    "pow with a run-time exponent": lambda x, y, i: x**y,
    "topk, sort": lambda x, y, i: x.topk(2),
    "inv, solve, det": lambda x, y, i: (x.inverse(), y.det()),
}
ARGUMENTS = {"pow": (1.5,), "remainder": (0.7,), "fmod": (0.7,), "polygamma": (1,)}
ARGUMENTS |= {name: (3,) for name in FUNCTIONS if "_polynomial_" in name}
FUNCTION_ROWS = {
    name: lambda x, y, i, name=name: Pointwise(name, ARGUMENTS.get(name, ())).evaluate(x)
    for name in sorted(FUNCTIONS)
    if name.isidentifier()  # A user's registered operator has a namespace.
}

INTRODUCTION = """\
# Operators

What each target takes. `python -m tools.operator_table` writes this page from the targets' own rules.

A cell lists the precisions at which the operator runs on the chip: ✓ is all of the target's, and a dash is none.
The rest is refused with its reason, or runs on the host under `fallback="host"`.
[Refusals](refusals.md) lists what no target takes, and
[Models and data](../guides/models-and-data.md#limits) has the limits on size.
"""

FILES = """\
An operator of [a file](../guides/onnx-and-tflite.md) is read into those above, and runs where they do. One whose
result's shape depends on its data, such as `NonZero`, is read only where that data is constant.
"""


class Row(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, y, i):
        return self.body(x) if isinstance(self.body, nn.Module) else self.body(x, y, i)


class Rows(nn.Module):
    def __init__(self, bodies):
        super().__init__()
        self.rows = nn.ModuleList(map(Row, bodies))

    def forward(self, *operands):
        return [row(*own) for row, own in zip(self.rows, operands, strict=True)]


def cells(rows):
    """For each row, a cell for each target; and every reason for a refusal."""
    shape = (1, 4, 8, 8)
    operands = tuple((torch.rand(shape), torch.rand(shape), torch.zeros(shape, dtype=torch.long)) for _ in rows)
    graph = simplify(capture(Rows(rows.values()).eval(), operands, {}).graph)
    table, reasons = {name: [] for name in rows}, set()
    for target in map(find_target, TARGETS):
        legal = target.legalize(graph)
        taken = {name: list(target.precisions) for name in rows}
        for precision in target.precisions:
            found = unsupported(legal, dict.fromkeys(legal.nodes, Precision.parse(precision)), target)
            reasons |= set(found.values())
            for index in {int(node.source.module.split(".")[1]) for node in found}:
                taken[list(rows)[index]].remove(precision)
        for name, precisions in taken.items():
            table[name].append("✓" if len(precisions) == len(target.precisions) else ", ".join(precisions) or "-")
    return table, reasons


def markdown(heading, rows):
    lines = [[heading, *TARGETS.values()], ["---"] * (len(TARGETS) + 1), *([name, *row] for name, row in rows.items())]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def listed(rows):
    lines = (f"| {title} | {', '.join(sorted(names))} |\n" for title, names in rows.items())
    return "".join(["| Status | Operators |\n|---|---|\n", *lines])


def onnx_operators():
    converted, prefix = set(onnx_reader.CONVERTERS), "com.microsoft."
    schemas = [schema for schema in onnx.defs.get_all_schemas() if not schema.domain]
    standard = {schema.name for schema in schemas}
    taken = (standard & converted) | {schema.name for schema in schemas if has_body(schema)}
    taken -= {"Bernoulli"}  # Its body draws random numbers.
    microsoft = {name.removeprefix(prefix) for name in converted if name.startswith(prefix)}
    return listed({"Read": taken, "Read, of `com.microsoft`": microsoft, "Refused": standard - taken})


def tflite_operators():
    converted = set(tflite_reader.CONVERTERS)
    builtin = {name for name in vars(BuiltinOperator) if name.isupper()} - {"CUSTOM"}
    refused = {name for name in builtin - converted if not name.startswith(("STABLEHLO_", "PLACEHOLDER_"))}
    return listed({"Read": converted, "Refused, with the other STABLEHLO operators": refused})


def page():
    table, reasons = cells(OPERATORS | FUNCTION_ROWS)
    alike = {}
    for name in FUNCTION_ROWS:
        alike.setdefault(tuple(table.pop(name)), []).append(name)
    precisions = {"Precisions": [", ".join(find_target(name).precisions) for name in TARGETS]}
    return "\n".join(
        [
            INTRODUCTION,
            markdown("Operator", precisions | table),
            "## Functions of one tensor\n",
            markdown("Function", {", ".join(names): row for row, names in alike.items()}),
            "## Reasons\n",
            "".join(f"- {reason}\n" for reason in sorted(reasons)),
            "## ONNX\n",
            FILES,
            onnx_operators(),
            "## TFLite\n",
            tflite_operators(),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
