"""What every benchmark shares: figures with their bounds, and the command that chooses, measures and prints them."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table

import requant


@dataclass(frozen=True)
class Figure:
    """One measurement. Its name ends with its unit, if it has one. A value that is text says why there is none."""

    name: str
    value: float | str
    at_least: float | None = None
    at_most: float | None = None
    baseline: float | None = None
    baseline_name: str = ""

    @classmethod
    def against(cls, name: str, value: float, baseline: float | None, source: str, ratio: float | None) -> "Figure":
        """A cost that may be at most `ratio` times its baseline."""
        if baseline is None:
            return cls(name, value)
        return cls(name, value, at_most=ratio and ratio * baseline, baseline=baseline, baseline_name=source)

    @property
    def met(self) -> bool | None:
        if isinstance(self.value, str):
            return False
        if self.at_least is not None:
            return bool(self.value >= self.at_least)
        return None if self.at_most is None else bool(self.value <= self.at_most)

    def cells(self) -> list[str]:
        bounds = [f"{sign} {show(x)}" for sign, x in (("≥", self.at_least), ("≤", self.at_most)) if x is not None]
        baseline = comparison = ""
        if self.baseline is not None and not isinstance(self.value, str):
            baseline = f"{show(self.baseline)} ({self.baseline_name})"
            if self.name.endswith(", dB"):  # A decibel is the logarithm of a ratio already.
                comparison = f"{self.value - self.baseline:+.2f} dB"
            elif self.baseline:
                comparison = f"{self.value / self.baseline:.3f}"
        verdict = {True: "yes", False: "NO", None: ""}[self.met]
        return [self.name, show(self.value), baseline, comparison, " ".join(bounds), verdict]


Row = tuple[str, Figure]
HEADINGS = ("Model", "Figure", "requant", "Baseline", "Ratio or difference", "Bound", "Met")


def show(value: float | str) -> str:
    if isinstance(value, str):
        return " ".join(value.split())[:200]
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def choices(flag: str, names: Iterable[str]) -> Callable:
    """A repeatable option that defaults to all of `names`."""
    names = list(names)
    return click.option(
        f"--{flag}", f"{flag}s", type=click.Choice(names), multiple=True, default=names, help="Only these. Repeatable."
    )


def outputs(command: Callable) -> Callable:
    file = click.Path(dir_okay=False, path_type=Path)
    command = click.option("--markdown", "markdown_file", type=file, help="Also write a Markdown table.")(command)
    return click.option("--json", "json_file", type=file, help="Also write the figures as JSON.")(command)


@contextmanager
def quiet_stdout() -> Iterator[None]:
    """Keep stdout for the table: the reference model prints from C."""
    sys.stdout.flush()
    kept = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def attempt(name: str, measure: Callable[[], Iterable[Figure]]) -> Iterator[Figure]:
    """A refusal or a crash is a missed figure, and the run goes on."""
    try:
        yield from measure()
    except requant.Error as error:
        yield Figure(name, f"refused: {error}")
    except Exception as error:
        traceback.print_exc()
        yield Figure(name, f"crashed: {error!r}")


def measure_all(subjects: Iterable, measures: Mapping[str, Callable], chosen: Sequence[str]) -> Iterator[Row]:
    for subject in subjects:
        for name in chosen:
            yield from ((subject.name, figure) for figure in attempt(name, partial(measures[name], subject)))


def publish(measurements: Iterable[Row], json_file: Path | None, markdown_file: Path | None) -> None:
    """Log rows as they come, print the table, and exit with 1 if a bound is missed."""
    rows = []
    with quiet_stdout():
        for model, figure in measurements:
            print(model, *filter(None, figure.cells()), sep=" | ", file=sys.stderr)
            rows.append((model, figure))
    lines = [(model, *figure.cells()) for model, figure in rows]

    table = Table(*HEADINGS, box=box.SIMPLE_HEAD)
    for line in lines:
        table.add_row(*line)
    Console(markup=False, width=None if sys.stdout.isatty() else 200).print(table)
    if json_file:
        records = [{"model": model, **asdict(figure), "met": figure.met} for model, figure in rows]
        json_file.write_text(json.dumps(records, indent=1) + "\n", "utf-8")
    if markdown_file:
        cells = [[cell.replace("|", "\\|") for cell in line] for line in (HEADINGS, ["---"] * len(HEADINGS), *lines)]
        markdown_file.write_text("".join(f"| {' | '.join(line)} |\n" for line in cells), "utf-8")
    sys.exit(int(any(figure.met is False for _, figure in rows)))
