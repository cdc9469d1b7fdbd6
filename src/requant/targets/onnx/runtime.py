"""onnxruntime on the CPU, in this process."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from requant.errors import DataError, ToolError
from requant.numerics.encoding import Array

_FATAL_ONLY = 4  # Anything worse comes back as an exception.


def onnxruntime() -> ModuleType:
    """It reports usage to Microsoft unless it is told not to before it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    module: ModuleType = onnxruntime
    return module


def open_session(
    file: str, files: Mapping[str, bytes], level: str, config: Mapping[str, str], optimized: Path | None = None
) -> Any:
    """`level` names a GraphOptimizationLevel. `optimized` receives the graph that will run."""
    runtime = onnxruntime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _FATAL_ONLY
    if optimized is not None:
        options.optimized_model_filepath = str(optimized)
        config = {**config, "session.optimized_model_external_initializers_file_name": "weights"}
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    for name, weights in data_files(file, files).items():
        options.add_external_initializers_from_files_in_memory([name], [weights], [len(weights)])
    with _reported(ToolError, f"onnxruntime cannot load {file}"):
        return runtime.InferenceSession(files[file], options, ["CPUExecutionProvider"], enable_fallback=False)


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
