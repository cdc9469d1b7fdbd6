import struct
import sys

import numpy as np
import pytest
from ethosu.vela.tflite.Model import Model
from ethosu.vela.tflite.TensorType import TensorType

from requant.errors import DataError, Error
from requant.targets.ethos_u.stream import Interpreter, StreamProgram
from requant.targets.ethos_u.vela import _vela, settings_of
from tests.support.reference_model import run_reference


def test_tflite_has_the_manifests_tensors_at_velas_offsets(saved):
    data = saved.export("tflite")["model_vela.tflite"]
    assert Model.ModelBufferHasIdentifier(data, 0)
    model = Model.GetRootAs(data)
    graph = model.Subgraphs(0)
    assert model.Metadata(0).Name() == b"OfflineMemoryAllocation"
    offsets = model.Buffers(model.Metadata(0).Buffer()).DataAsNumpy().view("<i4")[3:]
    for side, indices in (("input", graph.InputsAsNumpy()), ("output", graph.OutputsAsNumpy())):
        for index, port in zip(indices, saved.ports(side), strict=True):
            tensor = graph.Tensors(index)
            assert tensor.Name().decode() == port["name"]
            assert tensor.ShapeAsNumpy().tolist() == saved.file_shape(port["name"])
            assert tensor.Type() == getattr(TensorType, port["dtype"].upper())
            assert tensor.Quantization().ScaleAsNumpy().tolist() == [np.float32(port["scale"])]
            assert tensor.Quantization().ZeroPointAsNumpy().tolist() == [port["zero_point"]]
            assert offsets[index] == saved.offset(port["name"])
    assert graph.OperatorsLength() == 1
    for place, key in enumerate(("cmd_data", "weight_data")):
        stored = model.Buffers(graph.Tensors(graph.Operators(0).Inputs(place)).Buffer()).DataAsNumpy().tobytes()
        assert stored == saved.vela[key].tobytes()
        assert data.index(stored) % 16 == 0


def regions(data):
    """What the kernel finds: the operator, and the name, size and planned offset of its first four inputs."""
    model = Model.GetRootAs(data)
    graph, code = model.Subgraphs(0), model.OperatorCodes(0)
    operator = graph.Operators(0)
    plan = model.Buffers(model.Metadata(0).Buffer()).DataAsNumpy().view("<i4").tolist()
    assert plan[:3] == [0, 1, graph.TensorsLength()] and model.Buffers(0).DataLength() == 0
    indices = operator.InputsAsNumpy().tolist()
    assert sorted(indices[4:]) == sorted(graph.InputsAsNumpy())
    kind = model.Version(), code.BuiltinCode(), code.DeprecatedBuiltinCode(), code.CustomCode(), code.Version()
    tensors = [(graph.Tensors(index).Name(), graph.Tensors(index).Shape(0), plan[3 + index]) for index in indices[:4]]
    return (*kind, operator.CustomOptionsAsNumpy().tobytes()), tensors


def test_tflite_is_velas_own_but_for_arenas_that_do_not_overlap(saved):
    data = saved.export("tflite")["model_vela.tflite"]
    kind, tensors = regions(data)
    with _vela(saved.files["model.tosa"], settings_of(saved.tools), "--output-format=tflite") as folder:
        velas_kind, velas = regions((folder / "model_vela.tflite").read_bytes())
    assert (kind, tensors[:2]) == (velas_kind, velas[:2])
    arena, fast = (b"scratch", saved.arena_size, 0), (b"scratch_fast", saved.fast_size, saved.arena_size)
    assert tensors[2:] == [arena, fast if "u85" in saved.target else arena]
    assert [name for name, *_ in tensors] == [name for name, *_ in velas]
    assert f" {saved.arena_size + saved.fast_size} bytes" in Model.GetRootAs(data).Description().decode()


