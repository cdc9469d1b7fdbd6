"""One short function for each ONNX operator. Importing a module here fills the table of converters."""

from requant.frontends.onnx.converters import (  # noqa: F401
    attention,
    control,
    elementwise,
    fused,
    indexing,
    integer_products,
    movement,
    normalization,
    products,
    quantized,
    recurrent,
    reduction,
    resize,
    sampling,
    sequences,
    signal,
    windows,
)
