"""Everything that reads torch.fx: a PyTorch model becomes a float graph."""

from requant.capture.captured import Captured, capture
from requant.capture.converters.pointwise import register_pointwise
from requant.capture.export import open_model

__all__ = ["Captured", "capture", "open_model", "register_pointwise"]
