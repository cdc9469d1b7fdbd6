"""Everything that reads torch.fx: a PyTorch model becomes a float graph."""

from requant.frontends.torch.captured import Captured, capture
from requant.frontends.torch.converters.pointwise import register_pointwise
from requant.frontends.torch.export import open_model

__all__ = ["Captured", "capture", "open_model", "register_pointwise"]
