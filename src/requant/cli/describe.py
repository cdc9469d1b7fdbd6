"""`requant inspect` and `requant targets`."""

from __future__ import annotations

from pathlib import Path

from requant.cli.output import Result, table
from requant.manifest import Fixed, Joined, Manifest, Port, ports_of
from requant.runtime.folder import read_folder
from requant.targets.registry import find_target, target_names


def describe_program(folder: Path) -> Result:
    manifest, _ = read_folder(folder)
    sections = [f"Target: {manifest.target}"]
    for name, view in manifest.views.items():
        sections += [f"Entry {name}, which calls {manifest.entries[name].method}"] if manifest.entries else []
        sections += _entry(view)
    sections.append(table((name, f"{checksum.bytes:,} bytes") for name, checksum in manifest.files.items()))
    return Result(manifest.model_dump(mode="json"), "\n\n".join(sections))


def _entry(manifest: Manifest) -> list[str]:
    def row(role: str, label: str, port: Port) -> tuple[object, ...]:
        order = port.permutation and list(port.permutation)
        name = label if port.name == label else f"{label} ({port.name or 'not read'})"
        return role, name, list(port.shape), port.dtype, port.scale and f"{port.scale:.9g}", port.zero_point, order

    edges = [
        ("", "Name", "Shape", "Type", "Scale", "Zero point", "Permutation"),
        *(row("input", entry.label, entry) for entry in manifest.tensors),
        *(row("output", e.label, port) for e in manifest.outputs if not isinstance(e, Fixed) for port in ports_of(e)),
        *(row("tap", tap.module, tap) for tap in manifest.taps),
        *(row("state", f"{x.output} -> {x.input}" if x.output else x.input, x) for x in manifest.state),
    ]
    sections = [table(edges)]
    sections += [
        f"{entry.label} takes raw values: the model's are (raw - {list(entry.mean)}) / {list(entry.std)}"
        for entry in manifest.tensors
        if entry.mean and entry.std
    ]
    sections += [
        f"The parts of {entry.label} interleave along axis {entry.axis}, as its `order` in the manifest says"
        for entry in manifest.outputs
        if isinstance(entry, Joined) and entry.order
    ]
    for graph in manifest.graphs:
        heading = f"{graph.file} ({graph.device}): {sum(graph.operators.values())} operators"
        sections.append(f"{heading}\n{table(('', *counted) for counted in graph.operators.items())}")
    return sections


def describe_targets() -> Result:
    targets = [(x.name, x.precisions, dict(x.defaults)) for x in map(find_target, target_names())]
    rows = [
        (name, " ".join(precisions), " ".join(f"{key}={value}" for key, value in settings.items()))
        for name, precisions, settings in targets
    ]
    data = [dict(zip(("name", "precisions", "defaults"), target, strict=True)) for target in targets]
    return Result({"targets": data}, table([("Target", "Precisions", "Defaults"), *rows]))
