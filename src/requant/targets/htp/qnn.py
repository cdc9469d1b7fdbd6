"""Qualcomm's compiler and emulator, each in a child process, so that a crash in them is only an error."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx_ir as onnx

from requant.errors import ToolError, UnsupportedError
from requant.ir import Node
from requant.numerics.encoding import Array
from requant.targets.htp.chips import Chip
from requant.targets.onnx.runtime import data_files
from requant.targets.onnx.writer import IR_VERSION

WORKER = Path(__file__).with_name("qnn_worker.py")
INSTALL = 'Install the extra from a checkout of requant: `pip install ".[qualcomm]"` (Linux or Windows).'

PROVIDER_OPTIONS = {"offload_graph_io_quantization": "0"}
SESSION_CONFIG = {
    "session.disable_cpu_ep_fallback": "1",
    "session.disable_double_qdq_remover": "1",  # It would change encodings on both sides of a conversion.
}

_VERBOSE, _WARNINGS = 0, 2
_TRAFFIC = re.compile(r"\b((?:spill|fill|read_total|write_total)_bytes)=(\d+)")
_LOG_LINES = 30


def installed() -> bool:
    return find_spec("onnxruntime_qnn") is not None


def context_file(file: str) -> str:
    return f"{file.removesuffix('.onnx')}_ctx.onnx"


@dataclass(frozen=True)
class Context:
    files: Mapping[str, bytes]
    qairt: str  # The version of Qualcomm's SDK that made it. A device needs that one, or a newer.
    traffic: Mapping[str, int]  # Bytes to and from DRAM in one call, by the compiler's count.
    half_precision: Mapping[str, int]  # How many of each of the compiler's own operators give fp16.


def compile_context(
    graphs: Sequence[str], files: Mapping[str, bytes], chip_options: Mapping[str, str], authors: Mapping[str, Node]
) -> Context:
    """Several graphs get one binary, which holds their weights once. The traffic is that of the last."""
    config = {"ep.context_enable": "1", "ep.context_embed_mode": "0"}
    sessions = {file: config | {"ep.context_file_path": context_file(file)} for file in graphs}
    if len(graphs) > 1:
        sessions = {file: own | {"ep.share_ep_contexts": "1"} for file, own in sessions.items()}
        sessions[graphs[-1]]["ep.stop_share_ep_contexts"] = "1"
    # Tracing makes the compiler list its final operators. The context binary is the same with and without it.
    provider = {"enable_htp_prepare_only": "1", "profiling_level": "optrace", "profiling_file_path": "profile.csv"}
    with closing(_Worker(files)) as worker:
        try:
            worker.start(sessions, {**chip_options, **provider}, _VERBOSE)
        except ToolError as error:
            if refused := _refused(worker.log, authors):
                raise UnsupportedError(
                    f"Qualcomm's compiler refuses {refused}. Try another precision for it in `overrides`, or write it "
                    "with other operators."
                ) from error
            raise
        stem = tuple(context_file(file).removesuffix(".onnx") for file in graphs)
        (qairt,) = {_finish_wrapper(worker.folder / context_file(file)) for file in graphs}
        made = {path.name: path.read_bytes() for path in sorted(worker.folder.iterdir()) if path.name.startswith(stem)}
        traffic = {name: int(count) for line in _lines(worker.log) for name, count in _TRAFFIC.findall(line)}
        half = Counter(kind for path in worker.folder.glob("*_schematic.bin") for kind in _half_precision(path))
        return Context(made, qairt, traffic, dict(sorted(half.items())))


def _finish_wrapper(path: Path) -> str:
    """Gives the SDK's version. onnxruntime writes its own newest IR version and opsets, which older ones refuse."""
    model = onnx.load(path)
    used = {"", *(node.domain for node in model.graph)}
    for domain in model.opset_imports.keys() - used:
        del model.opset_imports[domain]
    model.ir_version = IR_VERSION
    model.functions.clear()
    path.write_bytes(onnx.to_proto(model).SerializeToString(deterministic=True))
    version = next(node.attributes["ep_sdk_version"].as_string() for node in model.graph if node.op_type == "EPContext")
    return ".".join(version.removeprefix("v").split(".")[:3])


