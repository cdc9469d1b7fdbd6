"""The operators of the float and quantized stages. Each declares its shape, meaning, quantization rule and axes."""

from requant.ops.axes import SingleAxis
from requant.ops.boundary import Edge, Join, Opaque, Pin, Sensor, TopK
from requant.ops.elementwise import (
    Add,
    Cast,
    Clamp,
    Compare,
    Div,
    Elementwise,
    FloorDiv,
    Maximum,
    Minimum,
    Mul,
    Not,
    Scale,
    Sub,
    Where,
)
from requant.ops.indexed import PoolIndices, Scatter
from requant.ops.linear import ChannelAffine, Conv, Linear, MatMul
from requant.ops.matrices import Determinant, Inverse
from requant.ops.movement import (
    Concat,
    Expand,
    Flip,
    Gather,
    GatherElements,
    Move,
    Pad,
    Permute,
    Range,
    Reshape,
    Slice,
)
from requant.ops.normalize import AlongAxis, LogSoftmax, Normalize, Softmax
from requant.ops.pointwise import Pointwise, Table
from requant.ops.reduce import Amax, Amin, Argmax, CumSum, L2Norm, Mean, Reduce, Sum
from requant.ops.rounding import ToInteger
from requant.ops.spatial import AvgPool, MaxPool, Resize, Spatial, Window
