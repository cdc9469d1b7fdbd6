"""Every builtin operator, through the front end and the float interpreter, against LiteRT."""

import struct
from itertools import product

import numpy as np
import pytest

from requant import ops
from requant.frontends.tflite import CONVERTERS
from tests.support.tflite_files import File, assert_as_litert, schema

INT, BOOL = ("int32",), ("bool",)


def strides(down, across):
    return {"strideH": down, "strideW": across}


def elementwise(f):
    x, y, n = f.input((2, 3, 4)), f.input((3, 1)), f.input((2, 4), "int32")
    positive = f.op("EXP", x)
    for name in ("ABS", "CEIL", "COS", "ELU", "FLOOR", "ROUND", "SIGN", "SIN", "TANH", "LOGISTIC", "HARD_SWISH", "NEG"):
        f.out(name, x)
    for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "SQUARE", "ZEROS_LIKE"):
        f.out(name, x)
    for name in ("LOG", "SQRT", "RSQRT"):
        f.out(name, positive)
    for activation, name in enumerate(("Add", "Sub", "Mul", "Div")):
        f.out(name.upper(), x, y, options=name, fusedActivationFunction=activation)
        f.out(name.upper(), f.op("SUB", n, [5], to=INT, options="Sub"), [[2], [-3]], to=INT, options=name)
    for name in ("FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM"):
        f.out(name, x, y)
        f.out(name, y, np.full((1, 1, 1), 0.75, np.float32))
        f.out(name, n, [[2], [-3]], to=INT)
    flags = [f.out(name, x, y, to=BOOL) for name in ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "NOT_EQUAL")]
    f.out("LOGICAL_AND", flags[0], f.op("LOGICAL_NOT", flags[2], to=BOOL), to=BOOL)
    f.out("LOGICAL_OR", flags[0], flags[2], to=BOOL)
    f.out("EQUAL", n, [1], to=BOOL)
    f.out("SELECT", [True, False], x, positive)
    f.out("SELECT_V2", flags[0], y, x)
    f.out("POW", positive, [1.5])
    f.out("ATAN2", x, f.op("SIN", positive))
    f.out("RIGHT_SHIFT", f.op("MUL", n, [-7], to=INT, options="Mul"), [1, 2, 0, 3], to=INT)
    f.out("ADD_N", x, positive, x)
    f.out("PRELU", x, f.normal(1, 4, deviation=2))
    f.out("LEAKY_RELU", x, options="LeakyRelu", alpha=0.3)
    f.out("GELU", x, options="Gelu", approximate=True)
    f.out("GELU", x, options="Gelu")
    f.out("CAST", positive, to=INT)
    f.out("CAST", flags[0])
    f.out("FAKE_QUANT", x, options="FakeQuant", min=-0.7, max=1.5, numBits=6)
    f.out("BUCKETIZE", x, to=INT, options="Bucketize", boundaries=[-1.0, 0.1, 0.5])
    f.out("MUL", x, f.op("DEQUANTIZE", f.normal(4).astype(np.float16)), options="Mul")


