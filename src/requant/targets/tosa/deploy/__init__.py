"""Put an Ethos-U program in the container that a firmware's runtime takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from requant.errors import Error
from requant.targets.tosa.deploy import c, pte, tflite
from requant.targets.tosa.deploy.image import Image
from requant.targets.tosa.devices import DEVICES

__all__ = ["FORMATS", "export"]

_WRITERS: dict[str, Callable[[Image], dict[str, bytes]]] = {"pte": pte.write, "tflite": tflite.write, "c": c.write}
FORMATS = tuple(_WRITERS)


def export(format: str, manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The format's files by name, from a saved folder's manifest, as JSON data, and its files."""
    if format not in _WRITERS:
        raise Error(f"There is no format {format!r}. The formats are {', '.join(FORMATS)}.")
    if manifest["target"] not in DEVICES:
        raise Error(
            f"The format {format!r} holds an Ethos-U command stream, and this program is for {manifest['target']}. "
            "Compile it for an Ethos-U target, or save it with no formats."
        )
    graphs = manifest["graphs"]
    if len(graphs) > 1 or graphs[0]["device"] != "npu":
        parts = "; ".join(f"{graph['file']} ({graph['device']}) gives {_results(graph)}" for graph in graphs)
        raise Error(
            f"The format {format!r} holds one graph that runs wholly on the NPU, but here {parts}. "
            "Cut the model at those tensors, and compile each NPU part by itself."
        )
    return _WRITERS[format](Image.of(manifest, files))


def _results(graph: Mapping[str, Any]) -> str:
    sources, names = graph.get("sources", {}), (port["name"] for port in graph["outputs"])
    return ", ".join(f"{name!r} from {sources[name]}" if name in sources else repr(name) for name in names)
