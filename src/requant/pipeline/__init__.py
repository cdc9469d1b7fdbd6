"""The passes in order: from a captured graph and samples to built files."""

from requant.pipeline.back import Outcome
from requant.pipeline.checks import check_options
from requant.pipeline.edges import Joined

__all__ = ["Joined", "Outcome", "check_options"]