class HtpEngine:
    """The device where there is one, else the emulator. It runs the context binary if that was saved."""

    def __init__(self, file: str, files: Mapping[str, bytes], chip: Chip) -> None:
        if not installed():
            raise ToolError(f"The engine 'htp' needs Qualcomm's libraries. {INSTALL}")
        # Loading a binary that several graphs share crashes the emulator, so those are compiled again.
        shared = {name: data for name, data in data_files(file, files).items() if not name.startswith(file)}
        if shared or context_file(file) not in files:
            self._files = {file: files[file], **data_files(file, files)}
        else:
            file = context_file(file)
            self._files = {name: data for name, data in files.items() if name.startswith(file.removesuffix(".onnx"))}
        self._file, self._chip = file, chip
        self._worker: _Worker | None = None
        self._lock = threading.Lock()

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        with self._lock:
            worker, self._worker = self._worker, None  # One that fails or is interrupted is not asked again.
            if worker is None:
                worker = _Worker(self._files)
                worker.start({self._file: {}}, self._chip.provider_options(), _WARNINGS)
            outputs = worker.run(inputs)
            self._worker = worker
            return outputs


class _Worker:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        scratch = tempfile.TemporaryDirectory(prefix="requant-htp-", ignore_cleanup_errors=True)
        self._held = ExitStack()
        self.close = weakref.finalize(self, self._held.close)
        self.folder = Path(self._held.enter_context(scratch))
        self.log = self.folder / "log.txt"
        for name, data in files.items():
            (self.folder / name).write_bytes(data)

    def start(self, sessions: Mapping[str, Mapping[str, str]], provider: Mapping[str, str], severity: int) -> None:
        """`sessions` has each file's session config. The last one is what runs."""
        configs = {file: {**SESSION_CONFIG, **config} for file, config in sessions.items()}
        request = {"sessions": configs, "provider": {**PROVIDER_OPTIONS, **provider}}
        command = [sys.executable, "-P", str(WORKER), json.dumps(request | {"severity": severity})]
        environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
        with self.log.open("wb") as log:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, cwd=self.folder, env=environment, text=True
            )
        self._held.enter_context(suppress(OSError))  # A dead worker's pipe may fail to close.
        self._held.callback(self._held.enter_context(self._process).kill)
        self._await(f"load or compile {' and '.join(sessions)}")

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        np.savez(self.folder / "inputs.npz", *inputs.values(), names=list(inputs))
        with suppress(OSError):  # A worker that has died is found out by its missing reply.
            print(max(map(len, inputs.values())), file=self._process.stdin, flush=True)
        self._await("run the program")
        with np.load(self.folder / "outputs.npz") as stored:
            return {name: stored[f"arr_{index}"] for index, name in enumerate(stored["names"].tolist())}

    def _await(self, task: str) -> None:
        assert self._process.stdout is not None
        if (reply := self._process.stdout.readline().strip()) != "ok":
            cause = reply or f"They crashed, with exit status {self._process.wait()}."
            tail = "".join(deque((line for line in _lines(self.log) if "[V:" not in line), _LOG_LINES))
            raise ToolError(f"Qualcomm's libraries could not {task}. {cause}\nThe end of their log:\n{tail}")


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8", errors="replace") as lines:
        yield from lines


def _refused(log: Path, authors: Mapping[str, Node]) -> str:
    """The operations whose ONNX nodes failed validation."""
    refused: dict[str, None] = {}
    failed = False
    for line in _lines(log):
        if "Validation " in line:
            failed = "Validation FAILED" in line
        elif failed and (match := re.search(r"Operator type: (\w+) Node name: (.*) Node index", line)):
            node = authors.get(match[2].partition("_token_")[0])
            if node is not None and not match[1].endswith(("QuantizeLinear", "DequantizeLinear")):
                refused[f"{node.op.kind} in {node.source}"] = None
    return "; ".join(refused)


def _half_precision(schematic: Path) -> Iterator[str]:
    optimized, kind = False, None
    for line in _lines(schematic):
        optimized = optimized or line.startswith("graph_after_optimization")
        if "'operation':" in line:
            kind = line.split("'")[3]
        elif optimized and kind and "'dtype': 'Float16'" in line and not kind.startswith("$"):
            yield kind.removeprefix("q::")
