import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from requant.errors import DataError, ToolError
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I8, I16, I32, I48
from requant.targets.tosa.serialize import serialize
from requant.targets.tosa.simulate import Simulator, UndefinedError, gemm, simulator, threads, tuned
from tests.support.integer_graphs import Net, assert_same, one_by_one, samples, small_cnn
from tests.support.reference_model import run_reference


@pytest.fixture(params=["numpy", "direct", "matrix"])
def fast(request, monkeypatch):
    """Each way that a tuned simulator can run, whichever this processor would choose."""
    monkeypatch.setattr(simulator, "_should_compile", lambda elements: request.param != "numpy")
    if request.param == "direct":
        monkeypatch.setattr(gemm, "has_integer_product", lambda: False)
    elif request.param == "matrix" and not gemm.has_integer_product():
        monkeypatch.setattr(gemm, "has_integer_product", lambda: True)
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Slow, and exact.
    return Simulator


def assert_equals_plain(fast, graph, batch):
    expected = Simulator(graph, plain=True)(batch)
    assert_same(fast(graph)(batch), expected)
    return expected


@pytest.mark.parametrize("dtype", [I8, I16])
def test_a_network_equals_the_reference_model(fast, dtype):
    graph = small_cnn(dtype)
    batch = samples(graph, 3)
    results = one_by_one(assert_equals_plain(fast, graph, batch))
    assert len(np.unique(results[0]["features"])) > 50
    for result, expected in zip(results, run_reference(serialize(graph), one_by_one(batch)), strict=True):
        assert_same(result, expected)


@pytest.mark.parametrize("seed", range(20))
def test_random_convolutions(fast, seed):
    net = Net(seed)
    batch, height, width, channels, outputs, kernel, stride, dilation = (
        int(net.random.integers(1, most + 1)) for most in (2, 9, 9, 40, 40, 4, 3, 2)
    )
    x = net.tensor("x", (batch, height + 1, width + 1, channels), (I8, I16)[seed % 2])
    dense = net.conv(x, outputs, kernel, stride, dilation)
    depthwise = net.conv(x, channels * (1 + seed % 3), kernel, stride, dilation, depthwise=True)
    graph = net.finish({"dense": dense, "sums": dense.inputs[0], "depthwise": depthwise})
    assert_equals_plain(fast, graph, samples(graph, 1 + seed % 3, seed))


@pytest.mark.parametrize("dtype", [I8, I16])
def test_long_sums_of_extreme_values(fast, dtype):
    """These saturate 16-bit pairs, and pass 2^24 and, from int16, 2^31."""
    net = Net()
    x = net.tensor("x", (1, 1, 3, 4099), dtype)
    weight = np.full((3, 1, 1, 4099), 127, np.int8)
    weight[1], weight[2, ..., ::2] = -128, -128
    bias = net.constant([1, 2, 3], dtype=I32 if dtype is I8 else I48)
    conv = net.add(tosa.Conv2d(input_zp=127 if dtype is I8 else 0), x, net.constant(weight), bias)
    rows = net.add(tosa.Reshape((1, 3, 4099)), x)
    square = net.add(tosa.MatMul(*[127 if dtype is I8 else 0] * 2), rows, net.add(tosa.Transpose((0, 2, 1)), rows))
    graph = net.finish({"conv": conv, "square": square})
    batch = samples(graph, 2)
    batch["x"][0, 0, 0, 0], batch["x"][0, 0, 0, 1] = dtype.bounds
    assert_equals_plain(fast, graph, batch)


def test_every_way_to_broadcast(fast):
    net, shape = Net(), (3, 7, 2, 37)
    x, outputs = net.tensor("x", shape, I16), {}
    for kept in np.ndindex(2, 2, 2, 2):
        other = net.tensor(f"other{kept}", tuple(size**keep for size, keep in zip(shape, kept, strict=True)), I16)
        fixed = net.constant(net.random.integers(-99, 99, other.shape), dtype=I32)
        outputs[f"y{kept}"] = net.add(tosa.Binary("SUB"), fixed, net.add(tosa.Mul(), x, other))
    graph = net.finish(outputs)
    assert_equals_plain(fast, graph, samples(graph, 3))


