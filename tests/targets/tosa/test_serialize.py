import ctypes

import numpy as np
import pytest
from tosa_tools import tosa_serializer

from requant.errors import DataError
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.deserialize import boundary, deserialize, operator_results
from requant.targets.tosa.dialect import I8, I16, I32, I48
from requant.targets.tosa.schema import file_dtype
from requant.targets.tosa.serialize import serialize
from requant.targets.tosa.simulate import Simulator
from tests.support.integer_graphs import Net, assert_same, awkward_boundary, one_by_one, samples, small_cnn
from tests.support.reference_model import run_reference


@pytest.mark.parametrize("dtype", [I8, I16])
def test_a_graph_reads_back_as_it_was_written(dtype, capfd):
    graph = small_cnn(dtype)
    data = serialize(graph)
    read = deserialize(data)
    assert [(node.op, node.type) for node in read.operations] == [(node.op, node.type) for node in graph.operations]
    assert [node.name for node in read.operations[:-2]] == [node.name for node in graph.operations[:-2]]
    assert serialize(read) == data == serialize(small_cnn(dtype))
    assert "software version" not in capfd.readouterr().out


def through_arms_serializer(data):
    theirs = tosa_serializer.TosaSerializer("")
    assert theirs.deserializeFlatbuffer(data)
    return bytes(theirs.serialize())


@pytest.mark.parametrize("graph", [small_cnn(I8), small_cnn(I16)])
def test_arms_serializer_reads_the_file_and_writes_the_same_graph(graph, capfd):
    data = serialize(graph)
    assert serialize(deserialize(through_arms_serializer(data))) == data
    ctypes.CDLL(None).fflush(None)
    assert "software version" not in capfd.readouterr().out


@pytest.mark.parametrize(("dtype", "values"), [(I16, [-(2**15), 2**15 - 1, -1]), (I48, [-(2**47), 2**47 - 1, -1])])
def test_packed_constants(dtype, values):
    net = Net()
    data = serialize(net.finish({"y": net.constant(values, dtype=dtype)}))
    (node,) = deserialize(data).outputs["y"].inputs
    assert (node.dtype, node.data.tolist()) == (dtype, values)
    theirs = tosa_serializer.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
    theirs.addConst([3], file_dtype(dtype), np.array(values, dtype.numpy), "y")
    assert bytes(theirs.currRegion.currBasicBlock.getTensorByName("y").data) in data


def test_any_value_can_be_an_output():
    graph = awkward_boundary()
    data = serialize(graph)
    assert tuple(map(list, boundary(data))) == (["x", "a"], list(graph.outputs))
    batch = samples(graph, 1)
    assert_same(run_reference(data, one_by_one(batch))[0], one_by_one(Simulator(graph)(batch))[0])
    assert_same(Simulator(deserialize(data))(batch), Simulator(graph)(batch))


def test_inner_names_give_way_to_the_boundarys():
    net = Net()
    x = net.tensor("operand0", (2,))
    inner = net.add(tosa.Rescale(I16, (2**30,), (29,)), x)
    data = serialize(net.finish({inner.name: net.add(tosa.Clamp(0, 5), inner)}))
    assert run_reference(data, [{"operand0": np.array([2, 9])}])[0][inner.name].tolist() == [4, 5]


def test_equal_operands_are_stored_once():
    net = Net()
    x = net.tensor("x", (2,))
    for _ in range(10):
        x = net.add(tosa.Rescale(I8, (2**30,), (31,)), x)
    assert len(operator_results(serialize(net.finish({"y": x})))) == 10 + 3


def test_an_operand_that_does_not_fit_is_not_wrapped():
    net = Net()
    y = net.add(tosa.Rescale(I8, (2**31,), (31,)), net.tensor("x", (2,), I32))
    with pytest.raises(ValueError, match=r"multipliers .* does not fit int32"):
        serialize(net.finish({"y": y}))


def test_a_truncated_or_foreign_file_is_refused():
    data = serialize(small_cnn())
    for damaged in (b"", b"PK\x03\x04 not a program", *(data[:end] for end in range(4, len(data) - 16, 397))):
        with pytest.raises(DataError, match="damaged"):
            deserialize(damaged)


def test_a_changed_byte_never_gives_another_kind_of_error():
    net = Net()
    data = serialize(net.finish({"y": net.conv(net.tensor("x", (1, 2, 2, 1)), 1, kernel=1)}))
    refused = 0
    for place, byte in enumerate(np.random.default_rng(0).integers(0, 256, len(data)).tolist()):
        try:
            deserialize(data[:place] + bytes([byte]) + data[place + 1 :])
        except DataError:
            refused += 1
    assert refused > len(data) // 4
