"""Qualcomm's compiler and emulator, run as a script in a process of their own. It imports nothing of requant.

Its one argument is a JSON object. It opens sessions, and then answers each line on stdin by running the last on the
samples in inputs.npz and writing outputs.npz. Each step ends with one line on stdout: "ok", or an error.
"""

import json
import os
import sys
from typing import Any, TextIO

import numpy as np


def open_sessions(sessions: dict[str, dict[str, str]], provider: dict[str, str], severity: int) -> list[Any]:
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.set_default_logger_severity(severity)  # The provider reads it as it is registered.
    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    opened = []
    for file, config in sessions.items():
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = severity, 1
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), **provider})
        # Otherwise a failed run is repeated on the CPU, and its answer returned.
        opened.append(onnxruntime.InferenceSession(file, options, enable_fallback=False))
    return opened


def run(session: Any, count: int) -> None:
    """Arrays are stored by position, since a name may be any text."""
    with np.load("inputs.npz") as stored:
        names, arrays = stored["names"].tolist(), [stored[f"arr_{index}"] for index in range(len(stored) - 1)]
    inputs = {value.name: arrays[names.index(value.name)] for value in session.get_inputs()}
    feeds = ({name: np.asarray(array[index], order="C") for name, array in inputs.items()} for index in range(count))
    columns = zip(*(session.run(None, feed) for feed in feeds), strict=True)
    np.savez("outputs.npz", *map(np.stack, columns), names=[value.name for value in session.get_outputs()])


def serve(replies: TextIO) -> None:
    sessions = open_sessions(**json.loads(sys.argv[1]))
    print("ok", file=replies, flush=True)
    for line in sys.stdin:
        run(sessions[-1], int(line))
        print("ok", file=replies, flush=True)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as private_stdout:
        os.dup2(2, 1)  # The libraries print to both streams.
        try:
            serve(private_stdout)
        except Exception as error:
            print(" ".join(f"{type(error).__name__}: {error}".split()), file=private_stdout)
