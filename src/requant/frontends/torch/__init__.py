"""Everything that reads torch.fx: a PyTorch model becomes a float graph."""

from requant.frontends.torch.captured import Captured, Method, capture, capture_methods, references
from requant.frontends.torch.converters.pointwise import register_pointwise
from requant.frontends.torch.export import open_model

__all__ = ["Captured", "Method", "capture", "capture_methods", "open_model", "references", "register_pointwise"]