def test_threads_batches_and_bands_change_nothing(fast, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(threads, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(simulator, "BATCH_ELEMENTS", 2000)
    monkeypatch.setattr(tuned, "_WINDOW_BYTES", 500)
    graph = small_cnn()
    batch = samples(graph, 5)
    plain = Simulator(graph, plain=True)
    for result, sample in zip(one_by_one(fast(graph)(batch)), one_by_one(batch), strict=True):
        assert_same(result, one_by_one(plain({name: array[None] for name, array in sample.items()}))[0])


def test_a_callers_autocast_changes_nothing(fast):
    graph = small_cnn()
    with torch.autocast("cpu"):
        assert_equals_plain(fast, graph, samples(graph, 1))


def steep_table():
    entries = np.zeros(513, np.int16)
    entries[256:258] = -20000, 20000
    return entries


TOP = 2**31 - 1
# The operator, its constant operands, the input's type, and an input on each side of the limit.
UNDEFINED = {
    "add": (tosa.Binary("ADD"), [[1, 1]], I32, [0, TOP - 1], [0, TOP]),
    "sub": (tosa.Binary("SUB"), [[1, 1]], I32, [0, -TOP], [0, -TOP - 1]),
    "mul": (tosa.Mul(1), [[4, 4]], I32, [0, 2**30 - 1], [0, 2**30]),
    "abs": (tosa.Unary("ABS"), [], I32, [0, -TOP], [0, -TOP - 1]),
    "intdiv": (tosa.Binary("INTDIV"), [[-1, -1]], I32, [0, -TOP], [0, -TOP - 1]),
    "sum": (tosa.Reduce("REDUCE_SUM", 0), [], I32, [1, TOP - 1], [1, TOP]),
    "rescale": (tosa.Rescale(I8, (1,), (7,)), [], I32, [-64, 63], [-64, 64]),
    "rescale each": (tosa.Rescale(I8, (1, 1), (9, 7)), [], I32, [255, -64], [255, -65]),
    "rescale twice rounded": (tosa.Rescale(I8, (1,), (7,), double_round=True), [], I32, [-64, 63], [-65, 63]),
    "rescale 16": (tosa.Rescale(I32, (8,), (2,), scale32=False), [], I32, [0, 2**30 - 1], [0, 2**30]),
    "table": (tosa.Table(), [steep_table()], I16, [-1, 128], [-1, 127]),
}


@pytest.mark.parametrize("case", UNDEFINED)
def test_undefined_results_raise_just_where_the_reference_model_objects(fast, case):
    op, constants, dtype, inside, outside = UNDEFINED[case]
    net = Net()
    y = net.add(op, net.tensor("x", (2,), dtype), *(net.constant(data, dtype=dtype) for data in constants))
    graph = net.finish({"y": y})
    (expected,) = run_reference(serialize(graph), [{"x": np.array(inside)}])
    assert_same(one_by_one(fast(graph)({"x": np.array([inside])}))[0], expected)
    with pytest.raises(UndefinedError, match=f"{op.kind} {y.name}"):
        fast(graph)({"x": np.array([inside, outside])})
    with pytest.raises(ToolError, match="sample 1 not valid"):
        run_reference(serialize(graph), [{"x": np.array(inside)}, {"x": np.array(outside)}])


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_is_the_callers_error(index):
    net = Net()
    rows = net.add(tosa.Gather(), net.constant(np.ones((1, 5, 2), np.int8)), net.tensor("ids", (1, 2), I32))
    with pytest.raises(DataError, match=f"index {index} is out of range .* 5 rows"):
        Simulator(net.finish({"y": rows}))({"ids": np.array([[[4, index]]])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: batch.pop("image"), "needs the input 'image'"),
        (lambda batch: batch.update(image=batch["image"][:, :, 1:]), r"must be int8\[1, 12, 12, 3\]"),
        (lambda batch: batch.update(image=batch["image"] / 2), "is float64"),
        (lambda batch: batch.update(image=batch["image"].astype(np.int32) + 1), "values from -127 to 128"),
        (lambda batch: batch.update(image=batch["image"][:1]), "different numbers of samples"),
    ],
)
def test_bad_inputs(change, message):
    graph = small_cnn()
    batch = samples(graph, 2)
    change(batch)
    with pytest.raises(DataError, match=message):
        Simulator(graph)(batch)


def test_unsigned_inputs_are_taken_as_bits(fast):
    net = Net()
    y = net.add(tosa.Rescale(I8, (2**30,), (30,), input_zp=128, input_unsigned=True), net.tensor("pixels", (3,)))
    assert fast(net.finish({"y": y}))({"pixels": np.array([[0, 128, 255]], np.uint8)})["y"].tolist() == [[-128, 0, 127]]


def test_five_thousand_operators(fast):
    net = Net()
    x, one = net.tensor("x", (1,), I32), net.constant([1], dtype=I32)
    for _ in range(5000):
        x = net.add(tosa.Binary("ADD"), x, one)
    assert fast(net.finish({"y": x}))({"x": np.array([[7]])})["y"].tolist() == [[5007]]


IN_A_NEW_PROCESS = """
import sys
from requant.targets.tosa.simulate import Simulator
from tests.support.integer_graphs import I8, I16, Net, assert_same, samples

for dtype in (I8, I16):
    net = Net()
    graph = net.finish({"y": net.conv(net.tensor("x", (1, 8, 8, 64), dtype), 32).inputs[0]})
    assert_same(Simulator(graph)(samples(graph, 2)), Simulator(graph, plain=True)(samples(graph, 2)))
assert "numba" not in sys.modules
"""


def test_small_graphs_need_no_numba_and_stay_exact_without_vnni(request):
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], env=environment, cwd=request.config.rootpath, check=True)


def test_an_inexact_integer_product_is_not_used(monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: torch.zeros(len(a), b.shape[1], dtype=torch.int32))
    assert not gemm.has_integer_product.__wrapped__()
