"""Run an integer graph, bit for bit as Arm's reference model does."""

from requant.targets.tosa.simulate.plain import UndefinedError
from requant.targets.tosa.simulate.simulator import Simulator

__all__ = ["Simulator", "UndefinedError"]
