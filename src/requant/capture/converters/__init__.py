"""One short function for each ATen operator. Importing a module here fills the table of converters."""

from requant.capture.converters import (
    arithmetic,
    attention,
    convolution,
    indexing,
    movement,
    normalization,
    pointwise,
    pooling,
    products,
    recurrent,
    reduction,
    sorting,
)
from requant.capture.converters.arithmetic import python_arithmetic
from requant.capture.converters.complex import Complex
from requant.capture.converters.quantized import weight_only

__all__ = [
    "Complex",
    "arithmetic",
    "attention",
    "convolution",
    "indexing",
    "movement",
    "normalization",
    "pointwise",
    "pooling",
    "products",
    "python_arithmetic",
    "recurrent",
    "reduction",
    "sorting",
    "weight_only",
]
