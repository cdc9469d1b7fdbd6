"""TFLite files: float, with quantized weights, or quantized throughout."""

from requant.frontends.tflite.call import CONVERTERS
from requant.frontends.tflite.model import read

__all__ = ["CONVERTERS", "read"]
