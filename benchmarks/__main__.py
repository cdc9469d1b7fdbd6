"""Run the benchmarks of speed and accuracy, beside ExecuTorch and onnxruntime's quantizer, and write their tables."""

import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks import harness

PAGE = Path(__file__).with_name("measurements.md")
SUITES = {
    "cnns": ["benchmarks.cnns"],
    "transformers": ["benchmarks.transformers"],
    "techniques": ["benchmarks.techniques"],
    "budgets": ["benchmarks.budgets"],
    "training": ["benchmarks.training"],
    "onnx_targets": ["benchmarks.onnx_targets", "models"],
}
HEADING = """\
# Measurements

`python -m benchmarks` writes this page, and [Results](../docs/results/README.md) sums it up. Cycles are Vela's
estimates, and HTP results are the emulator's. `cnns`, `transformers` and `onnx_targets` are at `effort="fast"`.
"Bound" is the limit that the benchmark sets for a figure, and "Met" says whether the figure is within it.
[README.md](README.md) has the method.
"""


def with_section(page: str, suite: str, table: Path) -> str:
    sections = dict(section.split("\n\n", 1) for section in page.split("\n## ")[1:])
    sections[suite] = table.read_text("utf-8")
    return "\n## ".join([HEADING, *(f"{name}\n\n{sections[name]}" for name in SUITES if name in sections)])


@click.command(
    help=f"{__doc__}\n\nFLAGS, such as WORKLOADS and --executorch ENV, go to each suite.",
    context_settings={"ignore_unknown_options": True},
)
@harness.choices("suite", SUITES)
@click.option("--page", type=click.Path(dir_okay=False, path_type=Path), default=PAGE, help="Where the tables go.")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def main(suites, page, flags):
    """Each suite's table replaces its own section of the page as soon as it is done."""
    missed = False
    for suite in suites:
        with tempfile.TemporaryDirectory() as scratch:
            table = Path(scratch) / "table.md"
            done = subprocess.run([sys.executable, "-m", *SUITES[suite], *flags, "--markdown", table])
            if not table.exists():
                raise click.ClickException(f"The suite {suite} failed, so its section of {page} is unchanged.")
            page.write_text(with_section(page.read_text("utf-8") if page.exists() else "", suite, table), "utf-8")
        missed |= done.returncode != 0
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
