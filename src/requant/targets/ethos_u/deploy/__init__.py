"""Put an Ethos-U program in the container that a firmware's runtime takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.util import find_spec

from requant.errors import Error, ToolError
from requant.manifest import GraphFile, Manifest
from requant.targets.ethos_u.deploy import c, pte, tflite
from requant.targets.ethos_u.deploy.image import Image
from requant.targets.ethos_u.stream import StreamError
from requant.targets.ethos_u.stream_check import check_stream, probe_inputs
from requant.targets.tosa.deserialize import deserialize


def check(formats: Iterable[str], name: str | None) -> None:
    if "pte" in formats and not find_spec("executorch"):
        raise Error('The format pte needs ExecuTorch. In requant\'s checkout, run: pip install ".[executorch]"')
    if name is not None:
        c.check_name(name)


def export(format: str, manifest: Manifest, files: Mapping[str, bytes], name: str) -> dict[str, bytes]:
    """The format's files by name, from a saved folder."""
    if manifest.entries:
        raise Error(f"The format {format!r} holds a program of one entry. Compile each entry by itself.")
    if len(manifest.graphs) > 1 or manifest.graphs[0].device != "npu":
        parts = "; ".join(f"{graph.file} ({graph.device}) gives {_results(graph)}" for graph in manifest.graphs)
        raise Error(
            f"The format {format!r} holds one graph that runs wholly on the NPU, but here {parts}. "
            "Cut the model at those tensors, and compile each NPU part by itself."
        )
    image = Image.of(manifest, files)
    if "stream_check" not in manifest.tools:
        _check_stream(image)
    if format == "c":
        return c.write(image, name)
    return pte.write(image) if format == "pte" else tflite.write(image)


def _check_stream(image: Image) -> None:
    """For a folder from a release that did not check what Vela wrote."""
    graph = deserialize(image.tosa)
    plain = {x.name for x in image.inputs if x.scale is None}
    try:
        check_stream(graph, image.stream, probe_inputs(graph, plain, image.first_call))
    except StreamError as error:
        raise ToolError(
            f"This folder's command stream would give wrong results on a board. {error} "
            "Compile the model again: a compile checks Vela's output, and avoids its faults."
        ) from error


def _results(graph: GraphFile) -> str:
    sources, names = graph.sources, (str(port.name) for port in graph.outputs)
    return ", ".join(f"{name!r} from {sources[name]}" if name in sources else repr(name) for name in names)
