"""The front end for ONNX files."""

from requant.frontends.onnx import converters  # noqa: F401  Importing it fills the table.
from requant.frontends.onnx.call import CONVERTERS
from requant.frontends.onnx.model import read

__all__ = ["CONVERTERS", "read"]
