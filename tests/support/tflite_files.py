"""Write small TFLite files, and run them on LiteRT and through the front end."""

import flatbuffers
import numpy as np
import pytest
import torch

from requant.frontends import tflite
from requant.frontends.file import capture_file
from requant.frontends.file_example import file_example
from requant.ir.evaluate import Interpreter
from requant.ir.verify import verify

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")


class File:
    """Tensors are their indices in the subgraph in hand. Where an operand is an array or a list, it is a constant."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
        self.graph = self.subgraph()

    def subgraph(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)
        return self.graph

    def tensor(self, shape=(), dtype="float32", scale=None, zero=0, axis=0, data=None, name=None, variable=False):
        tensor = schema.TensorT(shape=list(shape), type=getattr(schema.TensorType, dtype.upper()), isVariable=variable)
        tensor.name = name or f"t{len(self.model.subgraphs)}/{len(self.graph.tensors)}"
        if scale is not None:
            scales = np.atleast_1d(scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
            )
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, shape, *arguments, **more):
        self.graph.inputs.append(self.tensor(shape, *arguments, **more))
        return self.graph.inputs[-1]

    def constant(self, data, *arguments, **more):
        if not isinstance(data, np.ndarray | np.generic):
            data = np.array(data)
            data = data.astype({"i": "int32", "f": "float32"}.get(data.dtype.kind, data.dtype))
        return self.tensor(data.shape, data.dtype.name, *arguments, data=data, **more)

    def normal(self, *shape, deviation=0.5):
        return (self.random.standard_normal(shape) * deviation).astype(np.float32)

    def codes(self, shape, scale, dtype="int8", zero=0, axis=0, peak=127):
        """A quantized constant."""
        middle = 128 if dtype == "uint8" else 0
        return self.constant((self.random.integers(-peak, peak + 1, shape) + middle).astype(dtype), scale, zero, axis)

    def op(self, name, /, *operands, to=("float32",), count=1, options=None, intermediates=None, **fields):
        """`to` is the result's dtype, scale and zero point. `options` names the table that `fields` go to."""
        builtin = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(deprecatedBuiltinCode=min(builtin, 127), builtinCode=builtin)
        code.customCode = None if hasattr(schema.BuiltinOperator, name) else name
        code.version = 2 if name == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(code)
        inputs = [-1 if x is None else x if type(x) is int else self.constant(x) for x in operands]
        outputs = [self.tensor(fields.get("shape", ()), *to) for _ in range(count)]
        fields.pop("shape", None)
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, outputs, intermediates=intermediates)
        operator.customOptions = fields.pop("custom", None)
        if options:
            table = getattr(schema, f"{options}OptionsT")(**fields)
            union = "" if hasattr(schema.BuiltinOptions, f"{options}Options") else "2"
            setattr(operator, f"builtinOptions{union}", table)
            kind = getattr(getattr(schema, f"BuiltinOptions{union}"), f"{options}Options")
            setattr(operator, f"builtinOptions{union}Type", kind)
        self.graph.operators.append(operator)
        return outputs[0] if count == 1 else outputs

    def out(self, *arguments, **more):
        """An operator whose results are outputs."""
        results = self.op(*arguments, **more)
        self.graph.outputs += results if isinstance(results, list) else [results]
        return results

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, folder):
        (path := folder / "model.tflite").write_bytes(self.content())
        return path

    def samples(self, count):
        """Reals are normal, codes fill their type, and plain integers are 0 to 2."""

        def draw(tensor):
            dtype = next(name for name, kind in vars(schema.TensorType).items() if kind == tensor.type).lower()
            if "float" in dtype:
                return self.normal(*tensor.shape, deviation=1.0)
            low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if tensor.quantization else (0, 2)
            return self.random.integers(low, high + 1, tensor.shape).astype(dtype)

        main = self.model.subgraphs[0]
        return [tuple(torch.tensor(draw(main.tensors[index])) for index in main.inputs) for _ in range(count)]


def captured(path, sample=None, cut_at=()):
    file = tflite.read(path, cut_at)
    result = capture_file(file, file_example(file, sample, {}), {})
    verify(result.graph)
    return result


def outputs_of(function, samples):
    """Each output, stacked over the samples."""
    results = [torch.utils._pytree.tree_leaves(function(*sample)) for sample in samples]
    return [torch.stack(column) for column in zip(*results, strict=True)]


def assert_as_litert(file, folder, count=2, steps=1, atol=2e-5):
    """The float interpreter gives LiteRT's outputs, and its codes to within `steps`."""
    samples = file.samples(count)
    model = captured(file.save(folder), samples[0])
    assert model.reference_name == "the file on LiteRT", model.reference_name
    inputs, leaves = model.signature.inputs, model.signature.outputs
    feeds = [{leaf.name: leaf.real(x) for leaf, x in zip(inputs, sample, strict=True)} for sample in samples]
    results = list(Interpreter(model.graph).stream(feeds))
    for leaf, expected in zip(leaves, outputs_of(model.reference(), samples), strict=True):
        actual = torch.stack([leaf.own(result[leaf.name]) for result in results])
        where = f"{model.graph.outputs[leaf.name].source}: {{}}".format
        assert actual.dtype == expected.dtype, where("dtype")
        tolerances = {"atol": steps, "rtol": 0} if leaf.encoding else {"atol": atol, "rtol": 1e-4}
        torch.testing.assert_close(actual.double(), expected.double(), **tolerances, msg=where)
    return model
