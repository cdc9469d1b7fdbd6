"""The stream interpreter on Arm's published keyword-spotting vectors, which neither requant nor this Vela made.

FOLDER is `keyword_spotting_cnn_small_int8`, as in the alifsemi/sdk-alif repository under include/ethosu/models.
Each folder in it has input.h, output.h and one model_*.h for each chip: C arrays, the last of a .tflite file.
"""

import re
from pathlib import Path

import click
import numpy as np
from ethosu.vela.tflite.Model import Model

from benchmarks import harness
from benchmarks.harness import Figure
from requant.targets.ethos_u.stream import Interpreter, Placement, StreamProgram


def c_array(file):
    body = re.search(r"\[\d*\][^=;]*=\s*\{(.*?)\}", file.read_text("utf-8"), re.DOTALL)[1]
    return bytes(int(number, 16) for number in re.findall(r"0x[0-9a-fA-F]+", body))


def program_of(tflite):
    """The one operator reads commands, weights, the arena, the fast arena and the input. The arenas are one memory."""
    model = Model.GetRootAs(tflite)
    graph, metadata = model.Subgraphs(0), map(model.Metadata, range(model.MetadataLength()))
    (plan,) = (entry.Buffer() for entry in metadata if entry.Name() == b"OfflineMemoryAllocation")
    offsets = model.Buffers(plan).DataAsNumpy().view("<i4")[3:]
    commands, weights, arena, _, x = graph.Operators(0).InputsAsNumpy()
    (y,) = graph.Operators(0).OutputsAsNumpy()

    def data(index):
        return model.Buffers(graph.Tensors(index).Buffer()).DataAsNumpy().tobytes()

    def placement(index):
        return Placement(int(offsets[index]), (int(graph.Tensors(index).ShapeAsNumpy().prod()),), 1)

    size = placement(arena).shape[0]
    return StreamProgram(data(commands), data(weights), size, None, {"x": placement(x)}, {"y": placement(y)})


def measure(file):
    given, expected = (np.frombuffer(c_array(file.with_name(name)), np.int8) for name in ("input.h", "output.h"))
    found = Interpreter(program_of(c_array(file)))({"x": given[None]})["y"][0]
    yield Figure(f"outputs unlike Arm's, of {len(expected)}", int(np.count_nonzero(found != expected)), at_most=0)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@harness.outputs
def main(folder, json_file, markdown_file):
    if not (files := sorted(folder.rglob("model_*.h"))):
        raise click.UsageError(f"{folder} has no model_*.h.")
    rows = ((file.stem, x) for file in files for x in harness.attempt("vector", lambda file=file: measure(file)))
    harness.publish(rows, json_file, markdown_file)


if __name__ == "__main__":
    main()
