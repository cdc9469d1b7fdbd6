"""Run a TOSA file on Arm's reference model, the oracle for the simulator.

It runs as the program that tosa-tools ships: as a library it ends the process on some errors, and loses int48 outputs.
"""

from __future__ import annotations

import json
import subprocess
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from requant.errors import ToolError
from requant.numerics.encoding import Array
from requant.targets.tosa.deserialize import boundary
from requant.targets.tosa.simulate.simulator import checked_input


def run_reference(tosa: bytes, samples: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
    """Each sample's outputs. An invalid file, or a result that TOSA leaves undefined, is a ToolError."""
    inputs, outputs = boundary(tosa)
    program = files("tosa_tools") / "bin" / "tosa_reference_model"
    input_files = [f"input{index}.npy" for index in range(len(inputs))]
    output_files = [f"output{index}.npy" for index in range(len(outputs))]
    description = {
        "tosa_file": "model.tosa",
        "ifm_name": list(inputs),
        "ifm_file": input_files,
        "ofm_name": list(outputs),
        "ofm_file": output_files,
    }
    results = []
    with TemporaryDirectory(prefix="requant-") as temporary:
        folder = Path(temporary)
        (folder / "model.tosa").write_bytes(tosa)
        (folder / "desc.json").write_text(json.dumps(description))
        for index, sample in enumerate(samples):
            for (name, type), file in zip(inputs.items(), input_files, strict=True):
                array = checked_input(sample, name, type)
                np.save(folder / file, array.astype(f"i{array.itemsize}", order="C"))
            command = [str(program), "--test_desc", str(folder / "desc.json"), "--tosa_level", "EIGHTK"]
            done = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
            )
            if done.returncode:
                raise ToolError(
                    f"Arm's reference model found sample {index} not valid (exit status {done.returncode}):\n"
                    f"{done.stdout.strip()}"
                )
            results.append(
                {
                    name: np.load(folder / file).astype(type.dtype.numpy).reshape(type.shape)
                    for (name, type), file in zip(outputs.items(), output_files, strict=True)
                }
            )
    return results
