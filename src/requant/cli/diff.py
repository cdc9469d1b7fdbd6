"""`requant diff`: what changed between two saved folders."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from requant.budget import duration
from requant.cli.output import Result, table
from requant.manifest import Fixed, Manifest
from requant.runtime.folder import RECIPE, REPORT, read_folder

Fields = Mapping[str, Any]
_FIGURES = (
    *("sqnr", "cycles", "milliseconds", "sram_bytes", "dram_bytes", "flash_bytes"),
    *("perplexity", "kl", "cycles_per_token"),  # A language model's.
)
_ALWAYS_SHOWN = "dtype", "shape", "scale", "zero_point"
_LONGEST_SHOWN = 16  # Elements of a list.


@dataclass(frozen=True)
class _Saved:
    manifest: Manifest
    files: Mapping[str, bytes]

    def json(self, name: str) -> dict[str, Any]:
        data = json.loads(self.files.get(name, b"{}"))
        return data if isinstance(data, dict) else {}

    @property
    def tensors(self) -> dict[tuple[str, str, str], Fields]:
        """All that a caller relies on, by entry, role and name. `index` is the place among those of its role."""
        found: dict[tuple[str, str, str], Fields] = {}
        for entry, view in self.manifest.views.items():
            roles = {"input": view.inputs, "output": view.outputs, "tap": view.taps, "state": view.state}
            for role, leaves in roles.items():
                for index, leaf in enumerate(leaves):
                    fields = leaf.model_dump(mode="json", exclude={"calibrated", "label"})
                    name = getattr(leaf, "label", None) or fields.get("input") or fields["name"]
                    absent = dict.fromkeys(_ALWAYS_SHOWN)  # An output in parts has them in each part.
                    found[entry, role, f"#{index}" if isinstance(leaf, Fixed) else name] = (
                        absent | fields | {"index": index}
                    )
        return found

    @property
    def figures(self) -> Fields:
        report = self.json(REPORT)
        return {name: report.get(name) for name in _FIGURES}

    @property
    def settings(self) -> Fields:
        recipe = self.json(RECIPE)
        chosen = {name: recipe.get(name) for name in ("options", "techniques", "cuts", "trained", "architecture")}
        return {"target": self.manifest.target} | {
            name.removeprefix("options."): x for name, x in _flat(chosen | {"tools": self.manifest.tools})
        }

    @property
    def layers(self) -> Fields:
        """Each one's precision."""
        bits = ("a", "activation_bits"), ("w", "weight_bits")
        return {
            layer["node"]: "".join(f"{letter}{layer[key]}" for letter, key in bits if layer.get(key)) or "float"
            for layer in self.json(REPORT).get("layers", ())
        }


def diff_folders(old: Path, new: Path) -> Result:
    before, after = _Saved(*read_folder(old)), _Saved(*read_folder(new))
    changed = _changes(before.tensors, after.tensors)
    tensors = [{"entry": entry, "role": role, "name": name, **x} for (entry, role, name), x in changed.items()]
    figures, settings, layers = (
        _changes(getattr(before, name), getattr(after, name)) for name in ("figures", "settings", "layers")
    )
    files = {
        name: "added" if x["old"] is None else "removed" if x["new"] is None else "changed"
        for name, x in _changes(before.files, after.files).items()
    }
    several = len({*before.manifest.views, *after.manifest.views}) > 1
    sections: dict[str, Sequence[tuple[str, ...]]] = {
        "Inputs, outputs and state": [row for tensor in tensors for row in _tensor_rows(tensor, several)],
        "Figures": _rows(_changes(_readable(before.figures), _readable(after.figures))),
        "Settings": _rows(settings),
        "Layers": _rows(layers),
        "Files": list(files.items()),
    }
    verdict = "The inputs, outputs or state differ." if tensors else "The inputs, outputs and state are the same."
    shown = [f"{title}\n{table(('', *row) for row in rows)}" for title, rows in sections.items() if rows]
    data = {"tensors": tensors, "figures": figures, "settings": settings, "layers": layers, "files": files}
    return Result(data, "\n\n".join([*shown, verdict if shown else "Nothing changed."]), int(bool(tensors)))


def _changes(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, dict[str, Any]]:
    """None stands for what one side lacks."""
    return {key: {"old": old.get(key), "new": new.get(key)} for key in {**old, **new} if old.get(key) != new.get(key)}


def _flat(fields: Fields, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def _readable(figures: Fields) -> Fields:
    time = duration(figures["cycles"], figures["milliseconds"]) or None
    flat = _flat({**figures, "milliseconds": None, "time": time})
    return {name: f"{x:,}" if isinstance(x, int) else f"{x:.4g}" if isinstance(x, float) else x for name, x in flat}


def _tensor_rows(tensor: Fields, with_entry: bool) -> list[tuple[str, ...]]:
    title, old, new = (
        f"{tensor['role']} {tensor['name']}" + f"@{tensor['entry']}" * with_entry,
        tensor["old"],
        tensor["new"],
    )
    if old and new:
        return [(title, *row) for row in _rows(_changes(dict(_flat(old)), dict(_flat(new))))]
    fields = ", ".join(f"{name} {_shown(x)}" for name in _ALWAYS_SHOWN if (x := (old or new)[name]) is not None)
    return [(title, "added" if new else "removed", fields)]


def _rows(changes: Mapping[str, Fields]) -> list[tuple[str, ...]]:
    return [(name, f"{_shown(x['old'])} -> {_shown(x['new'])}") for name, x in changes.items()]


def _shown(value: Any) -> str:
    if (isinstance(value, list) and len(value) > _LONGEST_SHOWN) or (isinstance(value, str) and "\n" in value):
        kind = "values" if isinstance(value, list) else "characters"
        return f"{len(value):,} {kind} (sha256 {hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]})"
    return "none" if value is None else f"{value:.9g}" if isinstance(value, float) else str(value)
