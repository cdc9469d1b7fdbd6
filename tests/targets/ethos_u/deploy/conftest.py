import io
import json

import numpy as np
import pytest
import safetensors.numpy

from requant.manifest import Manifest
from requant.options import Options
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.ethos_u.vela import run_vela
from requant.targets.ethos_u.vela_settings import Settings
from requant.targets.registry import find_target
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I8, I16, I32
from requant.targets.tosa.serialize import serialize
from tests.support.integer_graphs import Net, one_by_one, samples

ODD_NAME = 'scores "*/\\ é??/\n#x'


def port(name, shape, dtype="int8", scale=0.5, zero_point=0, permutation=None):
    return {
        "name": name,
        "shape": shape,
        "dtype": dtype,
        "scale": scale,
        "zero_point": zero_point,
        "permutation": permutation,
    }


class Saved:
    """A program with all that a manifest can describe, listed in another order than the file's."""

    def __init__(self, target, shifts=(11, 12)):
        net = Net()
        memory, level = net.tensor("memory", (1, 4, 3, 8)), net.tensor("level", (5,), I16)
        image = net.add(tosa.Reshape((1, 4, 3, 6)), net.tensor("image", (1, 4, 6, 3)))
        terms = zip((net.conv(net.conv(image, 16), 8), memory), shifts, strict=True)
        wide = [net.add(tosa.Rescale(I32, (2**30,), (shift,)), x) for x, shift in terms]
        mixed = net.add(tosa.Rescale(I8, (2**30 + 12345,), (61 - shifts[0],)), net.add(tosa.Binary("ADD"), *wide))
        outputs = {
            "next": mixed,
            ODD_NAME: net.table(level),
            "boxes": net.conv(mixed, 2),
            "classes": net.conv(mixed, 3),
        }
        self.graph = net.finish(outputs)
        data = serialize(self.graph)
        result = run_vela(data, Settings.of(DEVICES[target], Options(target=target)))
        self.vela = dict(np.load(io.BytesIO(result.npz)))
        sizes = (int(self.vela[key]) for key in ("scratch_size", "scratch_fast_size"))
        self.arena_size, self.fast_size = (-(-size // 32) * 32 for size in sizes)
        (self.example,) = one_by_one(samples(self.graph, 1))
        del self.example["memory"]
        self.files = {
            "model.tosa": data,
            "model_vela.npz": result.npz,
            "example.safetensors": safetensors.numpy.save(self.example),
        }
        self.inputs = [
            port("image", [1, 3, 4, 6], scale=0.0173, zero_point=-14, permutation=[0, 2, 3, 1]),
            port("level", [5], "int16", scale=2**-9),
        ]
        parts = [port("boxes", [1, 4, 3, 2], scale=3.25, zero_point=3), port("classes", [1, 4, 3, 3], zero_point=-128)]
        self.outputs = [*parts, port(ODD_NAME, [5], "int16", scale=1e-7)]
        self.state = port("memory", [1, 4, 3, 8], zero_point=3)
        self.initial = np.arange(96, dtype=np.int8).reshape(1, 4, 3, 8)
        kept = {"input": "memory", "output": "next", "kind": "buffer", "initial": self.initial.ravel().tolist()}
        self.target, self.tools = target, json.loads(json.dumps(result.tools))
        self.described = {
            "inputs": [port(None, [2]), *self.inputs, port(None, None, None, None, None) | {"value": 1}],
            "outputs": [{"shape": [1, 4, 3, 5], "axis": 3, "parts": parts, "order": [2, 0, 3, 1, 4]}, self.outputs[2]],
            "state": [self.state | kept],
        }

    def export(self, format, name="model", files=(), **changes):
        """`changes` replace the manifest's inputs, outputs or state."""
        inputs, outputs, state = (self.described | changes).values()
        labels = {"label": "", "model_dtype": "float32"}
        graph = {"file": "model.tosa", "device": "npu", "outputs": self.ports("output")}
        manifest = Manifest(
            target=self.target,
            graphs=[graph | {"inputs": [x for x in (*inputs, *state) if x["name"]]}],
            inputs=[x | labels for x in inputs],
            outputs=[x | labels for x in outputs],
            state=state,
            nesting={
                "arguments": {f"x{index}": index for index in range(len(inputs))},
                "positions": [],
                "result": {"kind": "tuple", "items": list(range(len(outputs)))},
            },
            tools=self.tools,
        )
        return find_target(self.target).export(format, manifest, self.files | dict(files), name)

    def ports(self, side):
        """What every format must list, in order."""
        return [*self.inputs, self.state] if side == "input" else [*self.outputs, self.state | {"name": "next"}]

    def file_shape(self, name):
        return list({**self.graph.inputs, **self.graph.outputs}[name].shape)

    def offset(self, name):
        side = "input" if name in self.graph.inputs else "output"
        return int(self.vela[f"{side}_offset"][list(getattr(self.graph, f"{side}s")).index(name)])


@pytest.fixture(scope="session", params=["ethos-u55-128", "ethos-u85-256"])
def saved(request):
    return Saved(request.param)


@pytest.fixture(scope="session")
def miscompiled():
    """For U55, Vela 5.2 gets an ADD of operands with unequal whole factors wrong, unless the larger is 2^19."""
    return Saved("ethos-u55-128", shifts=(20, 21))
