"""One model for several targets, and the table that compares them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from requant.budget import duration
from requant.compiled import Compiled
from requant.errors import DataError, Error
from requant.pipeline import compile_model
from requant.report.report import Report
from requant.report.text import db, percent, size
from requant.request import Request
from requant.search.memo import Memo
from requant.targets.registry import find_target, target_names

_FIGURES = {
    "sqnr",
    "metric",
    "cycles",
    "milliseconds",
    "clock_mhz",
    "sram_bytes",
    "dram_bytes",
    "flash_bytes",
    "warning",
}


class Sweep(Mapping[str, Compiled | Error]):
    """Each target's program, or the refusal that it met. It prints as a table."""

    def __init__(self, results: Mapping[str, Compiled | Error]) -> None:
        self._results = dict(results)

    def __getitem__(self, target: str) -> Compiled | Error:
        return self._results[target]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def smallest(self) -> str | None:
        """Of the chips that meet the budgets, the one with the fewest MACs, and of those the oldest."""
        sized = [(macs, name) for name in self._reports if (macs := find_target(name).macs_per_cycle)]
        return min(sized)[1] if sized else None

    @property
    def _reports(self) -> dict[str, Report]:
        return {name: result.report for name, result in self.items() if isinstance(result, Compiled)}

    def to_dict(self) -> dict[str, Any]:
        """The table, as plain JSON data."""
        figures = {name: x.model_dump(mode="json", include=_FIGURES) for name, x in self._reports.items()}
        rows = [
            {"target": name, "error": None if name in figures else str(result)}
            | figures.get(name, dict.fromkeys(sorted(_FIGURES)))
            for name, result in self.items()
        ]
        return {"smallest": self.smallest, "targets": rows}

    def __str__(self) -> str:
        reports, smallest = self._reports, self.smallest
        remarks: dict[str, list[str]] = {}  # Targets often share one.
        rows = []
        for name, result in self.items():
            report = reports.get(name)
            verdicts = ["<- the smallest that meets the budgets"] * (name == smallest)
            if message := report.warning if report else str(result):
                verdicts.append("warning" if report else "refused")
                remarks.setdefault(message, []).append(name)
            rows.append({"Target": name, **(_cells(report) if report else {}), "": ", ".join(verdicts)})
        titles = [*dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row)]
        columns = [[title, *cells] for title in titles if any(cells := [row.get(title, "") for row in rows])]
        aligned = (
            [(cell.ljust if column[0] in ("Target", "") else cell.rjust)(max(map(len, column))) for cell in column]
            for column in columns
        )
        sections = ["\n".join("  ".join(line).rstrip() for line in zip(*aligned, strict=True))]
        sections += ["Cycles, times and memory are Vela's estimates."] * any(x.cycles for x in reports.values())
        sections += [f"{', '.join(names)}:\n  {message}" for message, names in remarks.items()]
        return "\n\n".join(sections)

    __repr__ = __str__


def _cells(report: Report) -> dict[str, str]:
    equal = min((output.exact for output in report.outputs if output.exact is not None), default=None)
    memory = {"SRAM": report.sram_bytes, "DRAM": report.dram_bytes, "Flash": report.flash_bytes}
    return {
        "SQNR": db(report.sqnr),
        "Equal to float": percent(equal),
        "Metric": f"{report.metric.program:.6g}" if report.metric else "",
        "Cycles": f"{report.cycles:,}" if report.cycles else "",
        "Time": duration(report.cycles, report.milliseconds),
        **{name: size(count) if count else "" for name, count in memory.items()},
    }


def matching_targets(globs: str | Iterable[str] | None) -> list[str]:
    """In the order given, and each once."""
    names: list[str] = []
    for glob in [globs] if isinstance(globs, str) else globs or ():
        names += [name for name in target_names() if fnmatchcase(name, str(glob))] or [find_target(glob).name]
    if not names:
        raise Error('No targets were given. Pass names or globs, such as "ethos-u*"; `requant targets` lists them.')
    return list(dict.fromkeys(names))


def sweep_model(arguments: Mapping[str, Any], targets: Iterable[str]) -> Sweep:
    """`arguments` are those of `compile`. What is wrong with them whatever the target is raised."""
    debug = arguments["debug"]
    # Pruning differs from chip to chip, and a debug folder shows only the passes that ran.
    memo = Memo(keeps=arguments["training"] is None and debug is None)
    requests = {
        name: replace(Request.read({**arguments, "target": name, "debug": debug and Path(debug, name)}), memo=memo)
        for name in targets
    }
    results: dict[str, Compiled | Error] = {}
    captured = None
    with ExitStack() as tools:
        for name, request in requests.items():
            try:
                request.check_target()
            except Error as refusal:
                results[name] = refusal
                continue
            tools.enter_context(request.target.reusing_tools())
            captured = captured or request.capture()
            try:
                results[name] = compile_model(request, captured)
            except Error as refusal:
                results[name] = refusal.with_traceback(None)  # Its frames hold every graph.
    if all(isinstance(result, DataError) for result in results.values()):
        raise DataError(str(next(iter(results.values()))))
    return Sweep(results)
