"""The standard's operators, against onnxruntime."""

import numpy as np
import onnx
import pytest

from benchmarks import onnx_node_tests
from requant.errors import UnsupportedError
from requant.frontends.onnx.reader import OLDEST_OPSET
from tests.support.onnx_files import assert_like_runtime, captured, interpreted, noise, on_runtime, saved
from tests.support.rewrites import kinds

NEWEST = onnx.defs.onnx_opset_version()


def test_a_share_of_the_standards_own_cases(tmp_path):
    """benchmarks/onnx_node_tests.py runs them all."""
    folders = sorted(x for x in onnx_node_tests.CASES.iterdir() if "expanded" not in x.name)[::5]
    outcomes = {folder.name: onnx_node_tests.outcome(folder, tmp_path) for folder in folders}
    assert not {name: why for name, (kind, why) in outcomes.items() if kind == onnx_node_tests.FAILS}
    assert sum(kind == onnx_node_tests.REFUSED for kind, _ in outcomes.values()) < len(folders) / 5


@pytest.mark.parametrize("opset", range(OLDEST_OPSET, NEWEST + 1))
def test_every_opset_has_its_own_forms_and_meanings(opset, tmp_path):
    def form(first, since, old, new):
        return first + (old if opset < since else new)

    nodes = [
        "a = Conv <pads = [1, 1, 1, 1]> (x, w)",
        form("b = Clip", 11, "<min = -0.5, max = 2.0> (a)", "(a, low, high)"),
        form("c = Pad", 11, "<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 2.0> (b)", "(b, pads, high)"),
        form("d = Slice", 10, "<starts = [1], ends = [9], axes = [1]> (c)", "(c, one, nine, one)"),
        "e = Upsample <scales = [1.0, 1.0, 2.0, 2.0]> (d)"
        if opset < 9
        else {9: "e = Upsample (d, scales)", 10: "e = Resize (d, scales)"}.get(opset, "e = Resize (d, roi, scales)"),
        "f = Softmax <axis = 2> (e)",
        form("g = ReduceMax", 18, "<axes = [1]> (f)", "(f, one)"),
        form("y = Squeeze", 13, "<axes = [1]> (g)", "(g, one)"),
    ]
    text = f"(float[1, 2, 4, 4] x) => (float y) {{ {' '.join(nodes)} }}".replace("float y", "float[] y")
    constants = {"low": -0.5, "high": 2.0, "pads": [0, 0, 1, 0, 0, 0, 0, 2], "one": [1], "nine": [9]}
    path = saved(tmp_path, text, opset, w=(3, 2, 3, 3), scales=[1.0, 1, 2, 2], roi=(0,), **constants)
    assert_like_runtime(path)


def test_shape_arithmetic_and_ifs_on_shapes_are_folded(tmp_path):
    text = """(float[N, 3, T] x) => (float[] y) {
        shape = Shape (x)  length = Gather (shape, last)  long = Greater (length, four)
        y = If (long) <
            then_branch = halves () => (float[] z) {
                half = Div (length, two)  to = Concat <axis = 0> (two, half, any)  z = Reshape (x, to) },
            else_branch = places () => (float[] z) { at = NonZero (x)  z = Cast <to = 1> (at) }>
    }"""
    path = saved(tmp_path, text, last=[-1], four=[4], two=[2], any=[-1])
    assert kinds(assert_like_runtime(path, x=np.arange(18).reshape(1, 3, 6))) == ["Reshape"]
    with pytest.raises(UnsupportedError, match="NonZero"):
        captured(path, np.ones((1, 3, 2)))


@pytest.mark.parametrize("sign", [1, -1])
def test_an_if_on_data_chooses_at_run_time(sign, tmp_path):
    text = """(float[3] x) => (float[] y) {
        total = ReduceSum (x)  positive = Greater (total, zero)
        y = If (positive) <then_branch = a () => (float[] z) { z = Tanh (x) },
                           else_branch = b () => (float[] z) { z = Mul (x, total) }>
    }"""
    assert_like_runtime(saved(tmp_path, text, zero=0.0), x=[sign, 2 * sign, -sign])


def test_a_python_number_fixes_an_input_and_the_if_on_it(tmp_path):
    text = """(float[4] x, int64 rate) => (float[] y) {
        fast = Equal (rate, high)
        y = If (fast) <then_branch = a () => (float[] z) { z = Tile (x, two) },
                       else_branch = b () => (float[] z) { z = Neg (x) }>
    }"""
    path = saved(tmp_path, text, high=16000, two=[2])
    for rate in 16000, 8000:
        sample = noise(path, rate=rate)
        np.testing.assert_equal(interpreted(captured(path, (sample["x"], rate)), sample), on_runtime(path, sample))


