"""onnxruntime on the CPU, in this process."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from requant.errors import DataError, ToolError
from requant.frontends.onnx_runtime import onnxruntime, session_options
from requant.numerics.encoding import Array


def open_session(
    file: str, files: Mapping[str, bytes], level: str, config: Mapping[str, str], optimized: Path | None = None
) -> Any:
    """`level` names a GraphOptimizationLevel. `optimized` receives the graph that will run."""
    options = session_options(level)
    if optimized is not None:
        options.optimized_model_filepath = str(optimized)
        config = {**config, "session.optimized_model_external_initializers_file_name": "weights"}
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    for name, weights in data_files(file, files).items():
        options.add_external_initializers_from_files_in_memory([name], [weights], [len(weights)])
    with _reported(ToolError, f"onnxruntime cannot load {file}"):
        return onnxruntime().InferenceSession(files[file], options, ["CPUExecutionProvider"], enable_fallback=False)


class SessionEngine:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs = [value.name for value in session.get_inputs()]
        self._outputs = [value.name for value in session.get_outputs()]

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        samples = range(max(map(len, inputs.values()), default=1))
        feeds = ({name: np.asarray(inputs[name][index], order="C") for name in self._inputs} for index in samples)
        with _reported(DataError, "onnxruntime cannot run the program on these inputs"):
            results = [self._session.run(self._outputs, feed) for feed in feeds]
        return {name: np.array(column) for name, column in zip(self._outputs, zip(*results, strict=True), strict=True)}


@contextmanager
def _reported(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions have no common base.
        raise kind(f"{what}: {error}") from error


def data_files(file: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The external data that `file` names."""
    return {name: data for name, data in files.items() if name.endswith(".data") and name.encode() in files[file]}
