"""The largest error of 16-bit tables over all input codes, in output steps, on Arm's reference model."""

from functools import partial

import click
import numpy as np
import torch
from torch import nn

from benchmarks import baselines, harness, oracles
from benchmarks.harness import Figure
from benchmarks.subjects import Subject

# The function, its range, and the bound.
TABLES = {
    "sigmoid": (torch.sigmoid, -8, 8, 1.5),
    "tanh": (torch.tanh, -8, 8, 3),
    "gelu": (nn.functional.gelu, -64, 64, 3),
    "exp": (torch.exp, -16, 0, 10),
    "rsqrt": (torch.rsqrt, 0.1, 10, 100),
    "reciprocal": (torch.reciprocal, 1, 16, 8),
}
CODES = np.arange(-(2**15), 2**15)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def errors(name):
    function, low, high, bound = TABLES[name]
    sweep = [(torch.linspace(low, high, CODES.size).reshape(1, 256, 256),)]
    program = Subject(name, Apply(function).eval(), sweep, sweep).program(target="tosa", precision="a16w8")
    reference = oracles.Reference(program.folder)
    (source,), (result,) = reference.manifest["inputs"], reference.manifest["outputs"]

    real = source["scale"] * (CODES - source["zero_point"])
    inside = (real >= low) & (real <= high)
    exact = function(torch.from_numpy(real[inside])).numpy()
    steps = (
        reference([real.reshape(source["shape"])])[result["name"]].ravel()[inside].astype(int) - result["zero_point"]
    )
    error = float(np.abs(steps - exact / result["scale"]).max())
    baseline = baselines.EXECUTORCH_TABLE_ERROR[name]
    yield Figure(f"largest error on [{low}, {high}], steps", error, None, bound, baseline, "ExecuTorch")
    # A wider output range would make each step larger, and the error in steps smaller.
    yield Figure(
        "largest output code, over the function's peak", 32767 * result["scale"] / np.abs(exact).max(), None, 2
    )


@click.command(help=__doc__)
@harness.choices("model", TABLES)
@harness.outputs
def main(models, json_file, markdown_file):
    rows = ((name, figure) for name in models for figure in harness.attempt("error", partial(errors, name)))
    harness.publish(rows, json_file, markdown_file)


if __name__ == "__main__":
    main()
