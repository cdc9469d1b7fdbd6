"""Put an Ethos-U program in the container that a firmware's runtime takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.util import find_spec

from requant.errors import Error, ToolError
from requant.manifest import Manifest
from requant.targets.ethos_u.deploy import c, pte, tflite
from requant.targets.ethos_u.deploy.expected import simulate
from requant.targets.ethos_u.deploy.image import Image, as_callback
from requant.targets.ethos_u.stream import StreamError
from requant.targets.ethos_u.stream_check import check_stream, probe_inputs
from requant.targets.tosa.deserialize import deserialize


def check(formats: Iterable[str], name: str | None, pinned: Mapping[str, str | None]) -> None:
    if "pte" in formats and not find_spec("executorch"):
        raise Error('The format pte needs ExecuTorch. In requant\'s checkout, run: pip install ".[executorch]"')
    if "pte" in formats and (unsigned := [input for input, dtype in pinned.items() if dtype == "uint16"]):
        raise Error(f"The format 'pte' takes no uint16, as the input {unsigned[0]} is. Pin it to int16.")
    if name is not None:
        c.check_name(name)


def export(format: str, manifest: Manifest, files: Mapping[str, bytes], name: str) -> dict[str, bytes]:
    """The format's files by name, from a saved folder."""
    if "stream_check" not in manifest.tools:
        _check_streams(manifest, files)
    if format == "c":
        return c.write(manifest, files, name)
    return pte.write(manifest, files) if format == "pte" else tflite.write(manifest, files)


def _check_streams(manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """For a folder from a release that did not check what Vela wrote."""
    image = Image.of(manifest, files, as_callback)
    samples = {file: x for entry in image.entries.values() for file, (x, _) in simulate(entry, files).graphs.items()}
    for file in (x for x in manifest.graphs if x.device == "npu" and x.file in samples):
        graph, plain = deserialize(files[file.file]), {str(x.name) for x in file.inputs if x.scale is None}
        try:
            check_stream(graph, image.streams[file.file], probe_inputs(graph, plain, samples[file.file]))
        except StreamError as error:
            raise ToolError(
                f"This folder's command stream would give wrong results on a board. {error} "
                "Compile the model again: a compile checks Vela's output, and avoids its faults."
            ) from error