def test_tflite_runs_right_in_one_tensor_arena(saved):
    """As TensorFlow Lite Micro lays it out, with a driver that has no fast memory."""
    model = Model.GetRootAs(saved.export("tflite")["model_vela.tflite"])
    graph = model.Subgraphs(0)
    plan = model.Buffers(model.Metadata(0).Buffer()).DataAsNumpy().view("<i4")[3:]
    memory = np.full(saved.arena_size + saved.fast_size, 0x55, np.int8)

    def view(index):
        tensor = graph.Tensors(index)
        dtype = np.int16 if tensor.Type() == TensorType.INT16 else np.int8
        return np.ndarray(tensor.ShapeAsNumpy(), dtype, memory, plan[index])

    sample, operands = saved.example | {"memory": saved.initial}, graph.Operators(0).InputsAsNumpy()
    for index in graph.InputsAsNumpy():
        view(index)[:] = sample[graph.Tensors(index).Name().decode()]
    constants = (model.Buffers(graph.Tensors(index).Buffer()).DataAsNumpy().tobytes() for index in operands[:2])
    Interpreter(StreamProgram(*constants, 0, 0)).execute(*map(view, operands[2:4]))
    (expected,) = run_reference(saved.files["model.tosa"], [sample])
    for index in graph.OutputsAsNumpy():
        np.testing.assert_array_equal(view(index), expected[graph.Tensors(index).Name().decode()])


@pytest.mark.parametrize("format", ["c", "tflite", "pte"])
def test_a_stream_that_was_never_checked_is_checked_first(miscompiled, format):
    with pytest.raises(Error, match=r"wrong results on a board.*Compile the model again"):
        miscompiled.export(format)


def test_pte_refuses_an_input_that_executorch_would(saved):
    inputs = [saved.inputs[0], saved.inputs[1] | {"dtype": "uint16"}]
    with pytest.raises(Error, match=r"input level.*no uint16.*int16"):
        saved.export("pte", inputs=inputs)


def blocks(payload):
    found = {}
    while payload:
        name, size, reserved = struct.unpack_from("<16sI12s", payload)
        assert reserved == bytes(12)
        found[name.rstrip(b"\0").decode()] = payload[32 : 32 + size]
        payload = payload[32 + (size + 15) // 16 * 16 :]
    return found


def test_pte_reads_back_with_executorch(saved):
    program = pytest.importorskip("executorch.exir._serialize._program")
    from executorch.backends.arm.arm_vela import vela_bin_pack_io

    data = saved.export("pte")["model.pte"]
    read = program.deserialize_pte_binary(data).program
    (plan,) = read.execution_plan
    (delegate,) = plan.delegates
    (instruction,) = plan.chains[0].instructions
    assert (plan.name, delegate.id, plan.operators) == ("forward", "EthosUBackend", [])
    assert instruction.instr_args.args == plan.inputs + plan.outputs

    payload = read.backend_delegate_data[delegate.processed.index].data
    assert data.index(payload) % 16 == 0
    expected = {
        "vela_bin_stream": b"",
        "cmd_data": saved.vela["cmd_data"].tobytes(),
        "weight_data": saved.vela["weight_data"].tobytes(),
        "scratch_size": struct.pack("<I", saved.arena_size),
    }
    for side, values in (("input", plan.inputs), ("output", plan.outputs)):
        ports = saved.ports(side)
        for value, port in zip(values, ports, strict=True):
            tensor = plan.values[value].val
            assert tensor.sizes == saved.file_shape(port["name"])
            assert tensor.scalar_type.name == {"int8": "CHAR", "int16": "SHORT"}[port["dtype"]]
            assert list(tensor.dim_order) == list(range(len(tensor.sizes)))
        order = [list(getattr(saved.graph, f"{side}s")).index(port["name"]) for port in ports]
        reordered = {key: array[order] for key, array in saved.vela.items() if key.startswith(side)}
        expected[f"{side}s"] = vela_bin_pack_io(side, reordered)
    assert list(blocks(payload).items()) == [*expected.items(), ("vela_end_stream", b"")]
    assert saved.export("pte")["model.pte"] == data


def test_pte_without_executorch_names_the_extra(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch", None)
    with pytest.raises(Error, match=r'pip install ".\[executorch\]"'):
        saved.export("pte")


def test_a_manifest_that_does_not_match_the_stream_is_refused(saved):
    with pytest.raises(DataError, match="lacks the input level"):
        saved.export("c", inputs=saved.inputs[:1])
