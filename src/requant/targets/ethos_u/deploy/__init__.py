"""Put an Ethos-U program in the container that a firmware's runtime takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from requant.errors import Error, ToolError
from requant.targets.ethos_u.deploy import c, pte, tflite
from requant.targets.ethos_u.deploy.c import DEFAULT_NAME, check_name
from requant.targets.ethos_u.deploy.image import Image
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.ethos_u.stream import Placement, StreamError, StreamProgram
from requant.targets.ethos_u.stream_check import check_stream, probe_inputs
from requant.targets.tosa.deserialize import deserialize

__all__ = ["DEFAULT_NAME", "FORMATS", "c_name", "check_name", "export", "format_of", "refusal"]

FORMATS = ("pte", "tflite", "c")
_SUFFIXES = {".pte": "pte", ".tflite": "tflite", ".c": "c", ".h": "c"}


def export(
    format: str, manifest: Mapping[str, Any], files: Mapping[str, bytes], name: str = DEFAULT_NAME
) -> dict[str, bytes]:
    """The format's files by name, from a saved folder's manifest, as JSON data, and its files."""
    if format not in FORMATS:
        raise Error(f"There is no format {format!r}. The formats are {', '.join(FORMATS)}.")
    if why := refusal(format, manifest):
        raise Error(why)
    image = Image.of(manifest, files)
    if "stream_check" not in manifest["tools"]:
        _check_stream(image)
    if format == "c":
        return c.write(image, name)
    return pte.write(image) if format == "pte" else tflite.write(image)


def refusal(format: str, manifest: Mapping[str, Any]) -> str | None:
    """Why no format can hold this program, if none can."""
    if manifest["target"] not in DEVICES:
        return (
            f"The format {format!r} holds an Ethos-U command stream, and this program is for {manifest['target']}. "
            "Compile it for an Ethos-U target, or save it with no formats."
        )
    graphs = manifest["graphs"]
    if len(graphs) > 1 or graphs[0]["device"] != "npu":
        parts = "; ".join(f"{graph['file']} ({graph['device']}) gives {_results(graph)}" for graph in graphs)
        return (
            f"The format {format!r} holds one graph that runs wholly on the NPU, but here {parts}. "
            "Cut the model at those tensors, and compile each NPU part by itself."
        )
    return None


def format_of(file: str) -> str | None:
    """The format that a saved folder's file belongs to, if any."""
    return _SUFFIXES.get(PurePath(file).suffix)


def c_name(files: Iterable[str]) -> str | None:
    """The name under which a saved folder has the C format, if it does."""
    return next((PurePath(file).stem for file in files if format_of(file) == "c"), None)


def _check_stream(image: Image) -> None:
    """For a folder from a release that did not check what Vela wrote."""
    graph = deserialize(image.tosa)
    inputs, outputs = (
        {x.name: Placement(x.offset, x.shape, x.dtype.itemsize) for x in side} for side in (image.inputs, image.outputs)
    )
    program = StreamProgram(image.commands, image.weights, image.arena_size, image.fast_arena_size, inputs, outputs)
    plain = {x.name for x in image.inputs if x.scale is None}
    try:
        check_stream(graph, program, probe_inputs(graph, plain, image.first_call))
    except StreamError as error:
        raise ToolError(
            f"This folder's command stream would give wrong results on a board. {error} "
            "Compile the model again: a compile checks Vela's output, and avoids its faults."
        ) from error


def _results(graph: Mapping[str, Any]) -> str:
    sources, names = graph.get("sources", {}), (port["name"] for port in graph["outputs"])
    return ", ".join(f"{name!r} from {sources[name]}" if name in sources else repr(name) for name in names)