LOOPS = {
    "for": """(float[4, 3] x) => (float[] last, float[] rows) {
        last, rows = Loop (four, yes, start) <
          body = turn (int64 i, bool on, float[3] h) => (bool o, float[3] n, float[3] r) {
            row = Gather (x, i)  m = MatMul (h, w)  s = Add (m, row)  n = Tanh (s)  r = Neg (n)  o = Identity (on) }>
    }""",
    "while on a counter": """(float[3] x) => (float[] y) {
        y = Loop ("", yes, x) <body = turn (int64 i, bool on, float[3] h) => (bool o, float[3] n) {
            n = MatMul (h, w)  o = Less (i, four) }>
    }""",
    "ended early by its data": """(float[3] x) => (float[] y) {
        size = Abs (x)
        y = Loop (nine, yes, size) <body = turn (int64 i, bool on, float[3] h) => (bool o, float[3] n) {
            n = Add (h, h)  peak = ReduceMax <keepdims = 0> (n)  o = Less (peak, limit) }>
    }""",
    "with a sequence": """(float[3] x) => (float[] y) {
        none = SequenceEmpty ()
        all = Loop (four, yes, none) <
          body = turn (int64 i, bool on, seq(float[3]) so_far) => (bool o, seq(float[3]) n) {
            f = Cast <to = 1> (i)  row = Mul (x, f)  n = SequenceInsert (so_far, row)  o = Identity (on) }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
    }""",
    "scan": """(float[3, 4] x) => (float[] last, float[] rows) {
        last, rows = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1], body = turn (float[3] h, float[3] column) => (float[3] n, float[3] r) {
            m = MatMul (h, w)  n = Add (m, column)  r = Sigmoid (n) }>
    }""",
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops_are_unrolled(name, tmp_path):
    assert_like_runtime(saved(tmp_path, LOOPS[name], four=4, nine=9, yes=True, limit=9.0, start=(3,), w=(3, 3)))


@pytest.mark.parametrize(
    ("kind", "gates", "attributes", "more"),
    [
        ("LSTM", 4, "", ", , h, h"),
        ("LSTM", 4, ", clip = 0.7", ", lengths, h, h, p"),
        ("LSTM", 4, ", input_forget = 1", ""),
        ("GRU", 3, "", ", lengths, h"),
        ("GRU", 3, ", linear_before_reset = 1", ", , h"),
        ("RNN", 1, "", ""),
    ],
)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent_layers(kind, gates, attributes, more, direction, tmp_path):
    count = 1 + (direction == "bidirectional")
    text = f"""(float[4, 2, 3] x, int32[2] lengths, float[{count}, 2, 5] h) => (float[] y, float[] last) {{
        y, last = {kind} <hidden_size = 5, direction = "{direction}"{attributes}> (x, w, r, b{more})
    }}"""
    weights = {"w": (count, 5 * gates, 3), "r": (count, 5 * gates, 5), "b": (count, 10 * gates), "p": (count, 15)}
    assert_like_runtime(saved(tmp_path, text, **weights), lengths=[4, 2])


def test_local_functions_nest_and_pass_attributes_on(tmp_path):
    text = """(float[2, 3] x) => (float[] y) { a = local.Block <slope = 0.3> (x, w)  y = local.Block (a, w) }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Block <slope: float = 0.1> (x, w) => (y) { m = MatMul (x, w)  y = local.Leak <by: float = @slope> (m) }
    <domain: "local", opset_import: ["": 21]>
    Leak <by> (x) => (y) { y = LeakyRelu <alpha: float = @by> (x) }"""
    graph = assert_like_runtime(saved(tmp_path, text, w=(3, 3)))
    assert len({node.source.module for node in graph.operations}) == 4


def test_float16_throughout(tmp_path):
    text = "(float16[2, 8] x) => (float16[] y) { m = Gemm (x, w, b)  y = Tanh (m) }"
    halves = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float16)
    assert_like_runtime(saved(tmp_path, text, w=halves[:8], b=halves[8]), 2e-3)


INDEXED = {
    "unpool": "p, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)  n = Neg (p)"
    "  y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (n, i)",
    "indices by column": "p, i = MaxPool <kernel_shape = [3, 2], pads = [1, 0, 1, 0], storage_order = 1> (x)"
    "  y = Cast <to = 1> (i)",
    "grid": 'g = Tanh (grid)  y = GridSample <padding_mode = "border"> (x, g)',
    "boxes": "b = Add (jitter, boxes)"
    "  y = RoiAlign <sampling_ratio = 2, output_height = 2, output_width = 3> (x, b, of)",
    "boxes of one picture": "b = Add (jitter, boxes)  one, other = Split <num_outputs = 2> (x)  y = RoiAlign"
    ' <sampling_ratio = 3, spatial_scale = 0.5, coordinate_transformation_mode = "output_half_pixel"> (one, b, first)',
    "deformed": "y = DeformConv <group = 2, offset_group = 2, strides = [2, 3], pads = [1, 0, 0, 0]>"
    " (x, w, o, bias, m)",
}


@pytest.mark.parametrize("name", INDEXED)
def test_operators_with_run_time_positions(name, tmp_path):
    inputs = (
        "float[2, 4, 4, 6] x, float[2, 3, 5, 2] grid, float[3, 4] jitter, float[2, 24, 2, 2] o, float[2, 12, 2, 2] m"
    )
    boxes = [[0.0, 0, 4, 3], [-3, 1, 9, 8], [2, 1, 5, 4]]
    constants = {"boxes": boxes, "of": [1, 0, 1], "first": [0, 0, 0], "w": (6, 2, 2, 3), "bias": (6,)}
    assert_like_runtime(saved(tmp_path, f"({inputs}) => (float[] y) {{ {INDEXED[name]} }}", **constants))
