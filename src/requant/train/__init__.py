"""Training on a graph: a differentiable executor, and distillation through a plan's rounding."""

from requant.train.distill import Distiller

__all__ = ["Distiller"]
