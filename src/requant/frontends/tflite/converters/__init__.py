"""One converter for each TFLite operator. Importing this package fills the table."""

# ruff: noqa: F401
from requant.frontends.tflite.converters import arithmetic, control, indexing, layers, movement, recurrent, reduction
