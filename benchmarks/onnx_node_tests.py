"""ONNX's own node tests, through the front end and the float interpreter.

A case is tried with all its inputs given at run time, then with only the first, and then with none: the others are
weights of the file. Every form must give the stored outputs, or be refused as unsupported.
"""

import fnmatch
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import click
import numpy as np
import onnx
import torch
from onnx import numpy_helper

from benchmarks import harness
from benchmarks.harness import Figure
from requant.data.example import Example
from requant.errors import UnsupportedError
from requant.frontends.file import capture_file
from requant.frontends.onnx import read
from requant.frontends.onnx.reader import OLDEST_OPSET
from requant.ir.evaluate import Interpreter
from requant.ir.verify import verify

CASES = Path(onnx.__file__).parent / "backend/test/data/node"

MATCHES = "match, with inputs at run time"
AS_CONSTANTS = "match only with constant inputs"
LIKE_RUNTIME = "match onnxruntime, which differs from the stored outputs"
REFUSED = "are refused as unsupported"
FAILS = "fail"


def tensors(folder, kind, declared):
    """None stands for a sequence or an optional value."""
    files = (folder / f"test_data_set_0/{kind}_{index}.pb" for index in range(len(declared)))
    return [
        onnx.load_tensor(x) if y.type.HasField("tensor_type") else None for x, y in zip(files, declared, strict=True)
    ]


def written(model, inputs, given, path):
    """The model, with all but the first `given` inputs as weights."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for declared, tensor in list(zip(model.graph.input, inputs, strict=True))[given:]:
        if tensor is not None:
            model.graph.initializer.append(tensor)
            model.graph.initializer[-1].name = declared.name
    # A case has the opset in which its operator last changed.
    for opset in model.opset_import:
        opset.version = opset.version if opset.domain else max(opset.version, OLDEST_OPSET)
    onnx.save(model, path)
    return path


def interpreted(file, feed):
    arguments = tuple(torch.from_numpy(feed[port.name].copy()) for port in file.inputs)
    captured = capture_file(file, Example(arguments, {}, tuple(port.name for port in file.inputs)), {})
    verify(captured.graph)
    leaves = captured.signature
    outputs = Interpreter(captured.graph)({x.name: x.real(y) for x, y in zip(leaves.inputs, arguments, strict=True)})
    return [leaf.own(outputs[leaf.name]).numpy() for leaf in leaves.outputs]


def equal(actual, expected):
    """Floats within the tests' own relative tolerance, or within float32's rounding of the largest."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    rounding = 1e-3 if expected.dtype == np.float16 else 1e-6
    return np.allclose(actual, expected, 1e-3, rounding * max(peak, 1), equal_nan=True)


def outcome(folder, scratch):
    model = onnx.load(folder / "model.onnx")
    inputs, outputs = tensors(folder, "input", model.graph.input), tensors(folder, "output", model.graph.output)
    found, reason = [], ""
    for given in sorted({len(inputs), min(len(inputs), 1), 0}, reverse=True):
        try:
            file = read(written(model, inputs, given, scratch / "case.onnx"))
            names = [port.name for port in file.inputs]
            feed = {
                x.name: numpy_helper.to_array(y)
                for x, y in zip(model.graph.input, inputs, strict=True)
                if x.name in names
            }
            actual = interpreted(file, feed)
        except UnsupportedError as error:
            reason = str(error).splitlines()[:2][-1].strip().replace(str(scratch), "")
            continue
        except Exception as error:
            return FAILS, f"with {given} inputs: {error!r}"
        if all(map(equal, actual, map(numpy_helper.to_array, outputs))):
            found.append(MATCHES if given or not inputs else AS_CONSTANTS)
        elif (runtime := file.reference()) and all(map(equal, actual, runtime(feed))):
            found.append(LIKE_RUNTIME)
        else:
            return FAILS, f"with {given} inputs, an output differs"
    return found[0] if found else REFUSED, reason


def rows(pattern, listed):
    counts = Counter(dict.fromkeys((MATCHES, AS_CONSTANTS, LIKE_RUNTIME, REFUSED, FAILS), 0))
    with tempfile.TemporaryDirectory() as scratch:
        for folder in sorted(x for x in CASES.iterdir() if fnmatch.fnmatch(x.name, pattern)):
            kind, reason = outcome(folder, Path(scratch))
            counts[kind] += 1
            if kind == FAILS or (listed and kind != MATCHES):
                click.echo(f"{folder.name}: {kind}. {reason}", err=True)
    for kind, count in counts.items():
        yield f"onnx {onnx.__version__}", Figure(f"cases that {kind}", count, at_most=0 if kind == FAILS else None)


@click.command(help=__doc__)
@click.option("--case", "pattern", default="*", help="Only the cases whose names match this glob.")
@click.option("--list", "listed", is_flag=True, help="Name each case that does not simply match, with the reason.")
@harness.outputs
def main(pattern, listed, json_file, markdown_file):
    warnings.simplefilter("ignore")
    harness.publish(rows(pattern, listed), json_file, markdown_file)


if __name__ == "__main__":
    main()