def layers(f):
    x, volume, rows = f.input((2, 7, 6, 4)), f.input((1, 4, 5, 3, 2)), f.input((2, 1, 5, 6))
    for padding, (down, across) in product((0, 1), ((1, 1), (2, 3))):
        window = {"padding": padding, "fusedActivationFunction": down, **strides(down, across)}
        f.out("CONV_2D", x, f.normal(6, 3, 2, 4 // down), f.normal(6), options="Conv2D", dilationHFactor=2, **window)
        depthwise = {"depthMultiplier": down, "dilationWFactor": 2, **window}
        f.out(
            "DEPTHWISE_CONV_2D",
            x,
            f.normal(1, 4, 3, 4 * down),
            f.normal(4 * down),
            options="DepthwiseConv2D",
            **depthwise,
        )
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
            f.out(name, x, options="Pool2D", filterHeight=2, filterWidth=3, **window)
        size = [2, 7 * down + padding * (3 - down), 6 * across + padding * (4 - across), 3]
        f.out("TRANSPOSE_CONV", size, f.normal(3, 3, 4, 4), x, f.normal(3), options="TransposeConv", **window)
        f.out("CONV_3D", volume, f.normal(2, 3, 2, 2, 3), f.normal(3), options="Conv3D", strideD=2, **window)
    f.out(
        "CONV_3D_TRANSPOSE",
        [1, 8, 5, 6, 3],
        f.normal(2, 3, 3, 3, 2),
        volume,
        options="Conv3D",
        strideD=2,
        **strides(1, 2),
    )
    f.out("FULLY_CONNECTED", x, f.normal(5, 8), f.normal(5), options="FullyConnected", fusedActivationFunction=2)
    f.out("FULLY_CONNECTED", x, f.normal(5, 4), None, options="FullyConnected", keepNumDims=True)
    f.out("FULLY_CONNECTED", f.normal(2, 6), f.op("RESHAPE", rows, [10, 6]), None, options="FullyConnected")
    f.out("BATCH_MATMUL", rows, x, options="BatchMatMul")
    f.out("BATCH_MATMUL", x, f.normal(3, 6), options="BatchMatMul", adjX=True, adjY=True)
    for name, size in product(("Bilinear", "NearestNeighbor"), ([14, 12], [5, 10], [1, 6])):
        for corners, half in ((False, False), (True, False), (False, True)):
            kind = "RESIZE_BILINEAR" if name == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
            f.out(kind, x, size, options=f"Resize{name}", alignCorners=corners, halfPixelCenters=half)


def mediapipe(f):
    x = f.input((1, 6, 4, 3))
    for padding, size in ((1, (12, 8)), (2, (12, 8))):
        custom = list(struct.pack("<3i", padding, 2, 2))
        f.out("Convolution2DTransposeBias", x, f.normal(2, 2, 2, 3), f.normal(2), custom=custom, shape=(1, *size, 2))


def movement(f):
    x, image, n = f.input((2, 5, 1, 4)), f.input((2, 4, 6, 8)), f.input((2, 3), "int32")
    f.out("RESHAPE", x, [4, -1])
    f.out("RESHAPE", x, options="Reshape", newShape=[-1, 10])
    f.out("FILL", f.op("SHAPE", n, to=INT, options="Shape", outType=2), np.float32(2.5))
    f.out("RANK", x, to=INT)
    f.out("RANGE", np.int32(7), np.int32(-2), np.int32(-4), to=INT)
    f.out("BROADCAST_TO", x, f.op("BROADCAST_ARGS", [3, 1], [2, 5, 1, 4], to=INT))
    f.out("EXPAND_DIMS", x, [-2])
    f.out("SQUEEZE", x, options="Squeeze", squeezeDims=[-2])
    f.out("SQUEEZE", x, options="Squeeze")
    f.out("TRANSPOSE", x, [3, 0, 2, 1])
    f.out("PACK", x, f.normal(2, 5, 1, 4), options="Pack", valuesCount=2, axis=-2)
    f.out("UNPACK", x, count=4, options="Unpack", num=4, axis=-1)
    f.out("SPLIT", [-1], x, count=2, options="Split", numSplits=2)
    f.out("SPLIT_V", x, [1, -1, 2], [1], count=3, options="SplitV", numSplits=3)
    f.out("CONCATENATION", x, f.op("SLICE", x, [0, 0, 0, 0], [2, 0, 1, 4]), x, options="Concatenation", axis=-3)
    f.out("SLICE", x, [1, 1, 0, 2], [1, -1, 1, 2])
    f.out(
        "SLICE",
        image,
        f.op("PAD", f.op("RESHAPE", f.op("SLICE", n, [0, 0], [1, 3], to=INT), [3], to=INT), [[1, 0]], to=INT),
        [2, 2, 3, 4],
    )
    for start, stop, step, masks in (
        ([0, -1, 0, 9], [9, 0, 1, -9], [1, -2, 1, -1], {}),
        ([1, 3, 1], [2, 0, 3], [1, 1, 2], {"shrinkAxisMask": 1, "ellipsisMask": 2}),
        ([0, 1, 2], [0, 1, 4], [1, 1, 1], {"newAxisMask": 1, "beginMask": 2, "endMask": 4}),
        ([0, -2], [1, -1], [1, 1], {"shrinkAxisMask": 2}),
        ([1, 1, 0, 1], [1, 3, 1, 2], [1, 1, 1, 1], {"offset": True}),
    ):
        f.out("STRIDED_SLICE", x, start, stop, step, options="StridedSlice", **masks)
    amounts = [[0, 1], [2, 1], [0, 0], [1, 3]]
    f.out("PAD", x, amounts)
    f.out("PADV2", x, amounts, np.float32(-3))
    for mode in (0, 1):
        f.out("MIRROR_PAD", x, amounts, options="MirrorPad", mode=mode)
    f.out("TILE", x, [2, 1, 3, 2])
    f.out("REVERSE_V2", x, [1])
    f.out("REVERSE_SEQUENCE", x, [3, 5], options="ReverseSequence", seqDim=1, batchDim=0)
    f.out("SPACE_TO_DEPTH", image, options="SpaceToDepth", blockSize=2)
    f.out("DEPTH_TO_SPACE", image, options="DepthToSpace", blockSize=2)
    batches = f.out("SPACE_TO_BATCH_ND", image, [2, 3], [[1, 1], [0, 3]])
    f.out("BATCH_TO_SPACE_ND", batches, [3, 2], [[0, 2], [1, 1]])


def indexing(f):
    x, n, table = f.input((2, 3, 5, 4)), f.input((2, 3), "int32"), f.input((3, 4))
    f.out("GATHER", x, n, options="Gather", axis=-2)
    f.out("GATHER", x, [[4, 0], [1, 1]], options="Gather", axis=2)
    f.out("GATHER", x, n, options="Gather", axis=2, batchDims=1)
    f.out("GATHER_ND", f.op("RESHAPE", x, [3, 5, 4, 2]), n)
    f.out("EMBEDDING_LOOKUP", ids := f.op("RESHAPE", n, [6], to=INT), table)
    f.out("GATHER_ND", table, f.op("WHERE", [[True, False], [True, True]], to=("int64",)))
    f.out("SCATTER_ND", [[4], [0], [4]], table, [5, 4])
    f.out("SPARSE_TO_DENSE", [[0, 1], [2, 0]], [3, 2], [1.5, 2.5], np.float32(-1), options="SparseToDense")
    f.out("SEGMENT_SUM", table, [0, 0, 1])
    f.out("UNSORTED_SEGMENT_SUM", f.op("RESHAPE", table, [6, 2]), ids, [4])
    f.out("DYNAMIC_UPDATE_SLICE", x, f.op("RESHAPE", table, [1, 3, 2, 2]), [1, 0, 4, 1])
    f.out("DYNAMIC_UPDATE_SLICE", table, f.normal(2, 3), f.op("SLICE", ids, [0], [2], to=INT))
    f.out("ONE_HOT", n, [4], np.float32(2), np.float32(-1), options="OneHot", axis=1)
    f.out("MATRIX_DIAG", table)
    f.out("MATRIX_SET_DIAG", x, f.normal(2, 3, 4))


def reductions(f):
    x, n = f.input((2, 3, 5, 4)), f.input((2, 7), "int32")
    for name, keep in product(("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), (False, True)):
        f.out(name, x, [-1, 1] if keep else [2], options="Reducer", keepDims=keep)
        f.out(name, n, [1], to=INT, options="Reducer", keepDims=keep)
    for name in ("REDUCE_ANY", "REDUCE_ALL"):
        f.out(name, f.op("GREATER", x, [-0.5], to=BOOL), [3], to=BOOL, options="Reducer")
    f.out("ARG_MAX", x, [-2], to=INT, options="ArgMax", outputType=2)
    f.out("ARG_MIN", x, [1], to=("int64",), options="ArgMin", outputType=4)
    for count in (1, 3):
        f.graph.tensors[f.out("TOPK_V2", x, np.int32(count), count=2)[1]].type = schema.TensorType.INT32
    for exclusive, reverse in product((False, True), repeat=2):
        f.out("CUMSUM", x, np.int32(2), options="Cumsum", exclusive=exclusive, reverse=reverse)
    f.out("SOFTMAX", x, options="Softmax", beta=0.7)
    f.out("LOG_SOFTMAX", x)
    f.out("L2_NORMALIZATION", x, options="L2Norm")
    f.out(
        "LOCAL_RESPONSE_NORMALIZATION", x, options="LocalResponseNormalization", radius=1, bias=2, alpha=0.3, beta=0.6
    )
    for lengths in ([4, 8], [1, 4]):
        spectrum = f.op("RFFT2D", x, lengths, to=("complex64",))
        for name in ("REAL", "IMAG", "COMPLEX_ABS"):
            f.out(name, spectrum)


def lstm_parameters(f, inputs, cells, outputs, coupled, extras):
    def gates(*shape, count=4):
        return [None if coupled and not gate else f.normal(*shape) for gate in range(count)]

    peepholes = gates(cells, count=3) if extras else [None] * 3
    projection = [f.normal(outputs, cells), f.normal(outputs)] if extras else [None] * 2
    return *gates(cells, inputs), *gates(cells, outputs), *peepholes, *gates(cells), *projection


def recurrent(f):
    x, row = f.input((2, 2, 3)), f.input((2, 3))

    def state(size):
        return f.tensor((2, size), variable=True)

    for coupled, extras in product((False, True), repeat=2):
        size = 4 if extras else 5
        gains = [None if not extras or (coupled and not gate) else f.normal(5) for gate in range(4)]
        more = {"fusedActivationFunction": 4 - 3 * coupled, "cellClip": 0.4 * extras, "projClip": 0.6 * extras}
        parameters = lstm_parameters(f, 3, 5, size, coupled, extras)
        operands = (x, *parameters, state(size), state(5), *gains)
        f.out(
            "UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, options="UnidirectionalSequenceLSTM", timeMajor=coupled, **more
        )
    f.out("LSTM", row, *parameters, state(4), state(5), options="LSTM", **more)
    # With merged outputs and the batch first, LiteRT's result for a second row depends on memory that it has not set.
    for merged in False, True:
        both = [*lstm_parameters(f, 3, 5, 4, False, True), *parameters, *map(state, (4, 5, 4, 5)), *[None] * 9]
        options = {"options": "BidirectionalSequenceLSTM", "mergeOutputs": merged, "timeMajor": merged}
        f.out("BIDIRECTIONAL_SEQUENCE_LSTM", x, *both, count=2 - merged, **options, **more)

    def cell():
        return f.normal(5, 3), f.normal(5, 5), f.normal(5), state(5)

    f.out("RNN", row, *cell(), options="RNN", fusedActivationFunction=1)
    f.out("UNIDIRECTIONAL_SEQUENCE_RNN", x, *cell(), options="SequenceRNN", fusedActivationFunction=4)
    both = *cell(), *cell(), None, None, None
    f.out("BIDIRECTIONAL_SEQUENCE_RNN", x, *both, count=2, options="BidirectionalSequenceRNN", timeMajor=True)
    f.out(
        "SVDF",
        row,
        f.normal(6, 3),
        f.normal(6, 4),
        f.normal(3),
        state(24),
        options="SVDF",
        rank=2,
        fusedActivationFunction=1,
    )


def control(f):
    main, x = f.graph, f.input((3,))

    def handle(name):
        return f.op("VAR_HANDLE", to=("resource",), options="VarHandle", sharedName=name)

    f.op("CALL_ONCE", count=0, options="CallOnce", initSubgraphIndex=1)
    total, gain = (f.op("READ_VARIABLE", handle(name), shape=(3,)) for name in ("total", "gain"))
    f.op(
        "ASSIGN_VARIABLE",
        handle("total"),
        f.out("ADD", total, f.op("MUL", x, gain, options="Mul"), options="Add"),
        count=0,
    )
    counter, _ = f.op("WHILE", [0], x, count=2, options="While", condSubgraphIndex=2, bodySubgraphIndex=3)
    main.tensors[counter].type = schema.TensorType.INT32
    main.outputs.append(counter + 1)
    positive = f.op("GREATER", f.op("SLICE", x, [0], [1]), [0.0], to=BOOL, shape=(1,))
    for condition in (positive, [False]):
        f.out("IF", condition, x, options="If", thenSubgraphIndex=4, elseSubgraphIndex=5)
    f.out(
        "STABLEHLO_COMPOSITE",
        x,
        options="StableHLOComposite",
        name="odml.any",
        decompositionSubgraphIndex=6,
        compositeAttributes=[0, 0, 1],
    )
    f.subgraph()
    for name in ("total", "gain"):
        f.op("ASSIGN_VARIABLE", handle(name), f.normal(3), count=0)
    f.subgraph()
    counter, _ = f.input((1,), "int32"), f.input((3,))
    f.out("LESS", counter, [3], to=BOOL)
    f.subgraph()
    f.out("ADD", f.input((1,), "int32"), [1], to=INT, options="Add")
    f.out("COS", f.input((3,)))
    for name in ("SIN", "EXP", "TANH"):
        f.subgraph()
        f.out(name, f.input((3,)))


def stored_weights(f):
    """Sparse in blocks of 1 x 2, and as 4-bit and 8-bit integers beside float activations."""
    x = f.input((2, 4))
    sparse = f.tensor((3, 4), data=f.normal(6))
    vectors = {"arraySegments": schema.Int32VectorT([0, 2, 2, 3]), "arrayIndices": schema.Int32VectorT([0, 1, 1])}
    compressed = schema.DimensionMetadataT(format=1, arraySegmentsType=1, arrayIndicesType=1, **vectors)
    levels = [schema.DimensionMetadataT(denseSize=3), compressed, schema.DimensionMetadataT(denseSize=2)]
    f.graph.tensors[sparse].sparsity = schema.SparsityParametersT([0, 1, 2], [1], levels)
    nibbles = f.tensor((3, 4), "int4", 0.1, data=f.random.integers(0, 256, 6).astype(np.uint8))
    for name, weight in (
        ("DENSIFY", sparse),
        ("DEQUANTIZE", nibbles),
        ("DEQUANTIZE", f.codes((3, 4), [0.01, 0.02, 0.03])),
    ):
        f.out("FULLY_CONNECTED", x, f.op(name, weight), None, options="FullyConnected")
    f.out("DEQUANTIZE", f.op("QUANTIZE", x, to=("int8", 0.01, 3)))


GROUPS = elementwise, layers, mediapipe, movement, indexing, reductions, recurrent, control, stored_weights


def written(group):
    group(file := File())
    return file


@pytest.mark.parametrize("group", GROUPS)
def test_float_operators(group, tmp_path):
    assert_as_litert(written(group), tmp_path, count=4)


def test_every_converter_is_tried():
    names = {number: name for name, number in vars(schema.BuiltinOperator).items()}
    codes = [code for group in GROUPS for code in written(group).model.operatorCodes]
    assert {code.customCode or names[code.builtinCode] for code in codes} == set(CONVERTERS)


def test_a_dynamic_range_file_keeps_its_weights(tmp_path):
    f = File()
    weight = f.codes((5, 16), np.linspace(0.001, 0.005, 5))
    f.out("FULLY_CONNECTED", f.input((2, 16)), weight, f.normal(5), options="FullyConnected")
    # LiteRT rounds the activations as it runs.
    (layer,) = (
        node for node in assert_as_litert(f, tmp_path, atol=0.03).graph.nodes if isinstance(node.op, ops.Linear)
    )
    assert layer.inputs[1].data.tobytes() == f.model.buffers[f.graph.tensors[weight].buffer].data.tobytes()
