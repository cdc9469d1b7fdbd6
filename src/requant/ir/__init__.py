"""The typed, immutable graph that every stage shares."""

from requant.ir.builder import Builder, Rule, rewrite, rewrite_to_fixed_point
from requant.ir.graph import AxisMap, Constant, Convert, Graph, Input, Node, NodeFactory, Op, Role, Source, Stage, State
from requant.ir.types import Dim, DType, Shape, Type
