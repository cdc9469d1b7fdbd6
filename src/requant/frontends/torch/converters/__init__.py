"""One short function for each ATen operator. Importing a module here fills the table of converters."""

from requant.frontends.torch.converters import (
    arithmetic,
    attention,
    complex,
    convolution,
    embeddings,
    indexing,
    matrices,
    movement,
    normalization,
    pointwise,
    pooling,
    products,
    recurrent,
    reduction,
    searching,
)
from requant.frontends.torch.converters.arithmetic import python_arithmetic
from requant.frontends.torch.converters.quantized import weight_only
